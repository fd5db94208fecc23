/* Each rank prints the size of its world. With an argument, the last rank ends the run in that way. */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int one = 1, sum, rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    const char *ending = argc > 1 && rank == sum - 1 ? argv[1] : "";
    if (!strcmp(ending, "abort")) MPI_Abort(MPI_COMM_WORLD, atoi(argv[2]));
    if (!strcmp(ending, "exit")) exit(atoi(argv[2]));
    if (!strcmp(ending, "crash")) raise(SIGSEGV);
    if (!strcmp(ending, "misaddress")) MPI_Send(&one, 1, MPI_INT, sum, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    cpu_set_t cpus;
    sched_getaffinity(0, sizeof cpus, &cpus);
    printf("world of %d\nrank %d is on CPU %d of %d\n", sum, rank, sched_getcpu(), CPU_COUNT(&cpus));
    return MPI_Finalize();
}
