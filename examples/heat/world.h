/* The little that the solver needs from MPI. Built without MPI, the world is one rank. */
#ifndef WORLD_H
#define WORLD_H

#include <stdbool.h>

typedef struct {
    int rank, size;
} World;

World world_start(int *argc, char ***argv);
void world_finish(void);
_Noreturn void world_abort(void);

/* Fills the rows just outside this rank's `rows` rows with its neighbours' edge rows. */
void world_swap_edges(World world, double *first_row, int rows, int width);

/* Joins the values of all ranks, in order, in `all` on rank 0. */
void world_gather(World world, const double *values, int count, double *all);

/* Whether `flag` is set on any rank. */
bool world_any(bool flag);

#endif
