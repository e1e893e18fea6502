/* Stands in for NVIDIA's management library, with three GPUs, whose handles are 1 to 3. MIG splits the third
 * into 31 and 33. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { INVALID_ARGUMENT = 2, NOT_FOUND = 6 };

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "550.1") < 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetIndex(uintptr_t gpu, unsigned *index) { *index = gpu - 1; return 0; }
int nvmlDeviceGetMaxMigDeviceCount(uintptr_t gpu, unsigned *count) { *count = 7; return 0; }

int nvmlDeviceGetUUID(uintptr_t gpu, char *text, unsigned size) {
    return snprintf(text, size, gpu > 3 ? "MIG-%d" : "GPU-%d", (int)gpu) < 0;
}

int nvmlDeviceGetName(uintptr_t gpu, char *text, unsigned size) {
    return snprintf(text, size, gpu > 3 ? "Model X MIG 1g.5gb" : "Model X") < 0;
}

int nvmlDeviceGetMigMode(uintptr_t gpu, unsigned *current, unsigned *pending) {
    *current = *pending = gpu == 3;
    return 0;
}

int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t gpu, unsigned slot, uintptr_t *instance) {
    *instance = gpu * 10 + slot + 1;
    return slot == 0 || slot == 2 ? 0 : NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(uintptr_t instance, uintptr_t *gpu) {
    *gpu = instance / 10;
    return instance > 3 ? 0 : INVALID_ARGUMENT;
}

enum { XID_EVENT = 8, TIMEOUT = 10 };

struct event {
    uintptr_t gpu;
    unsigned long long type, data;
};

int nvmlEventSetCreate(uintptr_t *set) { *set = 1; return 0; }
int nvmlEventSetFree(uintptr_t set) { return 0; }
int nvmlDeviceGetSupportedEventTypes(uintptr_t gpu, unsigned long long *types) { *types = XID_EVENT; return 0; }
int nvmlDeviceRegisterEvents(uintptr_t gpu, unsigned long long types, uintptr_t set) { return 0; }

/* The second GPU has one error, once there is a file named xid beside this library. */
int nvmlEventSetWait_v2(uintptr_t set, struct event *event, unsigned milliseconds) {
    char path[4096];
    snprintf(path, sizeof path, "%s/xid", getenv("LD_LIBRARY_PATH"));
    usleep(20000);
    *event = (struct event){2, XID_EVENT, 79};
    return unlink(path) ? TIMEOUT : 0;
}

int nvmlDeviceGetMemoryInfo_v2(uintptr_t gpu, struct memory *memory) {
    memory->total = 16ULL << 30;
    memory->used = gpu << 30;
    return 0;
}

/* A GPU is a quarter busy for each unit of its handle. Like the real library, this one knows nothing of an instance.
 * The call hangs while there is a file named hang beside this library. */
int nvmlDeviceGetUtilizationRates(uintptr_t gpu, unsigned rates[2]) {
    char path[4096];
    snprintf(path, sizeof path, "%s/hang", getenv("LD_LIBRARY_PATH"));
    while (!access(path, F_OK)) usleep(20000);
    rates[0] = rates[1] = gpu * 25;
    return gpu > 3 ? INVALID_ARGUMENT : 0;
}
