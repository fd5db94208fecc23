/* The plate of ../heat on one GPU. The same file is CUDA for nvcc and HIP for hipcc. */
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#define GPU(name) cuda##name
#endif

/* The time step over the square of the cell width. The scheme is stable up to 1/4. */
constexpr double DIFFUSION_NUMBER = 0.2;
constexpr int TILE = 16, MAX_CELLS = 40000;

static void check(GPU(Error_t) status) {
    if (status == GPU(Success)) return;
    std::fprintf(stderr, "heat: %s\n", GPU(GetErrorString)(status));
    std::exit(EXIT_FAILURE);
}

__global__ void advance(const double *now, double *next, int cells) {
    int column = blockIdx.x * TILE + threadIdx.x + 1, row = blockIdx.y * TILE + threadIdx.y + 1;
    if (row > cells || column > cells) return;
    int width = cells + 2, at = row * width + column;
    double around = now[at - 1] + now[at + 1] + now[at - width] + now[at + width];
    next[at] = now[at] + DIFFUSION_NUMBER * (around - 4 * now[at]);
}

int main(int argc, char **argv) {
    int cells = argc == 3 ? std::atoi(argv[1]) : 0, steps = argc == 3 ? std::atoi(argv[2]) : 0;
    if (cells < 1 || cells > MAX_CELLS || steps < 1) {
        std::fprintf(stderr, "Usage: heat CELLS STEPS\n");
        return EXIT_FAILURE;
    }
    int width = cells + 2;
    double spacing = 1.0 / (cells + 1), angle = M_PI * spacing;
    std::vector<double> plate(width * width);
    for (int row = 1; row <= cells; row++) {
        for (int column = 1; column <= cells; column++) {
            plate[row * width + column] = std::sin(angle * row) * std::sin(angle * column);
        }
    }
    size_t bytes = plate.size() * sizeof(double);
    double *now, *next;
    for (double **copy : {&now, &next}) {
        check(GPU(Malloc)(copy, bytes));
        check(GPU(Memcpy)(*copy, plate.data(), bytes, GPU(MemcpyHostToDevice)));
    }

    int tiles = (cells + TILE - 1) / TILE;
    auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < steps; step++) {
        advance<<<dim3(tiles, tiles), dim3(TILE, TILE)>>>(now, next, cells);
        check(GPU(GetLastError)());
        std::swap(now, next);
    }
    check(GPU(DeviceSynchronize)());
    std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    check(GPU(Memcpy)(plate.data(), now, bytes, GPU(MemcpyDeviceToHost)));
    double total = 0;
    for (double u : plate) total += u * u;
    std::printf("energy = %.17g\n", total * spacing * spacing);
    std::printf("rate : %.4e cells/s\n", double(cells) * cells * steps / elapsed.count());
}
