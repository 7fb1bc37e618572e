/* The precautions for an MPI library, with a client that calls as MPICH does. */
#include "harness.h"

#include "../mpich/client.h"

static void init_mpich(void) {
    EXPECT(context = PMPI_Init(oob(0, size, rank), &lib));
    EXPECT(world = mpich_create_team(0, size, rank, NULL));
}

static void check_sum(ucc_team_h team, int value) {
    int sum = value;
    EXPECT(mpich_collective(sum_in_place(&sum, 1), team) && sum == value * size);
}

/* Rank 0 has a datatype that MPICH cannot pack, so MPICH does not call the library there. */
static void expect_fallback(ucc_coll_args_t args) {
    EXPECT(rank == 0 || !mpich_collective(args, world));
    check_sum(world, 5);
}

static ucc_coll_args_t from_root(ucc_coll_type_t type, int *all, int count, int *mine) {
    ucc_coll_args_t args = args_for(type);
    args.root = 0, args.src.info = ints(all, count), args.dst.info = ints(mine, 1);
    return args;
}

CASE(mpich_keeps_the_calls_that_ucc_leaves_to_it) {
    int all[MAX_RANKS] = {0}, mine;
    setenv("UCC_TL_UCP_TUNE", "bcast:1k-inf:0", 1);
    /* This setting takes effect only if all ranks have it. */
    if (rank == 1) setenv("ALLHANDS_MPI_DATATYPES", "uniform", 1);
    init_mpich();
    ucc_coll_args_t args = from_root(UCC_COLL_TYPE_SCATTER, all, size, &mine);
    expect_fallback(args);
    add_flags(&args, UCC_COLL_ARGS_FLAG_PERSISTENT);
    expect_fallback(args);
    args = sum_in_place(all, size), args.coll_type = UCC_COLL_TYPE_ALLTOALL;
    expect_fallback(args);
    expect_fallback(from_root(UCC_COLL_TYPE_BCAST, all, 0, NULL));
    expect_fallback(from_root(UCC_COLL_TYPE_BCAST, (int[1024]){0}, 1024, NULL));

    args = sum_in_place(&mine, 1), mine = 1;
    add_flags(&args, UCC_COLL_ARGS_FLAG_PERSISTENT);
    EXPECT(mpich_collective(args, world) && mine == size);
}

CASE(mpich_with_uniform_datatypes_gets_scatter) {
    int all[MAX_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7}, mine = -1;
    setenv("ALLHANDS_MPI_DATATYPES", "uniform", 1);
    init_mpich();
    EXPECT(mpich_collective(from_root(UCC_COLL_TYPE_SCATTER, all, size, &mine), world) && mine == rank);
}

CASE(mpich_names_its_teams_by_their_id) {
    uint64_t everyone[MAX_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7};
    ucc_team_h teams[2];
    ucc_coll_req_h requests[2];
    int values[2] = {1, 100};
    init_mpich();
    for (int i = 0; i < 2; i++) EXPECT(teams[(i + rank) % 2] = mpich_create_team(16 << (i + rank) % 2, size, rank, everyone));
    for (int i = 0; i < 2; i++) requests[i] = start(sum_in_place(&values[i], 1), teams[i]);
    for (int i = 0; i < 2; i++) OK(finish(requests[i])), OK(ucc_team_destroy(teams[i]));
    EXPECT(values[0] == size && values[1] == 100 * size);
}

CASE(mpich_communicators_that_span_jobs_refuse_every_call) {
    init_mpich();
    for (int n = 2; n <= size + 1; n++) {
        uint64_t processes[MAX_RANKS + 1] = {PROCESS(0, rank)};
        for (int i = 1; i < n; i++) processes[i] = PROCESS(1, i - 1);
        ucc_team_h team = mpich_create_team(16, n, 0, processes);
        EXPECT(team && !mpich_collective(args_for(UCC_COLL_TYPE_BARRIER), team));
        OK(ucc_team_destroy(team));
    }
    check_sum(world, 3);
}

#ifdef __x86_64__
CASE(mpich_means_long_double_by_float128) {
    long double value = 1.5;
    init_mpich();
    ucc_coll_args_t args = sum_in_place((int *)&value, 1);
    args.dst.info.datatype = UCC_DT_FLOAT128;
    EXPECT(mpich_collective(args, world) && value == 1.5L * size);
}
#endif

/* scripts/interop runs these by name, and checks that the library ends the process with the cause. */

CASE(fatal_mismatch_under_mpich) {
    int values[2] = {0};
    init_mpich();
    mpich_collective(sum_in_place(values, rank == 1 ? 1 : 2), world);
    fprintf(stderr, "rank %d went on\n", rank);
}

CASE(fatal_configuration_under_mpich) {
    if (rank == 1) setenv("UCC_CONFIG_FILE", "/no/such/ucc.conf", 1);
    PMPI_Init(oob(0, size, rank), &lib);
    fprintf(stderr, "rank %d went on\n", rank), exit(1);
}
