/* What a library with the UCC C API costs beyond its collectives.
 *
 *   mpirun -n N startup LIBUCC
 *
 * Prints, for the slowest or largest rank: milliseconds to create a context and to create a team; KiB of
 * memory that both added, once a barrier has run; nanoseconds of an idle progress call; KiB of shared
 * memory after the barrier and after an alltoall of 64 KiB blocks; and nanoseconds of an 8-byte allreduce
 * in a loop. Shared pages count for each rank by its share of them. */
#include "client.h"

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

int main(int argc, char **argv) {
    enum { BLOCK = 64 << 10, IDLE_CALLS = 100000 };
    load(argc, argv);
    char *input = memset(malloc(BLOCK * size), 0, BLOCK * size), *output = memset(malloc(BLOCK * size), 1, BLOCK * size);
    /* MPI connects its own peers now, so that this is not charged to the library. */
    MPI_Alltoall(input, 1, MPI_BYTE, output, 1, MPI_BYTE, MPI_COMM_WORLD);
    for (int bytes = 4; bytes <= 4096; bytes *= 4) {
        void *request;
        for (oob_start(input, output, bytes, NULL, &request); oob_test(request);) {}
        oob_free(request);
    }
    double figures[7], own = kib("Pss_Anon:"), shared = kib("Pss_Shmem:"), began = start();

    create_context();
    figures[0] = (MPI_Wtime() - began) * 1e3;

    __auto_type progress = UCC(context_progress);
    began = start();
    create_team();
    figures[1] = (MPI_Wtime() - began) * 1e3;

    repeat((ucc_coll_args_t){.coll_type = UCC_COLL_TYPE_BARRIER}, 1, 1);
    figures[4] = kib("Pss_Shmem:") - shared;
    figures[2] = kib("Pss_Anon:") - own + figures[4];
    began = start();
    for (int call = 0; call < IDLE_CALLS; call++) progress(context);
    figures[3] = (MPI_Wtime() - began) * 1e9 / IDLE_CALLS;

    ucc_coll_args_t args = on_floats(UCC_COLL_TYPE_ALLTOALL, input, BLOCK * size / 4, output, BLOCK * size / 4);
    repeat(args, 3, 1);
    figures[5] = kib("Pss_Shmem:") - shared;

    int calls = size > 2 ? 100 : 1000000;
    args.coll_type = UCC_COLL_TYPE_ALLREDUCE, args.src.info.count = args.dst.info.count = 2;
    began = start();
    repeat(args, calls, size > 2);
    figures[6] = (MPI_Wtime() - began) * 1e9 / calls;

    MPI_Allreduce(MPI_IN_PLACE, figures, 7, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < 7; i++) printf("%.2f%c", figures[i], i == 6 ? '\n' : ' ');
    return finish();
}
