/* Every predefined operation on every type that it is defined for, against the MPI's own MPI_Reduce_local. */
#include "harness.h"

#include <complex.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ORDER = 1, ARITHMETIC = 2, LOGICAL = 4, BITWISE = 8, LOCATION = 16 };
enum { INTEGER = ORDER | ARITHMETIC | BITWISE, C_INTEGER = INTEGER | LOGICAL, REAL = ORDER | ARITHMETIC };

#define NUMBERS(X) \
    X(MPI_INT, int, C_INTEGER) X(MPI_SHORT, short, C_INTEGER) X(MPI_LONG, long, C_INTEGER) \
    X(MPI_LONG_LONG, long long, C_INTEGER) X(MPI_SIGNED_CHAR, signed char, C_INTEGER) \
    X(MPI_UNSIGNED, unsigned, C_INTEGER) X(MPI_UNSIGNED_SHORT, unsigned short, C_INTEGER) \
    X(MPI_UNSIGNED_LONG, unsigned long, C_INTEGER) X(MPI_UNSIGNED_LONG_LONG, unsigned long long, C_INTEGER) \
    X(MPI_UNSIGNED_CHAR, unsigned char, C_INTEGER) X(MPI_INT8_T, int8_t, C_INTEGER) \
    X(MPI_INT16_T, int16_t, C_INTEGER) X(MPI_INT32_T, int32_t, C_INTEGER) X(MPI_INT64_T, int64_t, C_INTEGER) \
    X(MPI_UINT8_T, uint8_t, C_INTEGER) X(MPI_UINT16_T, uint16_t, C_INTEGER) X(MPI_UINT32_T, uint32_t, C_INTEGER) \
    X(MPI_UINT64_T, uint64_t, C_INTEGER) X(MPI_AINT, MPI_Aint, INTEGER) X(MPI_OFFSET, MPI_Offset, INTEGER) \
    X(MPI_COUNT, MPI_Count, INTEGER) X(MPI_BYTE, unsigned char, BITWISE) X(MPI_FLOAT, float, REAL) \
    X(MPI_DOUBLE, double, REAL) X(MPI_LONG_DOUBLE, long double, REAL) X(MPI_C_BOOL, bool, LOGICAL) \
    X(MPI_CXX_BOOL, bool, LOGICAL) X(MPI_C_FLOAT_COMPLEX, float complex, ARITHMETIC) \
    X(MPI_C_DOUBLE_COMPLEX, double complex, ARITHMETIC) X(MPI_C_LONG_DOUBLE_COMPLEX, long double complex, ARITHMETIC) \
    X(MPI_CXX_FLOAT_COMPLEX, float complex, ARITHMETIC) X(MPI_CXX_DOUBLE_COMPLEX, double complex, ARITHMETIC) \
    X(MPI_CXX_LONG_DOUBLE_COMPLEX, long double complex, ARITHMETIC) X(MPI_INTEGER, int, INTEGER) \
    X(MPI_INTEGER1, int8_t, INTEGER) X(MPI_INTEGER2, int16_t, INTEGER) X(MPI_INTEGER4, int32_t, INTEGER) \
    X(MPI_INTEGER8, int64_t, INTEGER) X(MPI_REAL, float, REAL) X(MPI_DOUBLE_PRECISION, double, REAL) \
    X(MPI_REAL4, float, REAL) X(MPI_REAL8, double, REAL) X(MPI_COMPLEX, float complex, ARITHMETIC) \
    X(MPI_DOUBLE_COMPLEX, double complex, ARITHMETIC) X(MPI_COMPLEX8, float complex, ARITHMETIC) \
    X(MPI_COMPLEX16, double complex, ARITHMETIC)
#define PAIRS(X) \
    X(MPI_FLOAT_INT, float, int) X(MPI_DOUBLE_INT, double, int) X(MPI_LONG_INT, long, int) X(MPI_2INT, int, int) \
    X(MPI_SHORT_INT, short, int) X(MPI_LONG_DOUBLE_INT, long double, int) X(MPI_2INTEGER, int, int) \
    X(MPI_2REAL, float, float) X(MPI_2DOUBLE_PRECISION, double, double)

/* Whole numbers from -1 to 2, so that every order gives the same. Pairs have ties, and negative indices. */
#define NUMBER_CODE(name, type, operations) \
    static void store_##name(void *at, int a, int b) { *(type *)at = (type)a + (type)CMPLX(0, b); } \
    static int same_##name(void *a, void *b) { return *(type *)a == *(type *)b; }
#define PAIR_CODE(name, first, second) \
    typedef struct { first value; second index; } pair_##name; \
    static void store_##name(void *at, int a, int b) { ((pair_##name *)at)->value = a, ((pair_##name *)at)->index = b; } \
    static int same_##name(void *a, void *b) { \
        return ((pair_##name *)a)->value == ((pair_##name *)b)->value && ((pair_##name *)a)->index == ((pair_##name *)b)->index; \
    }
NUMBERS(NUMBER_CODE)
PAIRS(PAIR_CODE)

typedef struct {
    const char *name;
    MPI_Datatype type;
    size_t extent;
    int operations;
    void (*store)(void *, int, int);
    int (*same)(void *, void *);
} number;

enum kind { ALLREDUCE, REDUCE, SCAN, EXSCAN, SCATTER_BLOCK, SCATTER, KINDS };

static char *input(const number *n, int owner, int count) {
    char *data = calloc(count + 1, n->extent);
    unsigned seed = owner + 1;
    for (int at = 0; at < count; at++) {
        int a = rand_r(&seed) % 4 - 1, b = rand_r(&seed) % 4 - 1;
        /* The MPIs order some unsigned types as if they were signed, and saturate narrow sums. */
        n->store(data + at * n->extent, strstr(n->name, "UNSIGNED") || strstr(n->name, "UINT") || strstr(n->name, "OFFSET") ? abs(a) : a, b);
    }
    return data;
}

static void check(const number *n, MPI_Op op, enum kind kind, int count, int in_place, int large) {
    list counts;
    int total = 0, first = 0, root = count % size;
    for (int peer = 0; peer < size; peer++) {
        if (peer == rank) first = kind >= SCATTER_BLOCK ? total : 0;
        set(&counts, peer, kind == SCATTER ? (peer + 1) % 3 * count : count);
        total += counts.small[peer];
    }
    if (kind < SCATTER_BLOCK) total = count;
    int operands = kind == SCAN ? rank + 1 : kind == EXSCAN ? rank : kind == REDUCE && rank != root ? 0 : size;
    char *wanted = input(n, 0, total), *own = input(n, rank, total), *result = calloc(total + 1, n->extent);
    for (int peer = 1; peer < operands; peer++) {
        char *other = input(n, peer, total);
        MPI_Reduce_local(other, wanted, total, n->type, op);
        free(other);
    }

    in_place &= kind != REDUCE || rank == root;
    void *send = in_place ? MPI_IN_PLACE : own;
    char *got = in_place ? own : kind == REDUCE && !operands ? NULL : result;
#define CALL(name, small, wide, ...) \
    (expect_served(#name), large ? MPI_##name##_c(send, got, wide, n->type, op, __VA_ARGS__) \
                                 : MPI_##name(send, got, small, n->type, op, __VA_ARGS__))
    MPI_Count wide = count;
    if (kind == ALLREDUCE) CALL(Allreduce, count, wide, MPI_COMM_WORLD);
    if (kind == REDUCE) CALL(Reduce, count, wide, root, MPI_COMM_WORLD);
    if (kind == SCAN) CALL(Scan, count, wide, MPI_COMM_WORLD);
    if (kind == EXSCAN) CALL(Exscan, count, wide, MPI_COMM_WORLD);
    if (kind == SCATTER_BLOCK) CALL(Reduce_scatter_block, count, wide, MPI_COMM_WORLD);
    if (kind == SCATTER) CALL(Reduce_scatter, counts.small, counts.count, MPI_COMM_WORLD);
    for (int at = 0; operands && at < counts.small[rank]; at++) {
        if (!n->same(got + at * n->extent, wanted + (first + at) * n->extent)) fail(n->name, kind, "the result is right");
    }
    char *before = input(n, rank, total);
    for (int at = in_place && operands ? counts.small[rank] : 0; at < total; at++) {
        if (!n->same(own + at * n->extent, before + at * n->extent)) fail(n->name, kind, "the other input is unchanged");
    }
    free(wanted), free(own), free(result), free(before);
}

void reductions(void) {
#define NUMBER(name, type, operations) {#name, name, sizeof(type), operations, store_##name, same_##name},
#define PAIR(name, first, second) {#name, name, sizeof(pair_##name), LOCATION, store_##name, same_##name},
    const number numbers[] = {NUMBERS(NUMBER) PAIRS(PAIR)};
    const struct { MPI_Op op; int class; } operations[] = {
        {MPI_MIN, ORDER}, {MPI_MAX, ORDER}, {MPI_SUM, ARITHMETIC}, {MPI_PROD, ARITHMETIC},
        {MPI_LAND, LOGICAL}, {MPI_LOR, LOGICAL}, {MPI_LXOR, LOGICAL}, {MPI_BAND, BITWISE}, {MPI_BOR, BITWISE},
        {MPI_BXOR, BITWISE}, {MPI_MINLOC, LOCATION}, {MPI_MAXLOC, LOCATION}};
    int turn = 0;
    for (const number *n = numbers; n < numbers + sizeof numbers / sizeof *numbers; n++) {
        for (size_t at = 0; at < sizeof operations / sizeof *operations; at++) {
            if (!(n->operations & operations[at].class)) continue;
            /* Pairs are staged, so they and one plain type take every form. The others take turns. */
            int every_form = n->operations == LOCATION ? operations[at].op == MPI_MINLOC : n->type == MPI_DOUBLE;
            for (int form = 0; form < (every_form ? 6 * KINDS : 1); form++, turn++) {
                int count = every_form ? (int[]){0, 1, 7001}[turn / KINDS / 2 % 3] : 29;
                check(n, operations[at].op, turn % KINDS, count, turn / KINDS % 2, HAS_LARGE_COUNTS && (turn / 5 + rank) % 2);
            }
        }
    }

    /* Checked against known results, not against the MPI: the order of unsigned numbers, and the padding of a pair. */
    unsigned long own = rank ? -1UL : 1, most;
    SERVED(Allreduce, &own, &most, 1, MPI_UNSIGNED_LONG, MPI_MAX, MPI_COMM_WORLD);
    CHECK(most == -1UL);
    struct { double value; int index, other; } pair = {rank, -rank, rank};
    SERVED(Allreduce, MPI_IN_PLACE, &pair, 1, MPI_DOUBLE_INT, MPI_MAXLOC, MPI_COMM_WORLD);
    CHECK(pair.value == size - 1 && pair.index == 1 - size && pair.other == rank);
    static double ones[100000];
    double *sums = rank ? malloc(sizeof ones) : NULL;
    ones[99999] = 1;
    SERVED(Exscan, ones, sums, 100000, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    CHECK(!rank || sums[99999] == rank);
    free(sums);
}

static void add_with_offset(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    for (int at = 0; at < *count; at++) ((int *)inout)[at] += 1000 + ((int *)in)[at];
}

/* Calls that the preload passes on to the MPI, mixed with calls that it serves. */
void unserved(void) {
    int one = 1, sum, all[MOST_RANKS];
    MPI_Op op;
    MPI_Op_create(add_with_offset, 0, &op);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, op, MPI_COMM_WORLD);
    CHECK(sum == size + 1000 * (size - 1));
    MPI_Request request;
    MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
    check_sum(MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sum == size);
    check_sum(MPI_COMM_SELF);

    MPI_Comm half, inter;
    int remote, own;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 7, &inter);
    MPI_Comm_remote_size(inter, &remote);
    MPI_Comm_rank(inter, &own);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, inter);
    CHECK(sum == remote);
    if (HAS_LARGE_COUNTS) {
        list ones, offsets;
        for (int peer = 0; peer < size; peer++) set(&ones, peer, 1), set(&offsets, peer, peer);
        int root = rank % 2 ? 0 : own ? MPI_PROC_NULL : MPI_ROOT;
        void *garbage = (void *)8;
        MPI_Gatherv_c(&rank, (MPI_Count)1, MPI_INT, all, rank ? garbage : ones.count, rank ? garbage : offsets.offset, MPI_INT, root, inter);
        CHECK(rank || all[remote - 1] == 2 * remote - 1);
        for (int peer = 0; peer < size; peer++) all[peer] = peer;
        MPI_Reduce_scatter_c(all, &sum, ones.count, MPI_INT, op, MPI_COMM_WORLD);
        CHECK(sum == size * rank + 1000 * (size - 1));
    }
    MPI_Comm merged;
    MPI_Intercomm_merge(inter, rank % 2, &merged);
    check_sum(merged);
    MPI_Comm_free(&merged), MPI_Comm_free(&inter), MPI_Comm_free(&half), MPI_Op_free(&op);
}

/* With ALLHANDS_REPRODUCIBLE, a sum has the same bits alone, inside a long vector, and on any communicator. */
void rounding(void) {
    enum { LONG = 1 << 18 };
    static float values[LONG], sums[LONG];
    float own = (float[]){1 << 25, 1, -(1 << 25), 3, 0.5f}[rank % 5], alone, late;
    for (int at = 0; at < LONG; at++) values[at] = own;
    SERVED(Allreduce, &own, &alone, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    SERVED(Allreduce, values, sums, LONG, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    for (int at = 0; at < LONG; at++) CHECK(sums[at] == alone);
    for (int made = 0; made < 40; made++) {
        MPI_Comm comm;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        SERVED(Allreduce, &own, &late, 1, MPI_FLOAT, MPI_SUM, comm);
        CHECK(late == alone);
        MPI_Comm_free(&comm);
    }
}
