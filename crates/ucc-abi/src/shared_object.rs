//! Asks the dynamic linker about the shared objects of this process.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

use allhands_frontend::linker::Loaded;

/// A loaded library, or the executable.
pub struct SharedObject {
    base: usize,
    pub path: CString,
}

impl SharedObject {
    /// The object that holds this address.
    pub fn containing(address: *const c_void) -> Option<Self> {
        // SAFETY: zeros are valid in `Dl_info`. `dladdr` takes any address, and leaves the name null or
        // a terminated string, which is copied at once.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            Some(Self { base: info.dli_fbase.addr(), path: CStr::from_ptr(info.dli_fname.as_ref()?).into() })
        }
    }

    /// This library.
    pub fn ours() -> Option<Self> {
        Self::containing(Self::ours as *const _)
    }

    /// The object whose code has called into this library on this thread.
    pub fn caller() -> Option<Self> {
        const DEPTH: usize = 64;
        let (ours, mut frames) = (Self::ours()?, [null_mut(); DEPTH]);
        // SAFETY: the array has room for that many return addresses.
        unsafe { libc::backtrace(frames.as_mut_ptr(), DEPTH as _) };
        let objects = frames.into_iter().filter_map(|address| Self::containing(address));
        // A sanitizer's wrapper of `backtrace` puts a frame of its own before ours.
        objects.skip_while(|object| object.base != ours.base).find(|object| object.base != ours.base)
    }

    /// The last part of its path.
    pub fn file_name(&self) -> &[u8] {
        self.path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// A handle to look up its symbols with.
    pub fn open(&self) -> Option<Loaded> {
        Loaded::at(&self.path)
    }

    /// Whether this object itself defines the symbol.
    pub fn defines(&self, name: &CStr) -> bool {
        let owner = self.open().and_then(|object| Self::containing(object.symbol(name)?.as_ptr()));
        owner.is_some_and(|owner| owner.base == self.base)
    }
}
