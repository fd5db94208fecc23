// Shows that the compiler makes code that this rank's GPU runs.
#include <cstdio>
#include <sycl/sycl.hpp>

int main() {
    constexpr int count = 1000;
    // Without a GPU, the kernel still runs, which tells a missing GPU from a broken compiler.
    bool has_gpu = !sycl::device::get_devices(sycl::info::device_type::gpu).empty();
    sycl::queue queue = has_gpu ? sycl::queue{sycl::gpu_selector_v} : sycl::queue{};
    int *numbers = sycl::malloc_device<int>(count, queue), last = -1;
    queue.parallel_for(sycl::range<1>(count), [=](sycl::id<1> at) { numbers[at] = at[0]; }).wait();
    queue.memcpy(&last, numbers + count - 1, sizeof last).wait();
    sycl::free(numbers, queue);
    auto name = queue.get_device().get_info<sycl::info::device::name>();
    if (!queue.get_device().is_gpu()) {
        std::fprintf(stderr, "SYCL offers no GPU; the kernel gave %d on %s\n", last, name.c_str());
        return 1;
    }
    std::printf("last = %d on %s\n", last, name.c_str());
}
