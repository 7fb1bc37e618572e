/* What the cases of the C API's test share. scripts/interop builds and runs them. */
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucc/api/ucc.h>

enum { MAX_RANKS = 8, CHANNELS = 4 };

#define EXPECT(fact) ((fact) ? (void)0 : fail(__FILE__, __LINE__, #fact))
#define OK(call) EXPECT((call) == UCC_OK)

/* Defines a case, which runs on every rank. */
#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void register_##name(void) { add_case(#name, name); } \
    static void name(void)

extern int rank, size;
extern ucc_lib_h lib;
extern ucc_context_h context;
extern ucc_team_h world;
extern char doing[128]; /* printed with a failure */

void add_case(const char *name, void (*run)(void));
_Noreturn void fail(const char *file, int line, const char *fact);

/* An allgather among `n` ranks that use the same channel. */
ucc_oob_coll_t oob(int channel, int n, int me);
/* A barrier that does not involve the library. */
void plain_barrier(void);

void open_context(ucc_thread_mode_t mode, bool with_oob);
ucc_team_h open_team(ucc_team_params_t params);
ucc_status_t await_team(ucc_team_h team);
/* Opens `lib`, `context` and `world`, which the harness closes. */
void open_world(void);

/* Arguments that are garbage but for the mask and the type, as some clients pass them. */
ucc_coll_args_t args_for(ucc_coll_type_t type);
void add_flags(ucc_coll_args_t *args, uint64_t flags);
ucc_coll_buffer_info_t ints(void *buffer, size_t count);
ucc_coll_args_t sum_in_place(int *values, size_t count);

ucc_coll_req_h start(ucc_coll_args_t args, ucc_team_h team);
ucc_status_t await(ucc_coll_req_h request);
/* Waits, finalizes, and returns the status. */
ucc_status_t finish(ucc_coll_req_h request);
/* Returns the status of init if that fails, else of the collective. */
ucc_status_t run(ucc_coll_args_t args, ucc_team_h team);
