/* Streams, events and copies. */
#include "standin.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

/* How long the driver's thread waits before each pass over the streams. */
static const struct timespec DELAY = {.tv_nsec = 100000};

typedef struct Work {
    struct Work *next;
    bool (*run)(void *);
    void *data;
    uint64_t pass;
} Work;

struct Stream {
    Stream *next;
    Context *context;
    Work *first, **end;
    /* How much work has been queued, how much is done, and how much a query or a wait has reported as done. */
    uint64_t queued, done, seen;
};

typedef struct {
    Context *context;
    Stream *stream;
    uint64_t place;
} Event;

static Stream *streams;
static uint64_t passes, outstanding;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_advanced = PTHREAD_COND_INITIALIZER;

Stream *new_stream(Context *context) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->context = context, stream->end = &stream->first, stream->next = streams;
    return streams = stream;
}

Stream *resolve(Stream *stream) {
    if ((uintptr_t)stream <= 2) return current->legacy;
    return stream->context == current ? stream : NULL;
}

uint64_t enqueue(Stream *stream, bool (*run)(void *), void *data) {
    Work *work = malloc(sizeof *work);
    *work = (Work){.run = run, .data = data, .pass = passes};
    *stream->end = work, stream->end = &work->next;
    if (!outstanding++) pthread_cond_signal(&has_work);
    count("outstanding work", 1);
    return ++stream->queued;
}

void *run_streams(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!outstanding) pthread_cond_wait(&has_work, &lock);
        passes++;
        pthread_mutex_unlock(&lock);
        nanosleep(&DELAY, NULL);
        pthread_mutex_lock(&lock);
        for (Stream *stream = streams; stream; stream = stream->next) {
            for (Work *work; (work = stream->first) && work->pass < passes && work->run(work->data); free(work)) {
                if (!(stream->first = work->next)) stream->end = &stream->first;
                free(work->data);
                stream->done++, outstanding--;
                count("outstanding work", -1);
            }
        }
        pthread_cond_broadcast(&has_advanced);
    }
    return unused;
}

static bool has_passed(Stream *stream, uint64_t place) {
    if (stream->done >= place && stream->seen < place) stream->seen = place;
    return stream->done >= place;
}

void wait_for(Stream *stream, uint64_t place) {
    while (!has_passed(stream, place)) pthread_cond_wait(&has_advanced, &lock);
}

void wait_for_all_streams(void) {
    for (Stream *stream = streams; stream; stream = stream->next) wait_for(stream, stream->queued);
}

int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    ENTER(true);
    (void)priority;
    /* Streams that synchronise with the default stream are not modelled. */
    if (flags != 1) return INVALID_VALUE;
    *stream = new_stream(current);
    return SUCCESS;
}

int cuStreamGetCtx(Stream *stream, Context **context) {
    ENTER((uintptr_t)stream <= 2);
    *context = (uintptr_t)stream <= 2 ? current : stream->context;
    return SUCCESS;
}

int cuStreamSynchronize(Stream *stream) {
    ENTER(true);
    if (!(stream = resolve(stream))) return INVALID_HANDLE;
    wait_for(stream, stream->queued);
    return SUCCESS;
}

typedef struct {
    uint32_t *word, value;
} Wait;

static bool has_reached(void *data) {
    Wait *wait = data;
    return (int32_t)(__atomic_load_n(wait->word, __ATOMIC_ACQUIRE) - wait->value) >= 0;
}

int cuStreamWaitValue32_v2(Stream *stream, Address word, uint32_t value, unsigned flags) {
    ENTER(true);
    if (!(stream = resolve(stream))) return INVALID_HANDLE;
    if (flags || !range_of(word)) return INVALID_VALUE;
    Wait *wait = malloc(sizeof *wait);
    *wait = (Wait){(uint32_t *)backing(word, sizeof value), value};
    enqueue(stream, has_reached, wait);
    return SUCCESS;
}

int cuEventCreate(Event **event, unsigned flags) {
    ENTER(true);
    (void)flags;
    *event = malloc(sizeof **event);
    **event = (Event){current, current->legacy, 0};
    return SUCCESS;
}

int cuEventRecord(Event *event, Stream *stream) {
    ENTER(true);
    if (!(stream = resolve(stream)) || event->context != current) return INVALID_HANDLE;
    event->stream = stream, event->place = stream->queued;
    return SUCCESS;
}

int cuEventQuery(Event *event) {
    ENTER(false);
    return has_passed(event->stream, event->place) ? SUCCESS : NOT_READY;
}

int cuEventSynchronize(Event *event) {
    ENTER(false);
    wait_for(event->stream, event->place);
    return SUCCESS;
}

static bool has_happened(void *data) {
    Event *event = data;
    return event->stream->done >= event->place;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER(true);
    if (!(stream = resolve(stream))) return INVALID_HANDLE;
    if (flags) return INVALID_VALUE;
    enqueue(stream, has_happened, memcpy(malloc(sizeof *event), event, sizeof *event));
    return SUCCESS;
}

typedef struct {
    char *into, *from;
    size_t len;
    char snapshot[];
} Copy;

static bool copy(void *data) {
    Copy *copy = data;
    memmove(copy->into, copy->from, copy->len);
    return true;
}

/* As on hardware, pageable memory has been read or written when this returns. */
int cuMemcpyAsync(Address into, Address from, size_t len, Stream *stream) {
    ENTER(true);
    if (!(stream = resolve(stream))) return INVALID_HANDLE;
    char *target = backing(into, len), *source = backing(from, len);
    if (!target || !source) return INVALID_VALUE;
    bool reads_pageable = !range_of(from), writes_pageable = !range_of(into);
    Copy *work = malloc(sizeof *work + (reads_pageable ? len : 0));
    *work = (Copy){target, source, len};
    if (reads_pageable) work->from = memcpy(work->snapshot, source, len);
    count("copies behind another", stream->seen < stream->queued);
    count("pageable bytes", reads_pageable || writes_pageable ? len : 0);
    count("copied bytes", len);
    uint64_t place = enqueue(stream, copy, work);
    if (writes_pageable) wait_for(stream, place);
    return SUCCESS;
}
