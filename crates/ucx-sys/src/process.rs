//! The shared libraries that the process has already loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The path of the first loaded library called `stem`, whatever scope it was loaded into.
///
/// For `libucp` that is `libucp.so.0`, and also `libucp-1a2b3c.so.0`, as Python wheels rename it.
pub(crate) fn loaded(stem: &str) -> Option<PathBuf> {
    unsafe extern "C" fn collect(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid entry, whose name is null or a C string, and `paths` is the
        // vector below, which nothing else uses meanwhile.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                let name = CStr::from_ptr((*info).dlpi_name).to_bytes();
                (*paths.cast::<Vec<PathBuf>>()).push(OsStr::from_bytes(name).into());
            }
        }
        0
    }

    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `collect` gets the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut paths).cast()) };
    paths.into_iter().find(|path| {
        let rest = path.file_name().and_then(|name| name.to_str()?.strip_prefix(stem));
        rest.is_some_and(|rest| rest.starts_with(".so") || rest.starts_with('-'))
    })
}
