//! Fail points: where tests kill or stop a rank at a named state of a protocol, or hold its messages back.
//!
//! They exist only with the feature `faults`, and do nothing until a test installs its hooks.

/// What a test does at the fail points. They must not call the library.
#[cfg(feature = "faults")]
pub struct Hooks {
    /// Is told each state that this rank reaches.
    pub reach: Box<dyn Fn(&'static str) + Send + Sync>,
    /// Says whether the next piece to this peer must wait, as if the network had no room for it.
    pub holds: Box<dyn Fn(u32) -> bool + Send + Sync>,
}

#[cfg(feature = "faults")]
static HOOKS: std::sync::OnceLock<Hooks> = std::sync::OnceLock::new();

/// Installs the hooks for the rest of the process's life.
///
/// # Panics
/// If there are some already.
#[cfg(feature = "faults")]
pub fn install(hooks: Hooks) {
    assert!(HOOKS.set(hooks).is_ok(), "a process has one set of hooks");
}

#[inline(always)]
pub(crate) fn reach(_state: &'static str) {
    #[cfg(feature = "faults")]
    HOOKS.get().inspect(|hooks| (hooks.reach)(_state));
}

#[inline(always)]
pub(crate) fn holds(_peer: u32) -> bool {
    #[cfg(feature = "faults")]
    if let Some(hooks) = HOOKS.get() {
        return (hooks.holds)(_peer);
    }
    false
}
