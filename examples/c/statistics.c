/* Four processes work out the mean and the histogram of numbers that they hold between them.
 *
 *   cc statistics.c $(pkg-config --cflags --libs ucc) -o statistics && ./statistics
 *
 * It uses only the UCC API, so it runs on allhands and on UCC with the same output. A real job
 * would start its ranks with a launcher and take the out-of-band allgather from MPI or from a
 * key-value store; this one forks, and its ranks meet in a shared mapping. */
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucc/api/ucc.h>
#include <unistd.h>

enum { RANKS = 4, BINS = 2 * RANKS, MAX_ADDRESS = 1 << 16 };

#define CHECK(call) check(call, #call)

static int rank;

static void check(ucc_status_t status, const char *call) {
    if (status >= 0) return;
    fprintf(stderr, "rank %d: %s: %s\n", rank, call, ucc_status_string(status));
    exit(1);
}

/* ---- The out-of-band allgather. Rounds take turns on two boards, so none overwrites the last. */

static struct { atomic_int arrivals; char boards[2][RANKS * MAX_ADDRESS]; } *meeting;
static struct { int number; void *all; size_t bytes; } current;

static ucc_status_t oob_start(void *mine, void *all, size_t bytes, void *info, void **request) {
    (void)info;
    if (bytes > MAX_ADDRESS) return UCC_ERR_NO_MEMORY;
    current.number++, current.all = all, current.bytes = bytes;
    memcpy(meeting->boards[current.number % 2] + rank * bytes, mine, bytes);
    meeting->arrivals++;
    *request = &current;
    return UCC_OK;
}

static ucc_status_t oob_test(void *request) {
    (void)request;
    if (meeting->arrivals < current.number * RANKS) return sched_yield(), UCC_INPROGRESS;
    memcpy(current.all, meeting->boards[current.number % 2], RANKS * current.bytes);
    return UCC_OK;
}

static ucc_status_t oob_free(void *request) {
    (void)request;
    return UCC_OK;
}

/* ---- The library, a context and a team. */

static ucc_lib_h lib;
static ucc_context_h context;
static ucc_team_h team;

static void join(void) {
    ucc_oob_coll_t oob = {oob_start, oob_test, oob_free, NULL, RANKS, rank};
    ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
    ucc_context_params_t context_params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
    ucc_team_params_t team_params = {
        .mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE,
        .oob = oob, .ep = rank, .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG};
    ucc_lib_config_h lib_config;
    ucc_context_config_h context_config;
    ucc_status_t status;

    CHECK(ucc_lib_config_read(NULL, NULL, &lib_config));
    CHECK(ucc_init(&lib_params, lib_config, &lib));
    ucc_lib_config_release(lib_config);
    CHECK(ucc_context_config_read(lib, NULL, &context_config));
    CHECK(ucc_context_create(lib, &context_params, context_config, &context));
    ucc_context_config_release(context_config);
    CHECK(ucc_team_create_post(&context, 1, &team_params, &team));
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) CHECK(ucc_context_progress(context));
    CHECK(status);
}

static void leave(void) {
    while (ucc_team_destroy(team) == UCC_INPROGRESS) {}
    CHECK(ucc_context_destroy(context));
    CHECK(ucc_finalize(lib));
}

static ucc_coll_req_h start(ucc_coll_args_t args) {
    ucc_coll_req_h request;
    CHECK(ucc_collective_init(&args, &request, team));
    CHECK(ucc_collective_post(request));
    return request;
}

static void finish(ucc_coll_req_h request) {
    while (ucc_collective_test(request) == UCC_INPROGRESS) {
        CHECK(ucc_context_progress(context));
        sched_yield(); /* there may be more ranks than cores */
    }
    CHECK(ucc_collective_test(request));
    CHECK(ucc_collective_finalize(request));
}

static ucc_coll_buffer_info_t int64s(int64_t *values, size_t count) {
    return (ucc_coll_buffer_info_t){values, count, UCC_DT_INT64, UCC_MEMORY_TYPE_HOST};
}

/* ---- The work. */

static void compute(void) {
    int64_t count = rank == 0 ? 100000 : 0;
    finish(start((ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BCAST, .src.info = int64s(&count, 1), .root = 0}));

    int64_t sum = 0, total, bins[BINS] = {0}, my_bins[BINS / RANKS], all_bins[BINS];
    for (int64_t i = rank; i < count; i += RANKS) {
        sum += i * i % 997;
        bins[i * i % 997 * BINS / 997]++;
    }

    /* Two collectives at once. The second leaves each rank the totals of its own bins. */
    ucc_coll_req_h summing = start((ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_ALLREDUCE, .op = UCC_OP_SUM,
        .src.info = int64s(&sum, 1), .dst.info = int64s(&total, 1)});
    finish(start((ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER, .op = UCC_OP_SUM,
        .src.info = int64s(bins, BINS), .dst.info = int64s(my_bins, BINS / RANKS)}));
    finish(summing);
    finish(start((ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_GATHER, .root = 0,
        .src.info = int64s(my_bins, BINS / RANKS), .dst.info = int64s(all_bins, BINS)}));
    if (rank != 0) return;

    printf("the mean of %lld squares modulo 997 is %.5f\n", (long long)count, (double)total / count);
    for (int bin = 0; bin < BINS; bin++) printf("bin %d holds %lld\n", bin, (long long)all_bins[bin]);
}

int main(void) {
    meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (meeting == MAP_FAILED) return perror("mmap"), 1;
    for (rank = 0; rank < RANKS; rank++) {
        pid_t child = fork();
        if (child < 0) return perror("fork"), 1;
        if (child > 0) continue;
        alarm(60); /* this simple allgather would wait for ever for a rank that failed to start */
        join();
        compute();
        leave();
        return 0;
    }
    int failed = 0;
    for (int status; wait(&status) > 0;) failed |= status != 0;
    return failed;
}
