//! The tests' own calls into the driver, which an application would make.

use std::ffi::{CString, c_char, c_int, c_long, c_void};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use libloading::Library;

use crate::common::{self, Job, Net};

const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/standin");

pub fn is_real() -> bool {
    std::env::var("GPU").is_ok_and(|it| it == "real")
}

/// For a test that watches the driver or makes it fail.
pub fn has_standin() -> bool {
    if is_real() && common::is_parent() {
        common::skip("it needs the stand-in driver");
    }
    !is_real()
}

/// A job whose ranks can load the driver.
pub fn job(size: usize, net: Net) -> Job {
    static BUILT: OnceLock<bool> = OnceLock::new();
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/cuda/tests/standin/build");
    if common::is_parent() && !is_real() {
        assert!(BUILT.get_or_init(|| Command::new(build).arg(FOLDER).status().unwrap().success()));
    }
    Job::new(size, net)
}

/// Loads the driver at its first use, which is after the context was made.
pub fn library() -> &'static Library {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    let path = if is_real() { "libcuda.so.1".into() } else { format!("{FOLDER}/libcuda.so.1") };
    // SAFETY: the driver's initialisers have no requirements.
    LIBRARY.get_or_init(|| unsafe { Library::new(path) }.unwrap())
}

/// Calls a function whose arguments are all integers or pointers, and returns its status.
///
/// # Safety
/// The arguments are valid for it.
unsafe fn status(name: &str, arguments: &[usize]) -> c_int {
    let [a, b, c, d] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
    // SAFETY: such arguments travel in registers, and a function ignores those that it does not have.
    unsafe { library().get::<extern "C" fn(usize, usize, usize, usize) -> c_int>(name.as_bytes()) }.unwrap()(
        a, b, c, d,
    )
}

/// # Safety
/// As for [`status`].
pub unsafe fn call(name: &str, arguments: &[usize]) {
    // SAFETY: the arguments suit the function of this name, as the caller guarantees.
    assert_eq!(unsafe { status(name, arguments) }, 0, "{name} failed");
}

/// # Safety
/// As for [`status`], with a place for the result before the arguments.
pub unsafe fn get(name: &str, arguments: &[usize]) -> usize {
    let mut result = 0usize;
    // SAFETY: `result` outlives the call, and the caller guarantees that the other arguments suit the function.
    unsafe { call(name, &[&[(&raw mut result).expose_provenance()], arguments].concat()) };
    result
}

/// Runs calls with a GPU's primary context current. Outside of this, the library finds no context. If there are not
/// that many GPUs, they are used in turn.
pub fn on_gpu<T>(gpu: usize, calls: impl FnOnce() -> T) -> T {
    // SAFETY: these take only numbers, and the context that they have returned.
    unsafe {
        call("cuInit", &[0]);
        let device = get("cuDeviceGet", &[gpu % get("cuDeviceGetCount", &[])]);
        call("cuCtxPushCurrent_v2", &[get("cuDevicePrimaryCtxRetain", &[device])]);
        let result = calls();
        get("cuCtxPopCurrent_v2", &[]);
        result
    }
}

/// One of the stand-in's counts.
pub fn count(name: &str) -> usize {
    let name = CString::new(name).unwrap();
    // SAFETY: `contexts.c` defines it with this signature.
    let count = unsafe { library().get::<extern "C" fn(*const c_char) -> c_long>(b"standin_count") }.unwrap();
    count(name.as_ptr()) as usize
}

/// A code for [`fail`] that ends the process.
pub const KILL: usize = 9999;

/// Has one of the stand-in's functions return an error, once it has succeeded so many more times.
pub fn fail(name: &str, after: usize, code: usize) {
    let name = CString::new(name).unwrap();
    // SAFETY: it copies the name, and returns nothing.
    unsafe { status("standin_fail", &[name.as_ptr().expose_provenance(), after, code]) };
}

/// Has the stand-in's launches do nothing.
pub fn break_kernels() {
    // SAFETY: it takes and returns nothing.
    unsafe { status("standin_break_kernels", &[]) };
}

/// A stream on the first GPU, whose work waits until [`release`](Self::release).
pub struct HeldStream {
    handle: usize,
    word: &'static AtomicU32,
}

impl HeldStream {
    pub fn new() -> Self {
        // SAFETY: the word is pinned, initialised, and never freed.
        on_gpu(0, || unsafe {
            let (handle, word) = (get("cuStreamCreateWithPriority", &[1, 0]), get("cuMemAllocHost_v2", &[4]));
            (word as *mut u32).write(0);
            call("cuStreamWaitValue32_v2", &[handle, get("cuMemHostGetDevicePointer_v2", &[word, 0]), 1, 0]);
            Self { handle, word: AtomicU32::from_ptr(word as *mut u32) }
        })
    }

    pub fn stream(&self) -> allhands::cuda::Stream {
        // SAFETY: the handle is a `CUstream`, which is never destroyed.
        unsafe { allhands::cuda::Stream::from_raw(self.handle as *mut c_void) }
    }

    /// # Safety
    /// Both are CUDA memory of that length, until the copy has run.
    pub unsafe fn copy(&self, into: usize, from: usize, len: usize) {
        // SAFETY: the stream is never destroyed, and both addresses have `len` bytes until the copy has run.
        on_gpu(0, || unsafe { call("cuMemcpyAsync", &[into, from, len, self.handle]) });
    }

    /// Lets its work run, and waits for that.
    pub fn release(&self) {
        self.word.store(1, SeqCst);
        // SAFETY: the stream is of this context.
        on_gpu(0, || unsafe { call("cuStreamSynchronize", &[self.handle]) });
    }
}
