/* CUDA memory and stream execution engines. scripts/interop puts the stand-in driver where the loader finds it. */
#include "harness.h"

#include "../../../cuda/tests/application.h"

static void check_sum_of(int *values, ucc_memory_type_t type) {
    ucc_coll_args_t args = sum_in_place(values, 1);
    args.dst.info.mem_type = type;
    OK(run(args, world));
}

CASE(cuda_memory_is_served_if_the_driver_is_loaded_after_the_context_was_made) {
    int host = 1;
    open_world();
    check_sum_of(&host, UCC_MEMORY_TYPE_UNKNOWN);
    cuda_start();
    int *device = cuda_ints(&host, 1), *managed = (int *)cuda_get("cuMemAllocManaged", sizeof(int), 1);
    check_sum_of(device, UCC_MEMORY_TYPE_UNKNOWN);
    check_sum_of(device, UCC_MEMORY_TYPE_CUDA);
    *managed = 2;
    check_sum_of(managed, UCC_MEMORY_TYPE_CUDA_MANAGED);
    EXPECT(cuda_read(device) == size * size * size && *managed == 2 * size);
}

CASE(cuda_loaded_before_the_context_leaves_host_memory_served) {
    int values[2] = {1, 1};
    if (rank == 0) cuda_status("cuDeviceGetCount", (Word)&values[1], 0, 0, 0);
    open_world();
    check_sum_of(values, UCC_MEMORY_TYPE_UNKNOWN);
    EXPECT(values[0] == size);
    EXPECT(rank > 0 || cuda_status("cuDeviceGetCount", (Word)&values[1], 0, 0, 0) == 3 /* not initialised */);
    if (rank == 0) cuda_start();
    check_sum_of(values, UCC_MEMORY_TYPE_UNKNOWN);
    EXPECT(values[0] == size * size);
}

CASE(cuda_and_host_memory_mix_in_a_call_with_displacements) {
    int all[MAX_RANKS] = {0}, counts[MAX_RANKS], displacements[MAX_RANKS];
    open_world();
    cuda_start();
    for (int other = 0; other < size; other++) counts[other] = 1, displacements[other] = -other;
    int *output = rank % 2 ? all : cuda_ints(all, size), *input = rank % 2 ? cuda_ints(&rank, 1) : &rank;
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_ALLGATHERV);
    args.src.info = ints(input, 1);
    args.dst.info_v = (ucc_coll_buffer_info_v_t){
        output + size - 1, (ucc_count_t *)counts, (ucc_aint_t *)displacements, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
    *(rank % 2 ? &args.src.info.mem_type : &args.dst.info_v.mem_type) = UCC_MEMORY_TYPE_CUDA;
    OK(run(args, world));
    for (int other = 0; other < size; other++) EXPECT(cuda_read(output + size - 1 - other) == other);
}

/* Posts a sum on a new stream between two copies, and returns the request. The second copy fills `result`. */
static ucc_coll_req_h trigger_sum(ucc_coll_args_t args, Word stream, int *result) {
    ucc_ee_h engine;
    ucc_ev_t trigger = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE}, *posted;
    OK(ucc_ee_create(world, &(ucc_ee_params_t){UCC_EE_CUDA_STREAM, (void *)stream, sizeof stream}, &engine));
    args.dst.info.buffer = (void *)cuda_get("cuMemAlloc_v2", sizeof(int), 0);
    args.dst.info.mem_type = UCC_MEMORY_TYPE_CUDA;
    *result = 3;
    cuda_copy(args.dst.info.buffer, result, 1, stream);
    OK(ucc_collective_init(&args, &trigger.req, world));
    OK(ucc_collective_triggered_post(engine, &trigger));
    OK(ucc_ee_get_event(engine, &posted));
    EXPECT(posted->ev_type == UCC_EVENT_COLLECTIVE_POST && posted->req == trigger.req);
    OK(ucc_ee_ack_event(engine, posted));
    cuda_copy(result, args.dst.info.buffer, 1, stream);
    OK(ucc_ee_destroy(engine));
    return trigger.req;
}

CASE(cuda_stream_engines_order_a_collective_in_their_stream_and_never_leave_it_blocked) {
    open_world();
    cuda_start();
    Word stream = cuda_get("cuStreamCreateWithPriority", 1, 0);
    int *result = (int *)cuda_get("cuMemAllocHost_v2", sizeof(int), 0);
    ucc_coll_args_t args = sum_in_place(NULL, 1);
    /* The stream goes on without a call of ucc_context_progress. */
    ucc_coll_req_h request = trigger_sum(args, stream, result);
    cuda_call("cuStreamSynchronize", stream, 0, 0, 0);
    EXPECT(*result == 3 * size);
    OK(finish(request));

    plain_barrier();
    if (rank == 0 && size > 1) {
        add_flags(&args, UCC_COLL_ARGS_FLAG_TIMEOUT), args.timeout = 0.05;
        request = trigger_sum(args, stream, result);
        cuda_call("cuStreamSynchronize", stream, 0, 0, 0);
        EXPECT(*result == 3 && finish(request) == UCC_ERR_TIMED_OUT);
    }
    plain_barrier();
}
