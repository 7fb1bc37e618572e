//! Lets the ranks of an [rsmpi](https://docs.rs/mpi) communicator meet for allhands.
//!
//! The crate is empty without its feature `rsmpi`, which needs an MPI installation and libclang to build.

#[cfg(feature = "rsmpi")]
mod channel;

#[cfg(feature = "rsmpi")]
pub use channel::MpiOob;
