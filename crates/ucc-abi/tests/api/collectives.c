/* All sixteen collectives, in every way that their arguments can be written. */
#include "harness.h"

enum { UNTOUCHED = -7, LARGEST = 30000, ROOM = MAX_RANKS * (3 * LARGEST + 1) };

/* How the arrays of a v-collective are written. */
enum style { NARROW, WIDE_COUNTS, WIDE_DISPLACEMENTS, NEGATIVE, ABSOLUTE, STYLES };

typedef struct {
    int data[ROOM], count[MAX_RANKS], at[MAX_RANKS], end;
    union { int32_t narrow[MAX_RANKS]; int64_t wide[MAX_RANKS]; } counts, displacements;
} side;

static side in, out;
static int unit, root;
static bool in_place, varied;
static enum style style;

/* Element i of what rank `from` has for rank `to`. */
static int value(int from, int to, int i) { return 1000000 * from + 100000 * to + i; }

/* Symmetric, as an alltoallv in place needs, and sometimes zero. */
static int count_of(int a, int b) { return varied ? (a + b + 1) % 3 * unit : unit; }

/* Lays out a block for each rank: in order, or backwards with gaps. */
static void lay_out(side *s, int partner, bool gaps) {
    s->end = 0;
    for (int i = 0; i < size; i++) {
        int p = gaps ? size - 1 - i : i;
        s->count[p] = count_of(p, partner), s->at[p] = s->end + gaps, s->end = s->at[p] + s->count[p];
    }
    for (int i = 0; i <= s->end; i++) s->data[i] = UNTOUCHED;
}

static void fill(int *data, int count, int from, int to) {
    for (int i = 0; i < count; i++) data[i] = value(from, to, i);
}

static void expect(const int *data, int count, int from, int to) {
    for (int i = 0; i < count; i++) EXPECT(data[i] == value(from, to, i));
}

static void expect_sums(const int *data, int count, int to) {
    for (int i = 0; i < count; i++) EXPECT(data[i] == size * value(0, to, i) + size * (size - 1) / 2 * value(1, 0, 0));
}

static void expect_blocks(const side *s, int to) {
    for (int p = 0; p < size; p++) expect(s->data + s->at[p], s->count[p], p, to);
    for (int p = 0; p < size && varied; p++) EXPECT(s->data[s->at[p] - 1] == UNTOUCHED);
    EXPECT(s->data[s->end] == UNTOUCHED);
}

/* Writes `info` or `info_v`, which start at the same place. */
static void describe(ucc_coll_args_t *args, void *info, side *s) {
    if (!varied) return (void)(*(ucc_coll_buffer_info_t *)info = ints(s->data, s->end));
    bool bytes = style == ABSOLUTE, wide_counts = style == WIDE_COUNTS || bytes;
    bool wide_displacements = style == WIDE_DISPLACEMENTS || bytes;
    int shift = style == NEGATIVE ? s->end : 0;
    for (int p = 0; p < size; p++) {
        int64_t count = s->count[p] * (bytes ? 4 : 1), at = bytes ? (intptr_t)&s->data[s->at[p]] : s->at[p] - shift;
        if (wide_counts) s->counts.wide[p] = count; else s->counts.narrow[p] = count;
        if (wide_displacements) s->displacements.wide[p] = at; else s->displacements.narrow[p] = at;
    }
    if (wide_counts) add_flags(args, UCC_COLL_ARGS_FLAG_COUNT_64BIT);
    if (wide_displacements) add_flags(args, UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT);
    *(ucc_coll_buffer_info_v_t *)info = (ucc_coll_buffer_info_v_t){
        bytes ? NULL : s->data + shift, (void *)&s->counts, (void *)&s->displacements,
        bytes ? UCC_DT_UINT8 : UCC_DT_INT32, UCC_MEMORY_TYPE_UNKNOWN};
}

static ucc_coll_args_t begin(ucc_coll_type_t plain, ucc_coll_type_t vector) {
    ucc_coll_args_t args = args_for(varied ? vector : plain);
    if (in_place) add_flags(&args, UCC_COLL_ARGS_FLAG_IN_PLACE);
    snprintf(doing, sizeof doing, "in type %#x, unit %d, root %d, in place %d, style %d", args.coll_type, unit, root,
             in_place, style);
    return args;
}

/* The arrays are overwritten once init has returned, as mpi4py does. */
static void perform(ucc_coll_args_t args) {
    ucc_coll_req_h request;
    OK(ucc_collective_init(&args, &request, world));
    for (int p = 0; p < size; p++)
        in.counts.wide[p] = out.counts.wide[p] = in.displacements.wide[p] = out.displacements.wide[p] = -1;
    OK(ucc_collective_post(request));
    OK(finish(request));
}

static void gather(bool all) {
    ucc_coll_args_t args = all ? begin(UCC_COLL_TYPE_ALLGATHER, UCC_COLL_TYPE_ALLGATHERV)
                               : begin(UCC_COLL_TYPE_GATHER, UCC_COLL_TYPE_GATHERV);
    bool receives = all || rank == root;
    lay_out(&out, 0, varied);
    if (!all) args.root = root;
    if (receives) describe(&args, &args.dst, &out);
    if (!(in_place && receives)) args.src.info = ints(in.data, out.count[rank]);
    fill(in_place && receives ? out.data + out.at[rank] : in.data, out.count[rank], rank, 0);
    perform(args);
    if (receives) expect_blocks(&out, 0);
}

static void scatter(void) {
    ucc_coll_args_t args = begin(UCC_COLL_TYPE_SCATTER, UCC_COLL_TYPE_SCATTERV);
    bool keeps = in_place && rank == root;
    lay_out(&in, 0, varied), lay_out(&out, 0, false);
    for (int p = 0; p < size; p++) fill(in.data + in.at[p], in.count[p], rank, p);
    args.root = root;
    if (rank == root) describe(&args, &args.src, &in);
    if (!keeps) args.dst.info = ints(out.data, in.count[rank]);
    perform(args);
    expect(keeps ? in.data + in.at[rank] : out.data, in.count[rank], root, rank);
}

static void alltoall(void) {
    ucc_coll_args_t args = begin(UCC_COLL_TYPE_ALLTOALL, UCC_COLL_TYPE_ALLTOALLV);
    side *source = in_place ? &out : &in;
    lay_out(&in, rank, false), lay_out(&out, rank, varied);
    for (int p = 0; p < size; p++) fill(source->data + source->at[p], source->count[p], rank, p);
    if (!in_place) describe(&args, &args.src, &in);
    describe(&args, &args.dst, &out);
    perform(args);
    expect_blocks(&out, rank);
}

static void reduce_scatter(void) {
    ucc_coll_args_t args = begin(UCC_COLL_TYPE_REDUCE_SCATTER, UCC_COLL_TYPE_REDUCE_SCATTERV);
    side *source = in_place ? &out : &in;
    lay_out(&in, 0, false), lay_out(&out, 0, false);
    for (int p = 0; p < size; p++) fill(source->data + source->at[p], source->count[p], rank, p);
    args.op = UCC_OP_SUM;
    if (!in_place) args.src.info = ints(in.data, in.end);
    describe(&args, &args.dst, &out);
    if (varied) args.dst.info_v.displacements = (void *)1;
    else if (!in_place) args.dst.info.count = unit;
    perform(args);
    expect_sums(out.data + (in_place ? out.at[rank] : 0), out.count[rank], rank);
}

static void reduce(bool all) {
    ucc_coll_args_t args = begin(all ? UCC_COLL_TYPE_ALLREDUCE : UCC_COLL_TYPE_REDUCE, 0);
    bool receives = all || rank == root;
    lay_out(&out, 0, false);
    args.op = UCC_OP_SUM;
    if (!all) args.root = root;
    if (receives) args.dst.info = ints(out.data, unit);
    if (!(in_place && receives)) args.src.info = ints(in.data, unit);
    fill(in_place && receives ? out.data : in.data, unit, rank, 0);
    perform(args);
    if (receives) expect_sums(out.data, unit, 0);
}

static void rooted(ucc_coll_type_t type) {
    ucc_coll_args_t args = begin(type, 0);
    args.root = root;
    fill(in.data, unit, rank, 0);
    if (type == UCC_COLL_TYPE_BCAST) args.src.info = ints(in.data, unit);
    perform(args);
    if (type == UCC_COLL_TYPE_BCAST) expect(in.data, unit, root, 0);
}

CASE(every_collective) {
    static const int UNITS[] = {0, 1, 77, LARGEST};
    open_world();
    for (int i = 0; i < 8; i++) {
        unit = UNITS[i / 2], in_place = i % 2, root = i % size, varied = false;
        OK(run(args_for(UCC_COLL_TYPE_BARRIER), world));
        rooted(UCC_COLL_TYPE_BCAST), rooted(UCC_COLL_TYPE_FANIN), rooted(UCC_COLL_TYPE_FANOUT);
        reduce(true), reduce(false), gather(true), gather(false), scatter(), alltoall(), reduce_scatter();
        for (varied = true, style = 0; style < STYLES; style++) {
            gather(true), gather(false), scatter(), alltoall();
            if (style <= WIDE_COUNTS) reduce_scatter();
        }
    }
}

CASE(reduce_scatter_in_place_gives_low_ranks_the_remainder) {
    open_world();
    fill(in.data, 3 * size + 1, rank, 0);
    ucc_coll_args_t args = sum_in_place(in.data, 3 * size + 1);
    args.coll_type = UCC_COLL_TYPE_REDUCE_SCATTER;
    OK(run(args, world));
    for (int i = rank ? 3 * rank + 1 : 0; i < 3 * rank + 4; i++)
        EXPECT(in.data[i] == size * i + size * (size - 1) / 2 * value(1, 0, 0));
}
