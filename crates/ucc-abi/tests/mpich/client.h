/* A shared library that calls UCC as MPICH 5 does, since no packaged MPICH is built with UCC. */
#include <stdbool.h>
#include <ucc/api/ucc.h>

/* MPICH numbers a process by its job and its rank there. Its own job is 0. */
#define PROCESS(job, rank) ((uint64_t)(job) << 32 | (rank))

/* This symbol makes allhands treat the library as an MPI. Returns NULL where MPICH would go on without UCC. */
ucc_context_h PMPI_Init(ucc_oob_coll_t world, ucc_lib_h *lib);
/* With no processes it is the world. Returns NULL where MPICH would go on without a team on this rank. */
ucc_team_h mpich_create_team(int context_id, int size, int rank, const uint64_t *processes);
/* Returns false where MPICH would run the collective itself. */
bool mpich_collective(ucc_coll_args_t args, ucc_team_h team);
