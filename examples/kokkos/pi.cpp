// Pi as the integral of 4 / (1 + x^2) from 0 to 1, by the midpoint rule, shared among the ranks.
#include <mpi.h>

#include <Kokkos_Core.hpp>
#include <cstdio>

constexpr int SLICES = 1 << 22;

static double share_of(int rank, int ranks) {
    long first = long(SLICES) * rank / ranks, end = long(SLICES) * (rank + 1) / ranks;
    double share = 0;
    Kokkos::parallel_reduce(
        "slices", Kokkos::RangePolicy<>(first, end),
        KOKKOS_LAMBDA(long slice, double &sum) {
            double x = (slice + 0.5) / SLICES;
            sum += 4 / (1 + x * x) / SLICES;
        },
        share);
    return share;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank, ranks;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    {
        Kokkos::ScopeGuard kokkos(argc, argv);
        double share = share_of(rank, ranks), pi = 0;
        MPI_Reduce(&share, &pi, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
        if (rank == 0) {
            std::printf("space = %s\n", Kokkos::DefaultExecutionSpace::name());
            std::printf("ranks = %d\npi = %.15f\n", ranks, pi);
        }
    }
    MPI_Finalize();
}
