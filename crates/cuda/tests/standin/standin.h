/* A stand-in for the CUDA driver, with two GPUs. It is strict where a mistake would go unseen on hardware:
 *
 * - Device memory faults when the host touches it.
 * - Work runs late, on a thread of the driver's, and reads its operands only then.
 * - Calls fail without a current context, with handles of another context, and on ranges that leave their allocation.
 */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ALREADY_MAPPED = 208,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ALREADY_REGISTERED = 712,
};

typedef unsigned long long Address;
typedef struct Stream Stream;

typedef struct {
    int ordinal;
    Stream *legacy;
} Context;

typedef enum { DEVICE, POOLED, MANAGED, PINNED, IMPORTED } Kind;

typedef struct Range {
    struct Range *next;
    Address start;
    size_t len;
    /* The mapping through which the driver reads and writes it. */
    char *bytes;
    Kind kind;
    Context *context;
    uint64_t id;
    int file;
    /* For an import, the exporter and the address there. */
    int owner;
    Address origin;
} Range;

extern pthread_mutex_t lock;
extern __thread Context *current;

int enter(const char *call, bool needs_context);
void leave(int *);
/* Takes the lock until the function returns, and fails as a test has asked. */
#define ENTER(needs_context)                                                        \
    __attribute__((cleanup(leave))) int refusal = enter(__func__, needs_context); \
    if (refusal) return refusal

void count(const char *name, long amount);

/* The range that holds an address, or null. */
Range *range_of(Address address);
/* The driver's own mapping of `len` bytes. Null if they begin in a range and run past its end. */
char *backing(Address address, size_t len);

/* Has a stream call `run` once its earlier work is done, and again later while that returns false. The stream then
 * frees the data. Returns the work's place in the stream, counted from 1. */
uint64_t enqueue(Stream *stream, bool (*run)(void *), void *data);
Stream *new_stream(Context *context);
/* Null if the stream is not of the current context. */
Stream *resolve(Stream *stream);
void wait_for(Stream *stream, uint64_t place);
void wait_for_all_streams(void);
void *run_streams(void *);
