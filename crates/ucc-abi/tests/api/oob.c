/* An out-of-band allgather that advances only while it is tested, as Open MPI's ring does. */
#include "harness.h"

#include <sys/resource.h>

enum { HOPS = 512 };

static ucc_oob_coll_t inner;
static long hops_left, allgathers, sleeps_at_start;

/* Yielding does not count as a voluntary switch, and neither does losing the core. */
static long sleeps(void) {
    struct rusage usage;
    EXPECT(!getrusage(RUSAGE_THREAD, &usage));
    return usage.ru_nvcsw;
}

static ucc_status_t ring_start(void *mine, void *all, size_t bytes, void *info, void **request) {
    hops_left = HOPS, allgathers++, sleeps_at_start = sleeps();
    return inner.allgather(mine, all, bytes, info, request);
}

static ucc_status_t ring_test(void *request) {
    if (hops_left == 0) return inner.req_test(request);
    /* A few come from locks that the library's own thread holds. */
    if (--hops_left == 0) EXPECT(sleeps() - sleeps_at_start < HOPS / 16);
    return UCC_INPROGRESS;
}

CASE(the_oob_is_tested_without_sleeping) {
    ucc_oob_coll_t ring = inner = oob(0, size, rank);
    ucc_context_h created;
    ucc_team_h team;
    ring.allgather = ring_start, ring.req_test = ring_test;
    OK(ucc_init(&(ucc_lib_params_t){0}, NULL, &lib));
    OK(ucc_context_create(lib, &(ucc_context_params_t){.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = ring}, NULL, &created));
    EXPECT(allgathers > 0), allgathers = 0;

    OK(ucc_team_create_post(&created, 1, &(ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = ring}, &team));
    while (ucc_team_create_test(team) == UCC_INPROGRESS) {}
    OK(ucc_team_create_test(team));
    EXPECT(allgathers > 0), allgathers = 0;

    OK(ucc_team_destroy(team));
    OK(ucc_context_destroy(created));
    EXPECT(allgathers > 0);
}
