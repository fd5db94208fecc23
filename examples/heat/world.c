#include "world.h"

#include <stdlib.h>
#include <string.h>

#ifdef HEAT_MPI
#include <mpi.h>

World world_start(int *argc, char ***argv) {
    World world;
    int provided;
    MPI_Init_thread(argc, argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world.size);
    return world;
}

void world_finish(void) { MPI_Finalize(); }

void world_abort(void) {
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    exit(EXIT_FAILURE);
}

void world_swap_edges(World world, double *first_row, int rows, int width) {
    int above = world.rank > 0 ? world.rank - 1 : MPI_PROC_NULL;
    int below = world.rank + 1 < world.size ? world.rank + 1 : MPI_PROC_NULL;
    double *last_row = first_row + (rows - 1) * width;
    MPI_Request requests[4];
    MPI_Status statuses[4];
    MPI_Irecv(first_row - width, width, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Irecv(last_row + width, width, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(first_row, width, MPI_DOUBLE, above, 0, MPI_COMM_WORLD, &requests[2]);
    MPI_Isend(last_row, width, MPI_DOUBLE, below, 0, MPI_COMM_WORLD, &requests[3]);
    MPI_Waitall(4, requests, statuses);
}

void world_gather(World world, const double *values, int count, double *all) {
    int counts[world.size], offsets[world.size];
    MPI_Allgather(&count, 1, MPI_INT, counts, 1, MPI_INT, MPI_COMM_WORLD);
    for (int rank = 0, offset = 0; rank < world.size; offset += counts[rank++]) {
        offsets[rank] = offset;
    }
    MPI_Gatherv(values, count, MPI_DOUBLE, all, counts, offsets, MPI_DOUBLE, 0, MPI_COMM_WORLD);
}

bool world_any(bool flag) {
    int mine = flag, any;
    MPI_Allreduce(&mine, &any, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    return any;
}

#else

World world_start(int *argc, char ***argv) {
    (void)argc, (void)argv;
    return (World){.rank = 0, .size = 1};
}

void world_finish(void) {}

void world_abort(void) { exit(EXIT_FAILURE); }

void world_swap_edges(World world, double *first_row, int rows, int width) {
    (void)world, (void)first_row, (void)rows, (void)width;
}

void world_gather(World world, const double *values, int count, double *all) {
    (void)world;
    memcpy(all, values, count * sizeof *values);
}

bool world_any(bool flag) { return flag; }

#endif
