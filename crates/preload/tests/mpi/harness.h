/* MPI programs that test the preload. They are legal, and pass without it, unless they say otherwise. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

extern int rank, size;
extern char *program;

void fail(const char *file, int line, const char *what);
#define CHECK(fact) ((fact) ? (void)0 : fail(__FILE__, __LINE__, #fact))

/* Notes a call that must be served. Each rank prints its counts, which the library's report must equal. */
void expect_served(const char *name);
#define SERVED(name, ...) (expect_served(#name), MPI_##name(__VA_ARGS__))

/* Checks one served allreduce on this communicator. */
void check_sum(MPI_Comm comm);

/* An MPI before 4.0 lacks the large-count forms, and then only the preload defines them. */
#if MPI_VERSION < 4
#define LARGE(name) int MPI_##name##_c() __attribute__((weak));
LARGE(Bcast) LARGE(Gather) LARGE(Gatherv) LARGE(Scatter) LARGE(Scatterv) LARGE(Allgather) LARGE(Allgatherv)
LARGE(Alltoall) LARGE(Alltoallv) LARGE(Alltoallw) LARGE(Allreduce) LARGE(Reduce) LARGE(Scan) LARGE(Exscan)
LARGE(Reduce_scatter) LARGE(Reduce_scatter_block)
#define HAS_LARGE_COUNTS (MPI_Bcast_c != NULL)
#else
#define HAS_LARGE_COUNTS 1
#endif

enum { MOST_RANKS = 16 };

/* Counts or displacements, in both widths. */
typedef struct {
    int small[MOST_RANKS];
    MPI_Count count[MOST_RANKS];
    MPI_Aint offset[MOST_RANKS];
} list;
void set(list *list, int at, long value);

#define CASES(X) X(moves) X(different_types) X(reductions) X(unserved) X(progress) X(constructors) X(threads) \
    X(callbacks) X(churn) X(spawn) X(bad_arguments) X(aliasing) X(mismatch) X(killed) X(recovery) X(late) \
    X(rounding) X(huge) X(sessions) X(cuda)
#define DECLARE(name) void name(void);
CASES(DECLARE)
