//! The kind of memory of an MPI program's buffers, which MPI does not pass on.
//!
//! The core detects CUDA memory in each call. It cannot serve the memory of other GPUs, so if any rank has such a
//! runtime loaded at start-up, all ranks leave their calls to the MPI.

use allhands_core::{MemoryKind, cuda};

use crate::variables;

/// Why calls are not served in a job for which [`are_possible`] holds on some rank.
pub const REASON: &str = "a rank has a GPU runtime other than CUDA loaded, so buffers of unknown type may be \
                          device memory; if none is, set ALLHANDS_UNKNOWN_MEMORY=host";

/// Whether the user has said that buffers of unknown type are the host's. The error is a mistake in that setting.
fn is_declared_host() -> Result<bool, String> {
    variables::is_second_of("ALLHANDS_UNKNOWN_MEMORY", ["auto", "host"])
}

/// The kind of a buffer of unknown type.
pub fn unknown_kind() -> MemoryKind {
    if is_declared_host() == Ok(true) { MemoryKind::Host } else { MemoryKind::Unknown }
}

/// Whether this process could pass device memory that we cannot serve. The error is a mistake in the setting.
///
/// An MPI that takes device buffers has loaded their runtime by the time it is initialised.
pub fn are_possible() -> Result<bool, String> {
    Ok(!is_declared_host()? && cuda::has_other_runtime())
}
