/* api RANKS [CASE]: runs a case, or else all but the fatal ones, each in forked processes of its own. */
#include "harness.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_BYTES = 1 << 16, MAX_CASES = 128, WATCHDOG_SECONDS = 60 };

int rank, size;
ucc_lib_h lib;
ucc_context_h context;
ucc_team_h world;
char doing[128];

static struct { const char *name; void (*run)(void); } cases[MAX_CASES];
static int n_cases;
static struct segment { atomic_int arrivals; char sides[2][MAX_RANKS * MAX_BYTES]; } *segments;
static struct channel { struct segment *segment; int n, me, round; void *all; size_t bytes; } channels[CHANNELS + 1];

void add_case(const char *name, void (*run)(void)) {
    cases[n_cases].name = name, cases[n_cases++].run = run;
}

void fail(const char *file, int line, const char *fact) {
    fprintf(stderr, "%s:%d: rank %d of %d expected %s %s\n", file, line, rank, size, fact, doing);
    _exit(1);
}

static ucc_status_t oob_start(void *mine, void *all, size_t bytes, void *info, void **request) {
    struct channel *channel = *request = info;
    EXPECT(bytes <= MAX_BYTES && !channel->all);
    channel->round++, channel->all = all, channel->bytes = bytes;
    memcpy(channel->segment->sides[channel->round % 2] + channel->me * bytes, mine, bytes);
    channel->segment->arrivals++;
    return UCC_OK;
}

static ucc_status_t oob_test(void *request) {
    struct channel *channel = request;
    EXPECT(channel->all);
    /* OpenSHMEM's allgather enters the library like this. */
    if (context) OK(ucc_context_progress(context));
    if (channel->segment->arrivals < channel->round * channel->n) return sched_yield(), UCC_INPROGRESS;
    memcpy(channel->all, channel->segment->sides[channel->round % 2], channel->n * channel->bytes);
    channel->all = NULL;
    return UCC_OK;
}

static ucc_status_t oob_free(void *request) {
    EXPECT(!((struct channel *)request)->all);
    return UCC_OK;
}

ucc_oob_coll_t oob(int index, int n, int me) {
    struct channel *channel = &channels[index];
    channel->segment = &segments[index], channel->n = n, channel->me = me;
    return (ucc_oob_coll_t){oob_start, oob_test, oob_free, channel, n, me};
}

void plain_barrier(void) {
    static int round;
    segments[CHANNELS].arrivals++;
    for (round++; segments[CHANNELS].arrivals < round * size;) sched_yield();
}

void open_context(ucc_thread_mode_t mode, bool with_oob) {
    ucc_lib_params_t lib_params = {.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    ucc_context_params_t params = {.mask = with_oob ? UCC_CONTEXT_PARAM_FIELD_OOB : 0, .oob = oob(0, size, rank)};
    ucc_lib_config_h lib_config;
    ucc_context_config_h config;
    OK(ucc_lib_config_read("TEST", NULL, &lib_config));
    OK(ucc_init(&lib_params, lib_config, &lib));
    ucc_lib_config_release(lib_config);
    OK(ucc_context_config_read(lib, NULL, &config));
    OK(ucc_context_config_modify(config, NULL, "ESTIMATED_NUM_EPS", "8"));
    OK(ucc_context_create(lib, &params, config, &context));
    ucc_context_config_release(config);
}

ucc_status_t await_team(ucc_team_h team) {
    ucc_status_t status;
    while ((status = ucc_team_create_test(team)) == UCC_INPROGRESS) OK(ucc_context_progress(context)), sched_yield();
    return status;
}

ucc_team_h open_team(ucc_team_params_t params) {
    ucc_team_h team;
    OK(ucc_team_create_post(&context, 1, &params, &team));
    OK(await_team(team));
    return team;
}

void open_world(void) {
    if (!context) open_context(UCC_THREAD_SINGLE, true);
    world = open_team((ucc_team_params_t){.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = oob(0, size, rank)});
}

ucc_coll_args_t args_for(ucc_coll_type_t type) {
    ucc_coll_args_t args;
    memset(&args, 0xa5, sizeof args);
    args.mask = 0, args.coll_type = type;
    return args;
}

void add_flags(ucc_coll_args_t *args, uint64_t flags) {
    args->flags = flags | (args->mask & UCC_COLL_ARGS_FIELD_FLAGS ? args->flags : 0);
    args->mask |= UCC_COLL_ARGS_FIELD_FLAGS;
}

ucc_coll_buffer_info_t ints(void *buffer, size_t count) {
    return (ucc_coll_buffer_info_t){buffer, count, UCC_DT_INT32, UCC_MEMORY_TYPE_HOST};
}

ucc_coll_args_t sum_in_place(int *values, size_t count) {
    ucc_coll_args_t args = args_for(UCC_COLL_TYPE_ALLREDUCE);
    args.dst.info = ints(values, count), args.op = UCC_OP_SUM;
    add_flags(&args, UCC_COLL_ARGS_FLAG_IN_PLACE);
    return args;
}

ucc_coll_req_h start(ucc_coll_args_t args, ucc_team_h team) {
    ucc_coll_req_h request;
    OK(ucc_collective_init(&args, &request, team));
    EXPECT(ucc_collective_test(request) == UCC_OPERATION_INITIALIZED);
    OK(ucc_collective_post(request));
    return request;
}

ucc_status_t await(ucc_coll_req_h request) {
    while (ucc_collective_test(request) == UCC_INPROGRESS) OK(ucc_context_progress(context)), sched_yield();
    return ucc_collective_test(request);
}

ucc_status_t finish(ucc_coll_req_h request) {
    ucc_status_t status = await(request);
    OK(ucc_collective_finalize(request));
    return status;
}

ucc_status_t run(ucc_coll_args_t args, ucc_team_h team) {
    ucc_coll_req_h request;
    ucc_status_t status = ucc_collective_init_and_post(&args, &request, team);
    return status == UCC_OK ? finish(request) : status;
}

static _Noreturn void run_as_rank(void (*run_case)(void)) {
    alarm(WATCHDOG_SECONDS);
    run_case();
    ucc_context_h closing = context;
    context = NULL;
    if (world) OK(ucc_team_destroy(world));
    if (closing) OK(ucc_context_destroy(closing));
    if (lib) OK(ucc_finalize(lib));
    exit(0);
}

static bool passes(void (*run_case)(void)) {
    size_t bytes = (CHANNELS + 1) * sizeof *segments;
    segments = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT(segments != MAP_FAILED);
    pid_t children[MAX_RANKS], ended;
    for (rank = 0; rank < size; rank++) {
        EXPECT((children[rank] = fork()) >= 0);
        if (children[rank] == 0) run_as_rank(run_case);
    }
    int first_failure = 0;
    for (int status; (ended = wait(&status)) > 0;) {
        if (!first_failure) first_failure = status;
        for (int i = 0; i < size; i++) {
            if (children[i] == ended) children[i] = 0;
            if (status && children[i]) kill(children[i], SIGKILL);
        }
    }
    if (WIFSIGNALED(first_failure)) fprintf(stderr, "a rank ended by %s\n", strsignal(WTERMSIG(first_failure)));
    munmap(segments, bytes);
    return !first_failure;
}

int main(int argc, char **argv) {
    EXPECT(argc > 1 && (size = atoi(argv[1])) >= 1 && size <= MAX_RANKS);
    int ran = 0, failed = 0;
    for (int i = 0; i < n_cases; i++) {
        if (argc > 2 ? strcmp(argv[2], cases[i].name) : !strncmp(cases[i].name, "fatal_", 6)) continue;
        ran++;
        if (!passes(cases[i].run)) failed++, fprintf(stderr, "FAILED: %s\n", cases[i].name);
    }
    printf("%d cases, %d failed\n", ran, failed);
    return failed || !ran;
}
