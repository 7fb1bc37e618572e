/* Checks an allreduce, a bcast and an alltoall, below and above the rendezvous threshold. */
#include "../../crates/ucc-abi/tests/mpi/expect.h"

enum { LONGEST = 30011, MOST_RANKS = 4 };

static int sent[LONGEST * MOST_RANKS], received[LONGEST * MOST_RANKS];

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EXPECT(size <= MOST_RANKS);
    for (int count = 3; count <= LONGEST; count += LONGEST - 3) {
        for (int i = 0; i < count * size; i++) sent[i] = i + rank;
        MPI_Allreduce(sent, received, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++) EXPECT(received[i] == i * size + size * (size - 1) / 2);
        MPI_Alltoall(sent, count, MPI_INT, received, count, MPI_INT, MPI_COMM_WORLD);
        for (int i = 0; i < count * size; i++) EXPECT(received[i] == rank * count + i % count + i / count);
        MPI_Bcast(sent, count, MPI_INT, 1, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++) EXPECT(sent[i] == i + 1);
    }
    return MPI_Finalize();
}
