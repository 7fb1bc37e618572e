/* The UCC 1.8 C API, as allhands serves it.
 *
 * Names, values and layouts equal those of UCC's own header, so a program built with either runs
 * on both libraries. docs/mpi.md lists where the behaviour differs.
 *
 * A structure with a `mask` holds only the optional fields whose bits are set there. */

#ifndef UCC_H_
#define UCC_H_

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define UCC_BIT(i) (1ul << (i))
#define UCC_MASK(i) (UCC_BIT(i) - 1)

/* ---- Version and status ---- */

#define UCC_API_MAJOR 1
#define UCC_API_MINOR 8
#define UCC_VERSION(major, minor) (((major) << 24) | ((minor) << 16))
#define UCC_API_VERSION UCC_VERSION(UCC_API_MAJOR, UCC_API_MINOR)
#define UCC_VERSION_STRING "1.8.0"

/* Errors are negative. The library also writes their cause to the log. */
typedef enum {
    UCC_OK = 0,
    UCC_INPROGRESS = 1,
    UCC_OPERATION_INITIALIZED = 2,
    UCC_ERR_NOT_SUPPORTED = -1,
    UCC_ERR_NOT_IMPLEMENTED = -2,
    UCC_ERR_INVALID_PARAM = -3,
    UCC_ERR_NO_MEMORY = -4,
    UCC_ERR_NO_RESOURCE = -5,
    UCC_ERR_NO_MESSAGE = -6,
    UCC_ERR_NOT_FOUND = -7,
    UCC_ERR_TIMED_OUT = -8,
    UCC_ERR_IO_ERROR = -9,
    UCC_ERR_LAST = -100
} ucc_status_t;

const char *ucc_status_string(ucc_status_t status);
void ucc_get_version(unsigned *major, unsigned *minor, unsigned *release);
const char *ucc_get_version_string(void);

/* ---- Handles ---- */

typedef struct ucc_lib_config *ucc_lib_config_h;
typedef struct ucc_lib_info *ucc_lib_h;
typedef struct ucc_context_config *ucc_context_config_h;
typedef struct ucc_context *ucc_context_h;
typedef struct ucc_team *ucc_team_h;
typedef struct ucc_coll_req *ucc_coll_req_h;
typedef struct ucc_ee *ucc_ee_h;
typedef struct ucc_mem_handle *ucc_mem_h;
typedef void *ucc_mem_map_mem_h;
typedef void *ucc_context_addr_h;
typedef size_t ucc_context_addr_len_t;

/* ---- Datatypes and operations ---- */

typedef uint64_t ucc_datatype_t;

typedef enum {
    UCC_DATATYPE_PREDEFINED = 0,
    UCC_DATATYPE_GENERIC = 1,
    UCC_DATATYPE_SHIFT = 3,
    UCC_DATATYPE_CLASS_MASK = 7
} ucc_dt_type_t;

#define UCC_PREDEFINED_DT(number) ((ucc_datatype_t)(number) << UCC_DATATYPE_SHIFT)
#define UCC_DT_INT8 UCC_PREDEFINED_DT(0)
#define UCC_DT_INT16 UCC_PREDEFINED_DT(1)
#define UCC_DT_INT32 UCC_PREDEFINED_DT(2)
#define UCC_DT_INT64 UCC_PREDEFINED_DT(3)
#define UCC_DT_INT128 UCC_PREDEFINED_DT(4)
#define UCC_DT_UINT8 UCC_PREDEFINED_DT(5)
#define UCC_DT_UINT16 UCC_PREDEFINED_DT(6)
#define UCC_DT_UINT32 UCC_PREDEFINED_DT(7)
#define UCC_DT_UINT64 UCC_PREDEFINED_DT(8)
#define UCC_DT_UINT128 UCC_PREDEFINED_DT(9)
#define UCC_DT_FLOAT16 UCC_PREDEFINED_DT(10)
#define UCC_DT_FLOAT32 UCC_PREDEFINED_DT(11)
#define UCC_DT_FLOAT64 UCC_PREDEFINED_DT(12)
#define UCC_DT_BFLOAT16 UCC_PREDEFINED_DT(13)
#define UCC_DT_FLOAT128 UCC_PREDEFINED_DT(14) /* long double */
#define UCC_DT_FLOAT32_COMPLEX UCC_PREDEFINED_DT(15)
#define UCC_DT_FLOAT64_COMPLEX UCC_PREDEFINED_DT(16)
#define UCC_DT_FLOAT128_COMPLEX UCC_PREDEFINED_DT(17)
#define UCC_DT_PREDEFINED_LAST 18

typedef enum {
    UCC_OP_SUM, UCC_OP_PROD, UCC_OP_MAX, UCC_OP_MIN,
    UCC_OP_LAND, UCC_OP_LOR, UCC_OP_LXOR,
    UCC_OP_BAND, UCC_OP_BOR, UCC_OP_BXOR,
    UCC_OP_MAXLOC, UCC_OP_MINLOC, /* refused: no predefined datatype is a pair */
    UCC_OP_AVG,
    UCC_OP_LAST
} ucc_reduction_op_t;

typedef struct ucc_dt_generic ucc_dt_generic_t;

/* Asks for dst = src1 op src2, over `count` elements. allhands passes n_vectors = 1. */
typedef struct ucc_reduce_cb_params {
    uint64_t mask;
    void *src1, *src2, *dst;
    size_t n_vectors, count, stride;
    ucc_dt_generic_t *dt;
    void *cb_ctx;
} ucc_reduce_cb_params_t;

enum ucc_generic_dt_ops_field { UCC_GENERIC_DT_OPS_FIELD_FLAGS = 1 << 0 };

typedef enum {
    UCC_GENERIC_DT_OPS_FLAG_CONTIG = 1 << 0,
    UCC_GENERIC_DT_OPS_FLAG_REDUCE = 1 << 1
} ucc_generic_dt_ops_flags_t;

/* Collectives take contiguous datatypes only, so the packing functions are never called. */
typedef struct ucc_generic_dt_ops {
    uint64_t mask, flags;
    size_t contig_size;
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    size_t (*pack)(void *state, size_t offset, void *to, size_t limit);
    ucc_status_t (*unpack)(void *state, size_t offset, const void *from, size_t length);
    void (*finish)(void *state);
    struct {
        ucc_status_t (*cb)(const ucc_reduce_cb_params_t *params);
        void *cb_ctx;
    } reduce;
} ucc_generic_dt_ops_t;

ucc_status_t ucc_dt_create_generic(const ucc_generic_dt_ops_t *ops, void *context, ucc_datatype_t *datatype);
void ucc_dt_destroy(ucc_datatype_t datatype);

/* ---- The library ---- */

typedef enum { UCC_THREAD_SINGLE, UCC_THREAD_FUNNELED, UCC_THREAD_MULTIPLE } ucc_thread_mode_t;
typedef enum { UCC_NO_SYNC_COLLECTIVES, UCC_SYNC_COLLECTIVES } ucc_coll_sync_type_t;

typedef enum {
    UCC_CONFIG_PRINT_CONFIG = 1 << 0,
    UCC_CONFIG_PRINT_HEADER = 1 << 1,
    UCC_CONFIG_PRINT_DOC = 1 << 2,
    UCC_CONFIG_PRINT_HIDDEN = 1 << 3
} ucc_config_print_flags_t;

enum ucc_lib_params_field {
    UCC_LIB_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCC_LIB_PARAM_FIELD_COLL_TYPES = 1 << 1,
    UCC_LIB_PARAM_FIELD_REDUCTION_TYPES = 1 << 2,
    UCC_LIB_PARAM_FIELD_SYNC_TYPE = 1 << 3
};

typedef struct ucc_lib_params {
    uint64_t mask;
    ucc_thread_mode_t thread_mode;
    uint64_t coll_types, reduction_types;
    ucc_coll_sync_type_t sync_type;
} ucc_lib_params_t;

enum ucc_lib_attr_field {
    UCC_LIB_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCC_LIB_ATTR_FIELD_COLL_TYPES = 1 << 1,
    UCC_LIB_ATTR_FIELD_REDUCTION_TYPES = 1 << 2,
    UCC_LIB_ATTR_FIELD_SYNC_TYPE = 1 << 3
};

typedef struct ucc_lib_attr {
    uint64_t mask;
    ucc_thread_mode_t thread_mode;
    uint64_t coll_types, reduction_types;
    ucc_coll_sync_type_t sync_type;
} ucc_lib_attr_t;

/* Reads ucc.conf, then UCC_X, then PREFIX_UCC_X; the later wins. `prefix` and `file` may be NULL. */
ucc_status_t ucc_lib_config_read(const char *prefix, const char *file, ucc_lib_config_h *config);
ucc_status_t ucc_lib_config_modify(ucc_lib_config_h config, const char *name, const char *value);
void ucc_lib_config_print(const ucc_lib_config_h config, FILE *stream, const char *title,
                          ucc_config_print_flags_t flags);
void ucc_lib_config_release(ucc_lib_config_h config);

ucc_status_t ucc_init_version(unsigned major, unsigned minor, const ucc_lib_params_t *params,
                              const ucc_lib_config_h config, ucc_lib_h *lib);
ucc_status_t ucc_lib_get_attr(ucc_lib_h lib, ucc_lib_attr_t *attr);
ucc_status_t ucc_finalize(ucc_lib_h lib);

static inline ucc_status_t ucc_init(const ucc_lib_params_t *params, const ucc_lib_config_h config,
                                    ucc_lib_h *lib) {
    return ucc_init_version(UCC_API_MAJOR, UCC_API_MINOR, params, config, lib);
}

/* ---- Contexts ---- */

/* The application's own non-blocking allgather, over which the ranks exchange their addresses. */
typedef struct ucc_oob_coll {
    ucc_status_t (*allgather)(void *mine, void *all, size_t bytes, void *coll_info, void **request);
    ucc_status_t (*req_test)(void *request);
    ucc_status_t (*req_free)(void *request);
    void *coll_info;
    uint32_t n_oob_eps; /* the number of ranks */
    uint32_t oob_ep;    /* this one */
} ucc_oob_coll_t, ucc_context_oob_coll_t, ucc_team_oob_coll_t;

typedef struct ucc_mem_map {
    void *address;
    size_t len;
} ucc_mem_map_t;

typedef struct ucc_mem_map_params {
    ucc_mem_map_t *segments;
    uint64_t n_segments;
} ucc_mem_map_params_t;

typedef enum { UCC_CONTEXT_EXCLUSIVE, UCC_CONTEXT_SHARED } ucc_context_type_t;

enum ucc_context_params_field {
    UCC_CONTEXT_PARAM_FIELD_TYPE = 1 << 0,
    UCC_CONTEXT_PARAM_FIELD_SYNC_TYPE = 1 << 1,
    UCC_CONTEXT_PARAM_FIELD_OOB = 1 << 2,
    UCC_CONTEXT_PARAM_FIELD_ID = 1 << 3,
    UCC_CONTEXT_PARAM_FIELD_MEM_PARAMS = 1 << 4
};

typedef struct ucc_context_params {
    uint64_t mask;
    ucc_context_type_t type;
    ucc_coll_sync_type_t sync_type;
    ucc_context_oob_coll_t oob;
    uint64_t ctx_id;
    ucc_mem_map_params_t mem_params;
} ucc_context_params_t;

enum ucc_context_attr_field {
    UCC_CONTEXT_ATTR_FIELD_TYPE = 1 << 0,
    UCC_CONTEXT_ATTR_FIELD_SYNC_TYPE = 1 << 1,
    UCC_CONTEXT_ATTR_FIELD_CTX_ADDR = 1 << 2,
    UCC_CONTEXT_ATTR_FIELD_CTX_ADDR_LEN = 1 << 3,
    UCC_CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE = 1 << 4
};

typedef struct ucc_context_attr {
    uint64_t mask;
    ucc_context_type_t type;
    ucc_coll_sync_type_t sync_type;
    ucc_context_addr_h ctx_addr;
    ucc_context_addr_len_t ctx_addr_len;
    uint64_t global_work_buffer_size;
} ucc_context_attr_t;

ucc_status_t ucc_context_config_read(ucc_lib_h lib, const char *file, ucc_context_config_h *config);
/* `component` is NULL or a name such as "tl/ucp". */
ucc_status_t ucc_context_config_modify(ucc_context_config_h config, const char *component,
                                       const char *name, const char *value);
void ucc_context_config_print(const ucc_context_config_h config, FILE *stream, const char *title,
                              ucc_config_print_flags_t flags);
void ucc_context_config_release(ucc_context_config_h config);

/* With an OOB, all its ranks create the context together, and destroy it together. */
ucc_status_t ucc_context_create(ucc_lib_h lib, const ucc_context_params_t *params,
                                const ucc_context_config_h config, ucc_context_h *context);
/* Advances all requests of the context, sets their status and runs their callbacks. */
ucc_status_t ucc_context_progress(ucc_context_h context);
ucc_status_t ucc_context_get_attr(ucc_context_h context, ucc_context_attr_t *attr);
ucc_status_t ucc_context_destroy(ucc_context_h context);

typedef enum {
    UCC_MEM_MAP_MODE_EXPORT, UCC_MEM_MAP_MODE_IMPORT,
    UCC_MEM_MAP_MODE_EXPORT_OFFLOAD, UCC_MEM_MAP_MODE_IMPORT_OFFLOAD, /* refused */
    UCC_MEM_MAP_MODE_LAST
} ucc_mem_map_mode_t;

/* An exported handle is `*size` bytes that another rank may copy and import. */
ucc_status_t ucc_mem_map(ucc_context_h context, ucc_mem_map_mode_t mode, const ucc_mem_map_params_t *params,
                         size_t *size, ucc_mem_map_mem_h *handle);
ucc_status_t ucc_mem_unmap(ucc_mem_map_mem_h *handle);

/* ---- Teams ---- */

typedef enum {
    UCC_COLLECTIVE_POST_ORDERED, UCC_COLLECTIVE_POST_UNORDERED,
    UCC_COLLECTIVE_INIT_ORDERED, UCC_COLLECTIVE_INIT_UNORDERED,
    UCC_COLLECTIVE_INIT_AND_POST_ORDERED, UCC_COLLECTIVE_INIT_AND_POST_UNORDERED
} ucc_post_ordering_t;

typedef enum { UCC_COLLECTIVE_EP_RANGE_CONTIG, UCC_COLLECTIVE_EP_RANGE_NONCONTIG } ucc_ep_range_type_t;
typedef enum { UCC_EP_MAP_FULL = 1, UCC_EP_MAP_STRIDED, UCC_EP_MAP_ARRAY, UCC_EP_MAP_CB } ucc_ep_map_type_t;

struct ucc_ep_map_strided {
    uint64_t start;
    int64_t stride;
};

struct ucc_ep_map_array {
    void *map;
    size_t elem_size;
};

struct ucc_ep_map_cb {
    uint64_t (*cb)(uint64_t team_rank, void *cb_ctx);
    void *cb_ctx;
};

/* Gives the context rank of each of the `ep_num` team ranks. It is read once, at creation. */
typedef struct ucc_ep_map_t {
    ucc_ep_map_type_t type;
    uint64_t ep_num;
    union {
        struct ucc_ep_map_strided strided;
        struct ucc_ep_map_array array;
        struct ucc_ep_map_cb cb;
    };
} ucc_ep_map_t;

typedef void *ucc_p2p_conn_t;

/* Never called. */
typedef struct ucc_team_p2p_conn {
    int (*conn_info_lookup)(void *conn_ctx, uint64_t ep, ucc_p2p_conn_t **info, void *request);
    int (*conn_info_release)(ucc_p2p_conn_t *info);
    void *conn_ctx;
    ucc_status_t (*req_test)(void *request);
    ucc_status_t (*req_free)(void *request);
} ucc_team_p2p_conn_t;

enum ucc_team_flags { UCC_TEAM_FLAG_COLL_WORK_BUFFER = 1 << 0 };

enum ucc_team_params_field {
    UCC_TEAM_PARAM_FIELD_ORDERING = 1 << 0,
    UCC_TEAM_PARAM_FIELD_OUTSTANDING_COLLS = 1 << 1,
    UCC_TEAM_PARAM_FIELD_EP = 1 << 2,
    UCC_TEAM_PARAM_FIELD_EP_LIST = 1 << 3,
    UCC_TEAM_PARAM_FIELD_EP_RANGE = 1 << 4,
    UCC_TEAM_PARAM_FIELD_TEAM_SIZE = 1 << 5,
    UCC_TEAM_PARAM_FIELD_SYNC_TYPE = 1 << 6,
    UCC_TEAM_PARAM_FIELD_OOB = 1 << 7,
    UCC_TEAM_PARAM_FIELD_P2P_CONN = 1 << 8,
    UCC_TEAM_PARAM_FIELD_MEM_PARAMS = 1 << 9,
    UCC_TEAM_PARAM_FIELD_EP_MAP = 1 << 10,
    UCC_TEAM_PARAM_FIELD_ID = 1 << 11,
    UCC_TEAM_PARAM_FIELD_FLAGS = 1 << 12
};

/* A team needs an `oob`, or else an `ep_map` into a context that has one. */
typedef struct ucc_team_params {
    uint64_t mask, flags;
    ucc_post_ordering_t ordering;
    uint64_t outstanding_colls;
    uint64_t ep;
    uint64_t *ep_list;
    ucc_ep_range_type_t ep_range;
    uint64_t team_size;
    ucc_coll_sync_type_t sync_type;
    ucc_team_oob_coll_t oob;
    ucc_team_p2p_conn_t p2p_conn;
    ucc_mem_map_params_t mem_params;
    ucc_ep_map_t ep_map;
    uint64_t id;
} ucc_team_params_t;

enum ucc_team_attr_field {
    UCC_TEAM_ATTR_FIELD_POST_ORDERING = 1 << 0,
    UCC_TEAM_ATTR_FIELD_OUTSTANDING_CALLS = 1 << 1,
    UCC_TEAM_ATTR_FIELD_EP = 1 << 2,
    UCC_TEAM_ATTR_FIELD_EP_RANGE = 1 << 3,
    UCC_TEAM_ATTR_FIELD_SYNC_TYPE = 1 << 4,
    UCC_TEAM_ATTR_FIELD_MEM_PARAMS = 1 << 5,
    UCC_TEAM_ATTR_FIELD_SIZE = 1 << 6,
    UCC_TEAM_ATTR_FIELD_EPS = 1 << 7
};

typedef struct ucc_team_attr {
    uint64_t mask;
    ucc_post_ordering_t ordering;
    uint64_t outstanding_colls;
    uint64_t ep;
    ucc_ep_range_type_t ep_range;
    ucc_coll_sync_type_t sync_type;
    ucc_mem_map_params_t mem_params;
    uint32_t size;
    uint64_t *eps;
} ucc_team_attr_t;

/* Both of these only begin the creation: call ucc_team_create_test until it stops returning
 * UCC_INPROGRESS. A rank that is not `included` does so too, and then destroys its handle. */
ucc_status_t ucc_team_create_post(ucc_context_h *contexts, uint32_t n_contexts,
                                  const ucc_team_params_t *params, ucc_team_h *team);
ucc_status_t ucc_team_create_from_parent(uint64_t my_ep, uint32_t included, ucc_team_h parent,
                                         ucc_team_h *team);
ucc_status_t ucc_team_create_test(ucc_team_h team);
ucc_status_t ucc_team_get_attr(ucc_team_h team, ucc_team_attr_t *attr);
/* Local and immediate. */
ucc_status_t ucc_team_destroy(ucc_team_h team);

/* ---- Collectives ---- */

typedef enum {
    UCC_COLL_TYPE_ALLGATHER = 1 << 0,
    UCC_COLL_TYPE_ALLGATHERV = 1 << 1,
    UCC_COLL_TYPE_ALLREDUCE = 1 << 2,
    UCC_COLL_TYPE_ALLTOALL = 1 << 3,
    UCC_COLL_TYPE_ALLTOALLV = 1 << 4,
    UCC_COLL_TYPE_BARRIER = 1 << 5,
    UCC_COLL_TYPE_BCAST = 1 << 6,
    UCC_COLL_TYPE_FANIN = 1 << 7,
    UCC_COLL_TYPE_FANOUT = 1 << 8,
    UCC_COLL_TYPE_GATHER = 1 << 9,
    UCC_COLL_TYPE_GATHERV = 1 << 10,
    UCC_COLL_TYPE_REDUCE = 1 << 11,
    UCC_COLL_TYPE_REDUCE_SCATTER = 1 << 12,
    UCC_COLL_TYPE_REDUCE_SCATTERV = 1 << 13,
    UCC_COLL_TYPE_SCATTER = 1 << 14,
    UCC_COLL_TYPE_SCATTERV = 1 << 15,
    UCC_COLL_TYPE_LAST
} ucc_coll_type_t;

/* ROCm memory is refused. So is UNKNOWN, if any rank has a GPU runtime other than CUDA loaded. */
typedef enum ucc_memory_type {
    UCC_MEMORY_TYPE_HOST,
    UCC_MEMORY_TYPE_CUDA, UCC_MEMORY_TYPE_CUDA_MANAGED,
    UCC_MEMORY_TYPE_ROCM, UCC_MEMORY_TYPE_ROCM_MANAGED,
    UCC_MEMORY_TYPE_LAST,
    UCC_MEMORY_TYPE_UNKNOWN = UCC_MEMORY_TYPE_LAST
} ucc_memory_type_t;

typedef uint64_t ucc_count_t;
typedef uint64_t ucc_aint_t;
typedef uint16_t ucc_coll_id_t;

typedef struct ucc_coll_buffer_info {
    void *buffer;
    ucc_count_t count; /* the elements in the whole buffer */
    ucc_datatype_t datatype;
    ucc_memory_type_t mem_type;
} ucc_coll_buffer_info_t;

/* Each array has an entry for every rank, in elements. Despite their types, the entries have
 * 32 bits unless the array's 64BIT flag is set. They are copied at init. */
typedef struct ucc_coll_buffer_info_v {
    void *buffer;
    ucc_count_t *counts;
    ucc_aint_t *displacements;
    ucc_datatype_t datatype;
    ucc_memory_type_t mem_type;
} ucc_coll_buffer_info_v_t;

typedef enum {
    UCC_COLL_ARGS_FLAG_IN_PLACE = 1 << 0,
    UCC_COLL_ARGS_FLAG_PERSISTENT = 1 << 1,
    UCC_COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
    UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
    UCC_COLL_ARGS_FLAG_CONTIG_SRC_BUFFER = 1 << 4,
    UCC_COLL_ARGS_FLAG_CONTIG_DST_BUFFER = 1 << 5,
    UCC_COLL_ARGS_FLAG_TIMEOUT = 1 << 6,
    UCC_COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS = 1 << 7,
    UCC_COLL_ARGS_FLAG_SRC_MEMH_GLOBAL = 1 << 8,
    UCC_COLL_ARGS_FLAG_DST_MEMH_GLOBAL = 1 << 9
} ucc_coll_args_flags_t;

typedef enum {
    UCC_COLL_ARGS_HINT_CONTIG_SRC_BUFFER = 1 << 4,
    UCC_COLL_ARGS_HINT_CONTIG_DST_BUFFER = 1 << 5,
    UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_CPU = 1 << 24,
    UCC_COLL_ARGS_HINT_OPTIMIZE_OVERLAP_GPU = 1 << 25,
    UCC_COLL_ARGS_HINT_OPTIMIZE_LATENCY = 1 << 26
} ucc_coll_args_hints_t;

typedef enum { UCC_ERR_TYPE_LOCAL, UCC_ERR_TYPE_GLOBAL } ucc_error_type_t;

/* Runs once for each successful post, inside post or progress. It may finalize the request. */
typedef struct ucc_coll_callback {
    void (*cb)(void *data, ucc_status_t status);
    void *data;
} ucc_coll_callback_t;

enum ucc_coll_args_field {
    UCC_COLL_ARGS_FIELD_FLAGS = 1 << 0,
    UCC_COLL_ARGS_FIELD_TAG = 1 << 1,
    UCC_COLL_ARGS_FIELD_CB = 1 << 2,
    UCC_COLL_ARGS_FIELD_GLOBAL_WORK_BUFFER = 1 << 3,
    UCC_COLL_ARGS_FIELD_ACTIVE_SET = 1 << 4,
    UCC_COLL_ARGS_FIELD_MEM_MAP_SRC_MEMH = 1 << 5,
    UCC_COLL_ARGS_FIELD_MEM_MAP_DST_MEMH = 1 << 6
};

typedef struct ucc_coll_args {
    uint64_t mask;
    ucc_coll_type_t coll_type;
    union {
        ucc_coll_buffer_info_t info;
        ucc_coll_buffer_info_v_t info_v;
    } src, dst;
    ucc_reduction_op_t op;
    uint64_t flags;
    uint64_t root; /* a team rank, with an active set too */
    ucc_error_type_t error_type;
    ucc_coll_id_t tag; /* calls keep their order only among those with the same tag */
    void *global_work_buffer;
    ucc_coll_callback_t cb;
    double timeout; /* seconds from post */
    struct {
        uint64_t start;
        int64_t stride;
        uint64_t size;
    } active_set; /* the team ranks that take part */
    union {
        ucc_mem_map_mem_h local_memh;
        ucc_mem_map_mem_h *global_memh;
    } src_memh, dst_memh;
} ucc_coll_args_t;

typedef struct ucc_coll_req {
    ucc_status_t status;
} ucc_coll_req_t;

ucc_status_t ucc_collective_init(ucc_coll_args_t *args, ucc_coll_req_h *request, ucc_team_h team);
ucc_status_t ucc_collective_post(ucc_coll_req_h request);
ucc_status_t ucc_collective_init_and_post(ucc_coll_args_t *args, ucc_coll_req_h *request, ucc_team_h team);
ucc_status_t ucc_collective_finalize(ucc_coll_req_h request);

/* Only reads the status: ucc_context_progress advances the request. */
static inline ucc_status_t ucc_collective_test(ucc_coll_req_h request) {
    return (ucc_status_t)__atomic_load_n((const int *)&request->status, __ATOMIC_ACQUIRE);
}

/* ---- Execution engines ---- */

typedef enum ucc_ee_type {
    UCC_EE_FIRST,
    UCC_EE_CUDA_STREAM = UCC_EE_FIRST, /* ee_context is the stream */
    UCC_EE_CPU_THREAD,
    UCC_EE_ROCM_STREAM, /* refused */
    UCC_EE_LAST,
    UCC_EE_UNKNOWN = UCC_EE_LAST
} ucc_ee_type_t;

typedef struct ucc_ee_params {
    ucc_ee_type_t ee_type;
    void *ee_context;
    size_t ee_context_size;
} ucc_ee_params_t;

typedef enum ucc_event_type {
    UCC_EVENT_COLLECTIVE_POST = 1 << 0,
    UCC_EVENT_COLLECTIVE_COMPLETE = 1 << 1,
    UCC_EVENT_COMPUTE_COMPLETE = 1 << 2,
    UCC_EVENT_OVERFLOW = 1 << 3
} ucc_event_type_t;

typedef struct ucc_event {
    ucc_event_type_t ev_type;
    void *ev_context;
    size_t ev_context_size;
    ucc_coll_req_h req;
} ucc_ev_t;

ucc_status_t ucc_ee_create(ucc_team_h team, const ucc_ee_params_t *params, ucc_ee_h *ee);
/* Holds `event->req` back until ucc_ee_set_event, which posts it and queues a POST event. */
ucc_status_t ucc_collective_triggered_post(ucc_ee_h ee, ucc_ev_t *event);
ucc_status_t ucc_ee_set_event(ucc_ee_h ee, ucc_ev_t *event);
/* Takes a queued event, to be given back with ucc_ee_ack_event, or returns UCC_ERR_NOT_FOUND. */
ucc_status_t ucc_ee_get_event(ucc_ee_h ee, ucc_ev_t **event);
ucc_status_t ucc_ee_ack_event(ucc_ee_h ee, ucc_ev_t *event);
/* Blocks until an event is queued, and takes it into `*event`. */
ucc_status_t ucc_ee_wait(ucc_ee_h ee, ucc_ev_t *event);
ucc_status_t ucc_ee_destroy(ucc_ee_h ee);

#ifdef __cplusplus
}
#endif

#endif
