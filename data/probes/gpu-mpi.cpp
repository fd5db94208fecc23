// A sum over all ranks of buffers that stay on the GPUs: through MPI, or with the name of a
// library as the argument, through NCCL or RCCL.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <dlfcn.h>
#include <mpi.h>

#include <string>

#include "probe.h"

// The library is loaded at run time, so that neither it nor its header is needed for the build.
struct UniqueId {
    char bytes[128];
};
enum { NCCL_SUM = 0, NCCL_INT32 = 2 };
static void *nccl;

static void *open_nccl(const std::string &name) {
    void *library = dlopen(name.c_str(), RTLD_NOW | RTLD_GLOBAL);
    for (const char *variable : {"NCCL_HOME", "NCCL_ROOT", "NCCL_DIR", "ROCM_PATH"}) {
        if (!library && getenv(variable)) {
            library = dlopen((getenv(variable) + ("/lib/" + name)).c_str(), RTLD_NOW | RTLD_GLOBAL);
        }
    }
    return library;
}

template <typename... Arguments> static void call(const char *name, Arguments... arguments) {
    int (*function)(Arguments...) = (int (*)(Arguments...))dlsym(nccl, name);
    int status = function ? function(arguments...) : -1;
    if (status != 0) {
        say("error=%s returned %d", name, status);
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc > 1 && !(nccl = open_nccl(argv[1]))) {
        say("absent=%s", dlerror());
        return 0;
    }
    int *own = device_buffer(), *sum = device_buffer();
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    device_fill(own, 1, rank);
    device_fill(sum, 0, -1);
    void *communicator = NULL;
    if (nccl) {
        UniqueId id = {};
        if (rank == 0) call("ncclGetUniqueId", &id);
        MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
        call("ncclCommInitRank", &communicator, ranks, id, rank);
        call("ncclAllReduce", own, sum, size_t(ITEMS), int(NCCL_INT32), int(NCCL_SUM), communicator,
             (void *)NULL);
    } else {
        MPI_Allreduce(own, sum, ITEMS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    expect_sum(device_read(sum), ranks);
    if (nccl) call("ncclCommDestroy", communicator);
    say("done=1|ranks=%d", ranks);
    MPI_Finalize();
}
