/* UCC's private executor, called as ucc_perftest calls it. These cases also run on the real UCC, which shows
   that the layouts here are its own. */
#include "harness.h"

enum { REDUCE = 1, REDUCE_STRIDED = 2, COPY = 8, COPY_MULTI = 16, COUNT = 100, BUFFERS = 7 };

typedef struct { size_t count; double alpha; ucc_datatype_t dt; ucc_reduction_op_t op; uint16_t sources; } elements;
typedef struct {
    uint16_t type, flags;
    union {
        struct { void *dst, *srcs[9]; elements of; } reduce;
        struct { void *dst, *first, *second; size_t stride; elements of; } strided;
        struct { void *src, *dst; size_t bytes; } copy;
        struct { void *srcs[BUFFERS], *dsts[BUFFERS]; size_t bytes[BUFFERS], count; } copies;
        char largest[240];
    };
} task;
typedef struct { uint64_t mask; ucc_ee_type_t type; uint64_t task_types; } executor_params;

ucc_status_t ucc_ee_executor_init(const executor_params *, void **), ucc_ee_executor_start(void *, void *);
ucc_status_t ucc_ee_executor_stop(void *), ucc_ee_executor_finalize(void *);
ucc_status_t ucc_ee_executor_task_post(void *, const task *, void **);
ucc_status_t ucc_ee_executor_task_test(const void *), ucc_ee_executor_task_finalize(void *);

static float from[BUFFERS][COUNT], to[BUFFERS][COUNT];

static ucc_status_t execute(task args) {
    void *executor = NULL, *posted = NULL;
    if (!lib) open_context(UCC_THREAD_SINGLE, true);
    for (int i = 0; i < BUFFERS * COUNT; i++) from[i / COUNT][i % COUNT] = i, to[i / COUNT][i % COUNT] = -1;
    OK(ucc_ee_executor_init(&(executor_params){.mask = 1, .type = UCC_EE_CPU_THREAD}, &executor));
    EXPECT(executor);
    OK(ucc_ee_executor_start(executor, NULL));
    ucc_status_t status = ucc_ee_executor_task_post(executor, &args, &posted);
    if (status == UCC_OK) {
        while ((status = ucc_ee_executor_task_test(posted)) > 0) {}
        OK(ucc_ee_executor_task_finalize(posted));
    }
    OK(ucc_ee_executor_stop(executor));
    OK(ucc_ee_executor_finalize(executor));
    return status;
}

CASE(the_executor_copies_and_reduces) {
    OK(execute((task){COPY, 0xa5a5, .copy = {from[1], to[0], sizeof *from}}));
    EXPECT(!memcmp(to[0], from[1], sizeof *from) && to[1][0] == -1);
    for (uint16_t n = 2; n <= BUFFERS; n++) {
        task listed = {REDUCE, 0, .reduce = {to[0], .of = {COUNT, 0, UCC_DT_FLOAT32, UCC_OP_SUM, n}}};
        for (int i = 0; i < n; i++) listed.reduce.srcs[i] = from[i];
        OK(execute(listed));
        for (int i = 0; i < COUNT; i++) EXPECT(to[0][i] == n * i + COUNT * n * (n - 1) / 2);
        elements maxima = {COUNT, 0, UCC_DT_FLOAT32, UCC_OP_MAX, n - 1};
        OK(execute((task){REDUCE_STRIDED, 0, .strided = {to[0], from[0], from[1], sizeof *from, maxima}}));
        EXPECT(!memcmp(to[0], from[n - 1], sizeof *from) && to[1][0] == -1);
    }
}

CASE(the_executor_makes_several_copies_and_refuses_bad_tasks) {
    task copies = {COPY_MULTI, 0xa5a5, .copies.count = BUFFERS};
    for (int i = 0; i < BUFFERS; i++) copies.copies.srcs[i] = from[i], copies.copies.dsts[i] = to[i], copies.copies.bytes[i] = sizeof *from;
    OK(execute(copies));
    EXPECT(!memcmp(to, from, sizeof from));
    copies.copies.count++;
    EXPECT(execute(copies) == UCC_ERR_INVALID_PARAM);
    task bitwise = {REDUCE, 0, .reduce = {to[0], {from[0], from[1]}, {COUNT, 0, UCC_DT_FLOAT32, UCC_OP_BAND, 2}}};
    EXPECT(execute(bitwise) == UCC_ERR_NOT_SUPPORTED && to[0][0] == -1);
}
