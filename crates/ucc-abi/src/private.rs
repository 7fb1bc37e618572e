//! NOT PART OF THE API: the private symbols of UCC's library that its own `ucc_test_mpi` and
//! `ucc_perftest` link. They exist so that those programs run on this library.

#![allow(non_upper_case_globals, reason = "the names are UCC's")]

use std::ffi::{c_char, c_int, c_uint, c_void};

use allhands_core::algorithms::parse_bytes;
use allhands_frontend::print;

use crate::abi::*;
use crate::datatype;
use crate::failure::{entry, invalid};
use crate::handle::{Out, Text};

/// Where `ucc_test_mpi` reads a team's size, as 32 bits, from its handle.
pub const TEAM_SIZE_OFFSET: usize = 360;

#[unsafe(no_mangle)]
static ucc_dt_predefined_sizes: [usize; 18] = datatype::SIZES;

#[repr(transparent)]
struct Names([*const c_char; 7]);

// SAFETY: the strings are constants.
unsafe impl Sync for Names {}

#[unsafe(no_mangle)]
static ucc_memory_type_names: Names = Names([
    c"host".as_ptr(),
    c"cuda".as_ptr(),
    c"cuda-managed".as_ptr(),
    c"rocm".as_ptr(),
    c"rocm-managed".as_ptr(),
    c"unknown".as_ptr(),
    c"not-applicable".as_ptr(),
]);

/// The header before the memory that it describes.
#[repr(C)]
struct Allocation {
    memory_type: c_uint,
    from_pool: c_int,
    address: *mut c_void,
}

#[unsafe(no_mangle)]
extern "C" fn ucc_mc_available(memory_type: c_uint) -> Status {
    if memory_type == MEMORY_TYPE_HOST { OK } else { ERR_NOT_SUPPORTED }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_mc_alloc(out: *mut *mut Allocation, bytes: usize, memory_type: c_uint) -> Status {
    if memory_type != MEMORY_TYPE_HOST {
        return ERR_NOT_SUPPORTED;
    }
    // SAFETY: the block has room for the header, and the caller passes a place for its address.
    unsafe {
        let header = libc::malloc(bytes.saturating_add(size_of::<Allocation>())).cast::<Allocation>();
        if header.is_null() {
            return ERR_NO_MEMORY;
        }
        header.write(Allocation { memory_type, from_pool: 0, address: header.add(1).cast() });
        out.write(header);
    }
    OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_mc_free(header: *mut Allocation) -> Status {
    // SAFETY: the caller gives up what `ucc_mc_alloc` made.
    unsafe { libc::free(header.cast()) };
    OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_mc_memcpy(
    to: *mut u8,
    from: *const u8,
    bytes: usize,
    to_type: c_uint,
    from_type: c_uint,
) -> Status {
    if to_type != MEMORY_TYPE_HOST || from_type != MEMORY_TYPE_HOST {
        return ERR_NOT_SUPPORTED;
    }
    // SAFETY: the caller's buffers are that long.
    unsafe { to.copy_from(from, bytes) };
    OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_mc_memset(to: *mut u8, value: c_int, bytes: usize, memory_type: c_uint) -> Status {
    if memory_type != MEMORY_TYPE_HOST {
        return ERR_NOT_SUPPORTED;
    }
    // SAFETY: the caller's buffer is that long.
    unsafe { to.write_bytes(value as u8, bytes) };
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucc_str_to_memunits(string: Text, out: Out<usize>) -> Status {
    entry("ucc_str_to_memunits", |_| {
        match parse_bytes(&string.read().unwrap_or_default()) {
            Ok(bytes) => out.place("place for the size")?.write(bytes),
            Err(cause) => invalid!("{cause}"),
        }
        Ok(OK)
    })
}

/// Its only callers are failed assertions. The format's arguments are not read.
#[unsafe(no_mangle)]
extern "C" fn ucc_fatal_error_format(file: Text, line: c_uint, _function: Text, format: Text) -> ! {
    let (file, format) = (file.read().unwrap_or_default(), format.read().unwrap_or_default());
    print(&format!("the program failed an assertion at {file}:{line}: {format}"));
    std::process::abort()
}

/// This serves only `ucc_perftest`'s pattern files. It ignores its arguments, which the C calling
/// convention allows.
#[unsafe(no_mangle)]
extern "C" fn ucc_ini_parse_file() -> Status {
    ERR_NOT_SUPPORTED
}
