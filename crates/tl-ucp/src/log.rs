//! Keeps the errors and warnings that UCX logs during our calls off the application's output, so that they
//! can go into our own errors instead. Other users of UCX in the process are not affected, and with
//! `UCX_LOG_LEVEL` set, UCX prints them too.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use allhands_ucx_sys::{UCS_LOG_LEVEL_ERROR, UCS_LOG_LEVEL_WARN, Ucx, ucs_log_level_t, user_setting};

const KEPT_LINES: usize = 4;
const STOP: c_uint = 0;
const PASS_ON: c_uint = 1;

static VERBOSE: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CAPTURING: Cell<bool> = const { Cell::new(false) };
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" {
    fn vsnprintf(into: *mut c_char, size: usize, format: *const c_char, arguments: *mut c_void) -> c_int;
}

pub(crate) fn install(ucx: &Ucx) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        VERBOSE.store(user_setting("LOG_LEVEL").is_some(), Relaxed);
        // SAFETY: `dladdr` fills `info` with the name of the library that holds `handle`. Reopening that with
        // `RTLD_NODELETE` keeps the handler valid for as long as UCX may call it.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(handle as *const c_void, &mut info) != 0 {
                libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
            }
            ucx.ucs_log_push_handler(Some(handle));
        }
    });
}

/// While this lives, what UCX logs on this thread is captured.
pub(crate) struct Capture(bool);

#[inline]
pub(crate) fn capture() -> Capture {
    Capture(CAPTURING.replace(true))
}

impl Drop for Capture {
    #[inline]
    fn drop(&mut self) {
        CAPTURING.set(self.0);
    }
}

/// The last few lines captured on this thread since the previous call.
pub(crate) fn take() -> Vec<String> {
    LINES.try_with(RefCell::take).unwrap_or_default()
}

/// `status`, followed by what UCX has logged about it.
pub(crate) fn explain(status: &str) -> String {
    match take().join("; ") {
        lines if lines.is_empty() => status.into(),
        lines => format!("{status} ({lines})"),
    }
}

unsafe extern "C" fn handle(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: ucs_log_level_t,
    _component: *const c_void,
    format: *const c_char,
    arguments: *mut c_void,
) -> c_uint {
    if !CAPTURING.get() || !matches!(level, UCS_LOG_LEVEL_ERROR | UCS_LOG_LEVEL_WARN) {
        return PASS_ON;
    }
    let mut buffer = [0; 512];
    // SAFETY: UCX passes a format with its arguments, and starts the list afresh for each handler.
    // `vsnprintf` terminates what it writes.
    let line = unsafe {
        vsnprintf(buffer.as_mut_ptr(), buffer.len(), format, arguments);
        CStr::from_ptr(buffer.as_ptr()).to_string_lossy()
    };
    // UCX warns of our TCP settings when TCP is not in use. The user could do nothing about that.
    if line.starts_with("invalid configuration") {
        return STOP;
    }
    // UCX does read `UCX_CONFIG_DIR`, but reports it as an unused variable.
    if line.starts_with("unused env") && line.contains("variable: UCX_CONFIG_DIR") {
        return STOP;
    }
    // The thread's storage is gone if a transport is dropped while the thread exits.
    let _ = LINES.try_with(|lines| {
        let mut lines = lines.borrow_mut();
        if lines.len() == KEPT_LINES {
            lines.remove(0);
        }
        lines.push(line.split_whitespace().collect::<Vec<_>>().join(" "));
    });
    if VERBOSE.load(Relaxed) { PASS_ON } else { STOP }
}
