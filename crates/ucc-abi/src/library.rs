//! The library handle: a thread mode and the variables' prefix.

use std::ffi::{c_char, c_uint};

use allhands_core::Op;

use crate::abi::*;
use crate::client::Client;
use crate::config::Config;
use crate::datatype::OPS;
use crate::decode::COLLECTIVES;
use crate::failure::{entry, invalid, unsupported};
use crate::handle::{Handle, Out, Owned, Structure};

pub struct Library {
    pub config: Config,
    pub thread_mode: c_uint,
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    for (out, number) in [(major, API_MAJOR), (minor, API_MINOR), (release, 0)] {
        if let Some(place) = out.optional() {
            place.write(number);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_get_version_string() -> *const c_char {
    concat!("1.8.0 (allhands ", env!("CARGO_PKG_VERSION"), ")\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ucc_init_version(
    major: c_uint,
    minor: c_uint,
    params: Structure<LibParams>,
    config: Handle<Config>,
    out: Out<Box<Library>>,
) -> Status {
    entry("ucc_init", |_| {
        let (params, out) = (params.fields("parameter structure")?, out.place("place for the library")?);
        if major != API_MAJOR {
            unsupported!(
                "the program was built for UCC {major}.{minor}, but this is the API of UCC {API_MAJOR}.x"
            );
        }
        let thread_mode = params.thread_mode().unwrap_or(THREAD_SINGLE);
        if thread_mode > THREAD_MULTIPLE {
            invalid!("{thread_mode} is not a thread mode");
        }
        let config = match config.optional() {
            Some(config) => config.clone(),
            None => Config::read(Client::Other, None, None)?,
        };
        out.write(Box::new(Library { config, thread_mode }));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_lib_get_attr(library: Handle<Library>, attr: Structure<LibAttr>) -> Status {
    entry("ucc_lib_get_attr", |_| {
        let (attr, library) = (attr.fields("attribute structure")?, library.get("library")?);
        let served = OPS.iter().enumerate().filter(|(_, op)| !matches!(op, Op::MinLoc | Op::MaxLoc));
        attr.thread_mode(|| library.thread_mode);
        attr.coll_types(|| (1 << COLLECTIVES.len()) - 1);
        attr.reduction_types(|| served.map(|(number, _)| 1 << number).sum());
        attr.sync_type(|| NO_SYNC_COLLECTIVES);
        Ok(OK)
    })
}

/// Contexts keep no pointer to the library.
#[unsafe(no_mangle)]
extern "C" fn ucc_finalize(library: Owned<Library>) -> Status {
    entry("ucc_finalize", |_| library.free("library"))
}
