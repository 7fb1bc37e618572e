//! The errors of setting up a transport and adding peers.

use allhands_ucx_sys::LoadError;

/// Why a transport could not be made, or a peer could not be added.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no usable UCX.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// A list of transports or devices is empty, or names something that does not exist.
    #[error("UCX has no network device for {wanted}; choose among these (transport/device): {existing}")]
    NoDevice {
        /// The lists, and where they were set.
        wanted: String,
        /// What this host has.
        existing: String,
    },
    /// The chosen RDMA devices cannot be used.
    #[error("UCX cannot use RDMA: {0}")]
    Rdma(String),
    /// A call of UCX failed.
    #[error(
        "UCX could not {action}: {cause}; check the UCX_* variables, any ucx.conf and `ulimit -n`, or set \
         UCX_LOG_LEVEL=debug to learn more"
    )]
    Ucx {
        /// What was tried.
        action: &'static str,
        /// UCX's status, and what it logged.
        cause: String,
    },
    /// The bytes are not what [`Transport::address`](crate::Transport::address) returned.
    #[error("the peer's UCX address is damaged or from another version of allhands; pass it on unchanged")]
    BadAddress,
    /// The peer differs in something that must match.
    #[error("{what} is {ours} here but {theirs} at the peer; it must be the same on every rank")]
    Incompatible {
        /// The setting.
        what: &'static str,
        /// Our value.
        ours: String,
        /// The peer's value.
        theirs: String,
    },
    /// The key already stands for another context.
    #[error("peer {0} already has a different address; use a new key for a new context")]
    KeyTaken(u32),
}
