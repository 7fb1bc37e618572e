/* Communicators of the same ranks must stay apart, however they are created. */
#include "expect.h"

#include <pthread.h>

enum { THREADS = 2, ROUNDS = 25 };

static int rank, size;
static MPI_Comm parents[THREADS];

static void check_and_free(MPI_Comm *comm, int value) {
    int sum;
    MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, *comm);
    EXPECT(sum == value * size);
    MPI_Comm_free(comm);
}

/* The ranks see these threads' communicators come into being in different orders. */
static void *duplicate(void *parent) {
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Comm copy;
        MPI_Comm_dup(*(MPI_Comm *)parent, &copy);
        check_and_free(&copy, 1000 * (int)((MPI_Comm *)parent - parents) + round);
    }
    return NULL;
}

static void duplicate_without_blocking(void) {
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Comm copies[THREADS];
        MPI_Request requests[THREADS];
        for (int i = 0; i < THREADS; i++) {
            int turn = (i + rank) % THREADS;
            MPI_Comm_idup(parents[turn], &copies[turn], &requests[turn]);
        }
        MPI_Waitall(THREADS, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < THREADS; i++) check_and_free(&copies[i], i + round);
    }
}

/* Rank 0 holds one communicator more, so its index for the next differs from the others'. */
static void create_from_group(void) {
    MPI_Comm extra = MPI_COMM_NULL, comm;
    MPI_Group all;
    if (rank == 0) MPI_Comm_dup(MPI_COMM_SELF, &extra);
    MPI_Comm_group(MPI_COMM_WORLD, &all);
    MPI_Comm_create_from_group(all, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    check_and_free(&comm, 7);
    MPI_Group_free(&all);
    if (rank == 0) MPI_Comm_free(&extra);
}

int main(int argc, char **argv) {
    int level;
    pthread_t threads[THREADS];
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    EXPECT(level == MPI_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(MPI_COMM_WORLD, &parents[i]);
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_create(&threads[i], NULL, duplicate, &parents[i]));
    for (int i = 0; i < THREADS; i++) EXPECT(!pthread_join(threads[i], NULL));
    duplicate_without_blocking();
    create_from_group();
    MPI_Finalize();
    return 0;
}
