//! What the library chose and did.

use std::fmt;

use allhands_core::{self as core, Path, algorithms::Choice};

/// The algorithm of a call. It displays as the fields of a tuning rule, such as `knomial:radix=4`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Algorithm(pub(crate) Choice);

impl Algorithm {
    /// Its name, as in tuning rules.
    pub fn name(&self) -> &'static str {
        self.0.name()
    }

    /// Its radix, if it has one.
    pub fn radix(&self) -> Option<usize> {
        (self.0.radix != 0).then_some(self.0.radix as usize)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How data reaches a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// It is this rank.
    Myself,
    /// Through shared memory.
    #[non_exhaustive]
    SharedMemory {
        /// Whether the kernel copies large messages straight from one process to the other.
        single_copy: bool,
    },
    /// Through UCX.
    #[non_exhaustive]
    Ucx {
        /// UCX's transports and devices, once the two ranks are connected.
        lanes: Option<String>,
    },
    /// Through the library's own TCP sockets.
    #[non_exhaustive]
    Tcp {
        /// This rank's network interface, once the two ranks are connected.
        device: Option<String>,
    },
}

/// The transport between hosts, and why it was chosen. It displays as both.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Network {
    /// `ucx` or `tcp`, as in `ALLHANDS_NETWORK`.
    pub name: &'static str,
    /// Such as `UCX_TLS is set`.
    pub reason: String,
}

impl Network {
    pub(crate) fn of(choice: core::NetworkChoice) -> Self {
        Self { name: choice.kind.name(), reason: choice.reason }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, because {}", self.name.to_uppercase(), self.reason)
    }
}

impl Transport {
    pub(crate) fn of(path: Path) -> Self {
        match path {
            Path::Myself => Self::Myself,
            Path::Shm { single_copy } => Self::SharedMemory { single_copy },
            Path::Ucp { lanes, .. } => Self::Ucx { lanes },
            Path::Tcp { device } => Self::Tcp { device },
        }
    }
}

/// Named counts of what a context has done, for tests and diagnosis. The names may change between releases.
///
/// ```
/// # let context = allhands::Context::from_env()?;
/// for (name, count) in context.statistics().iter() {
///     println!("{name}: {count}");
/// }
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone)]
pub struct Statistics(pub(crate) core::Statistics);

impl Statistics {
    /// The count with this name.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter().find_map(|(known, count)| (known == name).then_some(count))
    }

    /// All names and counts.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        allhands_frontend::statistics::named(&self.0)
    }
}

impl fmt::Debug for Statistics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
