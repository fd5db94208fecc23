// Shows that the compiler makes code that this rank's GPU runs.
#include <cstdio>
#include <sycl/sycl.hpp>

int main() {
    constexpr int count = 1000;
    sycl::queue queue{sycl::gpu_selector_v};
    int *numbers = sycl::malloc_device<int>(count, queue), last = -1;
    queue.parallel_for(sycl::range<1>(count), [=](sycl::id<1> at) { numbers[at] = at[0]; }).wait();
    queue.memcpy(&last, numbers + count - 1, sizeof last).wait();
    auto name = queue.get_device().get_info<sycl::info::device::name>();
    std::printf("last = %d on %s\n", last, name.c_str());
    sycl::free(numbers, queue);
}
