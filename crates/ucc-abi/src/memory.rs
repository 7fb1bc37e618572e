//! Kinds of memory: whether a device's may turn up, and mapped segments.

use std::ffi::c_uint;

use crate::abi::*;
use crate::context::Context;
use crate::failure::{Result, entry, invalid, required, unsupported};

/// Whether this process could pass device memory as `UCC_MEMORY_TYPE_UNKNOWN`.
///
/// An MPI that takes device buffers has loaded their runtime before it starts this library.
pub fn has_devices() -> Result<bool> {
    const RUNTIMES: [&str; 4] =
        ["/libcuda.so", "/libamdhip64.so", "/libhsa-runtime64.so", "/libze_loader.so"];
    match std::env::var("ALLHANDS_UNKNOWN_MEMORY").unwrap_or_default().trim() {
        "" | "auto" => {
            let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
            let mappings = String::from_utf8_lossy(&mappings);
            Ok(RUNTIMES.iter().any(|runtime| mappings.contains(runtime)))
        }
        "host" => Ok(false),
        other => invalid!("ALLHANDS_UNKNOWN_MEMORY={other:?} is not valid: write auto or host"),
    }
}

/// A handle to mapped memory. Transfers need no registration, so it has only to be recognisable.
/// It is flat, since clients copy it between ranks.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Mapping {
    mark: [u8; 8],
    /// The address of this handle if the library allocated it, and 0 in a client's imported copy.
    allocated_at: usize,
}

const MARK: [u8; 8] = *b"allhands";

unsafe fn mapping(handle: *mut Mapping) -> Result<Mapping> {
    required(handle, "memory handle")?;
    // SAFETY: the caller passes a handle or a copy of one.
    let mapping = unsafe { handle.read() };
    if mapping.mark != MARK {
        invalid!("this is not a memory handle that allhands exported");
    }
    Ok(mapping)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_mem_map(
    context: *const Context,
    mode: c_uint,
    params: *const MemMapParams,
    size: *mut usize,
    handle: *mut *mut Mapping,
) -> Status {
    entry("ucc_mem_map", |_| {
        required(context, "context")?;
        required(handle, "place for the memory handle")?;
        match mode {
            MEM_MAP_MODE_EXPORT => {
                required(params, "list of segments")?;
                required(size, "place for the handle's size")?;
                let mapping = Box::into_raw(Box::new(Mapping { mark: MARK, allocated_at: 0 }));
                // SAFETY: the box is new, and the caller passes places for both results.
                unsafe {
                    (*mapping).allocated_at = mapping.addr();
                    size.write(size_of::<Mapping>());
                    handle.write(mapping);
                }
            }
            // SAFETY: the caller passes its own copy of a handle.
            MEM_MAP_MODE_IMPORT => unsafe {
                handle.read().write(Mapping { allocated_at: 0, ..mapping(*handle)? })
            },
            _ => unsupported!("allhands offloads nothing: the mode must be EXPORT or IMPORT"),
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_mem_unmap(handle: *mut *mut Mapping) -> Status {
    entry("ucc_mem_unmap", |_| {
        required(handle, "place of the memory handle")?;
        // SAFETY: the caller gives up a handle. Only one that `ucc_mem_map` boxed holds its own address.
        unsafe {
            if mapping(*handle)?.allocated_at == handle.read().addr() {
                drop(Box::from_raw(handle.replace(std::ptr::null_mut())));
            }
        }
        Ok(OK)
    })
}
