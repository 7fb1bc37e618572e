/* The collectives of OpenSHMEM that Open MPI hands to UCC, with checked results. */
#include <shmem.h>
#include <stdio.h>

enum { MAX_PES = 8, COUNT = 3, CALLS = 5 };

#define EXPECT(fact) \
    if (!(fact)) fprintf(stderr, "PE %d expected %s\n", me, #fact), shmem_global_exit(1)

static long syncs[CALLS][SHMEM_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE + COUNT];
static long source[MAX_PES * COUNT], targets[CALLS][MAX_PES * COUNT];

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), n = shmem_n_pes();
    EXPECT(n <= MAX_PES);
    for (int i = 0; i < CALLS * SHMEM_SYNC_SIZE; i++) syncs[i % CALLS][i / CALLS] = SHMEM_SYNC_VALUE;
    for (int i = 0; i < n * COUNT; i++) source[i] = 100 * me + i;
    shmem_barrier_all();

    shmem_long_sum_to_all(targets[0], source, COUNT, 0, 0, n, work, syncs[0]);
    for (int i = 0; i < COUNT; i++) EXPECT(targets[0][i] == 50 * n * (n - 1) + n * i);
    shmem_broadcast64(targets[1], source, COUNT, 1, 0, 0, n, syncs[1]);
    for (int i = 0; i < COUNT && me != 1; i++) EXPECT(targets[1][i] == 100 + i);
    shmem_fcollect64(targets[2], source, COUNT, 0, 0, n, syncs[2]);
    for (int i = 0; i < n * COUNT; i++) EXPECT(targets[2][i] == 100 * (i / COUNT) + i % COUNT);
    shmem_alltoall64(targets[3], source, COUNT, 0, 0, n, syncs[3]);
    for (int i = 0; i < n * COUNT; i++) EXPECT(targets[3][i] == 100 * (i / COUNT) + me * COUNT + i % COUNT);
    if (me % 2 == 0) {
        shmem_long_max_to_all(targets[4], source, 1, 0, 1, (n + 1) / 2, work, syncs[4]);
        EXPECT(targets[4][0] == 100 * ((n - 1) / 2 * 2));
    }

    shmem_barrier_all();
    shmem_finalize();
    return 0;
}
