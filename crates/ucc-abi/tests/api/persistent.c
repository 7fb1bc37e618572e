/* Persistent requests, which match by the order of their init. */
#include "harness.h"

#include <malloc.h>

static ucc_coll_req_h persistent(ucc_coll_args_t args) {
    ucc_coll_req_h request;
    add_flags(&args, UCC_COLL_ARGS_FLAG_PERSISTENT);
    OK(ucc_collective_init(&args, &request, world));
    return request;
}

static ucc_coll_args_t barrier_within(double seconds) {
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_BARRIER);
    add_flags(&args, UCC_COLL_ARGS_FLAG_TIMEOUT), args.timeout = seconds;
    return args;
}

/* Returns the status of the post if that fails, else of the collective. */
static ucc_status_t rerun(ucc_coll_req_h request) {
    ucc_status_t status = ucc_collective_post(request);
    return status == UCC_OK ? await(request) : status;
}

CASE(persistent_requests_run_again) {
    int value;
    open_world();
    ucc_coll_req_h request = persistent(sum_in_place(&value, 1));
    for (int i = 0; i < 100; i++) {
        value = i;
        OK(rerun(request));
        EXPECT(value == i * size);
        if (i % 3 == 0) OK(run(args_for(UCC_COLL_TYPE_BARRIER), world));
    }
    OK(ucc_collective_finalize(request));
}

/* All three calls look alike, so a wrong pairing shows only in the sums. */
CASE(persistent_requests_start_in_any_order_among_other_calls) {
    int values[3] = {0}, total = size * (size + 1) / 2;
    open_world();
    /* This leaves a spare request, which init would fill in by its fast path. */
    OK(run(sum_in_place(values, 1), world));
    ucc_coll_req_h requests[3] = {persistent(sum_in_place(&values[0], 1))};
    requests[1] = persistent(sum_in_place(&values[1], 1));
    for (int round = 0; round < 6; round++) {
        values[0] = rank + 1, values[1] = 100 * (rank + 1), values[2] = 10000 * (rank + 1);
        for (int i = 0; i < 3; i++) {
            int turn = (round + (rank % 2 ? 4 - i : i)) % 3;
            if (turn == 2) requests[2] = start(sum_in_place(&values[2], 1), world);
            else OK(ucc_collective_post(requests[turn]));
        }
        OK(await(requests[0])), OK(await(requests[1])), OK(finish(requests[2]));
        EXPECT(values[0] == total && values[1] == 100 * total && values[2] == 10000 * total);
    }
    for (int i = 0; i < 2; i++) OK(ucc_collective_finalize(requests[i]));
}

static size_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

CASE(many_persistent_requests_take_bounded_memory) {
    enum { LIVE = 2500, ROUNDS = 20, AT_ONCE = 50, BYTES_EACH = 8192 };
    static ucc_coll_req_h requests[LIVE];
    static int values[LIVE];
    int flat_rounds = 0;
    open_world();
    size_t empty = heap_bytes(), peak = empty;
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < LIVE; i++) values[i] = i, requests[i] = persistent(sum_in_place(&values[i], 1));
        for (int first = 0; round == 0 && first < LIVE; first += AT_ONCE) {
            for (int i = 0; i < AT_ONCE; i++) OK(ucc_collective_post(requests[first + (i + 7 * rank) % AT_ONCE]));
            for (int i = first; i < first + AT_ONCE; i++) OK(await(requests[i])), EXPECT(values[i] == i * size);
        }
        EXPECT(heap_bytes() - empty < LIVE * BYTES_EACH);
        for (int i = 0; i < LIVE; i++) OK(ucc_collective_finalize(requests[rank % 2 ? LIVE - 1 - i : i]));
        flat_rounds += heap_bytes() < peak + LIVE * 16;
        if (heap_bytes() > peak) peak = heap_bytes();
    }
    /* Bounded tables grow in a few rounds. A leak of one block for each request would raise the peak in all. */
    EXPECT(flat_rounds >= ROUNDS / 2);
}

CASE(a_failure_of_the_team_reaches_its_persistent_requests) {
    open_world();
    plain_barrier();
    ucc_coll_req_h request = persistent(args_for(UCC_COLL_TYPE_BARRIER));
    if (rank == 0) EXPECT(run(barrier_within(0.05), world) == UCC_ERR_TIMED_OUT);
    else EXPECT(rerun(request) < 0);
    plain_barrier();
    EXPECT(rerun(request) < 0);
    OK(ucc_collective_finalize(request));
}

CASE(a_failure_of_the_team_reaches_requests_that_come_later) {
    open_world();
    plain_barrier();
    if (rank == 0) EXPECT(run(barrier_within(0.05), world) == UCC_ERR_TIMED_OUT);
    /* A tagged call is not affected by the failure. Once it completes, rank 0's revocation has arrived too. */
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_BARRIER);
    args.mask = UCC_COLL_ARGS_FIELD_TAG, args.tag = 1;
    OK(run(args, world));
    if (rank == 1) {
        ucc_coll_req_h request = persistent(args_for(UCC_COLL_TYPE_BARRIER));
        EXPECT(rerun(request) < 0);
        OK(ucc_collective_finalize(request));
    }
    plain_barrier();
}

CASE(a_failure_of_a_persistent_request_reaches_its_team) {
    open_world();
    plain_barrier();
    ucc_coll_req_h request = persistent(barrier_within(0.05));
    if (rank == 0) EXPECT(rerun(request) == UCC_ERR_TIMED_OUT);
    else EXPECT(run(args_for(UCC_COLL_TYPE_BARRIER), world) < 0);
    plain_barrier();
    OK(ucc_collective_finalize(request));
}

CASE(a_persistent_request_refused_on_one_rank_does_not_pair_with_the_next) {
    int value = 1;
    open_world();
    ucc_coll_args_t args = sum_in_place(rank == 0 ? NULL : &value, 1);
    add_flags(&args, UCC_COLL_ARGS_FLAG_PERSISTENT);
    ucc_coll_req_h refused;
    EXPECT(ucc_collective_init(&args, &refused, world) == (rank == 0 ? UCC_ERR_INVALID_PARAM : UCC_OK));
    ucc_coll_req_h next = persistent(sum_in_place(&value, 1));
    EXPECT(rerun(rank == 0 ? next : refused) < 0);
    plain_barrier();
    /* No request of rank 0 was left to report the mismatch itself, so destroying the context may. */
    ucc_context_h closing = context;
    context = NULL;
    ucc_status_t status = ucc_context_destroy(closing);
    EXPECT(status == UCC_OK || (rank == 0 && status == UCC_ERR_INVALID_PARAM));
}
