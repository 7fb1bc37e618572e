/* What a library with the UCC C API costs beyond its collectives.
 *
 *   mpirun -n N startup LIBUCC
 *
 * Prints, for the slowest or largest rank: milliseconds to create a context and to create a team; KiB of
 * memory that both added, once a barrier has run; nanoseconds of an idle progress call; KiB of shared
 * memory after the barrier and after an alltoall of 64 KiB blocks; and nanoseconds of an 8-byte allreduce
 * in a loop. Shared pages count for each rank by its share of them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucc/api/ucc.h>

static void *library;
#define UCC(name) ((typeof(ucc_##name) *)dlsym(library, "ucc_" #name))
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

/* A line of this process's memory summary, once all ranks have come this far. */
static double kib(const char *name) {
    char line[256];
    double value = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, name, strlen(name))) value = atof(line + strlen(name));
    fclose(file);
    MPI_Barrier(MPI_COMM_WORLD);
    return value;
}

static double start(void) { MPI_Barrier(MPI_COMM_WORLD); return MPI_Wtime(); }

static void repeat(ucc_context_h context, ucc_team_h team, ucc_coll_args_t args, int times, int crowded) {
    __auto_type init = UCC(collective_init);
    __auto_type post = UCC(collective_post);
    __auto_type progress = UCC(context_progress);
    __auto_type finalize = UCC(collective_finalize);
    for (ucc_coll_req_h request; times--; finalize(request)) {
        OK(init(&args, &request, team));
        OK(post(request));
        while (ucc_collective_test(request) > 0)
            if (progress(context), crowded) sched_yield();
        OK(ucc_collective_test(request));
    }
}

int main(int argc, char **argv) {
    enum { BLOCK = 64 << 10, IDLE_CALLS = 100000 };
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc != 2 || !(library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND))) OK(-1);
    char *input = memset(malloc(BLOCK * size), 0, BLOCK * size), *output = memset(malloc(BLOCK * size), 1, BLOCK * size);
    /* MPI connects its own peers now, so that this is not charged to the library. */
    MPI_Alltoall(input, 1, MPI_BYTE, output, 1, MPI_BYTE, MPI_COMM_WORLD);
    ucc_oob_coll_t oob = {oob_start, oob_test, oob_free, NULL, size, rank};
    for (int bytes = 4; bytes <= 4096; bytes *= 4) {
        void *request;
        for (oob_start(input, output, bytes, NULL, &request); oob_test(request);) {}
        oob_free(request);
    }
    ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = UCC_THREAD_SINGLE};
    ucc_context_params_t context_params = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = oob};
    ucc_team_params_t team_params = {
        .mask = UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE,
        .oob = oob, .ep = rank, .ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG};
    ucc_lib_config_h lib_config;
    ucc_context_config_h context_config;
    ucc_lib_h lib;
    ucc_context_h context;
    ucc_team_h team;
    ucc_status_t status;
    double figures[7], own = kib("Pss_Anon:"), shared = kib("Pss_Shmem:"), began = start();

    OK(UCC(lib_config_read)(NULL, NULL, &lib_config));
    OK(UCC(init_version)(UCC_API_MAJOR, UCC_API_MINOR, &lib_params, lib_config, &lib));
    OK(UCC(context_config_read)(lib, NULL, &context_config));
    OK(UCC(context_create)(lib, &context_params, context_config, &context));
    figures[0] = (MPI_Wtime() - began) * 1e3;

    __auto_type progress = UCC(context_progress);
    began = start();
    OK(UCC(team_create_post)(&context, 1, &team_params, &team));
    while ((status = UCC(team_create_test)(team)) == UCC_INPROGRESS) progress(context);
    OK(status);
    figures[1] = (MPI_Wtime() - began) * 1e3;

    repeat(context, team, (ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER}, 1, 1);
    figures[4] = kib("Pss_Shmem:") - shared;
    figures[2] = kib("Pss_Anon:") - own + figures[4];
    began = start();
    for (int call = 0; call < IDLE_CALLS; call++) progress(context);
    figures[3] = (MPI_Wtime() - began) * 1e9 / IDLE_CALLS;

    ucc_coll_args_t args = {.coll_type = UCC_COLL_TYPE_ALLTOALL, .op = UCC_OP_SUM,
                            .src.info = {input, BLOCK * size / 4, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST},
                            .dst.info = {output, BLOCK * size / 4, UCC_DT_FLOAT32, UCC_MEMORY_TYPE_HOST}};
    repeat(context, team, args, 3, 1);
    figures[5] = kib("Pss_Shmem:") - shared;

    int calls = size > 2 ? 100 : 1000000;
    args.coll_type = UCC_COLL_TYPE_ALLREDUCE, args.src.info.count = args.dst.info.count = 2;
    began = start();
    repeat(context, team, args, calls, size > 2);
    figures[6] = (MPI_Wtime() - began) * 1e9 / calls;

    MPI_Allreduce(MPI_IN_PLACE, figures, 7, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < 7; i++) printf("%.2f%c", figures[i], i == 6 ? '\n' : ' ');
    while (UCC(team_destroy)(team) == UCC_INPROGRESS) {}
    OK(UCC(context_destroy)(context));
    OK(UCC(finalize)(lib));
    return MPI_Finalize();
}
