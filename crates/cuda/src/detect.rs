//! Finds the driver once the application has loaded it, which may be long after our start.
//!
//! Asking the dynamic loader takes a lock, which is too slow for every call. So while there is no driver, the
//! addresses that were asked about are remembered as host memory, until the next watchdog tick. Such an entry could
//! only be wrong if, within that tick, the program loaded and initialised the driver and got device memory at that
//! very address. Initialising alone takes eight ticks.
//!
//! The same search finds other makers' runtimes. With one of those, the kernel is asked whether the host can read an
//! address, so that their device memory gives an error and not a crash.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::driver::{Driver, Error, Result};

const NAME: &str = "libcuda.so";
/// Those of ROCm and Level Zero.
const OTHER_RUNTIMES: [&str; 3] = ["libamdhip64.so", "libhsa-runtime64.so", "libze_loader.so"];

static DRIVER: OnceLock<Driver> = OnceLock::new();
static HAS_OTHER_RUNTIME: AtomicBool = AtomicBool::new(false);
/// The loader's count of loaded objects when they were last searched.
static SEARCHED_AT: AtomicU64 = AtomicU64::new(0);
static HOST_ADDRESSES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

#[inline(always)]
fn entry(address: usize) -> &'static AtomicUsize {
    &HOST_ADDRESSES[address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58]
}

/// Whether an address has lately been found to be host memory. Null counts as host memory.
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

/// Whether it has the runtime of another maker's accelerators.
pub fn has_other_runtime() -> bool {
    search();
    HAS_OTHER_RUNTIME.load(Relaxed)
}

/// For an address that is not CUDA's: fails if it is another device's. Without any driver, it is remembered.
pub(crate) fn confirm_host(address: *const u8) -> Result {
    // Without a driver, the caller has just searched.
    let has_driver = DRIVER.get().inspect(|_| search()).is_some();
    if !HAS_OTHER_RUNTIME.load(Relaxed) {
        if !has_driver {
            entry(address.addr()).store(address.addr(), Relaxed);
        }
    } else if !address.is_null() && !is_readable(address) {
        let cause = "memory that the host cannot read; that of ROCm and Level Zero is not supported, so copy it first";
        return Err(Error::new("the check of a buffer", cause));
    }
    Ok(())
}

/// Whether the host can read this address. Where the system call is forbidden, any address counts as readable.
fn is_readable(address: *const u8) -> bool {
    let mut byte = 0u8;
    let [into, from] =
        [&raw mut byte, address.cast_mut()].map(|it| libc::iovec { iov_base: it.cast(), iov_len: 1 });
    // SAFETY: the kernel checks the source, and writes only to our byte.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &into, 1, &from, 1, 0) };
    read == 1 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// The driver, if the application has loaded it.
pub(crate) fn loaded() -> Option<&'static Driver> {
    if DRIVER.get().is_none() {
        search();
    }
    DRIVER.get()
}

/// Looks through the loaded libraries, if there are new ones.
fn search() {
    let mut search = Search { count: SEARCHED_AT.load(Acquire), is_new: false, paths: Vec::new() };
    // SAFETY: `visit` gets the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    for path in search.paths.into_iter().filter(|_| DRIVER.get().is_none()) {
        // SAFETY: this loads nothing, so no initialiser runs.
        let library = unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) };
        if let Some(driver) = library.ok().and_then(Driver::new) {
            DRIVER.get_or_init(|| driver);
            forget_host_addresses();
        }
    }
    SEARCHED_AT.store(search.count, Release);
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
    // SAFETY: the loader passes a valid description, and `search` its own `Search`.
    let (object, search) = unsafe { (&*object, &mut *search.cast::<Search>()) };
    search.is_new |= std::mem::replace(&mut search.count, object.dlpi_adds) != object.dlpi_adds;
    if search.is_new && !object.dlpi_name.is_null() {
        // SAFETY: the name is a string, which lives while the loader's lock is held.
        let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(object.dlpi_name) }.to_bytes()));
        let is =
            |library: &str| path.file_name().is_some_and(|it| it.as_bytes().starts_with(library.as_bytes()));
        if is(NAME) {
            search.paths.push(path.into());
        } else if OTHER_RUNTIMES.into_iter().any(is) {
            HAS_OTHER_RUNTIME.store(true, Relaxed);
        }
    }
    c_int::from(!search.is_new)
}
