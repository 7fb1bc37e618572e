//! Finds the driver once the application has loaded it, which may be long after our start.
//!
//! Asking the dynamic loader takes a lock, which is too slow for every call. So while there is no driver, the
//! addresses that were asked about are remembered as host memory, until the next watchdog tick. Such an entry could
//! only be wrong if, within that tick, the program loaded and initialised the driver and got device memory at that
//! very address. Initialising alone takes eight ticks.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::driver::{Driver, Error, Result};

const NAME: &str = "libcuda.so";

static DRIVER: OnceLock<Driver> = OnceLock::new();
/// The loader's count of loaded objects when they were last searched in vain.
static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
static HOST_ADDRESSES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

#[inline(always)]
fn entry(address: usize) -> &'static AtomicUsize {
    &HOST_ADDRESSES[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58]
}

/// Whether an address has lately been found to be host memory. Null counts as that.
#[inline(always)]
pub fn is_known_host(address: *const u8) -> bool {
    (entry(address.addr()).load(Relaxed) == address.addr()) | address.is_null()
}

/// Makes the next calls look for the driver again.
pub fn forget_host_addresses() {
    HOST_ADDRESSES.iter().filter(|it| it.load(Relaxed) != 0).for_each(|it| it.store(0, Relaxed));
}

/// Whether the process has a CUDA driver.
pub fn is_loaded() -> bool {
    loaded().is_some()
}

/// The driver to ask about an address. Without one, the address is remembered as host memory.
pub(crate) fn driver_for(address: *const u8) -> Option<&'static Driver> {
    loaded().or_else(|| {
        entry(address.addr()).store(address.addr(), Relaxed);
        None
    })
}

/// The driver, if the application has loaded it.
pub(crate) fn loaded() -> Option<&'static Driver> {
    if let Some(driver) = DRIVER.get() {
        return Some(driver);
    }
    let mut search = Search { count: SEARCHED_AT.load(Acquire), is_new: false, paths: Vec::new() };
    // SAFETY: `visit` gets the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    for path in search.paths {
        // SAFETY: this loads nothing, so no initialiser runs.
        let library = unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) };
        if let Some(driver) = library.ok().and_then(Driver::new) {
            DRIVER.get_or_init(|| driver);
            forget_host_addresses();
        }
    }
    SEARCHED_AT.store(search.count, Release);
    DRIVER.get()
}

/// Loads the driver, for a program that asks us for device memory.
pub(crate) fn load() -> Result<&'static Driver> {
    const CALL: &str = "loading libcuda.so.1";
    if let Some(driver) = loaded() {
        return Ok(driver);
    }
    // SAFETY: the driver's initialisers have no requirements.
    let _library = unsafe { Library::new(format!("{NAME}.1")) }.map_err(|error| Error::new(CALL, error))?;
    loaded().ok_or_else(|| Error::new(CALL, "a library that is no CUDA driver"))
}

struct Search {
    count: u64,
    /// Whether objects have been loaded since the last search.
    is_new: bool,
    paths: Vec<PathBuf>,
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid description, and `loaded` its own `Search`.
    let (object, search) = unsafe { (&*object, &mut *search.cast::<Search>()) };
    search.is_new |= std::mem::replace(&mut search.count, object.dlpi_adds) != object.dlpi_adds;
    if search.is_new && !object.dlpi_name.is_null() {
        // SAFETY: the name is a string, which lives while the loader's lock is held.
        let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(object.dlpi_name) }.to_bytes()));
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(NAME.as_bytes())) {
            search.paths.push(path.into());
        }
    }
    c_int::from(!search.is_new)
}
