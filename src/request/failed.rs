//! An error that hands buffers back.

use std::fmt;

use crate::Error;

/// The failure of an operation that owned its buffers. `?` turns it into an [`Error`], and drops them.
///
/// ```
/// # let world = allhands::Context::from_env()?.world();
/// let no_such_root = world.size();
/// let failed = world.start(allhands::Bcast::new(vec![1, 2, 3], no_such_root)).unwrap_err();
/// assert!(matches!(failed.error, allhands::Error::InvalidArgument { .. }));
/// assert_eq!(failed.buffers, [1, 2, 3]);
/// # Ok::<(), allhands::Error>(())
/// ```
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffers, which nothing uses any more.
    pub buffers: B,
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
