/* CUDA memory, with the driver loaded after MPI_Init. Without the preload this needs an MPI that takes such memory. */
#include "harness.h"

#include "../../../cuda/tests/application.h"

void cuda(void) {
    int ranks[MOST_RANKS], ones[MOST_RANKS], zeros[MOST_RANKS] = {0};
    check_sum(MPI_COMM_WORLD);
    cuda_start();
    check_sum(MPI_COMM_WORLD);
    for (int at = 0; at < size; at++) ranks[at] = at, ones[at] = 1;
    int *own = cuda_ints(&rank, 1), *all = rank % 2 ? zeros : cuda_ints(zeros, size);
    SERVED(Allgatherv, own, 1, MPI_INT, all, ones, ranks, MPI_INT, MPI_COMM_WORLD);
    for (int at = 0; at < size; at++) CHECK(cuda_read(all + at) == at);
    SERVED(Allreduce, MPI_IN_PLACE, own, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(cuda_read(own) == size * (size - 1) / 2);

    /* Receive blocks that overlap go through a packed copy. */
    int nowhere[MOST_RANKS] = {0}, *target = cuda_ints(nowhere, 1);
    SERVED(Allgatherv, own, 1, MPI_INT, target, ones, nowhere, MPI_INT, MPI_COMM_WORLD);
    CHECK(cuda_read(target) == size * (size - 1) / 2);
}
