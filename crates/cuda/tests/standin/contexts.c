/* Initialisation, contexts, errors, and what tests use to watch the stand-in and to make it fail. */
#include "standin.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

enum { GPUS = 2, DEPTH = 16, COUNTERS = 64, KILL = 9999 };

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread Context *current;

static __thread Context *below[DEPTH];
static __thread int depth;
static Context contexts[GPUS];
static bool is_initialized;
static struct { char call[64]; int after, code; } failure;
static struct { const char *name; long value; } counters[COUNTERS];

static long *counter(const char *name) {
    int index = 0;
    while (counters[index].name && strcmp(counters[index].name, name)) index++;
    if (!counters[index].name) counters[index].name = strdup(name);
    return &counters[index].value;
}

void count(const char *name, long amount) { *counter(name) += amount; }

/* How often a function has been called, or another count by its name. */
long standin_count(const char *name) {
    pthread_mutex_lock(&lock);
    long value = *counter(name);
    pthread_mutex_unlock(&lock);
    return value;
}

/* Has a function return `code` from now on, once it has succeeded `after` more times. `KILL` ends the process. */
void standin_fail(const char *call, int after, int code) {
    pthread_mutex_lock(&lock);
    snprintf(failure.call, sizeof failure.call, "%s", call);
    failure.after = after, failure.code = code;
    pthread_mutex_unlock(&lock);
}

int enter(const char *call, bool needs_context) {
    pthread_mutex_lock(&lock);
    count(call, 1);
    if (!is_initialized && strcmp(call, "cuInit")) return NOT_INITIALIZED;
    if (!strcmp(call, failure.call) && failure.after-- <= 0) {
        if (failure.code == KILL) raise(SIGKILL);
        return failure.code;
    }
    return needs_context && !current ? INVALID_CONTEXT : SUCCESS;
}

void leave(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

int cuInit(unsigned flags) {
    ENTER(false);
    if (flags) return INVALID_VALUE;
    if (is_initialized) return SUCCESS;
    for (int ordinal = 0; ordinal < GPUS; ordinal++) {
        contexts[ordinal] = (Context){ordinal, new_stream(&contexts[ordinal])};
    }
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    is_initialized = !pthread_create(&thread, NULL, run_streams, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return is_initialized ? SUCCESS : OUT_OF_MEMORY;
}

int cuGetErrorName(int code, const char **name) {
    switch (code) {
#define NAME(code) case code: *name = "CUDA_ERROR_" #code; return SUCCESS
        NAME(INVALID_VALUE);
        NAME(OUT_OF_MEMORY);
        NAME(NOT_INITIALIZED);
        NAME(INVALID_DEVICE);
        NAME(INVALID_CONTEXT);
        NAME(INVALID_HANDLE);
        NAME(ILLEGAL_ADDRESS);
    }
    *name = NULL;
    return INVALID_VALUE;
}

int cuDeviceGetCount(int *gpus) {
    ENTER(false);
    *gpus = GPUS;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    ENTER(false);
    *device = ordinal;
    return ordinal >= 0 && ordinal < GPUS ? SUCCESS : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    ENTER(false);
    *context = &contexts[device];
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = is_initialized;
    return device >= 0 && device < GPUS ? SUCCESS : INVALID_DEVICE;
}

int cuCtxGetCurrent(Context **context) {
    ENTER(false);
    *context = current;
    return SUCCESS;
}

int cuCtxGetDevice(int *device) {
    ENTER(true);
    *device = current->ordinal;
    return SUCCESS;
}

int cuDeviceGetUuid(char *uuid, int device) {
    ENTER(false);
    memset(uuid, 1 + device, 16);
    return SUCCESS;
}

int cuCtxGetId(Context *context, unsigned long long *id) {
    ENTER(false);
    *id = context->ordinal + 1;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(Context *context) {
    ENTER(false);
    if (!context || depth == DEPTH) return INVALID_CONTEXT;
    below[depth++] = current;
    current = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(Context **context) {
    ENTER(true);
    *context = current;
    current = below[--depth];
    return SUCCESS;
}

int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    ENTER(true);
    *least = 0, *greatest = -5;
    return SUCCESS;
}
