//! What an MPI program's buffers may be, which MPI does not say. CUDA memory is found in each call. Other makers'
//! device memory can only fail a call, so their runtimes make all ranks refuse if they are there from the start.

use allhands_core::{MemoryKind, cuda};

/// Why calls are not served in a job for which [`are_possible`] holds on some rank.
pub const REASON: &str = "a rank has a GPU runtime other than CUDA loaded, so buffers of unknown type may be \
                          device memory; if none is, set ALLHANDS_UNKNOWN_MEMORY=host";

/// Whether the user has said that buffers of unknown type are the host's. The error is a mistake in that setting.
fn is_declared_host() -> Result<bool, String> {
    match std::env::var("ALLHANDS_UNKNOWN_MEMORY").unwrap_or_default().trim() {
        "" | "auto" => Ok(false),
        "host" => Ok(true),
        other => Err(format!("ALLHANDS_UNKNOWN_MEMORY={other:?} is not valid: write auto or host")),
    }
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
