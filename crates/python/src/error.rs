//! From the library's errors to the exceptions of `allhands._errors`.

use allhands_core::Error;
use pyo3::{PyErr, import_exception};

import_exception!(allhands._errors, InvalidArgument);
import_exception!(allhands._errors, Unsupported);
import_exception!(allhands._errors, SettingsError);
import_exception!(allhands._errors, BootstrapError);
import_exception!(allhands._errors, TransportError);
import_exception!(allhands._errors, PeerFailed);
import_exception!(allhands._errors, Mismatch);
import_exception!(allhands._errors, Timeout);
import_exception!(allhands._errors, Revoked);
import_exception!(allhands._errors, Truncated);
import_exception!(allhands._errors, Excluded);
import_exception!(allhands._errors, Closed);
import_exception!(allhands._errors, Cancelled);

/// The exception for an error. It may be called on any thread.
#[cold]
pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidArgument { .. } => InvalidArgument::new_err(message),
        Error::Unsupported { .. } => Unsupported::new_err(message),
        Error::Settings { .. } => SettingsError::new_err(message),
        Error::Bootstrap { .. } => BootstrapError::new_err(message),
        Error::PeerFailed { rank, .. } => PeerFailed::new_err((message, rank)),
        Error::Mismatch { .. } => Mismatch::new_err(message),
        Error::Timeout { .. } => Timeout::new_err(message),
        Error::Revoked { .. } => Revoked::new_err(message),
        Error::Truncated { sent, room, .. } => Truncated::new_err((message, sent, room)),
        Error::Excluded { .. } => Excluded::new_err(message),
        Error::Closed { .. } => Closed::new_err(message),
        _ => TransportError::new_err(message),
    }
}

/// The exception for arguments that do not make a valid call.
#[cold]
pub fn invalid(cause: impl Into<String>) -> PyErr {
    InvalidArgument::new_err(cause.into())
}
