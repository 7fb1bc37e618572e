//! Internal to allhands: contexts, teams and the progress engine.
//!
//! This layer is untyped: an [`Operation`] is pointers, byte counts and a datatype. The Rust API and the C
//! API are both built on it. A [`Context`] owns one engine behind one lock, and a helper thread that runs the
//! engine while the application is away.

mod call;
mod consensus;
mod context;
mod digest;
mod engine;
mod error;
#[cfg(feature = "faults")]
pub mod faults;
#[cfg(not(feature = "faults"))]
mod faults;
#[cfg(any(test, feature = "faults"))]
pub mod fuzz;
mod handlers;
mod helper;
mod host;
pub mod log;
mod memory;
mod onesided;
mod operation;
mod process;
mod recovery;
mod request;
mod settings;
mod shared;
mod survey;
mod team;
mod transfer;
pub mod wait;
mod wire;
mod workers;

pub use allhands_algorithms::{self as algorithms, Collective, Extent, Extents};
pub use allhands_kernels::{self as kernels, Datatype, Op};
pub use allhands_oob::{self as oob, Oob};
pub use allhands_tl_ucp as ucp;

pub use context::{Context, Finished};
pub use engine::{Path, Statistics};
pub use error::{Error, Result};
pub use handlers::{Handler, Notice};
pub use memory::Memory;
pub use onesided::{Region, Remote, Update, UpdateKind};
pub use operation::{Combine, Operation, Reduction};
pub use request::Request;
pub use settings::{Origin, Setting, Settings};
pub use survey::Survey;
pub use team::Team;
pub use transfer::{Grow, Incoming, Landing, Outgoing, Status, Transfer};
