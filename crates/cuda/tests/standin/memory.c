/* Allocations. Device memory is mapped twice: without access for the program, and with it for the driver. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static const size_t CAPACITY = (size_t)4 << 30, PAGE = 4096;

static Range *ranges;
static uint64_t last_id;

Range *range_of(Address address) {
    Range *range = ranges;
    while (range && address - range->start >= range->len) range = range->next;
    return range;
}

char *backing(Address address, size_t len) {
    Range *range = range_of(address);
    if (!range) return (char *)address;
    return len <= range->start + range->len - address ? range->bytes + (address - range->start) : NULL;
}

static void add(Address start, size_t len, char *bytes, Kind kind, int file) {
    Range *range = malloc(sizeof *range);
    *range = (Range){ranges, start, len, bytes, kind, current, ++last_id, file, 0, 0};
    ranges = range;
}

static int map(Address *address, size_t len, Kind kind, int file) {
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    bool is_visible = kind == MANAGED || kind == PINNED;
    char *start = is_visible ? bytes : mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED || start == MAP_FAILED) return OUT_OF_MEMORY;
    add(*address = (Address)start, len, bytes, kind, file);
    return SUCCESS;
}

static int allocate(Address *address, size_t len, Kind kind) {
    if (!len) return INVALID_VALUE;
    int file = len <= CAPACITY ? memfd_create("gpu", MFD_CLOEXEC) : -1;
    return file < 0 || ftruncate(file, len) ? OUT_OF_MEMORY : map(address, len, kind, file);
}

/* As on hardware, this waits for all streams. */
static int release(Address address) {
    wait_for_all_streams();
    Range **link = &ranges;
    while (*link && (*link)->start != address) link = &(*link)->next;
    Range *range = *link;
    if (!range) return INVALID_VALUE;
    *link = range->next;
    if (range->bytes != (char *)address) munmap(range->bytes, range->len);
    munmap((void *)address, range->len);
    close(range->file);
    free(range);
    return SUCCESS;
}

int cuMemAlloc_v2(Address *address, size_t len) {
    ENTER(true);
    return allocate(address, len, DEVICE);
}

int cuMemAllocAsync(Address *address, size_t len, Stream *stream) {
    ENTER(true);
    return resolve(stream) ? allocate(address, len, POOLED) : INVALID_HANDLE;
}

int cuMemAllocManaged(Address *address, size_t len, unsigned flags) {
    ENTER(true);
    return flags == 1 ? allocate(address, len, MANAGED) : INVALID_VALUE;
}

int cuMemAllocHost_v2(Address *address, size_t len) {
    ENTER(true);
    return allocate(address, len, PINNED);
}

int cuMemFree_v2(Address address) {
    ENTER(true);
    return release(address);
}

int cuMemFreeHost(Address address) {
    ENTER(true);
    return release(address);
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned flags) {
    ENTER(true);
    Address first = (Address)start / PAGE * PAGE, end = (Address)start + len;
    for (Range *range = ranges; range; range = range->next) {
        if (first < range->start + range->len && range->start < end) return ALREADY_REGISTERED;
    }
    if (flags > 3) return INVALID_VALUE;
    add((Address)start, len, start, PINNED, -1);
    count("registered bytes", len);
    return SUCCESS;
}

int cuMemHostGetDevicePointer_v2(Address *address, void *host, unsigned flags) {
    ENTER(true);
    Range *range = range_of(*address = (Address)host);
    return !flags && range && range->kind == PINNED ? SUCCESS : INVALID_VALUE;
}

int cuMemGetAddressRange_v2(Address *start, size_t *len, Address address) {
    ENTER(true);
    Range *range = range_of(address);
    if (!range) return NOT_FOUND;
    *start = range->start, *len = range->len;
    return SUCCESS;
}

typedef struct {
    int owner, file;
    Address origin;
    size_t len;
    char unused[40];
} IpcHandle;

int cuIpcGetMemHandle(IpcHandle *handle, Address address) {
    ENTER(true);
    Range *range = range_of(address);
    if (!range || range->kind != DEVICE) return INVALID_VALUE;
    IpcHandle aligned = {getpid(), range->file, range->start, range->len, {0}};
    __builtin_memcpy((char *)handle, &aligned, sizeof aligned);
    return SUCCESS;
}

int cuIpcOpenMemHandle_v2(Address *address, IpcHandle handle, unsigned flags) {
    ENTER(true);
    if (handle.owner == getpid()) return INVALID_CONTEXT;
    for (Range *range = ranges; range; range = range->next) {
        bool is_same_place = range->owner == handle.owner && range->origin == handle.origin;
        if (is_same_place && range->context == current) return ALREADY_MAPPED;
    }
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.owner, handle.file);
    int file = flags == 1 ? open(path, O_RDWR | O_CLOEXEC) : -1;
    int status = file < 0 ? INVALID_VALUE : map(address, handle.len, IMPORTED, file);
    if (status == SUCCESS) ranges->owner = handle.owner, ranges->origin = handle.origin;
    return status;
}

int cuIpcCloseMemHandle(Address address) {
    ENTER(true);
    return release(address);
}

int cuPointerGetAttributes(unsigned number, unsigned *attributes, void **values, Address address) {
    ENTER(false);
    Range *range = range_of(address);
    for (unsigned index = 0; index < number; index++) {
        void *value = values[index];
        switch (attributes[index]) {
        case 1: *(Context **)value = range && range->kind != POOLED ? range->context : NULL; break;
        case 2: *(unsigned *)value = !range ? 0 : range->kind == PINNED ? 1 : 2; break;
        case 7: *(uint64_t *)value = range ? range->id : 0; break;
        case 8: *(unsigned *)value = range && range->kind == MANAGED; break;
        case 9: *(int *)value = range ? range->context->ordinal : -2; break;
        default: return INVALID_VALUE;
        }
    }
    return SUCCESS;
}
