/* Thousands of non-blocking collectives are outstanding on rank 0 before the other ranks start theirs. */
#include "expect.h"

enum { CALLS = 16000, LENGTH = 16 };

static int rank;
static float values[CALLS][LENGTH];
static MPI_Request requests[CALLS];

int main(int argc, char **argv) {
    int size, token = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();

    if (rank != 0) MPI_Recv(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int call = 0; call < CALLS; call++) {
        for (int i = 0; i < LENGTH; i++) values[call][i] = call + i;
        MPI_Iallreduce(MPI_IN_PLACE, values[call], LENGTH, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &requests[call]);
    }
    for (int other = 1; rank == 0 && other < size; other++) MPI_Send(&token, 1, MPI_INT, other, 0, MPI_COMM_WORLD);
    MPI_Waitall(CALLS, requests, MPI_STATUSES_IGNORE);

    for (int call = 0; call < CALLS; call++)
        for (int i = 0; i < LENGTH; i++) EXPECT(values[call][i] == (call + i) * size);
    if (rank == 0) printf("%d calls in %.3f s\n", CALLS, MPI_Wtime() - start);
    MPI_Finalize();
    return 0;
}
