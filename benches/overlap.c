/* As overlap.rs, through the C API: how much of a posted allreduce is hidden while the application sleeps. */
#include "client.h"
#include <unistd.h>

enum { REPEATS = 21 };

/* The median time of an allreduce with a sleep between its post and its tests, less that of the sleep. */
static double exposed(ucc_coll_args_t args, double seconds) {
    double times[REPEATS];
    for (int turn = 0; turn < REPEATS; turn++) {
        double began = start();
        ucc_coll_req_h request = post(&args);
        double posted = MPI_Wtime();
        if (seconds) usleep(seconds * 1e6);
        began += MPI_Wtime() - posted;
        complete(request, 0);
        times[turn] = since(began);
    }
    return median(times, REPEATS);
}

int main(int argc, char **argv) {
    load(argc, argv);
    create_context();
    create_team();
    for (size_t bytes = 4 << 20; bytes <= 64 << 20; bytes *= 16) {
        ucc_coll_args_t args = on_floats(UCC_COLL_TYPE_ALLREDUCE, zeros(bytes), bytes / 4, zeros(bytes), bytes / 4);
        double alone = exposed(args, 0), hidden = 1 - exposed(args, alone) / alone;
        if (rank == 0) printf("%zu MiB: %.2f ms alone, %.0f%% hidden\n", bytes >> 20, alone * 1e3, 100 * hidden);
    }
    return finish();
}
