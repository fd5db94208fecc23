/* Heat flow in a unit square whose edges are held at zero, by explicit finite differences.
 *
 * The plate starts as sin(pi x) sin(pi y) and keeps that shape while it decays by
 * exp(-2 pi^2 t), so its energy, the integral of u^2, is exp(-4 pi^2 t) / 4.
 * Ranks share the rows, and threads share a rank's rows. */
#define _XOPEN_SOURCE 700

#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "world.h"

static const char USAGE[] =
    "Usage: heat [OPTION...]\n"
    "  --cells N             cells along each side (64)\n"
    "  --steps N             time steps (100)\n"
    "  --pause MS            sleep after each step, to make a long run that costs nothing\n"
    "  --naive-sum           sum rank by rank, so that the last digits depend on the rank count\n"
    "  --checkpoint FILE     on SIGTERM or SIGUSR1, save to FILE and stop with status 75\n"
    "  --checkpoint-every N  also save every N steps\n"
    "  --restart FILE        go on from a checkpoint, with any number of ranks";

/* The time step over the square of the cell width. The scheme is stable up to 1/4. */
static const double DIFFUSION_NUMBER = 0.2;

/* Cells are counted in an int, as MPI counts them. */
enum { MAX_CELLS = 40000, MAX_COUNT = 1000000000, EXIT_INTERRUPTED = 75 };

typedef struct {
    int cells, steps, pause, checkpoint_every;
    bool naive_sum;
    const char *checkpoint, *restart;
} Options;

/* This rank's rows of the plate, with a border of one cell all round. */
typedef struct {
    int cells, width;
    int rows, rows_above;
    int step;
    double *now, *next;
} Plate;

static World world;
static volatile sig_atomic_t signalled;

static void note_signal(int number) { signalled = number; }

static _Noreturn void fail(const char *what, const char *why) {
    fprintf(stderr, "heat: %s: %s\n", what, why);
    world_abort();
}

static double *zeros(int count) {
    double *values = calloc(count, sizeof *values);
    if (!values) fail("cannot allocate the plate", strerror(errno));
    return values;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static int count_from(const char *text, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0 || value > most) fail(text, "not a count, or too large");
    return (int)value;
}

static Options parse_options(int argc, char **argv) {
    static const struct option known[] = {
        {"cells", required_argument, NULL, 'c'},
        {"steps", required_argument, NULL, 's'},
        {"pause", required_argument, NULL, 'p'},
        {"naive-sum", no_argument, NULL, 'n'},
        {"checkpoint", required_argument, NULL, 'k'},
        {"checkpoint-every", required_argument, NULL, 'e'},
        {"restart", required_argument, NULL, 'r'},
        {0},
    };
    Options options = {.cells = 64, .steps = 100};
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        switch (option) {
        case 'c': options.cells = count_from(optarg, MAX_CELLS); break;
        case 's': options.steps = count_from(optarg, MAX_COUNT); break;
        case 'p': options.pause = count_from(optarg, MAX_COUNT); break;
        case 'n': options.naive_sum = true; break;
        case 'k': options.checkpoint = optarg; break;
        case 'e': options.checkpoint_every = count_from(optarg, MAX_COUNT); break;
        case 'r': options.restart = optarg; break;
        default: fail("bad option", USAGE);
        }
    }
    if (optind < argc) fail(argv[optind], USAGE);
    if (options.cells < world.size) fail("--cells", "each rank needs at least one row");
    if (options.checkpoint_every && !options.checkpoint) {
        fail("--checkpoint-every", "name the file with --checkpoint");
    }
    return options;
}

static double *row_of(const Plate *plate, int row) { return plate->now + row * plate->width; }

static double spacing(const Plate *plate) { return 1.0 / (plate->cells + 1); }

static Plate initial_plate(int cells) {
    Plate plate = {.cells = cells, .width = cells + 2};
    plate.rows_above = cells * world.rank / world.size;
    plate.rows = cells * (world.rank + 1) / world.size - plate.rows_above;
    plate.now = zeros((plate.rows + 2) * plate.width);
    plate.next = zeros((plate.rows + 2) * plate.width);
    double angle = M_PI * spacing(&plate);
    for (int row = 1; row <= plate.rows; row++) {
        for (int column = 1; column <= cells; column++) {
            row_of(&plate, row)[column] = sin(angle * (plate.rows_above + row)) * sin(angle * column);
        }
    }
    return plate;
}

static void advance(Plate *plate) {
    int width = plate->width;
    double *now = plate->now, *next = plate->next;
    world_swap_edges(world, row_of(plate, 1), plate->rows, width);
#pragma omp parallel for
    for (int row = 1; row <= plate->rows; row++) {
        for (int at = row * width + 1; at < (row + 1) * width - 1; at++) {
            double around = now[at - 1] + now[at + 1] + now[at - width] + now[at + width];
            next[at] = now[at] + DIFFUSION_NUMBER * (around - 4 * now[at]);
        }
    }
    plate->now = next;
    plate->next = now;
    plate->step++;
}

/* Valid on rank 0. Rounding depends on the order of a sum, so one sum is made for each row and
 * those are added in order: the same bits, however the rows are shared. The naive way makes one
 * sum for each rank. */
static double energy(const Plate *plate, bool naive) {
    double *mine = zeros(plate->rows), *all = zeros(plate->cells), total = 0;
    for (int row = 1; row <= plate->rows; row++) {
        for (int column = 1; column <= plate->cells; column++) {
            double u = row_of(plate, row)[column];
            mine[naive ? 0 : row - 1] += u * u;
        }
    }
    world_gather(world, mine, plate->rows, all);
    for (int row = 0; row < plate->cells; row++) total += all[row];
    free(mine);
    free(all);
    return total * spacing(plate) * spacing(plate);
}

static double analytic_energy(const Plate *plate) {
    double time = plate->step * DIFFUSION_NUMBER * spacing(plate) * spacing(plate);
    return exp(-4 * M_PI * M_PI * time) / 4;
}

/* A checkpoint is the size, the step and the rows. It is renamed into place, so a job killed
 * while writing leaves the previous one whole. */
static void save(const Plate *plate, const char *path) {
    size_t count = (size_t)plate->cells * plate->width;
    double *all = world.rank == 0 ? zeros(count) : NULL;
    world_gather(world, row_of(plate, 1), plate->rows * plate->width, all);
    if (world.rank != 0) return;

    char draft[strlen(path) + sizeof ".part"];
    snprintf(draft, sizeof draft, "%s.part", path);
    int header[] = {plate->cells, plate->step};
    FILE *file = fopen(draft, "wb");
    bool saved = file && fwrite(header, sizeof header, 1, file) == 1 &&
                 fwrite(all, sizeof *all, count, file) == count && fflush(file) == 0 &&
                 fsync(fileno(file)) == 0 && fclose(file) == 0 && rename(draft, path) == 0;
    if (!saved) fail(path, strerror(errno));
    printf("checkpoint at step %d\n", plate->step);
    free(all);
}

static void restore(Plate *plate, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, strerror(errno));
    int header[2];
    size_t row_size = plate->width * sizeof(double), rows = plate->rows;
    bool whole = fread(header, sizeof header, 1, file) == 1 && header[0] == plate->cells &&
                 fseek(file, plate->rows_above * row_size, SEEK_CUR) == 0 &&
                 fread(row_of(plate, 1), row_size, rows, file) == rows;
    if (!whole) fail(path, "not a checkpoint of a plate with this many cells");
    fclose(file);
    plate->step = header[1];
    if (world.rank == 0) printf("restart from step %d\n", plate->step);
}

/* Returns false if a signal stopped it early. */
static bool solve(Plate *plate, const Options *options) {
    struct timespec pause = {options->pause / 1000, options->pause % 1000 * 1000000L};
    while (plate->step < options->steps) {
        advance(plate);
        if (options->pause) nanosleep(&pause, NULL);
        if (!options->checkpoint) continue;
        /* A signal reaches the ranks at different steps, and all must stop at the same one. */
        bool stop = world_any(signalled);
        bool due = options->checkpoint_every && plate->step % options->checkpoint_every == 0;
        if (stop || due) save(plate, options->checkpoint);
        if (stop) return false;
    }
    return true;
}

int main(int argc, char **argv) {
    world = world_start(&argc, &argv);
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    Options options = parse_options(argc, argv);
    if (options.checkpoint) {
        struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
        sigaction(SIGTERM, &action, NULL);
        sigaction(SIGUSR1, &action, NULL);
    }
    if (world.rank == 0) {
        printf("ranks = %d\n", world.size);
#ifdef _OPENMP
        printf("threads = %d\n", omp_get_max_threads());
#endif
    }

    Plate plate = initial_plate(options.cells);
    if (options.restart) restore(&plate, options.restart);
    int first_step = plate.step;
    double start = seconds();
    bool finished = solve(&plate, &options);
    double elapsed = seconds() - start;

    double found = energy(&plate, options.naive_sum);
    if (finished && world.rank == 0) {
        double updates = (double)plate.cells * plate.cells * (plate.step - first_step);
        printf("energy = %.17g\n", found);
        printf("error = %.3e\n", fabs(found / analytic_energy(&plate) - 1));
        printf("rate : %.4e cells/s\n", updates / elapsed);
    }
    free(plate.now);
    free(plate.next);
    world_finish();
    return finished ? EXIT_SUCCESS : EXIT_INTERRUPTED;
}
