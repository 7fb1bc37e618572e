//! Whether an MPI program's buffers may be in a GPU's memory, which MPI does not say.

/// Why calls are not served in a job for which [`are_possible`] holds on some rank.
pub const REASON: &str = "a rank has a GPU runtime loaded, so buffers of unknown type may be device memory; \
                          if none is, set ALLHANDS_UNKNOWN_MEMORY=host";

/// Whether this process could pass device memory. The error is a mistake in `ALLHANDS_UNKNOWN_MEMORY`.
///
/// An MPI that takes device buffers has loaded their runtime by the time it is initialised.
pub fn are_possible() -> Result<bool, String> {
    const RUNTIMES: [&str; 4] =
        ["/libcuda.so", "/libamdhip64.so", "/libhsa-runtime64.so", "/libze_loader.so"];
    match std::env::var("ALLHANDS_UNKNOWN_MEMORY").unwrap_or_default().trim() {
        "" | "auto" => {
            let mappings = std::fs::read("/proc/self/maps").unwrap_or_default();
            let mappings = String::from_utf8_lossy(&mappings);
            Ok(RUNTIMES.iter().any(|runtime| mappings.contains(runtime)))
        }
        "host" => Ok(false),
        other => Err(format!("ALLHANDS_UNKNOWN_MEMORY={other:?} is not valid: write auto or host")),
    }
}
