/* Looks for lengths and buffer alignments at which a collective is much slower than at those beside them.
 *
 * It sweeps odd lengths from 1 KiB to 1 MiB in steps of 2%, each at five alignments. A cell's neighbours are the
 * same length at the other alignments, and the lengths before and after it. The machine drifts, so a suspect is
 * timed again in turns with them. It is reported if it then takes 1.3 times as long for each byte as the median
 * alignment, or as both of the other lengths. The exit status is 1 if there is such a cell. */
#include "client.h"

enum { ALIGNMENTS = 5, LONGEST = 1 << 18, TURNS = 9 };
static const double CLIFF = 1.3;
/* Where the input and the output start in their pages. */
static const int OFFSETS[ALIGNMENTS][2] = {{0, 0}, {16, 16}, {0, 16}, {20, 4}, {4080, 2052}};
static const struct { const char *name; ucc_coll_type_t type; int input_blocks, output_blocks; } COLLECTIVES[] = {
    {"allreduce", UCC_COLL_TYPE_ALLREDUCE, 0, 0}, {"bcast", UCC_COLL_TYPE_BCAST, 0, 0},
    {"allgather", UCC_COLL_TYPE_ALLGATHER, 0, 1}, {"alltoall", UCC_COLL_TYPE_ALLTOALL, 1, 1},
    {"reduce_scatter", UCC_COLL_TYPE_REDUCE_SCATTER, 1, 0}};
static char *input, *output;

static int longer(int count) { return (count + count / 50) | 1; }

/* The seconds for each element. */
static double time_cell(int collective, int count, int alignment) {
    __auto_type it = COLLECTIVES[collective];
    ucc_coll_args_t args = on_floats(it.type, input + OFFSETS[alignment][0], count * (it.input_blocks ? size : 1),
                                     output + OFFSETS[alignment][1], count * (it.output_blocks ? size : 1));
    int calls = 4 + (1 << 16) / count;
    repeat(args, 3, 0);
    double began = start();
    repeat(args, calls, 0);
    return since(began) / calls / count;
}

/* Sets how much slower than its neighbours a length is at each alignment. */
static void compare(int collective, int shorter, int count, double *ratios) {
    double times[ALIGNMENTS], sorted[ALIGNMENTS];
    for (int at = 0; at < ALIGNMENTS; at++) sorted[at] = times[at] = time_cell(collective, count, at);
    double before = time_cell(collective, shorter, 0), after = time_cell(collective, longer(count), 0);
    double usual = median(sorted, ALIGNMENTS), beside = before > after ? before : after;
    for (int at = 0; at < ALIGNMENTS; at++) ratios[at] = times[at] / (usual < beside ? usual : beside);
}

static int count_cliffs(int collective, int shorter, int count) {
    double ratios[TURNS][ALIGNMENTS], column[TURNS];
    int suspects = 0, cliffs = 0;
    compare(collective, shorter, count, ratios[0]);
    for (int at = 0; at < ALIGNMENTS; at++) suspects += ratios[0][at] >= CLIFF;
    for (int turn = 0; suspects && turn < TURNS; turn++) compare(collective, shorter, count, ratios[turn]);
    for (int at = 0; suspects && at < ALIGNMENTS; at++) {
        for (int turn = 0; turn < TURNS; turn++) column[turn] = ratios[turn][at];
        double ratio = median(column, TURNS);
        cliffs += ratio >= CLIFF;
        if (ratio >= CLIFF && rank == 0)
            printf("%s of %d bytes at offsets %d and %d: %.2f times its neighbours\n", COLLECTIVES[collective].name,
                   4 * count, OFFSETS[at][0], OFFSETS[at][1], ratio);
    }
    return cliffs;
}

int main(int argc, char **argv) {
    load(argc, argv);
    create_context();
    create_team();
    input = zeros(8L * LONGEST * size), output = zeros(8L * LONGEST * size);
    int cells = 0, cliffs = 0;
    for (int collective = 0; collective < sizeof COLLECTIVES / sizeof *COLLECTIVES; collective++)
        for (int shorter = 251, count; (count = longer(shorter)) <= LONGEST; shorter = count)
            cells += ALIGNMENTS, cliffs += count_cliffs(collective, shorter, count);
    if (rank == 0) printf("%d of %d cells are cliffs\n", cliffs, cells);
    return finish() || cliffs;
}
