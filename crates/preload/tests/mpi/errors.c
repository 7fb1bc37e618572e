/* Programs with mistakes, and ranks that fail. */
#include "harness.h"

#include <signal.h>
#include <unistd.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

/* MPICH returns success once a handler of the program has run, so the handler keeps the code. */
static int raised, latest;

static void count_error(MPI_Comm *comm, int *code, ...) {
    (void)comm;
    raised++, latest = *code;
}

static void count_errors_of(MPI_Comm comm) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
}

static int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}

static void show(const char *call, int code) {
    if (rank == 0) printf("outcome of %s: class %d, %d calls of the handler\n", call, class_of(raised ? latest : code), raised);
    fflush(stdout);
    raised = 0;
}
#define SHOW(call) show(#call, call)

/* The outcomes must be those without the preload. */
void bad_arguments(void) {
    int in[MOST_RANKS] = {0}, out[MOST_RANKS], negative[MOST_RANKS];
    MPI_Datatype uncommitted;
    MPI_Type_contiguous(1, MPI_INT, &uncommitted);
    memset(negative, -1, sizeof negative);
    count_errors_of(WORLD), count_errors_of(MPI_COMM_SELF);
    SHOW(MPI_Barrier(MPI_COMM_NULL));
    SHOW(MPI_Bcast(in, -1, MPI_INT, 0, WORLD));
    SHOW(MPI_Bcast(in, 1, MPI_INT, size, WORLD));
    SHOW(MPI_Bcast(in, 1, MPI_INT, MPI_ROOT, WORLD));
    SHOW(MPI_Bcast(in, 1, MPI_DATATYPE_NULL, 0, WORLD));
    SHOW(MPI_Bcast(in, 1, uncommitted, 0, WORLD));
    SHOW(MPI_Allreduce(in, out, 1, MPI_INT, MPI_OP_NULL, WORLD));
    SHOW(MPI_Allreduce(in, out, 1, MPI_FLOAT, MPI_BAND, WORLD));
    SHOW(MPI_Allreduce(in, out, 1, MPI_INT, MPI_MINLOC, WORLD));
    SHOW(MPI_Allreduce(in, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, WORLD));
    SHOW(MPI_Allreduce(in, in, 2, MPI_INT, MPI_SUM, WORLD));
    SHOW(MPI_Allgather(in, 1, MPI_INT, out, 1, MPI_DATATYPE_NULL, WORLD));
    SHOW(MPI_Alltoallv(in, negative, in, MPI_INT, out, negative, in, MPI_INT, WORLD));
    SHOW(MPI_Reduce_scatter(in, out, negative, MPI_INT, MPI_SUM, WORLD));
    /* A call that only the root gets wrong, and then repeats. */
    if (rank == 0) SHOW(MPI_Reduce(in, in, 1, MPI_INT, MPI_SUM, 0, WORLD));
    SERVED(Reduce, in, out, 1, MPI_INT, MPI_SUM, 0, WORLD);
    check_sum(WORLD);
    MPI_Type_free(&uncommitted);
}

/* Old programs pass a part of the receive buffer for MPI_IN_PLACE. Some MPIs refuse that, and others do not. */
void aliasing(void) {
    int all[MOST_RANKS] = {0};
    count_errors_of(WORLD);
    all[rank] = rank + 1;
    int code = MPI_Allgather(&all[rank], 1, MPI_INT, all, 1, MPI_INT, WORLD);
    if (!raised) expect_served("Allgather");
    for (int peer = 0; !raised && peer < size; peer++) CHECK(all[peer] == peer + 1);
    show("an aliased allgather", code);

    /* None refuses receive blocks that overlap. */
    list ones, zeros;
    for (int peer = 0; peer < size; peer++) set(&ones, peer, 1), set(&zeros, peer, 0);
    SERVED(Allgatherv, &(int){7}, 1, MPI_INT, all, ones.small, zeros.small, MPI_INT, WORLD);
    CHECK(!raised && all[0] == 7);
}

/* Ranks disagree on a count. Each gets one error, and goes on with a new communicator. */
void mismatch(void) {
    int in[2] = {0}, out[2];
    MPI_Comm comm, fresh;
    MPI_Comm_dup(WORLD, &comm);
    if (!getenv("FATAL")) count_errors_of(comm);
    int code = MPI_Allreduce(in, out, rank ? 1 : 2, MPI_INT, MPI_SUM, comm);
    CHECK(class_of(code) == MPI_ERR_TRUNCATE && raised == 1);
    MPI_Comm_dup(comm, &fresh);
    MPI_Comm_free(&comm);
    check_sum(fresh);
    check_sum(WORLD);
    MPI_Comm_free(&fresh);
}

/* The last rank dies, and the others get an error code. */
void killed(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == size - 1) raise(SIGKILL);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &(int){0}, 1, MPI_INT, MPI_SUM, WORLD) != MPI_SUCCESS);
    printf("rank %d got an error code\n", rank);
    fflush(stdout);
    _exit(0);
}

/* Holds `root` back until all other ranks have left their earlier calls. It makes no collective call. */
static void check_in_with(int root) {
    if (rank != root) MPI_Send(NULL, 0, MPI_INT, root, 0, WORLD);
    for (int i = 1; rank == root && i < size; i++) MPI_Recv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Open MPI's fault tolerance: a revocation ends a wait, and survivors go on in a shrunk communicator. */
void recovery(void) {
#ifdef MPIX_ERR_REVOKED
    MPI_Comm comm, survivors;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &comm);
    check_sum(comm);
    check_in_with(0);
    if (rank == 0) usleep(200000), MPIX_Comm_revoke(comm);
    CHECK(class_of(MPI_Barrier(comm)) == MPIX_ERR_REVOKED);
    MPI_Comm_free(&comm);

    check_sum(WORLD);
    check_in_with(size - 1);
    if (rank == size - 1) usleep(200000), raise(SIGKILL);
    int class = class_of(MPI_Barrier(WORLD));
    CHECK(class == MPIX_ERR_PROC_FAILED || class == MPIX_ERR_REVOKED);
    MPIX_Comm_revoke(WORLD);
    CHECK(MPIX_Comm_shrink(WORLD, &survivors) == MPI_SUCCESS);
    check_sum(survivors);
    MPI_Comm_free(&survivors);
#else
    CHECK(!"this MPI has fault tolerance");
#endif
}

void late(void) {
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    check_in_with(1);
    if (rank == 1) sleep(1);
    SERVED(Barrier, comm);
    MPI_Comm_free(&comm);
}
