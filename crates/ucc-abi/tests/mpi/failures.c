/* failures killed|mismatch|mismatch_nonblocking|datatypes|last_datatypes: goes wrong in that way. No rank may get past it. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, values[2] = {1, 1};
    MPI_Request request;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(MPI_IN_PLACE, values, 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);

    int count = rank == 1 ? 1 : 2;
    if (rank == 1 && !strcmp(argv[1], "killed")) raise(SIGKILL);
    if (strstr(argv[1], "datatypes")) {
        /* Legal, but Open MPI passes the call to the library on all ranks except the root. */
        MPI_Datatype pair;
        MPI_Type_contiguous(2, MPI_INT, &pair);
        MPI_Type_commit(&pair);
        MPI_Bcast(values, rank == 0 ? 1 : 2, rank == 0 ? pair : MPI_INT, 0, MPI_COMM_WORLD);
        if (rank == 0 && !strcmp(argv[1], "last_datatypes")) return MPI_Finalize();
        MPI_Barrier(MPI_COMM_WORLD);
    } else if (!strcmp(argv[1], "mismatch_nonblocking")) {
        MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    fprintf(stderr, "rank %d went on\n", rank);
    MPI_Finalize();
    return 0;
}
