//! Tells Open MPI's communicators apart.
//!
//! Teams of the same ranks normally pair up in the order of their creation. But MPI lets ranks
//! create communicators in different orders, from threads or by `MPI_Comm_idup`. The `id` that
//! Open MPI 5 passes would settle that, except that it is a local index, which differs between the
//! members of a communicator made from a group. So its own name for the communicator is asked for.

use std::ffi::{CStr, c_char, c_void};

use crate::abi::EpMapCb;

/// The file that holds this code, if it is Open MPI's library or its UCC component.
fn file_of(code: *const c_void) -> Option<&'static CStr> {
    // SAFETY: `dladdr` fills in the structure. Open MPI stays loaded for as long as it calls us.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code, &mut info);
        CStr::from_ptr(info.dli_fname.as_ref()?)
    };
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next()?;
    (name.starts_with(b"libmpi.so") || name.starts_with(b"mca_coll_ucc")).then_some(path)
}

/// Whether this code is Open MPI's.
pub fn owns(code: *const c_void) -> bool {
    file_of(code).is_some()
}

/// A digest of the context id of the communicator whose ranks `map` gives. All members get the same.
///
/// # Safety
/// Open MPI has just passed this map, so its `cb_ctx` is the communicator.
pub unsafe fn communicator(map: EpMapCb) -> Option<u64> {
    let file = file_of(map.cb? as *const c_void)?;
    // SAFETY: the library is loaded and stays so. Where it has this function, that takes a
    // communicator and returns a string that is valid until this thread's next calls.
    let name = unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
        let symbol = libc::dlsym(library, c"ompi_comm_print_cid".as_ptr());
        libc::dlclose(library);
        let print: Option<unsafe extern "C" fn(*mut c_void) -> *const c_char> = std::mem::transmute(symbol);
        CStr::from_ptr(print?(map.cb_ctx))
    };
    // FNV-1a.
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    Some(name.to_bytes().iter().fold(0xcbf2_9ce4_8422_2325, mix))
}
