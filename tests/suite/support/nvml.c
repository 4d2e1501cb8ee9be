/* A stand-in for libnvidia-ml. It reads the machine from the folder $GPUS at each call: `count`, `model`, and for
 * GPU N, `N.pid` (a compute process), `N.pid-mib` (its memory), `N.mib` (all memory in use), `N.throttle` (NVML's bit
 * mask), `N.bridge` (GPUs with the same number above zero are joined by NVLink) and `N.mig` (its MIG instances, which
 * are numbered from 100 * (N + 1) and have 10 GiB each). */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long u64;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;

static u64 number(const char *name) {
  char path[4096];
  u64 value = 0;
  snprintf(path, sizeof path, "%s/%s", getenv("GPUS"), name);
  FILE *file = fopen(path, "r");
  if (!file) return 0;
  if (fscanf(file, "%llu", &value) != 1) value = 0;
  fclose(file);
  return value;
}

/* A handle is the GPU's index plus one, so that it is never null. */
static int index_of(void *device) { return (int)(uintptr_t)device - 1; }

static u64 property(void *device, const char *suffix) {
  char name[64];
  snprintf(name, sizeof name, "%d.%s", index_of(device), suffix);
  return number(name);
}

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "580.1.2");
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = number("count");
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
  *device = (void *)(uintptr_t)(index + 1);
  return SUCCESS;
}

int nvmlDeviceGetUUID(void *device, char *text, unsigned size) {
  snprintf(text, size, index_of(device) < 100 ? "GPU-%d0000000" : "MIG-%d", index_of(device));
  return SUCCESS;
}

int nvmlDeviceGetName(void *device, char *text, unsigned size) {
  snprintf(text, size, index_of(device) < 100 ? "NVIDIA H%llu" : "NVIDIA H%llu MIG 1g.10gb", number("model"));
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(void *device, Memory *memory) {
  memory->total = (index_of(device) < 100 ? 80ULL : 10ULL) << 30;
  memory->used = property(device, "mib") << 20;
  memory->free = memory->total - memory->used;
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, Process *processes) {
  unsigned room = *count, pid = property(device, "pid");
  *count = pid > 0;
  if (*count > room) return INSUFFICIENT_SIZE;
  if (pid) *processes = (Process){.pid = pid, .used = property(device, "pid-mib") << 20};
  return SUCCESS;
}

int nvmlDeviceGetPowerUsage(void *device, unsigned *milliwatts) {
  *milliwatts = 300000;
  return SUCCESS;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, u64 *reasons) {
  *reasons = property(device, "throttle");
  return SUCCESS;
}

int nvmlDeviceGetP2PStatus(void *one, void *other, int capability, int *status) {
  enum { NVLINK = 2, OK = 0, NOT_SUPPORTED = 5 };
  u64 bridge = property(one, "bridge");
  *status = capability == NVLINK && bridge && bridge == property(other, "bridge") ? OK : NOT_SUPPORTED;
  return SUCCESS;
}

int nvmlDeviceGetMigMode(void *device, unsigned *current, unsigned *pending) {
  *current = *pending = property(device, "mig") > 0;
  return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(void *device, unsigned *count) {
  *count = 7;
  return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(void *device, unsigned index, void **instance) {
  enum { NOT_FOUND = 6 };
  *instance = (void *)(uintptr_t)(100 * (index_of(device) + 1) + index + 1);
  return index < property(device, "mig") ? SUCCESS : NOT_FOUND;
}
