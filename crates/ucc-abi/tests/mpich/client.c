#include "client.h"

#include <sched.h>
#include <stddef.h>

static ucc_context_h context;

ucc_context_h PMPI_Init(ucc_oob_coll_t world, ucc_lib_h *lib) {
    ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
    ucc_context_params_t params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = world};
    ucc_lib_config_h lib_config;
    ucc_context_config_h config;
    if (ucc_lib_config_read(NULL, NULL, &lib_config) || ucc_init(&lib_params, lib_config, lib) ||
        ucc_context_config_read(*lib, NULL, &config) || ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_PPN", "2") ||
        ucc_context_create(*lib, &params, config, &context)) return NULL;
    ucc_lib_config_release(lib_config);
    ucc_context_config_release(config);
    return context;
}

static uint64_t process_of(uint64_t rank, void *processes) { return ((uint64_t *)processes)[rank]; }

ucc_team_h mpich_create_team(int context_id, int size, int rank, const uint64_t *processes) {
    ucc_team_params_t params = {.ep = rank, .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG, .id = context_id};
    params.mask = UCC_TEAM_PARAM_FIELD_EP_MAP | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_ID;
    params.ep_map = (ucc_ep_map_t){processes ? UCC_EP_MAP_CB : UCC_EP_MAP_FULL, size, .cb = {process_of, (void *)processes}};
    ucc_team_h team;
    ucc_status_t status = ucc_team_create_post(&context, 1, &params, &team);
    if (status != UCC_OK) return NULL;
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) ucc_context_progress(context);
    return status == UCC_OK ? team : NULL;
}

bool mpich_collective(ucc_coll_args_t args, ucc_team_h team) {
    ucc_coll_req_h request;
    if (!(args.mask & UCC_COLL_ARGS_FIELD_FLAGS)) args.flags = 0;
    args.mask |= UCC_COLL_ARGS_FIELD_FLAGS, args.flags |= UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY;
    if (ucc_collective_init(&args, &request, team) != UCC_OK) return false;
    ucc_status_t status = ucc_collective_post(request);
    while (status >= 0 && (status = ucc_collective_test(request)) > 0) ucc_context_progress(context), sched_yield();
    ucc_collective_finalize(request);
    return status == UCC_OK;
}
