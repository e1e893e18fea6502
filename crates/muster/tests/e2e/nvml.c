/* Stands in for NVIDIA's management library, with two GPUs. */
#include <stdint.h>
#include <stdio.h>

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "550.1") < 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) { *gpu = index + 1; return 0; }
int nvmlDeviceGetUUID(uintptr_t gpu, char *text, unsigned size) { return snprintf(text, size, "GPU-%d", (int)gpu) < 0; }
int nvmlDeviceGetName(uintptr_t gpu, char *text, unsigned size) { return snprintf(text, size, "Model X") < 0; }

int nvmlDeviceGetMemoryInfo_v2(uintptr_t gpu, struct memory *memory) {
    memory->total = 16ULL << 30;
    memory->used = gpu << 30;
    return 0;
}
