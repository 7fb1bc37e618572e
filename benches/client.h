/* What the benchmarks of the UCC C API share. Each is an MPI program that loads the library named by its first
 * argument, and uses MPI as the out-of-band channel. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucc/api/ucc.h>

static void *library;
static int rank, size;
static ucc_lib_h lib;
static ucc_context_h context;
static ucc_team_h team;

#define UCC(name) ({ \
    static typeof(ucc_##name) *function; \
    function ? function : (function = dlsym(library, "ucc_" #name)); })
#define OK(call) do { if ((call) < 0) { fprintf(stderr, "%s failed\n", #call); MPI_Abort(MPI_COMM_WORLD, 1); } } while (0)

static ucc_status_t oob_start(void *own, void *all, size_t bytes, void *unused, void **request) {
    *request = malloc(sizeof(MPI_Request));
    MPI_Iallgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, MPI_COMM_WORLD, *request);
    return UCC_OK;
}
static ucc_status_t oob_test(void *request) {
    int done;
    MPI_Test(request, &done, MPI_STATUS_IGNORE);
    return done ? UCC_OK : UCC_INPROGRESS;
}
static ucc_status_t oob_free(void *request) { free(request); return UCC_OK; }
#define OOB {oob_start, oob_test, oob_free, NULL, size, rank}

static void load(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 2 || !(library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND))) OK(-1);
}

static void create_context(void) {
    ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
    ucc_context_params_t context_params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = OOB};
    ucc_lib_config_h lib_config;
    ucc_context_config_h context_config;
    OK(UCC(lib_config_read)(NULL, NULL, &lib_config));
    OK(UCC(init_version)(UCC_API_MAJOR, UCC_API_MINOR, &lib_params, lib_config, &lib));
    OK(UCC(context_config_read)(lib, NULL, &context_config));
    OK(UCC(context_create)(lib, &context_params, context_config, &context));
}

static void create_team(void) {
    ucc_team_params_t params = {
        .mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE,
        .oob = OOB, .ep = rank, .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG};
    ucc_status_t status;
    OK(UCC(team_create_post)(&context, 1, &params, &team));
    while ((status = UCC(team_create_test)(team)) == UCC_INPROGRESS) UCC(context_progress)(context);
    OK(status);
}

static int finish(void) {
    while (UCC(team_destroy)(team) == UCC_INPROGRESS) {}
    OK(UCC(context_destroy)(context));
    OK(UCC(finalize)(lib));
    return MPI_Finalize();
}

/* A collective on f32, with so many elements in its whole input and output. */
static ucc_coll_args_t on_floats(ucc_coll_type_t type, void *input, size_t inputs, void *output, size_t outputs) {
    return (ucc_coll_args_t){.coll_type = type, .op = UCC_OP_SUM,
                             .src.info = {input, inputs, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST},
                             .dst.info = {output, outputs, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST}};
}

static ucc_coll_req_h post(ucc_coll_args_t *args) {
    ucc_coll_req_h request;
    OK(UCC(collective_init)(args, &request, team));
    OK(UCC(collective_post)(request));
    return request;
}

static void complete(ucc_coll_req_h request, int oversubscribed) {
    while (ucc_collective_test(request) > 0) {
        UCC(context_progress)(context);
        if (oversubscribed) sched_yield();
    }
    OK(ucc_collective_test(request));
    UCC(collective_finalize)(request);
}

static void repeat(ucc_coll_args_t args, int times, int oversubscribed) {
    while (times--) complete(post(&args), oversubscribed);
}

/* The time once all ranks have arrived. */
static double start(void) { MPI_Barrier(MPI_COMM_WORLD); return MPI_Wtime(); }

/* The seconds since `began` on the slowest rank. */
static inline double since(double began) {
    double seconds = MPI_Wtime() - began;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static inline int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static inline double median(double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    return values[count / 2];
}

static inline char *zeros(size_t bytes) { return memset(aligned_alloc(4096, (bytes | 4095) + 1), 0, bytes); }
