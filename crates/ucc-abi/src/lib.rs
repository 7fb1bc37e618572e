//! The UCC C API on allhands, built as `libucc.so`.
//!
//! `include/ucc/api/ucc.h` declares what is exported, and `docs/mpi.md` says how it behaves. An export's
//! parameters have the types of [`handle`], which state what the client must pass. Each export that can
//! fail or panic runs inside [`failure::entry`].

mod abi;
mod client;
mod config;
mod context;
mod datatype;
mod decode;
mod derived;
mod events;
mod executor;
mod failure;
mod handle;
mod library;
mod members;
mod memory;
mod oob;
mod open_mpi;
mod private;
mod request;
mod shared_object;
mod team;
