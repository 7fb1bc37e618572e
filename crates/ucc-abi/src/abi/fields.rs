//! Safe access to the fields of the structures that clients initialise only in part.

use std::ffi::c_uint;

use super::*;
use crate::handle::Fields;

/// Defines getters. `field: type` is always initialised. `field: type, if word & BIT` is so only if that bit
/// is set, and its getter returns an `Option`.
macro_rules! getters {
    ($($structure:ty { $($field:ident: $type:ty $(, if $word:ident & $bit:ident)?;)* })*) => {$(
        impl Fields<'_, $structure> {
            $(getters!(@one $field: $type $(, $word & $bit)?);)*
        }
    )*};
    (@one $field:ident: $type:ty $(, $word:ident & $bit:ident)?) => {
        #[inline(always)]
        pub fn $field(self) -> getters!(@type $type $(, $bit)?) {
            $(Option::<u64>::from(self.$word()).filter(|word| word & $bit != 0)?;)?
            // SAFETY: the structure is live. The client initialises this field always, or with the bit above.
            unsafe { (*self.as_ptr()).$field }.into()
        }
    };
    (@type $type:ty) => { $type };
    (@type $type:ty, $bit:ident) => { Option<$type> };
}

getters! {
    LibParams {
        mask: u64;
        thread_mode: c_uint, if mask & LIB_PARAM_FIELD_THREAD_MODE;
    }
    ContextParams {
        mask: u64;
        r#type: c_uint, if mask & CONTEXT_PARAM_FIELD_TYPE;
        oob: OobColl, if mask & CONTEXT_PARAM_FIELD_OOB;
    }
    TeamParams {
        mask: u64;
        ordering: c_uint, if mask & TEAM_PARAM_FIELD_ORDERING;
        outstanding_colls: u64, if mask & TEAM_PARAM_FIELD_OUTSTANDING_COLLS;
        ep: u64, if mask & TEAM_PARAM_FIELD_EP;
        ep_list: *const u64, if mask & TEAM_PARAM_FIELD_EP_LIST;
        ep_range: c_uint, if mask & TEAM_PARAM_FIELD_EP_RANGE;
        team_size: u64, if mask & TEAM_PARAM_FIELD_TEAM_SIZE;
        oob: OobColl, if mask & TEAM_PARAM_FIELD_OOB;
        id: u64, if mask & TEAM_PARAM_FIELD_ID;
    }
    CollArgs {
        mask: u64;
        coll_type: c_uint;
        flags: u64, if mask & COLL_ARGS_FIELD_FLAGS;
        tag: u16, if mask & COLL_ARGS_FIELD_TAG;
        cb: Callback, if mask & COLL_ARGS_FIELD_CB;
        active_set: ActiveSet, if mask & COLL_ARGS_FIELD_ACTIVE_SET;
        timeout: f64, if flags & COLL_ARGS_FLAG_TIMEOUT;
    }
    GenericOps {
        mask: u64;
        flags: u64, if mask & GENERIC_DT_OPS_FIELD_FLAGS;
        contig_size: usize, if flags & GENERIC_DT_OPS_FLAG_CONTIG;
        reduce: ReduceCallback, if flags & GENERIC_DT_OPS_FLAG_REDUCE;
    }
    EeParams { ee_type: c_uint; ee_context: *mut c_void; }
    Event { req: RequestHandle; }
    LibAttr { mask: u64; }
    ContextAttr { mask: u64; }
    TeamAttr { mask: u64; }
}

/// Defines setters, which compute and write a field only if the mask asks for it.
macro_rules! setters {
    ($($structure:ty { $($field:ident: $type:ty, if $bits:expr;)* })*) => {$(
        impl Fields<'_, $structure> {$(
            pub fn $field(self, value: impl FnOnce() -> $type) {
                if self.mask() & $bits != 0 {
                    // SAFETY: the structure is live, and the client has passed it to be filled in.
                    unsafe { (*self.as_ptr()).$field = value() };
                }
            }
        )*}
    )*};
}

setters! {
    LibAttr {
        thread_mode: c_uint, if LIB_ATTR_FIELD_THREAD_MODE;
        coll_types: u64, if LIB_ATTR_FIELD_COLL_TYPES;
        reduction_types: u64, if LIB_ATTR_FIELD_REDUCTION_TYPES;
        sync_type: c_uint, if LIB_ATTR_FIELD_SYNC_TYPE;
    }
    ContextAttr {
        r#type: c_uint, if CONTEXT_ATTR_FIELD_TYPE;
        sync_type: c_uint, if CONTEXT_ATTR_FIELD_SYNC_TYPE;
        ctx_addr: *const u8, if CONTEXT_ATTR_FIELD_CTX_ADDR;
        ctx_addr_len: usize, if CONTEXT_ATTR_FIELD_CTX_ADDR | CONTEXT_ATTR_FIELD_CTX_ADDR_LEN;
        global_work_buffer_size: u64, if CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE;
    }
    TeamAttr {
        ordering: c_uint, if TEAM_ATTR_FIELD_POST_ORDERING;
        outstanding_colls: u64, if TEAM_ATTR_FIELD_OUTSTANDING_CALLS;
        ep: u64, if TEAM_ATTR_FIELD_EP;
        ep_range: c_uint, if TEAM_ATTR_FIELD_EP_RANGE;
        sync_type: c_uint, if TEAM_ATTR_FIELD_SYNC_TYPE;
        mem_params: MemMapParams, if TEAM_ATTR_FIELD_MEM_PARAMS;
        size: u32, if TEAM_ATTR_FIELD_SIZE;
        eps: *const u64, if TEAM_ATTR_FIELD_EPS;
    }
}
