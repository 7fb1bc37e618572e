/* The time to make a communicator, use it for some allreduces and free it, with the preload and bypassing it.
 * The two take turns in one process. Prints the constructor, the calls, and both times in microseconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { TURNS = 101, BURST = 20 };
#define CALLS(X) X(Comm_dup) X(Comm_split) X(Allreduce) X(Comm_free)
#define FIELD(name) typeof(MPI_##name) *name;
typedef struct { CALLS(FIELD) } calls;

static double burst(const calls *mpi, int splits, int allreduces) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime(), in = 1, out;
    for (int made = 0; made < BURST; made++) {
        MPI_Comm comm;
        if (splits) mpi->Comm_split(MPI_COMM_WORLD, 0, 0, &comm);
        else mpi->Comm_dup(MPI_COMM_WORLD, &comm);
        for (int call = 0; call < allreduces; call++) mpi->Allreduce(&in, &out, 1, MPI_DOUBLE, MPI_SUM, comm);
        mpi->Comm_free(&comm);
    }
    return (MPI_Wtime() - start) / BURST * 1e6;
}

static int ascending(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    Dl_info info;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Wtick"), &info);
    void *libraries[2] = {dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD), RTLD_DEFAULT};
    calls sides[2];
#define FIND(name) sides[side].name = dlsym(libraries[side], "MPI_" #name);
    for (int side = 0; side < 2; side++) { CALLS(FIND) }
    if (sides[0].Allreduce == sides[1].Allreduce) return fputs("nothing is preloaded\n", stderr), 1;

    static const int ALLREDUCES[] = {0, 1, 10, 257, 1000};
    for (int cell = 0; cell < 10; cell++) {
        double times[2][TURNS];
        for (int turn = 0; turn < 2 * TURNS; turn++)
            times[turn % 2][turn / 2] = burst(&sides[turn % 2], cell / 5, ALLREDUCES[cell % 5]);
        for (int side = 0; side < 2; side++) qsort(times[side], TURNS, sizeof(double), ascending);
        if (rank == 0)
            printf("%s %d %.3f %.3f\n", cell / 5 ? "split" : "dup", ALLREDUCES[cell % 5], times[0][TURNS / 2], times[1][TURNS / 2]);
    }
    MPI_Finalize();
}
