/* A stand-in for CUDA's runtime, on top of the one for the driver. Preloaded, it gives a CUDA build of PyTorch one GPU
 * with memory, copies, streams and events, but no kernels. The two APIs number their errors alike. */
#include <stddef.h>

int cuInit(unsigned), cuCtxGetCurrent(void **), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuCtxGetStreamPriorityRange(int *, int *), cuMemAlloc_v2(void **, size_t), cuMemAllocHost_v2(void **, size_t);
int cuMemFree_v2(void *), cuMemcpyAsync(void *, void *, size_t, void *), cuStreamSynchronize(void *);
int cuStreamCreateWithPriority(void **, unsigned, int), cuStreamWaitEvent(void *, void *, unsigned);
int cuEventCreate(void **, unsigned), cuEventRecord(void *, void *), cuEventQuery(void *), cuEventSynchronize(void *);

/* Gives the calling thread a context, as each call of the runtime does. */
static int enter(void) {
    void *context = NULL;
    return cuInit(0) || cuCtxGetCurrent(&context) ||
           (!context && (cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent_v2(context)));
}

#define DRIVER(call) return enter() ?: call

int cudaGetLastError(void) { return 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaSetDevice(int device) { DRIVER(device); }
/* The caller has zeroed them, and only kernels depend on them. */
int cudaGetDeviceProperties(void *properties, int device) { return device; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { DRIVER(cuCtxGetStreamPriorityRange(least, greatest)); }

int cudaMalloc(void **address, size_t len) { DRIVER(cuMemAlloc_v2(address, len)); }
int cudaHostAlloc(void **address, size_t len, unsigned flags) { DRIVER(cuMemAllocHost_v2(address, len)); }
int cudaFree(void *address) { DRIVER(address ? cuMemFree_v2(address) : 0); }
int cudaMemcpyAsync(void *into, void *from, size_t len, int kind, void *stream) { DRIVER(cuMemcpyAsync(into, from, len, stream)); }

int cudaStreamCreateWithPriority(void **stream, unsigned flags, int priority) { DRIVER(cuStreamCreateWithPriority(stream, flags, priority)); }
int cudaStreamSynchronize(void *stream) { DRIVER(cuStreamSynchronize(stream)); }
int cudaStreamWaitEvent(void *stream, void *event, unsigned flags) { DRIVER(cuStreamWaitEvent(stream, event, flags)); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaThreadExchangeStreamCaptureMode(int *mode) { return 0; }

int cudaEventCreateWithFlags(void **event, unsigned flags) { DRIVER(cuEventCreate(event, flags)); }
int cudaEventRecord(void *event, void *stream) { DRIVER(cuEventRecord(event, stream)); }
int cudaEventRecordWithFlags(void *event, void *stream, unsigned flags) { DRIVER(cuEventRecord(event, stream)); }
int cudaEventQuery(void *event) { DRIVER(cuEventQuery(event)); }
int cudaEventSynchronize(void *event) { DRIVER(cuEventSynchronize(event)); }
int cudaEventDestroy(void *event) { return 0; }
