/* The ways to make contexts and teams, their attributes, mapped memory and execution engines. */
#include "harness.h"

/* Checks that the team consists of these world ranks, in this order, and destroys it. */
static void expect_members(ucc_team_h team, int n, int first, int stride) {
    int members[MAX_RANKS];
    ucc_team_attr_t attr = {.mask = UCC_TEAM_ATTR_FIELD_SIZE | UCC_TEAM_ATTR_FIELD_EP};
    OK(ucc_team_get_attr(team, &attr));
    EXPECT((int)attr.size == n && first + (int)attr.ep * stride == rank);
    EXPECT(*(uint32_t *)((char *)team + 360) == attr.size); /* where UCC's own tests look */
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_ALLGATHER);
    args.src.info = ints(&rank, 1), args.dst.info = ints(members, n);
    OK(run(args, team));
    for (int i = 0; i < n; i++) EXPECT(members[i] == first + i * stride);
    OK(ucc_team_destroy(team));
}

static ucc_team_params_t mapped(ucc_ep_map_t map) {
    return (ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_ID, .ep_map = map, .id = rank};
}

static uint64_t backwards(uint64_t ep, void *last) { return *(int *)last - ep; }

CASE(every_kind_of_ep_map) {
    int last = size - 1, half = (size + 1 - rank % 2) / 2;
    uint32_t narrow[MAX_RANKS];
    uint64_t wide[MAX_RANKS];
    for (int i = 0; i < size; i++) narrow[i] = wide[i] = last - i;
    open_context(UCC_THREAD_FUNNELED, true);
    uint64_t by_list = UCC_TEAM_PARAM_FIELD_EP_LIST | UCC_TEAM_PARAM_FIELD_TEAM_SIZE;
    expect_members(open_team((ucc_team_params_t){.mask = by_list, .ep_list = wide, .team_size = size}), size, last, -1);
    for (int again = 0; again < 3; again++) {
        expect_members(open_team(mapped((ucc_ep_map_t){.type = UCC_EP_MAP_FULL, .ep_num = size})), size, 0, 1);
        expect_members(open_team(mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, half, .strided = {rank % 2, 2}})), half, rank % 2, 2);
        expect_members(open_team(mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, size, .strided = {last, -1}})), size, last, -1);
        expect_members(open_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, size, .array = {narrow, 4}})), size, last, -1);
        expect_members(open_team(mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, size, .array = {wide, 8}})), size, last, -1);
        expect_members(open_team(mapped((ucc_ep_map_t){UCC_EP_MAP_CB, size, .cb = {backwards, &last}})), size, last, -1);
    }
}

CASE(bad_teams_are_refused) {
    ucc_team_h team;
    open_context(UCC_THREAD_SINGLE, true);
    ucc_team_params_t bad[] = {
        {.mask = 0},
        mapped((ucc_ep_map_t){.type = UCC_EP_MAP_FULL, .ep_num = UINT64_MAX}),
        mapped((ucc_ep_map_t){.type = 9, .ep_num = size}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {rank, size}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 2, .strided = {rank, 0}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_STRIDED, 1, .strided = {(rank + 1) % size, 1}}),
        mapped((ucc_ep_map_t){UCC_EP_MAP_ARRAY, size, .array = {NULL, 4}}),
        {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob(1, size, size)},
    };
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
        snprintf(doing, sizeof doing, "for parameters %zu", i);
        EXPECT(ucc_team_create_post(&context, 1, &bad[i], &team) == UCC_ERR_INVALID_PARAM);
    }
}

static void check_teams_over_their_own_oob(bool context_has_oob) {
    int half = (size + 1 - rank % 2) / 2;
    open_context(UCC_THREAD_SINGLE, context_has_oob);
    ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob(1 + rank % 2, half, rank / 2)};
    expect_members(open_team(params), half, rank % 2, 2);
    params.oob = oob(3, size, size - 1 - rank);
    expect_members(open_team(params), size, size - 1, -1);
    plain_barrier();
}

CASE(teams_over_their_own_oob) { check_teams_over_their_own_oob(true); }
CASE(teams_of_a_context_without_an_oob) { check_teams_over_their_own_oob(false); }

CASE(teams_of_the_same_ranks_may_become_ready_in_any_order) {
    ucc_team_h teams[2];
    open_context(UCC_THREAD_SINGLE, true);
    for (int i = 0; i < 2; i++) {
        ucc_team_params_t params = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob(1 + i, size, rank)};
        OK(ucc_team_create_post(&context, 1, &params, &teams[i]));
    }
    for (int round = 0; round < 10; round++) {
        plain_barrier();
        for (int i = 0; i < 2; i++) EXPECT(ucc_team_create_test(teams[(i + rank) % 2]) >= 0);
    }
    for (int i = 0; i < 2; i++) {
        int value = i;
        ucc_coll_args_t args = sum_in_place(&value, 1);
        add_flags(&args, UCC_COLL_ARGS_FLAG_TIMEOUT), args.timeout = 20;
        OK(await_team(teams[i]));
        OK(run(args, teams[i]));
        EXPECT(value == i * size);
        OK(ucc_team_destroy(teams[i]));
    }
}

CASE(teams_from_a_parent) {
    open_world();
    for (int parity = 0; parity < 2; parity++) {
        int n = (size + 1 - parity) / 2, included = rank % 2 == parity;
        ucc_team_h team;
        OK(ucc_team_create_from_parent(n - 1 - rank / 2, included, world, &team));
        OK(await_team(team));
        if (included) {
            expect_members(team, n, parity + 2 * (n - 1), -2);
        } else {
            EXPECT(run(args_for(UCC_COLL_TYPE_BARRIER), team) == UCC_ERR_INVALID_PARAM);
            OK(ucc_team_destroy(team));
        }
    }
}

CASE(a_team_outlives_its_context_only_to_give_errors) {
    open_world();
    ucc_context_h closing = context;
    context = NULL;
    OK(ucc_context_destroy(closing));
    EXPECT(run(args_for(UCC_COLL_TYPE_BARRIER), world) < 0);
}

CASE(a_request_outlives_its_team) {
    int value = 1;
    open_world();
    ucc_coll_req_h request = start(sum_in_place(&value, 1), world);
    OK(ucc_team_destroy(world));
    world = NULL;
    OK(finish(request));
    EXPECT(value == size);
}

CASE(attributes) {
    ucc_lib_attr_t lib_attr = {.mask = ~0ul};
    ucc_context_attr_t context_attr = {.mask = ~0ul};
    ucc_team_attr_t team_attr = {.mask = ~0ul};
    open_context(UCC_THREAD_MULTIPLE, true);
    open_world();
    OK(ucc_lib_get_attr(lib, &lib_attr));
    EXPECT(lib_attr.thread_mode == UCC_THREAD_MULTIPLE && lib_attr.coll_types == 0xffff);
    OK(ucc_context_get_attr(context, &context_attr));
    EXPECT(context_attr.ctx_addr && context_attr.ctx_addr_len > 0 && context_attr.global_work_buffer_size > 0);
    OK(ucc_team_get_attr(world, &team_attr));
    EXPECT((int)team_attr.size == size && (int)team_attr.ep == rank && (int)team_attr.eps[size - 1] == size - 1);
}

CASE(mapped_memory) {
    int values[MAX_RANKS];
    ucc_mem_map_t segment = {values, sizeof values};
    ucc_mem_map_params_t params = {&segment, 1};
    ucc_mem_map_mem_h exported, imported;
    size_t bytes;
    open_world();
    OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT, &params, &bytes, &exported));
    imported = memcpy(malloc(bytes), exported, bytes);
    OK(ucc_mem_map(context, UCC_MEM_MAP_MODE_IMPORT, &params, &bytes, &imported));

    for (int p = 0; p < size; p++) values[p] = 10 * rank + p;
    ucc_coll_args_t args = sum_in_place(values, size);
    args.coll_type = UCC_COLL_TYPE_ALLTOALL, args.dst_memh.local_memh = exported;
    args.mask |= UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH, args.flags |= UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS;
    OK(run(args, world));
    for (int p = 0; p < size; p++) EXPECT(values[p] == 10 * p + rank);

    OK(ucc_mem_unmap(&imported));
    free(imported);
    OK(ucc_mem_unmap(&exported));
    EXPECT(!exported && ucc_mem_unmap(&exported) == UCC_ERR_INVALID_PARAM);
    EXPECT(ucc_mem_map(context, UCC_MEM_MAP_MODE_EXPORT_OFFLOAD, &params, &bytes, &exported) == UCC_ERR_NOT_SUPPORTED);
}

CASE(execution_engines) {
    int value = 0;
    ucc_ee_h engine;
    ucc_ev_t trigger = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE}, *posted;
    open_world();
    EXPECT(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_CUDA_STREAM}, &engine) == UCC_ERR_NOT_SUPPORTED);
    OK(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_CPU_THREAD}, &engine));
    ucc_coll_args_t args = sum_in_place(&value, 1);
    OK(ucc_collective_init(&args, &trigger.req, world));
    OK(ucc_collective_triggered_post(engine, &trigger));
    EXPECT(ucc_ee_get_event(engine, &posted) == UCC_ERR_NOT_FOUND);
    value = 2;
    OK(ucc_ee_set_event(engine, &trigger));
    OK(ucc_ee_get_event(engine, &posted));
    EXPECT(posted->ev_type == UCC_EVENT_COLLECTIVE_POST && posted->req == trigger.req);
    OK(ucc_ee_ack_event(engine, posted));
    OK(finish(trigger.req));
    EXPECT(value == 2 * size);

    ucc_ev_t event;
    OK(ucc_collective_init(&args, &trigger.req, world));
    OK(ucc_ee_set_event(engine, &trigger));
    OK(ucc_collective_triggered_post(engine, &trigger));
    OK(ucc_ee_wait(engine, &event));
    OK(finish(event.req));
    EXPECT(value == 2 * size * size);
    OK(ucc_ee_destroy(engine));
}
