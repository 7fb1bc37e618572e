//! Remote memory: regions, the keys that name them, and access by loads and stores within a host.
//!
//! Nothing here makes a reference to a region's bytes, since a peer may write to them at any time.

mod key;
mod racy;
mod region;
mod remote;

pub(crate) use allhands_tl_shm::racy_copy as copy;
pub(crate) use key::{Address, Key};
pub(crate) use racy::apply;
pub use racy::{Update, UpdateKind};
pub use region::Region;
pub use remote::Remote;
pub(crate) use remote::{Health, access_directly};
