/* Says which GPUs CUDA shows, measures a copy, makes a known load, or makes one of the usual mistakes. */
#include <cassert>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    std::fprintf(stderr, "CUDA error: %s\n", cudaGetErrorString(status));
    std::exit(EXIT_FAILURE);
}

__global__ void store(int *place, int value) {
    assert(value >= 0);
    *place = value;
}

__device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void spin(unsigned long long length) {
    for (auto start = nanoseconds(); nanoseconds() - start < length;) {}
}

static void list_devices() {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) return;
    for (int device = 0; device < count; device++) {
        char address[32];
        check(cudaDeviceGetPCIBusId(address, sizeof address, device));
        std::puts(address);
    }
}

/* Prints the best of five rates, in GB/s. */
static void time_copy(const char *name, void *to, const void *from, size_t bytes) {
    double best = 0;
    for (int sample = 0; sample < 5; sample++) {
        auto start = std::chrono::steady_clock::now();
        check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
        check(cudaDeviceSynchronize());
        std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        best = std::max(best, bytes / elapsed.count() / 1e9);
    }
    std::printf("%s %g\n", name, best);
}

static void time_copies() {
    size_t bytes = size_t(1) << 30;
    void *host, *first, *second;
    check(cudaMallocHost(&host, bytes));
    check(cudaMalloc(&first, bytes));
    check(cudaMalloc(&second, bytes));
    time_copy("send", first, host, bytes);
    time_copy("receive", host, first, bytes);
    time_copy("within", second, first, bytes);
}

/* Its cycle is far shorter than the period over which the driver takes the busy share. */
static void make_load(int seconds, int percent, size_t mebibytes) {
    const std::chrono::nanoseconds cycle = std::chrono::milliseconds(20);
    void *memory;
    check(cudaMalloc(&memory, mebibytes << 20));
    check(cudaMemset(memory, 0, mebibytes << 20));
    auto next = std::chrono::steady_clock::now();
    for (auto end = next + std::chrono::seconds(seconds); next < end;) {
        spin<<<256, 256>>>(cycle.count() * percent / 100);
        check(cudaGetLastError());
        check(cudaDeviceSynchronize());
        std::this_thread::sleep_until(next += cycle);
    }
}

static void run_kernel(const std::string &mistake) {
    int *place, answer = 0;
    if (mistake == "device") check(cudaSetDevice(99));
    check(cudaMalloc(&place, mistake == "memory" ? size_t(1) << 44 : sizeof(int)));
    store<<<1, mistake == "shape" ? 4096 : 1>>>(mistake == "address" ? nullptr : place,
                                                mistake == "assertion" ? -1 : 42);
    check(cudaGetLastError());
    check(cudaMemcpy(&answer, place, sizeof answer, cudaMemcpyDeviceToHost));
    std::printf("answer = %d\n", answer);
}

int main(int argc, char **argv) {
    std::string task = argc > 1 ? argv[1] : "";
    if (task == "list") {
        list_devices();
    } else if (task == "copy") {
        time_copies();
    } else if (task == "load" && argc == 5) {
        make_load(std::atoi(argv[2]), std::atoi(argv[3]), std::atoi(argv[4]));
    } else {
        run_kernel(task);
    }
}
