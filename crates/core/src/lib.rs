//! Internal to allhands: contexts, teams and the progress engine.
//!
//! This layer is untyped: an [`Operation`] is pointers, byte counts and a datatype. All front ends are built on
//! it. Each module below uses only those in the rows under its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `runtime` | The public handles, the lock, threads, waiting, bootstrap and close. Only it has a clock. |
//! | `engine`, `events` | Start operations, make progress, and pass events between the subsystems. |
//! | `fault` | The watchdog, the stall protocol, agreement and the FIN handshake. |
//! | `status` | Reports of what ranks are doing, and the diagnosis of a hang from them. |
//! | `dispatch`, `starting` | Hand each incoming message, and each new transfer, to its subsystem. |
//! | `irregular` | Collectives of several steps, and exchanges on graphs. |
//! | `coll`, `p2p`, `rma` | Collectives, tagged and active messages, and remote memory. |
//! | `base`, `parts` | The state that those share, and operations that consist of several parts. |
//! | `requests`, `teams` | The completion table; groups, sequence numbers and call history. |
//! | `staging` | Where an operation's CUDA buffers are, and messages that pass through host memory to or from them. |
//! | `channel` | Peers, credit, the unexpected and control queues, and the send and receive state machines. |
//! | `fabric` | Routes and transports. |
//! | `buffer`, `wire`, `settings` and the others | Plain types. |

mod base;
mod buffer;
mod call;
mod channel;
mod coll;
mod digest;
mod dispatch;
mod engine;
mod error;
mod events;
mod fabric;
mod fail_points;
mod fault;
mod foreign;
#[cfg(any(test, feature = "faults"))]
pub mod fuzz;
mod host;
mod irregular;
pub mod log;
mod operation;
mod p2p;
mod parts;
mod process;
mod requests;
mod rma;
mod runtime;
mod settings;
#[cfg(test)]
#[path = "../tests/simulation/mod.rs"]
mod simulation;
mod staging;
mod starting;
pub mod status;
mod teams;
mod transfer;
mod wire;

/// Hooks with which tests inject faults.
#[cfg(feature = "faults")]
pub mod faults {
    pub use crate::fail_points::{Hooks, install};
}

pub use allhands_algorithms::{self as algorithms, Collective, Extent, Extents};
pub use allhands_cuda as cuda;
pub use allhands_kernels::{self as kernels, Datatype, Op};
pub use allhands_oob::{self as oob, Oob};

pub use buffer::{Combine, Grow};
pub use call::Irregular;
pub use error::{Error, Result};
pub use fabric::{NetworkChoice, NetworkKind, Path, Statistics, ucp};
pub use irregular::{Block, Edge, Graph, NeighbourPlan, Strided, complete_shape};
pub use operation::{Operation, Reduction, no_such_root};
pub use rma::Remote;
pub use runtime::{
    Context, Finished, Handler, Incoming, Listener, Memory, Notice, Outgoing, Pieces, Prepared, RecvBuffer,
    Region, Request, Survey, Team, Transfer, Vectors, wait,
};
pub use settings::{Origin, Setting, Settings, switch as parse_switch};
pub use staging::{MemoryKind, ptx};
pub use transfer::Status;
pub use wire::{Update, UpdateKind};

/// Hash tables with a fixed seed, so that the engine behaves alike in every run.
type Map<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;
type Set<K> = hashbrown::HashSet<K, foldhash::fast::FixedState>;
