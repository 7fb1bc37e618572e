/* The CUDA calls of the tests in C. They load the driver, or CUDA_STANDIN, at their first call. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uintptr_t Word;

/* Calls a function whose arguments are all integers or pointers, and returns its status. */
static inline int cuda_status(const char *name, Word a, Word b, Word c, Word d) {
    const char *path = getenv("CUDA_STANDIN");
    void *driver = dlopen(path && *path ? path : "libcuda.so.1", RTLD_NOW), *function = driver ? dlsym(driver, name) : NULL;
    if (!function) fprintf(stderr, "%s\n", dlerror()), exit(1);
    return ((int (*)(Word, Word, Word, Word))function)(a, b, c, d);
}

static inline void cuda_call(const char *name, Word a, Word b, Word c, Word d) {
    int status = cuda_status(name, a, b, c, d);
    if (status) fprintf(stderr, "%s failed with %d\n", name, status), exit(1);
}

/* The same for a function that returns a value through its first argument. */
static inline Word cuda_get(const char *name, Word b, Word c) {
    Word result = 0;
    cuda_call(name, (Word)&result, b, c, 0);
    return result;
}

static inline void cuda_start(void) {
    cuda_call("cuInit", 0, 0, 0, 0);
    cuda_call("cuCtxPushCurrent_v2", cuda_get("cuDevicePrimaryCtxRetain", cuda_get("cuDeviceGet", 0, 0), 0), 0, 0, 0);
}

/* Queues a copy. */
static inline void cuda_copy(void *into, const void *from, size_t count, Word stream) {
    cuda_call("cuMemcpyAsync", (Word)into, (Word)from, count * sizeof(int), stream);
}

/* Device memory that gets these values by a copy on the default stream, which has not run yet. */
static inline int *cuda_ints(const int *values, size_t count) {
    int *device = (int *)cuda_get("cuMemAlloc_v2", count * sizeof(int), 0);
    cuda_copy(device, values, count, 0);
    return device;
}

static inline int cuda_read(const int *device) {
    int value;
    cuda_copy(&value, device, 1, 0);
    cuda_call("cuStreamSynchronize", 0, 0, 0, 0);
    return value;
}
