//! Running the application's code from inside the library.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    /// Set while a user's reduction runs, which happens under a context's lock.
    pub(crate) static IN_REDUCTION: Cell<bool> = const { Cell::new(false) };
}

/// Runs the application's code, and says whether it returned. A panic stops here, since the caller may be in
/// the middle of a call whose buffers the engine has.
pub(crate) fn contain(foreign: impl FnOnce()) -> bool {
    let Err(payload) = catch_unwind(AssertUnwindSafe(foreign)) else { return true };
    let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    false
}
