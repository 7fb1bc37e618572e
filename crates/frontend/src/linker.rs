//! Looks up symbols in the libraries that the process has loaded. It never loads one.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

/// The address of a function or a variable.
pub type Symbol = NonNull<c_void>;

/// A reference to a loaded library, which keeps it from being unloaded.
pub struct Loaded(NonNull<c_void>);

// SAFETY: the dynamic linker's handles are valid on every thread, and its functions are thread-safe.
unsafe impl Send for Loaded {}
// SAFETY: as above.
unsafe impl Sync for Loaded {}

impl Loaded {
    /// `None` unless the process has loaded the library with this path.
    pub fn at(path: &CStr) -> Option<Self> {
        // SAFETY: the path is terminated, and `RTLD_NOLOAD` runs no code.
        NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }).map(Self)
    }

    /// The definition in this library, or else in those that it links.
    pub fn symbol(&self, name: &CStr) -> Option<Symbol> {
        find(self.0.as_ptr(), name)
    }

    /// The variable that this library's code uses. An executable that names a variable holds the copy that counts,
    /// so the global scope is searched first.
    pub fn variable(&self, name: &CStr) -> Option<Symbol> {
        find(libc::RTLD_DEFAULT, name).or_else(|| self.symbol(name))
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and this gives up only the reference that `at` has taken.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// The definition that follows, in the global scope, the library that this crate is linked into.
pub fn next(name: &CStr) -> Option<Symbol> {
    find(libc::RTLD_NEXT, name)
}

fn find(handle: *mut c_void, name: &CStr) -> Option<Symbol> {
    // SAFETY: the handle is open or one of the linker's constants, and the name is terminated.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        // This clears a failure's message, which the program would mistake for one of its own.
        libc::dlerror();
        NonNull::new(address)
    }
}
