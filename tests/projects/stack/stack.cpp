// Uses each of the five libraries for one result that can be checked.
#include <hdf5.h>
#include <metis.h>
#include <mpi.h>
#include <yaml-cpp/yaml.h>

#include <Kokkos_Core.hpp>
#include <cstdio>
#include <numeric>
#include <vector>

// The best cut of a ring into two parts has two edges.
static idx_t cut_of_ring(idx_t size) {
    std::vector<idx_t> starts{0}, neighbours, parts(size);
    for (idx_t vertex = 0; vertex < size; vertex++) {
        neighbours.insert(neighbours.end(), {(vertex + 1) % size, (vertex + size - 1) % size});
        starts.push_back(neighbours.size());
    }
    idx_t constraints = 1, count = 2, cut = -1;
    METIS_PartGraphRecursive(&size, &constraints, starts.data(), neighbours.data(), nullptr, nullptr,
                             nullptr, &count, nullptr, nullptr, nullptr, &cut, parts.data());
    return cut;
}

// Each rank writes its own numbers to one file, and then reads everyone's.
static std::vector<long> through_file(const long *own, hsize_t each, int rank, int ranks) {
    hsize_t total = each * ranks, first = each * rank;
    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL);
    hid_t file = H5Fcreate("numbers.h5", H5F_ACC_TRUNC, H5P_DEFAULT, access);
    hid_t whole = H5Screate_simple(1, &total, nullptr), part = H5Screate_simple(1, &each, nullptr);
    hid_t data = H5Dcreate2(file, "n", H5T_NATIVE_LONG, whole, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
    H5Sselect_hyperslab(whole, H5S_SELECT_SET, &first, nullptr, &each, nullptr);
    H5Dwrite(data, H5T_NATIVE_LONG, part, whole, H5P_DEFAULT, own);
    H5Fflush(file, H5F_SCOPE_GLOBAL);
    MPI_Barrier(MPI_COMM_WORLD);
    std::vector<long> all(total);
    H5Dread(data, H5T_NATIVE_LONG, H5S_ALL, H5S_ALL, H5P_DEFAULT, all.data());
    H5Dclose(data);
    H5Fclose(file);
    return all;
}

static void report(int rank, int ranks) {
    const int each = YAML::Load("{each: 100}")["each"].as<int>();
    Kokkos::View<long *> numbers("numbers", each);
    Kokkos::parallel_for(each, KOKKOS_LAMBDA(int at) { numbers(at) = rank * each + at; });
    auto on_host = Kokkos::create_mirror_view_and_copy(Kokkos::HostSpace(), numbers);
    auto all = through_file(on_host.data(), each, rank, ranks);
    if (rank == 0) {
        std::printf("ranks = %d\ncut = %d\nsum = %ld\n", ranks, int(cut_of_ring(16)),
                    std::accumulate(all.begin(), all.end(), 0L));
    }
}

static int ask_world(int (*question)(MPI_Comm, int *)) {
    int answer;
    question(MPI_COMM_WORLD, &answer);
    return answer;
}

int main() {
    MPI_Init(nullptr, nullptr);
    Kokkos::initialize();
    report(ask_world(MPI_Comm_rank), ask_world(MPI_Comm_size));
    Kokkos::finalize();
    MPI_Finalize();
}
