/* Ways of making, using and freeing communicators, and the MPI's own messages beside our collectives. */
#include "harness.h"

#include <pthread.h>
#include <unistd.h>

/* In each part, rank 1 can enter the collective only after rank 0's MPI has done some work inside it. */
void progress(void) {
    enum { INTS = 1 << 21 };
    int *data = calloc(2 * INTS, sizeof(int));
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Datatype alternate; /* The receiver cannot fetch this by itself. */
    MPI_Type_vector(INTS, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    data[2 * INTS - 2] = rank ? 0 : 42;
    if (rank == 0) MPI_Isend(data, 1, alternate, 1, 0, WORLD, &request);
    if (rank == 1) MPI_Recv(data, 1, alternate, 0, 0, WORLD, MPI_STATUS_IGNORE);
    SERVED(Barrier, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(rank > 1 || data[2 * INTS - 2] == 42);

    if (rank == 0) MPI_Irecv(data, 1, MPI_INT, 1, 0, WORLD, &request);
    if (rank == 1) usleep(50000), MPI_Ssend(data, 1, MPI_INT, 0, 0, WORLD);
    SERVED(Barrier, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    MPI_Iallreduce(MPI_IN_PLACE, data, INTS, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 1) MPI_Wait(&request, MPI_STATUS_IGNORE);
    SERVED(Barrier, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);

    /* Here rank 0 comes last to every call, and so never waits. */
    if (rank == 0) MPI_Irecv(data, 1, MPI_INT, 1, 0, WORLD, &request);
    if (rank == 1) MPI_Issend(data, 1, MPI_INT, 0, 0, WORLD, &request);
    for (int done = 0; !done;) {
        if (rank == 0) usleep(500);
        if (rank == 1) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        SERVED(Allreduce, MPI_IN_PLACE, &done, 1, MPI_INT, MPI_LOR, WORLD);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&alternate);
    free(data);
}

static void check_and_free(MPI_Comm *comm) {
    if (*comm == MPI_COMM_NULL) return;
    check_sum(*comm);
    MPI_Comm_free(comm);
}

/* Each is freed before the next is made, so the MPI reuses handles for other groups. */
void constructors(void) {
    MPI_Comm comm, other;
    MPI_Group all, backwards, pair;
    int next = (rank + 1) % size, previous = (rank + size - 1) % size, index[MOST_RANKS], edges[MOST_RANKS];
    MPI_Comm_group(WORLD, &all);
    MPI_Group_range_incl(all, 1, (int[][3]){{size - 1, 0, -1}}, &backwards);
    MPI_Group_incl(all, 2, (int[]){size - 1, 0}, &pair);
    for (int at = 0; at < size; at++) index[at] = at + 1, edges[at] = (at + 1) % size;

    MPI_Comm_dup(WORLD, &comm), check_and_free(&comm);
    MPI_Comm_dup_with_info(WORLD, MPI_INFO_NULL, &comm), check_and_free(&comm);
    MPI_Comm_split(WORLD, rank % 2, -rank, &comm), check_and_free(&comm);
    MPI_Comm_split(WORLD, rank ? 0 : MPI_UNDEFINED, 0, &comm), check_and_free(&comm);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm), check_and_free(&comm);
    MPI_Comm_create(WORLD, pair, &comm), check_and_free(&comm);
    MPI_Comm_create_group(WORLD, backwards, 3, &comm), check_and_free(&comm);
    if (rank == 0 || rank == size - 1) MPI_Comm_create_group(WORLD, pair, 3, &comm), check_and_free(&comm);
    MPI_Comm_create_group(WORLD, backwards, 3, &comm), check_and_free(&comm);
    MPI_Graph_create(WORLD, size, index, edges, 0, &comm), check_and_free(&comm);
    MPI_Dist_graph_create(WORLD, 1, &rank, (int[]){1}, &next, (int[]){1}, MPI_INFO_NULL, 0, &comm), check_and_free(&comm);
    MPI_Dist_graph_create_adjacent(WORLD, 1, &previous, (int[]){1}, 1, &next, (int[]){1}, MPI_INFO_NULL, 0, &comm);
    check_and_free(&comm);
    MPI_Cart_create(WORLD, 2, (int[]){size, 1}, (int[]){0, 0}, 1, &other);
    MPI_Cart_sub(other, (int[]){1, 0}, &comm), check_and_free(&comm);

    /* Two communicators of the same ranks, made from different parents and in a different order on each rank. */
    MPI_Comm first, second;
    MPI_Request requests[2];
    if (rank % 2) MPI_Comm_idup(WORLD, &first, &requests[0]);
    MPI_Comm_idup(other, &second, &requests[1]);
    if (rank % 2 == 0) MPI_Comm_idup(WORLD, &first, &requests[0]);
    for (int at = 0; at < 2; at++) MPI_Wait(&requests[at], MPI_STATUS_IGNORE);
    check_and_free(&first), check_and_free(&second), check_and_free(&other);
    MPI_Group_free(&all), MPI_Group_free(&backwards), MPI_Group_free(&pair);
}

enum { THREADS = 3 };
static MPI_Comm parents[THREADS];

static void *work(void *argument) {
    long thread = (long)argument;
    usleep((thread + rank) % THREADS * 20000);
    for (int made = 0; made < 4; made++) {
        MPI_Comm comm;
        MPI_Comm_dup(parents[thread], &comm);
        for (long call = 0, sum; call < 50; call++) {
            SERVED(Allreduce, &(long){1000 * thread + call}, &sum, 1, MPI_LONG, MPI_SUM, call % 2 ? parents[thread] : comm);
            CHECK(sum == (1000 * thread + call) * size);
        }
        MPI_Comm_free(&comm);
    }
    return NULL;
}

/* Threads use their own communicators at once, and start in a different order on each rank. */
void threads(void) {
    pthread_t workers[THREADS];
    MPI_Comm half, inter;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 7, &inter);
    MPI_Comm_dup(WORLD, &parents[0]);
    for (int at = 1; at < THREADS; at++) MPI_Intercomm_merge(inter, rank % 2, &parents[at]);
    for (long at = 0; at < THREADS; at++) pthread_create(&workers[at], NULL, work, (void *)at);
    for (int at = 0; at < THREADS; at++) pthread_join(workers[at], NULL), MPI_Comm_free(&parents[at]);
    MPI_Comm_free(&inter), MPI_Comm_free(&half);
}

static int sum_on_deletion(MPI_Comm comm, int key, void *value, void *extra) {
    (void)key, (void)value, (void)extra;
    check_sum(comm == MPI_COMM_SELF ? WORLD : comm);
    return MPI_SUCCESS;
}

/* Libraries run collectives while a communicator is freed, and at the start of MPI_Finalize. */
void callbacks(void) {
    int key;
    MPI_Comm comm;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_on_deletion, &key, NULL);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_attr(comm, key, NULL);
    MPI_Comm_free(&comm);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Comm_free_keyval(&key);
}

/* Of a parent's children the first 32 are served at once, and the others after 256 small calls or a long one. */
void churn(void) {
    static char long_message[1 << 20];
    MPI_Comm parent, comm;
    MPI_Comm_dup(WORLD, &parent);
    for (int made = 2; made <= 42; made++) {
        MPI_Comm_dup(parent, &comm);
        if (made == 42) SERVED(Bcast, long_message, sizeof long_message, MPI_CHAR, 0, comm);
        for (int call = 0, sum; call < (made == 41 ? 300 : 1); call++) {
            if (made <= 32 || made == 42 || call >= 256) expect_served("Allreduce");
            MPI_Allreduce(&call, &sum, 1, MPI_INT, MPI_SUM, comm);
            CHECK(sum == call * size);
        }
        MPI_Comm_free(&comm);
    }
    MPI_Comm_free(&parent);
}

/* Spawns two children and merges with them. The merged ranks are served only if that is switched on. */
void spawn(void) {
    MPI_Comm inter, merged, copy;
    MPI_Comm_get_parent(&inter);
    int is_child = inter != MPI_COMM_NULL, members, sum;
    if (!is_child) MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 2, MPI_INFO_NULL, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(inter, is_child, &merged);
    MPI_Comm_size(merged, &members);
    if (getenv("ALLHANDS_OTHER_WORLDS")) expect_served("Allreduce");
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == members && members > size);
    MPI_Comm_dup(WORLD, &copy);
    check_and_free(&copy);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

/* As the first case, this runs with no MPI_Init, and so with no MPI_COMM_WORLD. */
void sessions(void) {
#ifdef MPI_SESSION_NULL
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm, copy;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "allhands", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_dup(comm, &copy);
    check_and_free(&copy);
    struct { double value; int index; } pair = {rank, rank};
    SERVED(Allreduce, MPI_IN_PLACE, &pair, 1, MPI_DOUBLE_INT, MPI_MINLOC, comm);
    CHECK(pair.value == 0 && pair.index == 0);
    check_and_free(&comm);
    MPI_Group_free(&group);
    MPI_Session_finalize(&session);
#else
    CHECK(!"this MPI has sessions");
#endif
}
