//! The boundary of every C entry: failures become statuses here, and panics stop here.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use allhands_core::Error;
use allhands_frontend::{errors, print};

use crate::abi::*;
use crate::client::Client;

/// Set if the user asked for no messages at all.
pub static QUIET: AtomicBool = AtomicBool::new(false);

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// A status and its cause, one pointer wide so that the hot path returns it in a register.
#[derive(Debug)]
pub struct Failure(Box<Details>);

#[derive(Debug)]
struct Details {
    status: Status,
    cause: String,
    /// Whether this is what a rank sees when another has skipped a call.
    suggests_skipped_call: bool,
}

/// Returns `UCC_ERR_INVALID_PARAM` with a formatted cause.
macro_rules! invalid {
    ($($cause:tt)*) => {
        return Err($crate::failure::Failure::new($crate::abi::ERR_INVALID_PARAM, format_args!($($cause)*)))
    };
}

/// Returns `UCC_ERR_NOT_SUPPORTED` with a formatted cause.
macro_rules! unsupported {
    ($($cause:tt)*) => {
        return Err($crate::failure::Failure::new($crate::abi::ERR_NOT_SUPPORTED, format_args!($($cause)*)))
    };
}

pub(crate) use {invalid, unsupported};

impl Failure {
    #[cold]
    #[inline(never)]
    pub fn new(status: Status, cause: std::fmt::Arguments) -> Self {
        Self(Box::new(Details { status, cause: cause.to_string(), suggests_skipped_call: false }))
    }

    pub fn status(&self) -> Status {
        self.0.status
    }

    pub fn cause(&self) -> &str {
        &self.0.cause
    }

    /// Prints the cause, which the status alone cannot convey, and returns the status.
    #[cold]
    pub fn report(&self, entry: &str, client: Client) -> Status {
        if let Some(name) = client.with_fallback() {
            let advice = client.mismatch_advice().filter(|_| self.0.suggests_skipped_call);
            let advice = advice.map(|advice| format!(" {advice}.")).unwrap_or_default();
            let cause = self.cause();
            print(&format!("{entry}: {cause}.{advice} {name} cannot handle this error, so the process ends"));
            // SAFETY: both may be called at any time. Exit handlers are skipped, since those of MPI
            // would wait for the other ranks.
            unsafe {
                libc::fflush(std::ptr::null_mut());
                libc::_exit(libc::EXIT_FAILURE);
            }
        }
        if !QUIET.load(Relaxed) {
            print(&format!("{entry}: {}", self.cause()));
        }
        self.status()
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::InvalidArgument { .. } | Error::Settings { .. } | Error::Mismatch { .. } => {
                ERR_INVALID_PARAM
            }
            Error::Unsupported { .. } => ERR_NOT_SUPPORTED,
            Error::Timeout { .. } => ERR_TIMED_OUT,
            Error::Transport { .. } | Error::Closed { .. } => ERR_NO_RESOURCE,
            _ => ERR_NO_MESSAGE,
        };
        let cause = errors::message(&error);
        let suggests_skipped_call = match error {
            Error::Mismatch { .. } | Error::Timeout { .. } => true,
            Error::PeerFailed { .. } => cause.contains("without making this call"),
            _ => false,
        };
        Self(Box::new(Details { status, cause, suggests_skipped_call }))
    }
}

/// Runs the body of the C function `name`. The body sets the client as soon as it knows it.
#[inline(always)]
pub fn entry(name: &str, body: impl FnOnce(&mut Client) -> Result<Status>) -> Status {
    let mut client = Client::Other;
    match catch_unwind(AssertUnwindSafe(|| body(&mut client))) {
        Ok(Ok(status)) => status,
        Ok(Err(failure)) => failure.report(name, client),
        Err(_) => Failure::new(ERR_NO_MESSAGE, format_args!("the panic above is a bug in allhands"))
            .report(name, client),
    }
}

/// Refuses a null buffer or array.
#[inline(always)]
pub fn required<T>(pointer: *const T, what: &str) -> Result {
    if pointer.is_null() {
        return Err(null(what));
    }
    Ok(())
}

#[cold]
#[inline(never)]
pub fn null(what: &str) -> Failure {
    Failure::new(ERR_INVALID_PARAM, format_args!("the {what} is NULL"))
}

#[unsafe(no_mangle)]
extern "C" fn ucc_status_string(status: Status) -> *const c_char {
    let text = match status {
        OK => c"Success",
        INPROGRESS => c"Operation in progress",
        OPERATION_INITIALIZED => c"Operation initialized",
        ERR_NOT_SUPPORTED => c"Operation is not supported",
        ERR_NOT_IMPLEMENTED => c"Not implemented",
        ERR_INVALID_PARAM => c"Invalid parameter",
        ERR_NO_MEMORY => c"Out of memory",
        ERR_NO_RESOURCE => c"A resource is not available",
        ERR_NO_MESSAGE => c"Failed; the log has the cause",
        ERR_NOT_FOUND => c"Not found",
        ERR_TIMED_OUT => c"Timeout expired",
        ERR_IO_ERROR => c"Input/output error",
        _ => c"Unknown status",
    };
    text.as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(entry("test", |_| panic!("on purpose")), ERR_NO_MESSAGE);
    }
}
