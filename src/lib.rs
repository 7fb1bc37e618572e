//! Collective communication over shared memory, TCP and UCX: fast, and an error instead of a hang.
//!
//! ```
//! use allhands::{Context, Sum};
//!
//! let context = Context::from_env()?; // under any launcher, or alone
//! let world = context.world();
//!
//! let mut ranks = [1];
//! world.allreduce(&mut ranks, Sum)?;
//! assert_eq!(ranks, [world.size()]);
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! Start four copies of that program with `allhands run -n 4`, `mpirun`, `srun` or `torchrun`.
//!
//! A [`Context`] connects this rank to the others, and a [`Team`] is an ordered set of ranks. The common calls
//! are methods of the team, which block. Every [`Operation`] is also a value, such as [`Allreduce`], and there
//! are four ways to run one:
//!
//! | Call | Buffers | Gives |
//! |---|---|---|
//! | [`Team::run`] | any | the result, when it has ended |
//! | [`Scope::start`], in [`Team::scope`] | any | a [`ScopedRequest`] |
//! | [`Team::start`] | owned | a [`Request`], which is also a future |
//! | [`Team::prepare`] | owned | a [`Persistent`] operation, to start again and again |
//!
//! ```
//! use allhands::{Allreduce, Avg, Max};
//!
//! allhands::threads(3, |world| {
//!     let (mut head, mut tail) = (vec![world.rank() as f32; 1000], vec![0.0; 1000]);
//!     world.scope(|s| {
//!         let request = s.start(Allreduce::new(&mut head, Avg))?;
//!         tail.fill(world.rank() as f32); // overlaps with the allreduce
//!         request.wait()
//!     })?;
//!     let tail = world.start(Allreduce::new(tail, Max))?.wait()?;
//!     assert_eq!((head[0], tail[0]), (1.0, 2.0));
//!     Ok(())
//! })?;
//! # Ok::<(), allhands::Error>(())
//! ```

/// The pages of the manual that have Rust snippets.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[doc = include_str!("../docs/guide.md")]
    struct Guide;

    #[doc = include_str!("../docs/messages.md")]
    struct Messages;

    #[cfg(feature = "serde")]
    #[doc = include_str!("../docs/irregular.md")]
    struct Irregular;

    #[doc = include_str!("../docs/elastic.md")]
    struct Elastic;

    #[doc = include_str!("../docs/failures.md")]
    struct Failures;

    #[doc = include_str!("../docs/gpu.md")]
    struct Gpu;
}

mod buffer;
mod builder;
mod collectives;
mod context;
pub mod cuda;
pub mod discovery;
mod element;
mod fused;
mod inspect;
mod irregular;
mod joining;
mod messages;
mod operation;
mod operator;
mod recovery;
mod remote;
mod request;
mod shared;
mod shorthands;
mod single;
mod team;
mod transfer;

pub use allhands_core::oob::{Oob, Rendezvous, Respawn, Threads};
pub use allhands_core::{Error, Result};
pub use half::{bf16, f16};

pub use buffer::{Buffer, BufferMut, Buffers};
pub use builder::{Builder, threads};
pub use collectives::{
    Allgather, Allgatherv, Allreduce, Alltoall, Alltoallv, Barrier, Bcast, BcastFused, Exscan, Fanin, Fanout,
    Gather, Gatherv, Layout, Reduce, ReduceScatter, ReduceScatterv, Scan, Scatter, Scatterv,
};
pub use context::Context;
pub use element::{Complex, Element, Located};
pub use fused::Fused;
pub use inspect::{Algorithm, Network, Statistics, Transport};
#[cfg(feature = "serde")]
pub use irregular::value;
pub use irregular::{
    AllgatherVec, AlltoallVec, BcastVec, BlockLayout, Blocks, GatherVec, Graph, Grid, Neighbour,
    NeighbourExchange, SparseExchange, Strided,
};
pub use joining::Listener;
pub use messages::{
    ANY_RANK, ANY_TAG, ActiveMessage, Departure, Handler, Probe, RecvFrom, RecvVec, SendActive, SendRecv,
    SendTo, Shift, Status, Stream,
};
pub use operation::Operation;
pub use operator::{
    Avg, BitAnd, BitOr, BitXor, Custom, LogicalAnd, LogicalOr, LogicalXor, Max, MaxLoc, Min, MinLoc,
    Operator, Product, Sum,
};
pub use remote::{
    Atomic, Flush, Get, Put, Region, Remote, RemoteFile, Update, Window, WindowAllreduce, WindowAlltoall,
    WindowAlltoallv, Word,
};
pub use request::{
    Failed, Pending, Persistent, Request, Scope, ScopedRequest, Startable, start_all, wait_all, wait_any,
    wait_next,
};
pub use shared::Shared;
pub use single::{AsElement, Bool};
pub use team::Team;
