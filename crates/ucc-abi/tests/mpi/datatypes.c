/* datatypes scatters|alltoalls|bcasts|plain|in_place: Open MPI offers a call only on ranks that pass predefined datatypes. */
#include "expect.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 4, N = 4, LARGE = 1 << 15 };

static int rank, size;
static MPI_Datatype one_int;

/* The same data, but derived on one rank. */
static MPI_Datatype derived_on(int chosen) { return rank == chosen ? one_int : MPI_INT; }

static void check_sum(void) {
    int sum = 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    EXPECT(sum == size);
}

static void scatter_columns_and_then_rows(void) {
    int matrix[N * MAX_RANKS], column[N], row[N];
    MPI_Datatype strided, columns;
    MPI_Type_vector(N, 1, size, MPI_INT, &strided);
    MPI_Type_create_resized(strided, 0, sizeof(int), &columns);
    MPI_Type_commit(&columns);
    for (int i = 0; i < N * size; i++) matrix[i] = i;
    MPI_Scatter(matrix, 1, columns, column, N, MPI_INT, 0, MPI_COMM_WORLD);
    for (int i = 0; i < N; i++) EXPECT(column[i] == i * size + rank);
    for (int i = 0; i < N * size; i++) matrix[i] = 100 + i;
    MPI_Scatter(matrix, N, MPI_INT, row, N, MPI_INT, 0, MPI_COMM_WORLD);
    for (int i = 0; i < N; i++) EXPECT(row[i] == 100 + rank * N + i);
}

static void scatters(void) {
    int ranks[MAX_RANKS] = {0, 1, 2, 3}, mine;
    MPI_Request request;
    scatter_columns_and_then_rows();
    for (int chosen = 0; chosen < size; chosen++) {
        MPI_Iscatter(ranks, 1, derived_on(chosen), &mine, 1, derived_on(chosen), 0, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        EXPECT(mine == rank);
        check_sum();
    }
}

/* UCC gets their data right, but a refusal puts it out of step, so that its next collective hangs. */
static void alltoalls(void) {
    int all[MAX_RANKS], ones[MAX_RANKS] = {1, 1, 1, 1}, places[MAX_RANKS] = {0, 1, 2, 3};
    for (int chosen = 0; chosen < size; chosen++) {
        MPI_Datatype type = derived_on(chosen);
        for (int i = 0; i < size; i++) all[i] = 10 * rank + i;
        MPI_Alltoall(MPI_IN_PLACE, 0, type, all, 1, type, MPI_COMM_WORLD);
        for (int i = 0; i < size; i++) EXPECT(all[i] == 10 * i + rank);
        MPI_Alltoallv(MPI_IN_PLACE, ones, places, type, all, ones, places, type, MPI_COMM_WORLD);
        for (int i = 0; i < size; i++) EXPECT(all[i] == 10 * rank + i);
    }
}

/* This is right only if bcast is left to Open MPI. */
static void bcasts(void) {
    int values[2][N];
    for (int call = 0; call < 2; call++) {
        for (int i = 0; i < N; i++) values[call][i] = rank == 0 ? 100 * call + i : -1;
        MPI_Bcast(values[call], N, derived_on(call), 0, MPI_COMM_WORLD);
    }
    for (int i = 0; i < 2 * N; i++) EXPECT(values[i / N][i % N] == 100 * (i / N) + i % N);
}

/* Offers each collective whose datatypes may differ between ranks, to show which the library refuses. */
static void offer_all(int count, int in_place) {
    static int a[LARGE * MAX_RANKS], b[LARGE * MAX_RANKS];
    int counts[MAX_RANKS], places[MAX_RANKS];
    for (int i = 0; i < size; i++) counts[i] = count, places[i] = i * count;
    void *input = in_place ? MPI_IN_PLACE : a, *at_root = rank == 0 ? input : a;
    MPI_Bcast(a, count, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Allgather(input, count, MPI_INT, b, count, MPI_INT, MPI_COMM_WORLD);
    MPI_Allgatherv(input, count, MPI_INT, b, counts, places, MPI_INT, MPI_COMM_WORLD);
    MPI_Alltoall(input, count, MPI_INT, b, count, MPI_INT, MPI_COMM_WORLD);
    MPI_Alltoallv(input, counts, places, MPI_INT, b, counts, places, MPI_INT, MPI_COMM_WORLD);
    MPI_Gather(at_root, count, MPI_INT, b, count, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Gatherv(at_root, count, MPI_INT, b, counts, places, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Scatter(b, count, MPI_INT, at_root, count, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Scatterv(b, counts, places, MPI_INT, at_root, count, MPI_INT, 0, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EXPECT(argc == 2 && size <= MAX_RANKS);
    MPI_Type_contiguous(1, MPI_INT, &one_int);
    MPI_Type_commit(&one_int);
    if (!strcmp(argv[1], "scatters")) scatters();
    else if (!strcmp(argv[1], "alltoalls")) alltoalls();
    else if (!strcmp(argv[1], "bcasts")) bcasts();
    else for (int count = 1; count <= LARGE; count *= 32) offer_all(count, !strcmp(argv[1], "in_place"));
    if (!getenv("WITHOUT_LAST_SUM")) check_sum();
    MPI_Finalize();
    return 0;
}
