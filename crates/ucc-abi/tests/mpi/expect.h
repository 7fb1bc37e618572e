#include <mpi.h>
#include <stdio.h>

#define EXPECT(fact) \
    if (!(fact)) fprintf(stderr, "%s:%d: rank %d expected %s\n", __FILE__, __LINE__, rank, #fact), MPI_Abort(MPI_COMM_WORLD, 1)
