// One world: a reduction over all ranks, then messages between the first and the last.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>
#include <string.h>

#include <vector>

#include "probe.h"

enum { MORE, STOP };

// Seconds for one way. The first trip opens the connection, and is not counted.
static double ping(void *data, int bytes, int peer) {
    double began = 0;
    int trips = -1;
    while (trips < 1 || (trips < 2000 && MPI_Wtime() - began < 0.25)) {
        MPI_Send(data, bytes, MPI_BYTE, peer, MORE, MPI_COMM_WORLD);
        MPI_Recv(data, bytes, MPI_BYTE, peer, MORE, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (++trips == 0) began = MPI_Wtime();
    }
    double seconds = MPI_Wtime() - began;
    MPI_Send(data, 0, MPI_BYTE, peer, STOP, MPI_COMM_WORLD);
    return seconds / trips / 2;
}

static void pong(void *data, int bytes) {
    for (;;) {
        MPI_Status status;
        MPI_Recv(data, bytes, MPI_BYTE, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        if (status.MPI_TAG == STOP) return;
        MPI_Send(data, bytes, MPI_BYTE, 0, MORE, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv) {
    // Said first, since a launcher that does not suit the library can end the rank in MPI_Init.
    static char library[MPI_MAX_LIBRARY_VERSION_STRING];
    int length, rank, ranks;
    MPI_Get_library_version(library, &length);
    say("library=%.*s", (int)strcspn(library, "\n"), library);

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    std::vector<int> own(ITEMS), sum(ITEMS);
    for (int i = 0; i < ITEMS; i++) own[i] = i % 1000 + rank;
    MPI_Allreduce(own.data(), sum.data(), ITEMS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    expect_sum(sum.data(), ranks);

    const int large = ITEMS * sizeof(int);
    if (ranks > 1 && rank == 0) {
        double latency = ping(own.data(), 8, ranks - 1);
        double transfer = ping(own.data(), large, ranks - 1);
        say("latency_us=%.1f|bandwidth_gb_s=%.2f", latency * 1e6, large / transfer / 1e9);
    } else if (ranks > 1 && rank == ranks - 1) {
        pong(own.data(), 8);
        pong(own.data(), large);
    }
    say("done=1|ranks=%d", ranks);
    MPI_Finalize();
}
