//! The library handle: a thread mode and the variables' prefix.

use std::ffi::{c_char, c_uint};

use allhands_core::Op;

use crate::abi::*;
use crate::client::Client;
use crate::config::Config;
use crate::datatype::OPS;
use crate::decode::COLLECTIVES;
use crate::failure::{borrow, entry, invalid, required, unsupported};

pub struct Library {
    pub config: Config,
    pub thread_mode: c_uint,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint) {
    for (place, number) in [(major, API_MAJOR), (minor, API_MINOR), (release, 0)] {
        if !place.is_null() {
            // SAFETY: the caller passes places for the numbers.
            unsafe { place.write(number) };
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version_string() -> *const c_char {
    concat!("1.8.0 (allhands ", env!("CARGO_PKG_VERSION"), ")\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_init_version(
    major: c_uint,
    minor: c_uint,
    params: *const LibParams,
    config: *const Config,
    out: *mut *mut Library,
) -> Status {
    entry("ucc_init", |_| {
        required(params, "parameter structure")?;
        required(out, "place for the library")?;
        if major != API_MAJOR {
            unsupported!(
                "the program was built for UCC {major}.{minor}, but this is the API of UCC {API_MAJOR}.x"
            );
        }
        // SAFETY: the caller passes valid parameters, a live configuration or null, and a place.
        unsafe {
            let given = |field| (*params).mask & field != 0;
            let thread_mode =
                if given(LIB_PARAM_FIELD_THREAD_MODE) { (*params).thread_mode } else { THREAD_SINGLE };
            if thread_mode > THREAD_MULTIPLE {
                invalid!("{thread_mode} is not a thread mode");
            }
            let config = config
                .as_ref()
                .map_or_else(|| Config::read(Client::Other, None, None), |config| Ok(config.clone()))?;
            out.write(Box::into_raw(Box::new(Library { config, thread_mode })));
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_lib_get_attr(library: *const Library, attr: *mut LibAttr) -> Status {
    entry("ucc_lib_get_attr", |_| {
        required(attr, "attribute structure")?;
        // SAFETY: the caller passes a live library and a structure with a mask.
        unsafe {
            let (library, mask) = (borrow(library, "library")?, (*attr).mask);
            if mask & LIB_ATTR_FIELD_THREAD_MODE != 0 {
                (*attr).thread_mode = library.thread_mode;
            }
            if mask & LIB_ATTR_FIELD_COLL_TYPES != 0 {
                (*attr).coll_types = (1 << COLLECTIVES.len()) - 1;
            }
            if mask & LIB_ATTR_FIELD_REDUCTION_TYPES != 0 {
                let served = OPS.iter().enumerate().filter(|(_, op)| !matches!(op, Op::MinLoc | Op::MaxLoc));
                (*attr).reduction_types = served.map(|(number, _)| 1 << number).sum();
            }
            if mask & LIB_ATTR_FIELD_SYNC_TYPE != 0 {
                (*attr).sync_type = NO_SYNC_COLLECTIVES;
            }
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_finalize(library: *mut Library) -> Status {
    entry("ucc_finalize", |_| {
        required(library, "library")?;
        // SAFETY: the caller gives up a handle that `ucc_init_version` made. Contexts keep no pointer to it.
        drop(unsafe { Box::from_raw(library) });
        Ok(OK)
    })
}
