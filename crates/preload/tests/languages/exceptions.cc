// An error handler may throw, both for the MPI's errors and for ours.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <cstdio>

static void throw_code(MPI_Comm *, int *code, ...) { throw *code; }

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm comm;
    MPI_Errhandler handler;
    int rank, caught = 0, in[2] = {}, out[2];
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_create_errhandler(throw_code, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    for (int count : (int[]){-1, rank ? 1 : 2}) {
        try {
            MPI_Allreduce(in, out, count, MPI_INT, MPI_SUM, comm);
        } catch (int) {
            caught++;
        }
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Comm_free(&comm);
    MPI_Errhandler_free(&handler);
    MPI_Finalize();
    std::printf("rank %d expects: barrier 1\n", rank);
    return caught != 2;
}
