/* Times collectives of 64 MiB beside the MPI's own, as a share of what links of 1 Gbit/s allow. See `link`. */
#include "client.h"

enum { BYTES = 64 << 20, COUNT = BYTES / 4, REPEATS = 3 };
static const double BYTES_PER_SECOND = 1e9 / 8;

static void call_mpi(ucc_coll_args_t args) {
    void *input = args.src.info.buffer, *output = args.dst.info.buffer;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (args.coll_type) {
    case UCC_COLL_TYPE_ALLREDUCE: MPI_Allreduce(input, output, COUNT, MPI_FLOAT, MPI_SUM, all); break;
    case UCC_COLL_TYPE_ALLGATHER: MPI_Allgather(input, COUNT / size, MPI_FLOAT, output, COUNT / size, MPI_FLOAT, all); break;
    case UCC_COLL_TYPE_ALLTOALL: MPI_Alltoall(input, COUNT / size, MPI_FLOAT, output, COUNT / size, MPI_FLOAT, all); break;
    default: MPI_Bcast(input, COUNT, MPI_FLOAT, 0, all);
    }
}

int main(int argc, char **argv) {
    load(argc, argv);
    create_context();
    create_team();
    char *input = zeros(BYTES), *output = zeros(BYTES);
    double others = (size - 1.0) / size;
    /* Each with the share of the 64 MiB that has to cross the busiest link. */
    struct { const char *name; ucc_coll_args_t args; double traffic; } cases[] = {
        {"allreduce", on_floats(UCC_COLL_TYPE_ALLREDUCE, input, COUNT, output, COUNT), 2 * others},
        {"allgather", on_floats(UCC_COLL_TYPE_ALLGATHER, input, COUNT / size, output, COUNT), others},
        {"alltoall", on_floats(UCC_COLL_TYPE_ALLTOALL, input, COUNT, output, COUNT), others},
        {"bcast", on_floats(UCC_COLL_TYPE_BCAST, input, COUNT, NULL, 0), 1}};
    if (rank == 0) printf("%-10s %8s %17s %17s\n", "", "bound ms", "allhands ms", "MPI ms");
    for (int index = 0; index < sizeof cases / sizeof *cases; index++) {
        double times[2][REPEATS], bound = cases[index].traffic * BYTES / BYTES_PER_SECOND;
        for (int turn = 0; turn < 2 * REPEATS; turn++) {
            double began = start();
            turn % 2 ? call_mpi(cases[index].args) : repeat(cases[index].args, 1, 1);
            times[turn % 2][turn / 2] = since(began);
        }
        double ours = median(times[0], REPEATS), theirs = median(times[1], REPEATS);
        if (rank == 0)
            printf("%-10s %8.0f %10.0f (%3.0f%%) %10.0f (%3.0f%%)\n", cases[index].name, bound * 1e3, ours * 1e3,
                   100 * bound / ours, theirs * 1e3, 100 * bound / theirs);
    }
    return finish();
}
