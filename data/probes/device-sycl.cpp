// The device functions of probe.h, for SYCL. An exception ends the program with its message.
#include <string>
#include <sycl/sycl.hpp>

#include "probe.h"

static sycl::queue &gpu() {
    // Never destroyed, since the runtime may be gone by then.
    static sycl::queue *queue = new sycl::queue(sycl::gpu_selector_v);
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
}

const int *device_read(const int *buffer) {
    static int copy[ITEMS];
    gpu().memcpy(copy, buffer, sizeof copy).wait_and_throw();
    return copy;
}
