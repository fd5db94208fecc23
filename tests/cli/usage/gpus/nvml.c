/* Stands in for NVIDIA's libnvidia-ml.so.1. It compiles only with the signatures of the real header.
 *
 * NVML_GPUS names a file with a line for each GPU: its busy percent, MiB in use, watts, processes and kind.
 * A GPU is `whole`, `divided` by MIG, `denied` to this process, or `old`, without the newer functions.
 * NVML_FAULT may be `hang` or `crash`, followed by `-at-once` or `-later`, or `abort-later`. */
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_GPUS = 16, SOUND_CALLS = 3 };
static const unsigned long long TOTAL = 80ull << 30, RESERVED = 600ull << 20;

struct nvmlDevice_st {
    unsigned busy, mebibytes, watts, processes;
    char kind[16];
};
static struct nvmlDevice_st gpus[MOST_GPUS];

static unsigned read_gpus(void) {
    FILE *file = fopen(getenv("NVML_GPUS"), "r");
    unsigned count = 0;
    for (nvmlDevice_t it = gpus; file && count < MOST_GPUS; it++, count++) {
        if (fscanf(file, "%u %u %u %u %15s", &it->busy, &it->mebibytes, &it->watts, &it->processes, it->kind) != 5) break;
    }
    if (file) fclose(file);
    return count;
}

static int is(nvmlDevice_t gpu, const char *kind) { return strcmp(gpu->kind, kind) == 0; }

static void fail_if_asked(const char *moment) {
    const char *fault = getenv("NVML_FAULT");
    if (!fault || !strstr(fault, moment)) return;
    while (strstr(fault, "hang")) pause();
    if (strstr(fault, "abort")) abort();
    *(volatile int *)NULL = 0;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    fail_if_asked("-at-once");
    return read_gpus() ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED;
}

nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = read_gpus();
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *gpu) {
    if (index >= read_gpus()) return NVML_ERROR_INVALID_ARGUMENT;
    if (is(&gpus[index], "denied")) return NVML_ERROR_NO_PERMISSION;
    *gpu = &gpus[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t gpu, char *uuid, unsigned length) {
    if (length < NVML_DEVICE_UUID_V2_BUFFER_SIZE) return NVML_ERROR_INSUFFICIENT_SIZE;
    snprintf(uuid, length, "GPU-%08x-0000-0000-0000-000000000000", 0xabc0 + (unsigned)(gpu - gpus));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t gpu, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){.bus = 0xa0 + (gpu - gpus), .pciDeviceId = 0x233010de};
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, NVML_DEVICE_PCI_BUS_ID_FMT_ARGS(pci));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t gpu, unsigned *current, unsigned *pending) {
    if (is(gpu, "old")) return NVML_ERROR_NOT_SUPPORTED;
    *current = is(gpu, "divided") ? NVML_DEVICE_MIG_ENABLE : NVML_DEVICE_MIG_DISABLE;
    /* The mode after the next reset is the other one, so that the two cannot be confused. */
    *pending = is(gpu, "divided") ? NVML_DEVICE_MIG_DISABLE : NVML_DEVICE_MIG_ENABLE;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *use) {
    static int calls;
    if (++calls > SOUND_CALLS) fail_if_asked("-later");
    read_gpus();
    if (is(gpu, "divided")) return NVML_ERROR_NOT_SUPPORTED;
    *use = (nvmlUtilization_t){.gpu = gpu->busy, .memory = 3};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t gpu, nvmlMemory_t *memory) {
    unsigned long long used = ((unsigned long long)gpu->mebibytes << 20) + RESERVED;
    *memory = (nvmlMemory_t){.total = TOTAL, .free = TOTAL - used, .used = used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t gpu, nvmlMemory_v2_t *memory) {
    if (is(gpu, "old")) return NVML_ERROR_FUNCTION_NOT_FOUND;
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    unsigned long long used = (unsigned long long)gpu->mebibytes << 20;
    *memory = (nvmlMemory_v2_t){
        .version = nvmlMemory_v2, .total = TOTAL, .reserved = RESERVED, .free = TOTAL - RESERVED - used, .used = used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t gpu, unsigned *milliwatts) {
    *milliwatts = 1000 * gpu->watts;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t gpu, unsigned long long *millijoules) {
    if (is(gpu, "old")) return NVML_ERROR_NOT_SUPPORTED;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    /* The count starts beyond what 32 bits hold. */
    *millijoules = (1ull << 40) + gpu->watts * (now.tv_sec * 1000ull + now.tv_nsec / 1000000);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t gpu, unsigned *count, nvmlProcessInfo_t *list) {
    unsigned room = *count;
    *count = gpu->processes;
    if (room < gpu->processes) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < gpu->processes; at++) list[at] = (nvmlProcessInfo_t){.pid = 1000 + at};
    return NVML_SUCCESS;
}
