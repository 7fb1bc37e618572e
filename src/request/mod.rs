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
/// Moving a `Box` or a `&mut` tells the compiler that nothing else points at its target, which is untrue while the
/// operation runs. Inside a `MaybeUninit` they may move without that.
struct Lent<O>(MaybeUninit<O>);

impl<O> Lent<O> {
    fn new(operation: O) -> Self {
        Self(MaybeUninit::new(operation))
    }

    /// Call it only while the operation is not running.
    fn get(&mut self) -> &mut O {
        // SAFETY: it is initialised from `new` until it is consumed.
        unsafe { self.0.assume_init_mut() }
    }

    /// Call it only while the operation is not running.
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
