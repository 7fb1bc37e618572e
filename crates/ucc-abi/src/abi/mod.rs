//! The C types and constants, named as in the header but without `ucc_` or `UCC_`.
//!
//! Callers leave unused fields uninitialised, enums included. So enums are plain integers here,
//! and the structures are read field by field through raw pointers, never through references: see `fields`.

mod fields;
#[cfg(test)]
mod tests;

use std::ffi::{c_int, c_uint, c_void};

use crate::datatype::DatatypeHandle;
use crate::request::RequestHandle;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, i64)] = &[$($((stringify!($name), $name as i64),)*)*];
    };
}

macro_rules! structures {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name { $(pub $field: $type,)* }
        )*
        #[cfg(test)]
        const LAYOUTS: &[tests::Layout] = &[$(tests::Layout {
            name: $c_name,
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*],
        },)*];
    };
}

pub type Status = c_int;

constants! {
    Status {
        OK = 0,
        INPROGRESS = 1,
        OPERATION_INITIALIZED = 2,
        ERR_NOT_SUPPORTED = -1,
        ERR_NOT_IMPLEMENTED = -2,
        ERR_INVALID_PARAM = -3,
        ERR_NO_MEMORY = -4,
        ERR_NO_RESOURCE = -5,
        ERR_NO_MESSAGE = -6,
        ERR_NOT_FOUND = -7,
        ERR_TIMED_OUT = -8,
        ERR_IO_ERROR = -9,
    }
    c_uint {
        API_MAJOR = 1,
        API_MINOR = 8,
        THREAD_SINGLE = 0,
        THREAD_MULTIPLE = 2,
        NO_SYNC_COLLECTIVES = 0,
        CONFIG_PRINT_CONFIG = 1 << 0,
        CONFIG_PRINT_HEADER = 1 << 1,
        CONTEXT_EXCLUSIVE = 0,
        COLLECTIVE_POST_ORDERED = 0,
        COLLECTIVE_POST_UNORDERED = 1,
        COLLECTIVE_INIT_ORDERED = 2,
        COLLECTIVE_EP_RANGE_CONTIG = 0,
        EP_MAP_FULL = 1,
        EP_MAP_STRIDED = 2,
        EP_MAP_ARRAY = 3,
        EP_MAP_CB = 4,
        COLL_TYPE_ALLGATHER = 1 << 0,
        COLL_TYPE_ALLREDUCE = 1 << 2,
        COLL_TYPE_ALLTOALL = 1 << 3,
        COLL_TYPE_BARRIER = 1 << 5,
        COLL_TYPE_BCAST = 1 << 6,
        COLL_TYPE_REDUCE_SCATTER = 1 << 12,
        MEMORY_TYPE_HOST = 0,
        MEMORY_TYPE_CUDA = 1,
        MEMORY_TYPE_CUDA_MANAGED = 2,
        MEMORY_TYPE_UNKNOWN = 5,
        MEM_MAP_MODE_EXPORT = 0,
        MEM_MAP_MODE_IMPORT = 1,
        EE_CUDA_STREAM = 0,
        EE_CPU_THREAD = 1,
        EVENT_COLLECTIVE_POST = 1 << 0,
    }
    u64 {
        DATATYPE_GENERIC = 1,
        DATATYPE_SHIFT = 3,
        DATATYPE_CLASS_MASK = 7,
        GENERIC_DT_OPS_FIELD_FLAGS = 1 << 0,
        GENERIC_DT_OPS_FLAG_CONTIG = 1 << 0,
        GENERIC_DT_OPS_FLAG_REDUCE = 1 << 1,
        LIB_PARAM_FIELD_THREAD_MODE = 1 << 0,
        LIB_ATTR_FIELD_THREAD_MODE = 1 << 0,
        LIB_ATTR_FIELD_COLL_TYPES = 1 << 1,
        LIB_ATTR_FIELD_REDUCTION_TYPES = 1 << 2,
        LIB_ATTR_FIELD_SYNC_TYPE = 1 << 3,
        CONTEXT_PARAM_FIELD_TYPE = 1 << 0,
        CONTEXT_PARAM_FIELD_OOB = 1 << 2,
        CONTEXT_ATTR_FIELD_TYPE = 1 << 0,
        CONTEXT_ATTR_FIELD_SYNC_TYPE = 1 << 1,
        CONTEXT_ATTR_FIELD_CTX_ADDR = 1 << 2,
        CONTEXT_ATTR_FIELD_CTX_ADDR_LEN = 1 << 3,
        CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE = 1 << 4,
        TEAM_PARAM_FIELD_ORDERING = 1 << 0,
        TEAM_PARAM_FIELD_OUTSTANDING_COLLS = 1 << 1,
        TEAM_PARAM_FIELD_EP = 1 << 2,
        TEAM_PARAM_FIELD_EP_LIST = 1 << 3,
        TEAM_PARAM_FIELD_EP_RANGE = 1 << 4,
        TEAM_PARAM_FIELD_TEAM_SIZE = 1 << 5,
        TEAM_PARAM_FIELD_OOB = 1 << 7,
        TEAM_PARAM_FIELD_EP_MAP = 1 << 10,
        TEAM_PARAM_FIELD_ID = 1 << 11,
        TEAM_ATTR_FIELD_POST_ORDERING = 1 << 0,
        TEAM_ATTR_FIELD_OUTSTANDING_CALLS = 1 << 1,
        TEAM_ATTR_FIELD_EP = 1 << 2,
        TEAM_ATTR_FIELD_EP_RANGE = 1 << 3,
        TEAM_ATTR_FIELD_SYNC_TYPE = 1 << 4,
        TEAM_ATTR_FIELD_MEM_PARAMS = 1 << 5,
        TEAM_ATTR_FIELD_SIZE = 1 << 6,
        TEAM_ATTR_FIELD_EPS = 1 << 7,
        COLL_ARGS_FIELD_FLAGS = 1 << 0,
        COLL_ARGS_FIELD_TAG = 1 << 1,
        COLL_ARGS_FIELD_CB = 1 << 2,
        COLL_ARGS_FIELD_ACTIVE_SET = 1 << 4,
        COLL_ARGS_FLAG_IN_PLACE = 1 << 0,
        COLL_ARGS_FLAG_PERSISTENT = 1 << 1,
        COLL_ARGS_FLAG_COUNT_64BIT = 1 << 2,
        COLL_ARGS_FLAG_DISPLACEMENTS_64BIT = 1 << 3,
        COLL_ARGS_FLAG_TIMEOUT = 1 << 6,
        COLL_ARGS_FLAG_MEM_MAPPED_BUFFERS = 1 << 7,
    }
}

structures! {
    LibParams = "ucc_lib_params_t" {
        mask: u64,
        thread_mode: c_uint,
        coll_types: u64,
        reduction_types: u64,
        sync_type: c_uint,
    }
    LibAttr = "ucc_lib_attr_t" {
        mask: u64,
        thread_mode: c_uint,
        coll_types: u64,
        reduction_types: u64,
        sync_type: c_uint,
    }
    OobColl = "ucc_oob_coll_t" {
        allgather: Option<OobAllgather>,
        req_test: Option<OobRequestCall>,
        req_free: Option<OobRequestCall>,
        coll_info: *mut c_void,
        n_oob_eps: u32,
        oob_ep: u32,
    }
    MemMap = "ucc_mem_map_t" {
        address: *mut c_void,
        len: usize,
    }
    MemMapParams = "ucc_mem_map_params_t" {
        segments: *mut MemMap,
        n_segments: u64,
    }
    ContextParams = "ucc_context_params_t" {
        mask: u64,
        r#type: c_uint,
        sync_type: c_uint,
        oob: OobColl,
        ctx_id: u64,
        mem_params: MemMapParams,
    }
    ContextAttr = "ucc_context_attr_t" {
        mask: u64,
        r#type: c_uint,
        sync_type: c_uint,
        ctx_addr: *const u8,
        ctx_addr_len: usize,
        global_work_buffer_size: u64,
    }
    EpMapStrided = "struct ucc_ep_map_strided" {
        start: u64,
        stride: i64,
    }
    EpMapArray = "struct ucc_ep_map_array" {
        map: *const c_void,
        elem_size: usize,
    }
    EpMapCb = "struct ucc_ep_map_cb" {
        cb: Option<unsafe extern "C" fn(u64, *mut c_void) -> u64>,
        cb_ctx: *mut c_void,
    }
    // `strided` stands for the anonymous union of the three structures above.
    EpMap = "ucc_ep_map_t" {
        r#type: c_uint,
        ep_num: u64,
        strided: EpMapStrided,
    }
    TeamParams = "ucc_team_params_t" {
        mask: u64,
        flags: u64,
        ordering: c_uint,
        outstanding_colls: u64,
        ep: u64,
        ep_list: *const u64,
        ep_range: c_uint,
        team_size: u64,
        sync_type: c_uint,
        oob: OobColl,
        p2p_conn: [usize; 5],
        mem_params: MemMapParams,
        ep_map: EpMap,
        id: u64,
    }
    TeamAttr = "ucc_team_attr_t" {
        mask: u64,
        ordering: c_uint,
        outstanding_colls: u64,
        ep: u64,
        ep_range: c_uint,
        sync_type: c_uint,
        mem_params: MemMapParams,
        size: u32,
        eps: *const u64,
    }
    BufferInfo = "ucc_coll_buffer_info_t" {
        buffer: *mut u8,
        count: u64,
        datatype: DatatypeHandle,
        mem_type: c_uint,
    }
    BufferInfoV = "ucc_coll_buffer_info_v_t" {
        buffer: *mut u8,
        counts: *const c_void,
        displacements: *const c_void,
        datatype: DatatypeHandle,
        mem_type: c_uint,
    }
    Callback = "ucc_coll_callback_t" {
        cb: Option<unsafe extern "C" fn(*mut c_void, Status)>,
        data: *mut c_void,
    }
    ActiveSet = "__typeof__(((ucc_coll_args_t *)0)->active_set)" {
        start: u64,
        stride: i64,
        size: u64,
    }
    CollArgs = "ucc_coll_args_t" {
        mask: u64,
        coll_type: c_uint,
        src: Side,
        dst: Side,
        op: c_uint,
        flags: u64,
        root: u64,
        error_type: c_uint,
        tag: u16,
        global_work_buffer: *mut c_void,
        cb: Callback,
        timeout: f64,
        active_set: ActiveSet,
        src_memh: *mut c_void,
        dst_memh: *mut c_void,
    }
    ReduceParams = "ucc_reduce_cb_params_t" {
        mask: u64,
        src1: *const u8,
        src2: *const u8,
        dst: *mut u8,
        n_vectors: usize,
        count: usize,
        stride: usize,
        dt: *const c_void,
        cb_ctx: *mut c_void,
    }
    ReduceCallback = "__typeof__(((ucc_generic_dt_ops_t *)0)->reduce)" {
        cb: Option<unsafe extern "C" fn(*const ReduceParams) -> Status>,
        cb_ctx: *mut c_void,
    }
    GenericOps = "ucc_generic_dt_ops_t" {
        mask: u64,
        flags: u64,
        contig_size: usize,
        start_pack: *const c_void,
        start_unpack: *const c_void,
        packed_size: *const c_void,
        pack: *const c_void,
        unpack: *const c_void,
        finish: *const c_void,
        reduce: ReduceCallback,
    }
    EeParams = "ucc_ee_params_t" {
        ee_type: c_uint,
        ee_context: *mut c_void,
        ee_context_size: usize,
    }
    Event = "ucc_ev_t" {
        ev_type: c_uint,
        ev_context: *mut c_void,
        ev_context_size: usize,
        req: RequestHandle,
    }
}

pub type OobAllgather =
    unsafe extern "C" fn(*mut u8, *mut u8, usize, *mut c_void, *mut *mut c_void) -> Status;
pub type OobRequestCall = unsafe extern "C" fn(*mut c_void) -> Status;

/// The source or the destination of a collective.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Side {
    pub info: BufferInfo,
    pub info_v: BufferInfoV,
}
