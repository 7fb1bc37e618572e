/* Collectives that only move data, with a different datatype of equal signature on each rank and side. */
#include "harness.h"

#include <limits.h>

/* A unit is four ints. `count` elements of `type` hold one, and span `span` bytes, at most WIDEST_SPAN. */
typedef struct { MPI_Datatype type; int count; MPI_Aint span; } shape;
enum { SHAPES = 11, INTS = 4, WIDEST_SPAN = 48, MARGIN = 256 };
static shape shapes[SHAPES];

static void make_shapes(void) {
    MPI_Datatype types[SHAPES] = {MPI_INT, MPI_2INT}, two, backwards, one = MPI_INT;
    MPI_Type_contiguous(4, MPI_INT, &types[2]);
    MPI_Type_dup(types[2], &types[3]);
    MPI_Type_vector(2, 2, 2, MPI_INT, &types[4]);
    MPI_Type_vector(4, 1, 2, MPI_INT, &types[5]);
    /* The next two have no gaps, but are out of order. */
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &two);
    MPI_Type_contiguous(2, two, &types[6]);
    MPI_Type_create_hvector(4, 1, -(MPI_Aint)sizeof(int), MPI_INT, &backwards);
    MPI_Type_create_resized(backwards, 0, 4 * sizeof(int), &types[7]);
    MPI_Type_create_struct(1, (int[]){4}, (MPI_Aint[]){8}, &one, &types[8]);
    MPI_Type_create_subarray(2, (int[]){3, 3}, (int[]){2, 2}, (int[]){1, 0}, MPI_ORDER_C, MPI_INT, &types[9]);
    MPI_Type_create_resized(MPI_INT, -4, 12, &types[10]);
    MPI_Type_free(&two);
    MPI_Type_free(&backwards);
    for (int at = 0; at < SHAPES; at++) {
        MPI_Aint bound, extent;
        int bytes;
        if (at >= 2) MPI_Type_commit(&types[at]);
        MPI_Type_size(types[at], &bytes);
        MPI_Type_get_extent(types[at], &bound, &extent);
        int count = INTS * sizeof(int) / bytes;
        shapes[at] = (shape){types[at], count, count * extent};
    }
}

/* A buffer, and what all of it must hold after the call, gaps included. `at` is its middle. */
typedef struct { shape shape; size_t bytes; char *got, *wanted, *at; } side;
enum { BEFORE = 1, AFTER = 2, ALWAYS = 3 };

static side new_side(int shape, int units) {
    size_t half = (size_t)(units + 2) * size * WIDEST_SPAN + MARGIN;
    side side = {shapes[shape % SHAPES], 2 * half, malloc(2 * half), malloc(2 * half), NULL};
    side.at = side.got + half;
    memset(side.got, 0x5a, side.bytes);
    memset(side.wanted, 0x5a, side.bytes);
    return side;
}

/* Puts the units that go `from` one rank `to` another at a byte offset. */
static void put(side *side, int when, shape shape, long offset, int units, int from, int to) {
    int *values = malloc((units * INTS + 1) * sizeof(int));
    for (int at = 0; at < units * INTS; at++) values[at] = at * 1000 + from * 30 + to;
    for (int which = BEFORE; which <= AFTER && units; which++) {
        char *place = (which == BEFORE ? side->got : side->wanted) + side->bytes / 2 + offset;
        if (when & which)
            MPI_Unpack(values, units * INTS * sizeof(int), &(int){0}, place, units * shape.count, shape.type, MPI_COMM_SELF);
    }
    free(values);
}

static void verify(side side) {
    CHECK(!memcmp(side.got, side.wanted, side.bytes));
    free(side.got);
    free(side.wanted);
}

typedef struct { int round, units, in_place, vector, large, root; } variant;
#define CALL(name, small, large_form) \
    CHECK((expect_served(#name), v.large ? MPI_##name##_c large_form : MPI_##name small) == MPI_SUCCESS)
#define WIDE(count) ((MPI_Count)(count))

/* In a v-collective some blocks are empty, and they lie backwards, with gaps, on both sides of the address. */
static int length(variant v, int a, int b) { return v.vector && (a + b + v.round) % 3 == 0 ? 0 : v.units + v.vector * (a + b) % 2; }
static long position(variant v, int peer) { return v.vector ? (long)(size / 2 - peer - 1) * (v.units + 2) : (long)peer * v.units; }

static void bcast(variant v) {
    side data = new_side(v.round + rank, v.units);
    int count = v.units * data.shape.count;
    put(&data, rank == v.root ? ALWAYS : AFTER, data.shape, 0, v.units, v.root, 0);
    CALL(Bcast, (data.at, count, data.shape.type, v.root, WORLD), (data.at, WIDE(count), data.shape.type, v.root, WORLD));
    verify(data);
}

enum kind { GATHER, ALLGATHER, SCATTER };

static void gather_or_scatter(variant v, enum kind kind) {
    side own = new_side(v.round + rank, v.units), all = new_side(v.round + 3 * rank + 1, v.units);
    int has_all = kind == ALLGATHER || rank == v.root, in_place = v.in_place && has_all;
    list counts, offsets;
    for (int peer = 0; peer < size; peer++) {
        int when = kind == SCATTER || (in_place && peer == rank) ? ALWAYS : AFTER;
        if (has_all) put(&all, when, all.shape, position(v, peer) * all.shape.span, length(v, peer, 0), peer, 0);
        set(&counts, peer, length(v, peer, 0) * all.shape.count);
        set(&offsets, peer, position(v, peer) * all.shape.count);
    }
    if (!in_place) put(&own, kind == SCATTER ? AFTER : ALWAYS, own.shape, 0, length(v, rank, 0), rank, 0);

    /* Arguments that MPI does not treat as significant on this rank get invalid values. */
    void *mine = in_place ? MPI_IN_PLACE : own.at, *theirs = has_all ? all.at : NULL;
    int count = in_place ? -1 : length(v, rank, 0) * own.shape.count, each = has_all ? v.units * all.shape.count : -1;
    MPI_Datatype type = in_place ? MPI_DATATYPE_NULL : own.shape.type, all_type = has_all ? all.shape.type : MPI_DATATYPE_NULL;
#define IF_ROOT(array) (has_all ? array : NULL)
#define OWN mine, count, type
#define OWN_C mine, WIDE(count), type
#define ALL theirs, each, all_type
#define ALL_C theirs, WIDE(each), all_type
#define ALLV theirs, IF_ROOT(counts.small), IF_ROOT(offsets.small), all_type
#define ALLV_C theirs, IF_ROOT(counts.count), IF_ROOT(offsets.offset), all_type
    if (kind == GATHER && !v.vector) CALL(Gather, (OWN, ALL, v.root, WORLD), (OWN_C, ALL_C, v.root, WORLD));
    if (kind == GATHER && v.vector) CALL(Gatherv, (OWN, ALLV, v.root, WORLD), (OWN_C, ALLV_C, v.root, WORLD));
    if (kind == ALLGATHER && !v.vector) CALL(Allgather, (OWN, ALL, WORLD), (OWN_C, ALL_C, WORLD));
    if (kind == ALLGATHER && v.vector) CALL(Allgatherv, (OWN, ALLV, WORLD), (OWN_C, ALLV_C, WORLD));
    if (kind == SCATTER && !v.vector) CALL(Scatter, (ALL, OWN, v.root, WORLD), (ALL_C, OWN_C, v.root, WORLD));
    if (kind == SCATTER && v.vector) CALL(Scatterv, (ALLV, OWN, v.root, WORLD), (ALLV_C, OWN_C, v.root, WORLD));
    verify(own);
    verify(all);
}

static void alltoall(variant v, int each_typed) {
    side sides[2] = {new_side(v.round + rank, v.units), new_side(v.round + 3 * rank + 1, v.units)};
    list counts[2], offsets[2];
    MPI_Datatype types[2][MOST_RANKS];
    for (int which = 0; which < 2; which++) {
        for (int peer = 0; peer < size; peer++) {
            shape shape = each_typed ? shapes[(v.round + which + rank + 2 * peer) % SHAPES] : sides[which].shape;
            long offset = position(v, peer) * (each_typed ? WIDEST_SPAN : shape.span);
            int units = length(v, rank, peer);
            if (which == 0 || v.in_place) put(&sides[which], which ? BEFORE : ALWAYS, shape, offset, units, rank, peer);
            if (which == 1) put(&sides[1], AFTER, shape, offset, units, peer, rank);
            set(&counts[which], peer, units * shape.count);
            set(&offsets[which], peer, each_typed ? offset : position(v, peer) * shape.count);
            types[which][peer] = shape.type;
        }
    }
    void *buffers[2] = {v.in_place ? MPI_IN_PLACE : sides[0].at, sides[1].at};
#define PLAIN(which) buffers[which], counts[which].small[0], types[which][0]
#define PLAIN_C(which) buffers[which], counts[which].count[0], types[which][0]
#define LISTED(which) buffers[which], counts[which].small, offsets[which].small, types[which]
#define LISTED_C(which) buffers[which], counts[which].count, offsets[which].offset, types[which]
    if (each_typed) CALL(Alltoallw, (LISTED(0), LISTED(1), WORLD), (LISTED_C(0), LISTED_C(1), WORLD));
    else if (v.vector) CALL(Alltoallv, (LISTED(0)[0], LISTED(1)[0], WORLD), (LISTED_C(0)[0], LISTED_C(1)[0], WORLD));
    else CALL(Alltoall, (PLAIN(0), PLAIN(1), WORLD), (PLAIN_C(0), PLAIN_C(1), WORLD));
    verify(sides[0]);
    verify(sides[1]);
}

void moves(void) {
    static const int UNITS[] = {0, 1, 3, 5000};
    make_shapes();
    for (int round = 0; round < SHAPES; round++) {
        for (int form = 0; form < 16; form++) {
            int large = HAS_LARGE_COUNTS && (rank + round) % 2;
            variant v = {round, UNITS[form % 4], form / 4 % 2, form / 8, large, (round + form) % size};
            bcast(v);
            for (enum kind kind = GATHER; kind <= SCATTER; kind++) gather_or_scatter(v, kind);
            for (int each_typed = 0; each_typed <= v.vector; each_typed++) alltoall(v, each_typed);
        }
    }
    for (int at = 2; at < SHAPES; at++) MPI_Type_free(&shapes[at].type);
}

static MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

/* Calls of equal size must not be mistaken for each other when only some ranks pass a derived type. */
void different_types(void) {
    int matrix[4 * MOST_RANKS], got[4];
    MPI_Datatype strided, column, four, absolute, padded;
    MPI_Type_vector(4, 1, size, MPI_INT, &strided);
    MPI_Type_create_resized(strided, 0, sizeof(int), &column);
    for (int at = 0; at < 4 * size; at++) matrix[at] = at;
    SERVED(Scatter, matrix, 1, column = committed(column), got, 4, MPI_INT, 0, WORLD);
    for (int at = 0; at < 4; at++) CHECK(got[at] == at * size + rank);
    SERVED(Scatter, matrix, 4, MPI_INT, got, 4, MPI_INT, 0, WORLD);
    for (int at = 0; at < 4; at++) CHECK(got[at] == 4 * rank + at);

    MPI_Aint address;
    MPI_Get_address(got, &address);
    MPI_Type_contiguous(4, MPI_INT, &four);
    MPI_Type_create_hindexed(1, (int[]){4}, &address, MPI_INT, &absolute);
    four = committed(four), absolute = committed(absolute);
    for (int round = 0; round < 6; round++) {
        for (int at = 0; at < 4; at++) got[at] = rank ? -1 : 10 * round + at;
        if (rank != round % 2) SERVED(Bcast, got, 4, MPI_INT, 0, WORLD);
        else if (round < 2) SERVED(Bcast, got, 1, four, 0, WORLD);
        else if (round < 4) SERVED(Bcast, MPI_BOTTOM, 1, absolute, 0, WORLD);
        else SERVED(Bcast, got, sizeof got, MPI_PACKED, 0, WORLD);
        for (int at = 0; at < 4; at++) CHECK(got[at] == 10 * round + at);
    }

    /* A predefined pair has padding, which an equal struct need not have. */
    struct { double value; int index; } pairs[2] = {{0.5, 1}, {1.5, 2}};
    struct __attribute__((packed)) { double value; int index; } tight[2];
    MPI_Datatype both;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &both);
    MPI_Type_create_resized(both, 0, sizeof *tight, &padded);
    padded = committed(padded);
    SERVED(Bcast, rank ? (void *)tight : pairs, 2, rank ? padded : MPI_DOUBLE_INT, 0, WORLD);
    CHECK(!rank || (tight[1].value == 1.5 && tight[1].index == 2));

    /* The root's buffer is only read. */
    static const int CONSTANT[8] = {7, 0, 8, 0, 9, 0, 10};
    MPI_Datatype alternate;
    MPI_Type_vector(4, 1, 2, MPI_INT, &alternate);
    alternate = committed(alternate);
    SERVED(Bcast, rank ? got : (int *)CONSTANT, rank ? 4 : 1, rank ? MPI_INT : alternate, 0, WORLD);
    CHECK(!rank || got[3] == 10);
    MPI_Datatype made[] = {strided, column, four, absolute, both, padded, alternate};
    for (size_t at = 0; at < sizeof made / sizeof *made; at++) MPI_Type_free(&made[at]);
}

/* More bytes than an int counts: in one element with a gap, then in many. It takes 5 GiB on each rank. */
void huge(void) {
    enum { HALF = INT_MAX / 8 + 1000 };
    int *data = malloc((2L * HALF + 1) * sizeof(int));
    MPI_Datatype halves, half, spaced;
    MPI_Type_vector(2, HALF, HALF + 1, MPI_INT, &halves);
    MPI_Type_contiguous(HALF, MPI_INT, &half);
    MPI_Type_create_resized(half, 0, (HALF + 1L) * sizeof(int), &spaced);
    halves = committed(halves), spaced = committed(spaced);
    for (int root = 0; root < 2; root++) {
        for (long at = 0; at <= 2L * HALF; at++) data[at] = rank == root ? at + root : -1;
        SERVED(Bcast, data, rank ? 2 : 1, rank ? spaced : halves, root, WORLD);
        for (long at = 0; at <= 2L * HALF; at++) CHECK(data[at] == (at == HALF && rank != root ? -1 : at + root));
    }
    free(data);
}
