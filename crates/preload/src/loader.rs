//! Finds symbols among the libraries that the process has loaded.

use std::ffi::{CStr, CString, c_int, c_void};
use std::num::NonZeroUsize;
use std::ops::Range;

use allhands_frontend::linker::{self, Loaded, Symbol};

/// The address of a function or an object.
pub type Address = NonZeroUsize;

/// A loaded library, which this keeps from being unloaded.
pub struct Library {
    handle: Loaded,
    pub path: CString,
    /// Where it is mapped.
    pub span: Range<usize>,
}

impl Library {
    /// The library, other than this one, that defines `name`.
    pub fn defining(name: &str) -> Option<Self> {
        let address = anywhere(name)?.get();
        let (path, span) = loaded().into_iter().find(|(_, span)| span.contains(&address))?;
        Some(Self { handle: Loaded::at(&path)?, path, span })
    }

    /// Its own definition of `name`.
    pub fn own(&self, name: &str) -> Option<Address> {
        find(name, |name| self.handle.symbol(name))
    }

    /// The object that the program knows as `name`. An executable has its own copy of each that it names.
    pub fn object(&self, name: &str) -> Option<Address> {
        find(name, |name| self.handle.variable(name))
    }
}

/// The definition that the program would get without this library.
pub fn next(name: &str) -> Option<Address> {
    find(name, linker::next)
}

/// As [`next`], but also in libraries that were opened with `RTLD_LOCAL`, as Python does.
pub fn anywhere(name: &str) -> Option<Address> {
    next(name).or_else(|| {
        let libraries = loaded();
        let (_, ours) = libraries.iter().find(|(_, span)| span.contains(&(anywhere as *const ()).addr()))?;
        // The executable has an empty path, and its handle would search the global scope again.
        libraries.iter().filter(|(path, _)| !path.is_empty()).find_map(|(path, _)| {
            find(name, |name| Loaded::at(path)?.symbol(name)).filter(|address| !ours.contains(&address.get()))
        })
    })
}

fn find(name: &str, look_up: impl FnOnce(&CStr) -> Option<Symbol>) -> Option<Address> {
    look_up(&CString::new(name).ok()?).map(Symbol::expose_provenance)
}

/// The path of each loaded object, and where it is mapped.
fn loaded() -> Vec<(CString, Range<usize>)> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, with its name and program headers, and `list` is ours.
        unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let segments = || headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
            let at = |offset: Option<u64>| info.dlpi_addr.wrapping_add(offset.unwrap_or(0)) as usize;
            let start = at(segments().map(|it| it.p_vaddr).min());
            let end = at(segments().map(|it| it.p_vaddr + it.p_memsz).max());
            let list = &mut *list.cast::<Vec<(CString, Range<usize>)>>();
            list.push((CStr::from_ptr(info.dlpi_name).to_owned(), start..end));
        }
        0
    }
    let mut list = Vec::new();
    // SAFETY: `note` gets the list that it expects.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut list).cast()) };
    list
}
