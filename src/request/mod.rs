//! Operations that run while the application does something else.
//!
//! The engine holds pointers into a running operation's buffers. Each kind of request has its own way to keep
//! them valid if it is dropped, and relies on no destructor running: one that is leaked leaks what it owns, and
//! only a scope, which waits, accepts what is borrowed.

mod failed;
mod owned;
mod pending;
mod persistent;
mod scope;

use std::mem::{ManuallyDrop, MaybeUninit};

pub use failed::Failed;
pub use owned::Request;
pub use pending::{Pending, wait_all, wait_any, wait_next};
pub use persistent::{Persistent, Startable, start_all};
pub use scope::{Scope, ScopedRequest};

/// An operation that the engine may point into.
///
/// To move a `Box` or a `&mut` is to claim that nothing else points at its target. To move this is not.
struct Lent<O>(MaybeUninit<O>);

impl<O> Lent<O> {
    fn new(operation: O) -> Self {
        Self(MaybeUninit::new(operation))
    }

    /// Only while it does not run.
    fn get(&mut self) -> &mut O {
        // SAFETY: it is initialised from `new` until it is consumed.
        unsafe { self.0.assume_init_mut() }
    }

    /// Only while it does not run.
    fn into_inner(self) -> O {
        // SAFETY: it is initialised, and is not dropped again.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<O> Drop for Lent<O> {
    fn drop(&mut self) {
        // SAFETY: it is initialised, and this is its last use.
        unsafe { self.0.assume_init_drop() }
    }
}

const POLLED_AGAIN: &str = "a request was used after it had been awaited to its end";
