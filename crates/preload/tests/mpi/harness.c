/* Runs the cases that are named on the command line. */
#include "harness.h"

#include <ctype.h>
#include <pthread.h>

int rank, size;
char *program;

static struct { const char *name; long calls; } expected[32];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: rank %d: not true: %s\n", file, line, rank, what);
    exit(1);
}

void expect_served(const char *name) {
    pthread_mutex_lock(&lock);
    int at = 0;
    while (expected[at].name && strcmp(expected[at].name, name)) at++;
    expected[at].name = name;
    expected[at].calls++;
    pthread_mutex_unlock(&lock);
}

void check_sum(MPI_Comm comm) {
    int own, members, sum;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_size(comm, &members);
    if (members > 1) expect_served("Allreduce");
    CHECK(MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS);
    CHECK(sum == members * (members - 1) / 2);
}

void set(list *list, int at, long value) {
    list->small[at] = list->count[at] = list->offset[at] = value;
}

int main(int argc, char **argv) {
    program = argv[0];
    if (!strcmp(argv[1], "sessions")) {
        sessions();
    } else {
        int threaded = !strcmp(argv[1], "threads"), level;
        if (threaded) MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
        else MPI_Init(&argc, &argv);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
        CHECK(size <= MOST_RANKS && (!threaded || level == MPI_THREAD_MULTIPLE));
        for (int at = 1; at < argc; at++) {
#define RUN(name) if (!strcmp(argv[at], #name)) name(); else
            CASES(RUN) CHECK(!"there is such a case");
        }
        MPI_Finalize();
    }
    char line[1024];
    int length = sprintf(line, "rank %d expects:", rank);
    for (int at = 0; expected[at].name; at++) {
        const char *name = expected[at].name;
        length += sprintf(line + length, " %c%s %ld", tolower(name[0]), name + 1, expected[at].calls);
    }
    strcpy(line + length, "\n");
    fputs(line, stdout);
    return 0;
}
