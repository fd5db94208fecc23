/* The program of `dev/faults --jobs`: solver PLACE FAULT CULPRIT LOSS LINES WIDTH.
   It prints a right answer from each rank, except as its words say. */
#include <fcntl.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank;

static int is(const char *word, const char *other) { return strcmp(word, other) == 0; }

/* Rank 0 stands for a neighbour who fills the disk or frees it, while the others wait. */
static void set_disk(const char *command) {
    MPI_Barrier(MPI_COMM_WORLD);
    usleep(200000);
    if (rank == 0 && system(command) == -1) abort();
    usleep(200000);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* PLACE is `output`, or the mode in which to open the rank's own file. */
static FILE *open_place(const char *place) {
    char name[32];
    snprintf(name, sizeof name, "result.%d.log", rank);
    if (is(place, "output")) return stdout;
    return fopen(name, place);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const char *fault = rank == atoi(argv[3]) ? argv[2] : "none", *loss = argv[4];
    int is_idle = is(argv[2], "idle") || is(argv[2], "touch");
    FILE *place = is_idle ? fopen("/dev/null", "w") : open_place(argv[1]);
    if (is(argv[2], "touch") && system("touch result.*.log") == -1) abort();
    fputs("mass = 1.000000000000\n", place);
    if (is(fault, "nan")) fputs("mass = -nan\n", place);
    if (is(fault, "error")) fputs("ERROR: diverged\n", place);
    for (int line = 0; line < atoi(argv[5]); line++) {
        fprintf(place, "step %*d mass = 1.000000000000\n", atoi(argv[6]), line);
        if (line % 50 == 0) fputs("warning: small step\n", stderr);
    }
    fflush(place);
    if (strncmp(loss, "full", 4) == 0) {
        set_disk("cat /dev/zero >$BALLAST 2>/dev/null");
        for (int line = 0; line < 2000 && is(loss, "full"); line++) {
            fputs(line == 1500 ? "ERROR: diverged\n" : "mass = 1.000000000000\n", place);
        }
        fflush(place);
        set_disk("rm $BALLAST");
        if (is(loss, "full")) fputs("\n", place);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (!is(fault, "silent") && !is(argv[2], "gives-up")) {
        fprintf(place, "energy = %s\n", is(fault, "wrong") ? "41.9" : "41.7");
    }
    fflush(place);
    if (is(fault, "exit")) exit(3);
    if (is(fault, "crash")) raise(SIGSEGV);
    if (strncmp(fault, "abort", 5) == 0) MPI_Abort(MPI_COMM_WORLD, atoi(fault + 5));
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
