//! The messages that several front ends give, and the core's errors worded for a program that calls MPI or UCC.

use allhands_core::Error;
pub use allhands_core::no_such_root;

/// How the core's messages advise `Team::shrink`, which neither interface has.
const SHRINK_ADVICE: [&str; 2] =
    ["; shrink the team to go on without it", ". Shrink the team to get one that works"];

/// The error's message, without the advice that such a program cannot follow.
pub fn message(error: &Error) -> String {
    SHRINK_ADVICE.iter().fold(error.to_string(), |message, advice| message.replace(advice, ""))
}

/// Why a buffer of `length` elements is refused where it must hold one equal block for each of `size` ranks.
#[cold]
pub fn indivisible(length: usize, size: usize) -> String {
    format!(
        "{length} elements do not make {size} equal blocks; make the length a multiple of the team's size"
    )
}

/// The error when no out-of-band channel can be made from the launcher's environment.
pub fn ranks_not_found(cause: std::io::Error) -> Error {
    Error::bootstrap(format!("the other ranks could not be found: {cause}"))
}

#[cfg(test)]
mod tests {
    use allhands_core::oob::Threads;
    use allhands_core::wait::block_on;
    use allhands_core::{Collective, Context, Operation, Settings};

    use super::*;

    /// The error of a barrier after `fail` has been done to a context of one rank.
    fn error_after(fail: fn(&Context, &str)) -> Error {
        let channel = Box::new(Threads::group(1).remove(0));
        let context = block_on(Context::new(Settings::default(), channel)).unwrap();
        let world = context.world();
        fail(&context, "on purpose");
        // SAFETY: a barrier has no buffers.
        unsafe { world.run(&Operation::new(Collective::Barrier)) }.unwrap_err()
    }

    #[test]
    fn no_message_advises_to_shrink() {
        let errors = [Context::abandon, Context::revoke].map(error_after);
        assert!(matches!(errors, [Error::PeerFailed { .. }, Error::Revoked { .. }]), "{errors:?}");
        for message in errors.iter().map(message) {
            assert!(
                message.contains("on purpose") && !message.to_lowercase().contains("shrink"),
                "{message}"
            );
        }
    }
}
