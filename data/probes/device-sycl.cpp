// The device functions of probe.h, for SYCL. An exception ends the program with its message.
#include <string>
#include <sycl/sycl.hpp>

#include "probe.h"

// Without a GPU, this is the device that a program would fall back on, and device_fill fails.
static sycl::device first_device() {
    bool has_gpu = !sycl::device::get_devices(sycl::info::device_type::gpu).empty();
    return has_gpu ? sycl::device(sycl::gpu_selector_v) : sycl::device(sycl::default_selector_v);
}

static sycl::queue &gpu() {
    // Never destroyed, since the runtime may be gone by then.
    static sycl::queue *queue = new sycl::queue(first_device());
    return *queue;
}

const char *device_name(void) {
    static std::string name = gpu().get_device().get_info<sycl::info::device::name>();
    return name.c_str();
}

const char *device_identity(void) {
    static std::string identity;
#if defined(SYCL_EXT_INTEL_DEVICE_INFO) && SYCL_EXT_INTEL_DEVICE_INFO >= 5
    sycl::device device = gpu().get_device();
    if (identity.empty() && device.has(sycl::aspect::ext_intel_device_info_uuid)) {
        for (unsigned char byte : device.get_info<sycl::ext::intel::info::device::uuid>()) {
            identity += "0123456789abcdef"[byte >> 4];
            identity += "0123456789abcdef"[byte & 15];
        }
    }
#endif
    return identity.c_str();
}

int *device_buffer(void) { return sycl::malloc_device<int>(ITEMS, gpu()); }

void device_fill(int *buffer, int slope, int offset) {
    auto fill = [=](sycl::id<1> i) { buffer[i[0]] = slope * int(i[0] % 1000) + offset; };
    gpu().parallel_for(sycl::range<1>(ITEMS), fill).wait_and_throw();
    if (!gpu().get_device().is_gpu()) {
        expect_line(device_read(buffer), slope, offset);
        say("error=SYCL offers no GPU; the kernel ran correctly, but on %s", device_name());
        exit(1);
    }
}

const int *device_read(const int *buffer) {
    static int copy[ITEMS];
    gpu().memcpy(copy, buffer, sizeof copy).wait_and_throw();
    return copy;
}
