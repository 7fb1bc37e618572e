/* Two ranks spawn two more. Open MPI must run the collectives across the jobs, and allhands those within one. */
#include "expect.h"

static int rank;

/* A non-blocking call ends only while Open MPI polls the library. The last rank is late, so that it must. */
static void check_and_free(MPI_Comm *comm) {
    int size, own, token, sum = 1;
    MPI_Request request;
    MPI_Comm_size(*comm, &size);
    MPI_Comm_rank(*comm, &own);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, *comm);
    if (own == size - 1) MPI_Recv(&token, 1, MPI_INT, 0, 0, *comm, MPI_STATUS_IGNORE);
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, *comm, &request);
    if (own == 0) MPI_Send(&size, 1, MPI_INT, size - 1, 0, *comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(sum == size * size);
    MPI_Comm_free(comm);
}

int main(int argc, char **argv) {
    MPI_Comm others, merged, comm;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&others);
    int is_child = others != MPI_COMM_NULL;
    if (!is_child) MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 2, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &others, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(others, is_child, &merged);
    MPI_Comm_rank(merged, &rank);

    /* Pairs whose ranks in their own jobs are 0 and 1, as if they were one job; then equal; then truly one job. */
    int colours[] = {rank == 0 || rank == 3, rank % 2, is_child};
    for (int i = 0; i < 3; i++) MPI_Comm_split(merged, colours[i], rank, &comm), check_and_free(&comm);
    check_and_free(&merged);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    check_and_free(&comm);
    MPI_Comm_disconnect(&others);
    printf("rank %d is done\n", rank);
    MPI_Finalize();
    return 0;
}
