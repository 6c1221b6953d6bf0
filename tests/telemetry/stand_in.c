/* Two cards, the second with two MIG instances, behind NVML's and the CUDA driver's interfaces.
 * Tests set the exported variables through ctypes. A status is an nvmlReturn_t. */
#include <stdio.h>
#include <string.h>

#define GIB (1ULL << 30)
enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, NO_FUNCTION = 13 };

typedef struct {
    const char *uuid, *name;
    unsigned char byte; /* Each byte of the UUID. */
    unsigned busy, bus, milliwatts, celsius, used_gib, total_gib;
} Gpu;

static Gpu gpus[] = {
    {"GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", "Stand-in A", 0xaa, 10, 5, 70500, 40, 2, 16},
    {"GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb", "Stand-in B", 0xbb, 90, 45, 300000, 75, 61, 80},
    {"MIG-cccccccc-cccc-cccc-cccc-cccccccccccc", "Stand-in B MIG 1g", 0xcc, 0, 0, 0, 0, 3, 10},
    {"MIG-dddddddd-dddd-dddd-dddd-dddddddddddd", "Stand-in B MIG 2g", 0xdd, 0, 0, 0, 0, 7, 20},
};
#define INDEX(gpu) ((gpu) - gpus)
#define IS_MIG(gpu) (INDEX(gpu) >= 2)

int init_status, first_card_status, utilization_status, memory_status, power_status;
int second_card_lost, old_driver, open_count;
int driver_version = 580, first_capability = 90, second_capability = 90; /* 0: unsupported. */
int cuda_count = -1, cuda_first, cuda_second; /* A negative count: CUDA was never started. */

static int status(Gpu *gpu, int own) { return second_card_lost && INDEX(gpu) == 1 ? 15 : own; }

int nvmlInitWithFlags(unsigned flags) { open_count += !init_status; return init_status; }
int nvmlShutdown(void) { open_count--; return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    *gpu = gpus + index;
    return index == 0 ? first_card_status : index == 1 ? OK : INVALID;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned n) { snprintf(out, n, "%s", gpu->uuid); return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned n) { snprintf(out, n, "%s", gpu->name); return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) {
    snprintf(out, n, "%d.65.06", driver_version);
    return driver_version ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    int capability = INDEX(gpu) ? second_capability : first_capability;
    *major = capability / 10;
    *minor = capability % 10;
    return IS_MIG(gpu) ? INVALID : capability ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, unsigned *count) {
    *count = 7;
    return INDEX(gpu) == 1 ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *card, unsigned slot, Gpu **gpu) {
    *gpu = gpus + (slot ? 3 : 2);
    return slot == 0 || slot == 4 ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(Gpu *gpu, unsigned *id) { *id = INDEX(gpu) - 1; return OK; }
int nvmlDeviceGetComputeInstanceId(Gpu *gpu, unsigned *id) { *id = 0; return OK; }

int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned *rates) {
    rates[0] = gpu->busy;
    rates[1] = gpu->bus;
    return status(gpu, IS_MIG(gpu) ? NOT_SUPPORTED : utilization_status);
}

/* The driver reserves half a GiB, which only the first version counts as used. */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory2;
int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    memory->total = gpu->total_gib * GIB;
    memory->used = gpu->used_gib * GIB + GIB / 2;
    return status(gpu, memory_status);
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory2 *memory) {
    if (old_driver) return NO_FUNCTION;
    if (memory->version != (sizeof(Memory2) | 2 << 24)) return INVALID;
    memory->total = gpu->total_gib * GIB;
    memory->reserved = GIB / 2;
    memory->used = gpu->used_gib * GIB;
    return status(gpu, memory_status);
}

int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) {
    *milliwatts = gpu->milliwatts;
    return status(gpu, IS_MIG(gpu) ? INVALID : power_status);
}
int nvmlDeviceGetTemperature(Gpu *gpu, unsigned sensor, unsigned *celsius) {
    *celsius = gpu->celsius;
    return status(gpu, IS_MIG(gpu) ? INVALID : OK);
}
int nvmlDeviceGetTemperatureV(Gpu *gpu, unsigned *fields) {
    return old_driver ? NO_FUNCTION : nvmlDeviceGetTemperature(gpu, fields[1], fields + 2);
}

int cuDeviceGetCount(int *count) { *count = cuda_count; return cuda_count < 0 ? 3 : OK; }
int cuDeviceGet(int *device, int number) { *device = number ? cuda_second : cuda_first; return OK; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, gpus[device].byte, 16); return OK; }
