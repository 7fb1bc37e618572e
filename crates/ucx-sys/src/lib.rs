//! Internal to allhands: UCX bindings, loaded at run time.
//!
//! Nothing links against UCX. [`load`] finds it once per process and returns its functions. The bindings
//! come from the headers of UCX 1.13, whose ABI later versions keep.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod config;
mod load;
mod process;
mod signals;

pub use bindings::*;
pub use config::{UserSetting, user_setting};
pub use load::{LoadError, Ucx, Version, load};
