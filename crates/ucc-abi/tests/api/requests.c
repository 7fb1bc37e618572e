/* The life of a request: callbacks, tags, time-outs, threads and refusals. */
#include "harness.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <time.h>
#include <unistd.h>

typedef struct { ucc_coll_req_h request; int value, runs_left; pthread_t thread; } chain;

static void extend(chain *);

/* Finalizes its own request, as Open MPI does, and starts the next. */
static void completed(void *data, ucc_status_t status) {
    chain *c = data;
    EXPECT(status == UCC_OK && ucc_collective_test(c->request) == UCC_OK);
    EXPECT(pthread_equal(c->thread, pthread_self()));
    EXPECT(c->value == (c->runs_left % 2 ? size : 1));
    OK(ucc_collective_finalize(c->request));
    OK(ucc_context_progress(context));
    if (--c->runs_left) extend(c);
}

static void extend(chain *c) {
    ucc_coll_args_t args = sum_in_place(&c->value, c->runs_left % 2);
    args.mask |= UCC_COLL_ARGS_FIELD_CB, args.cb = (ucc_coll_callback_t){completed, c}, c->value = 1;
    OK(ucc_collective_init(&args, &c->request, world));
    OK(ucc_collective_post(c->request));
}

CASE(callbacks_run_once_on_the_callers_thread) {
    chain c = {.runs_left = 50, .thread = pthread_self()};
    open_world();
    for (extend(&c); c.runs_left > 0; sched_yield()) OK(ucc_context_progress(context));
    OK(run(args_for(UCC_COLL_TYPE_BARRIER), world));
    EXPECT(c.runs_left == 0);
}

CASE(tagged_calls_match_in_any_order) {
    enum { TAGS = 20 };
    int values[TAGS];
    ucc_coll_req_h requests[TAGS];
    open_world();
    for (int i = 0; i < TAGS; i++) {
        int tag = (i + 7 * rank) % TAGS;
        ucc_coll_args_t args = sum_in_place(&values[tag], 1);
        args.mask |= UCC_COLL_ARGS_FIELD_TAG, args.tag = values[tag] = tag;
        requests[tag] = start(args, world);
    }
    for (int tag = 0; tag < TAGS; tag++) OK(finish(requests[tag])), EXPECT(values[tag] == tag * size);
}

CASE(init_order_matches_calls_on_teams_that_ask_for_it) {
    int values[2];
    ucc_coll_req_h requests[2];
    open_context(UCC_THREAD_SINGLE, true);
    world = open_team((ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_ORDERING,
                                          .oob = oob(0, size, rank), .ordering = UCC_COLLECTIVE_INIT_ORDERED});
    for (int i = 0; i < 2; i++) {
        ucc_coll_args_t args = sum_in_place(&values[i], 1);
        OK(ucc_collective_init(&args, &requests[i], world));
    }
    for (int round = 1; round < 4; round++) {
        values[0] = round, values[1] = 100 * round;
        for (int i = 0; i < 2; i++) OK(ucc_collective_post(requests[(i + rank) % 2]));
        for (int i = 0; i < 2; i++) OK(await(requests[i]));
        EXPECT(values[0] == round * size && values[1] == 100 * round * size);
    }
    for (int i = 0; i < 2; i++) OK(ucc_collective_finalize(requests[i]));
}

/* A message as PyTorch builds it: a bcast in an active set of two. */
static ucc_coll_req_h transfer(int *value, int from, int to) {
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_BCAST);
    args.mask = UCC_COLL_ARGS_FIELD_ACTIVE_SET | UCC_COLL_ARGS_FIELD_TAG;
    args.src.info = ints(value, 1), args.tag = 5, args.root = args.active_set.start = from;
    args.active_set.stride = to - from, args.active_set.size = 2;
    return start(args, world);
}

CASE(active_sets_leave_the_teams_order_alone) {
    int sent[2] = {10 * rank, 10 * rank + 1}, received[2], next = (rank + 1) % size, last = (rank + size - 1) % size;
    ucc_coll_req_h requests[4];
    open_world();
    for (int i = 0; i < 2; i++) requests[i] = transfer(&sent[i], rank, next);
    OK(run(args_for(UCC_COLL_TYPE_BARRIER), world));
    for (int i = 0; i < 2; i++) requests[2 + i] = transfer(&received[i], last, rank);
    for (int i = 0; i < 4; i++) OK(finish(requests[i]));
    EXPECT(received[0] == 10 * last && received[1] == 10 * last + 1);
}

CASE(a_timeout_ends_a_call_that_a_rank_never_makes) {
    open_world();
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_BARRIER);
    add_flags(&args, UCC_COLL_ARGS_FLAG_TIMEOUT), args.timeout = 0.05;
    plain_barrier();
    if (rank > 0) EXPECT(run(args, world) == UCC_ERR_TIMED_OUT);
    plain_barrier();
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* The harness then destroys the context, although its OOB can no longer complete. */
CASE(a_death_fails_this_call_and_the_next) {
    int value = 1;
    open_world();
    plain_barrier();
    if (rank == 1) _exit(0);
    double death = seconds();
    for (int i = 0; i < 2; i++) EXPECT(run(sum_in_place(&value, 1), world) == UCC_ERR_NO_MESSAGE);
    EXPECT(seconds() - death < 1);
}

CASE(a_running_request_cannot_be_posted_or_freed) {
    open_world();
    if (rank == 0) {
        ucc_coll_req_h request = start(args_for(UCC_COLL_TYPE_BARRIER), world);
        EXPECT(ucc_collective_post(request) == UCC_ERR_INVALID_PARAM);
        EXPECT(ucc_collective_finalize(request) == UCC_ERR_INVALID_PARAM);
        plain_barrier();
        return OK(finish(request));
    }
    plain_barrier();
    OK(run(args_for(UCC_COLL_TYPE_BARRIER), world));
}

static void *add_up(void *team) {
    for (int i = 0; i < 200; i++) {
        int value = i;
        OK(run(sum_in_place(&value, 1), team));
        EXPECT(value == i * size);
    }
    return NULL;
}

CASE(threads_share_a_context) {
    enum { THREADS = 3 };
    pthread_t threads[THREADS];
    ucc_team_h teams[THREADS];
    open_context(UCC_THREAD_MULTIPLE, true);
    for (int i = 0; i < THREADS; i++) open_world(), teams[i] = world, world = NULL;
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_create(&threads[i], NULL, add_up, teams[i]));
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_join(threads[i], NULL)), OK(ucc_team_destroy(teams[i]));
}

static void *gather_tagged(void *tag) {
    int count = (long)tag == 1 ? 2 : 10, mine[10], all[10 * MAX_RANKS];
    for (int round = 0; round < 100; round++) {
        ucc_coll_args_t args = args_for(UCC_COLL_TYPE_ALLGATHER);
        args.mask = UCC_COLL_ARGS_FIELD_TAG, args.tag = (long)tag;
        args.src.info = ints(mine, count), args.dst.info = ints(all, count * size);
        for (int i = 0; i < count; i++) mine[i] = round + rank * count + i;
        OK(run(args, world));
        for (int i = 0; i < count * size; i++) EXPECT(all[i] == round + i);
    }
    return NULL;
}

CASE(threads_share_a_team_by_their_tags) {
    pthread_t threads[2];
    open_context(UCC_THREAD_MULTIPLE, true);
    open_world();
    for (long i = 0; i < 2; i++) EXPECT(!pthread_create(&threads[i], NULL, gather_tagged, (void *)(1 + (i + rank) % 2)));
    for (int i = 0; i < 2; i++) EXPECT(!pthread_join(threads[i], NULL));
}

CASE(bad_arguments_are_refused_before_any_transfer) {
    int values[MAX_RANKS + 1] = {1};
    uint32_t counts[MAX_RANKS] = {1, 1}, overlapping[MAX_RANKS] = {0};
    ucc_coll_req_h request;
    open_world();
#define REFUSED(change, status) \
    do { ucc_coll_args_t args = sum_in_place(values, 1); change; EXPECT(run(args, world) == status); } while (0)
    REFUSED(args.dst.info.mem_type = UCC_MEMORY_TYPE_ROCM, UCC_ERR_NOT_SUPPORTED);
    REFUSED(args.dst.info.mem_type = UCC_MEMORY_TYPE_ROCM_MANAGED, UCC_ERR_NOT_SUPPORTED);
    REFUSED(args.coll_type = 3, UCC_ERR_INVALID_PARAM);
    REFUSED(args.op = UCC_OP_LAST, UCC_ERR_INVALID_PARAM);
    REFUSED(args.dst.info.datatype = UCC_PREDEFINED_DT(18), UCC_ERR_INVALID_PARAM);
    REFUSED(args.dst.info.buffer = NULL, UCC_ERR_INVALID_PARAM);
    REFUSED(args.dst.info.count = UINT64_MAX / 2, UCC_ERR_INVALID_PARAM);
    REFUSED((args.coll_type = UCC_COLL_TYPE_REDUCE, args.root = size), UCC_ERR_INVALID_PARAM);
    REFUSED((args.flags = 0, args.src.info = ints(values + 1, 2)), UCC_ERR_INVALID_PARAM);
    REFUSED((args.flags |= UCC_COLL_ARGS_FLAG_TIMEOUT, args.timeout = -1), UCC_ERR_INVALID_PARAM);
    REFUSED(args.mask |= UCC_COLL_ARGS_FIELD_ACTIVE_SET, UCC_ERR_INVALID_PARAM);
    REFUSED((args.coll_type = UCC_COLL_TYPE_ALLGATHERV, args.dst.info_v = (ucc_coll_buffer_info_v_t){
        values, (void *)counts, (void *)overlapping, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST}), UCC_ERR_INVALID_PARAM);
    EXPECT(ucc_collective_init(NULL, &request, world) == UCC_ERR_INVALID_PARAM);
    EXPECT(ucc_collective_post(NULL) == UCC_ERR_INVALID_PARAM);
    EXPECT(ucc_context_progress(NULL) == UCC_ERR_INVALID_PARAM);
    EXPECT(values[0] == 1);
    OK(run(sum_in_place(values, 1), world));
    EXPECT(values[0] == size);
}

CASE(a_call_refused_on_one_rank_does_not_pair_with_the_next) {
    int value = 1;
    open_world();
    if (rank == 0) {
        EXPECT(run(sum_in_place(NULL, 1), world) == UCC_ERR_INVALID_PARAM);
    }
    EXPECT(run(sum_in_place(&value, 1), world) < 0);
    plain_barrier();
}

/* scripts/interop builds an empty library of that name beside this program. */
static void check_unknown_memory(ucc_status_t status) {
    int value = 1;
    if (rank == size - 1) EXPECT(dlopen("libamdhip64.so.mock", RTLD_NOW));
    open_world();
    ucc_coll_args_t args = sum_in_place(&value, 1);
    OK(run(args, world));
    args.dst.info.mem_type = UCC_MEMORY_TYPE_UNKNOWN;
    EXPECT(run(args, world) == status);
}

CASE(one_rocm_runtime_makes_all_ranks_refuse_unknown_memory) { check_unknown_memory(UCC_ERR_NOT_SUPPORTED); }

CASE(the_user_can_declare_unknown_memory_host) {
    setenv("ALLHANDS_UNKNOWN_MEMORY", "host", 1);
    check_unknown_memory(UCC_OK);
}

CASE(a_score_of_zero_refuses_at_init) {
    int values[1024] = {0};
    ucc_coll_req_h request;
    setenv("UCC_TL_UCP_TUNE", "allreduce:0", 1);
    setenv("TEST_UCC_TL_UCP_TUNE", "allreduce:1k-inf:0", 1);
    open_world();
    ucc_coll_args_t args = sum_in_place(values, 1024);
    EXPECT(ucc_collective_init(&args, &request, world) == UCC_ERR_NOT_SUPPORTED);
    OK(run(sum_in_place(values, 1), world));
}

static _Thread_local long allocations;
extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }
void *realloc(void *old, size_t bytes) { return allocations++, __libc_realloc(old, bytes); }

/* Queues grow the first time that a rank runs ahead, so only most stretches of calls must allocate nothing. */
CASE(repeated_calls_allocate_nothing) {
    int value = 0, clean = 0;
    open_world();
    EXPECT(allocations > 0);
    for (int stretch = 0; stretch < 20; stretch++) {
        allocations = 0;
        for (int i = 0; i < 20; i++) OK(run(sum_in_place(&value, 1), world));
        clean += allocations == 0;
    }
    EXPECT(clean >= 12);
}
