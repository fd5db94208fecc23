// The device functions of probe.h, for CUDA and HIP.
#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
typedef hipDeviceProp_t Properties;
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
typedef cudaDeviceProp Properties;
#endif

#include <string.h>

#include "probe.h"

static void check(GPU(Error_t) status) {
    if (status != GPU(Success)) {
        say("error=%s: %s", GPU(GetErrorName)(status), GPU(GetErrorString)(status));
        exit(1);
    }
}

__global__ void fill(int *items, int slope, int offset) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    items[i] = slope * (i % 1000) + offset;
}

const char *device_name(void) {
    static Properties properties;
    int devices = 0;
    check(GPU(GetDeviceCount)(&devices));
    check(GPU(GetDeviceProperties)(&properties, 0));
    return properties.name;
}

const char *device_identity(void) {
    static char identity[200];
    check(GPU(DeviceGetPCIBusId)(identity, 32, 0));
    // The slices of one card share its address.
    const char *slice = getenv("CUDA_VISIBLE_DEVICES");
    if (slice && strstr(device_name(), "MIG")) strncat(strcat(identity, " "), slice, 100);
    return identity;
}

int *device_buffer(void) {
    void *buffer = NULL;
    check(GPU(Malloc)(&buffer, ITEMS * sizeof(int)));
    return (int *)buffer;
}

void device_fill(int *buffer, int slope, int offset) {
    fill<<<ITEMS / 256, 256>>>(buffer, slope, offset);
    check(GPU(GetLastError)());
    check(GPU(DeviceSynchronize)());
}

const int *device_read(const int *buffer) {
    static int copy[ITEMS];
    check(GPU(DeviceSynchronize)());
    check(GPU(Memcpy)(copy, buffer, sizeof copy, GPU(MemcpyDeviceToHost)));
    return copy;
}
