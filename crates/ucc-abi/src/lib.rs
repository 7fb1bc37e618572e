//! The UCC C API on allhands, built as `libucc.so`.
//!
//! `include/ucc/api/ucc.h` declares what is exported, and `docs/mpi.md` says how it behaves. Each
//! export is unsafe on C's usual terms: handles are live or null, and pointers are valid for the
//! fields that the call uses. Each that can fail or panic runs inside [`failure::entry`].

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
mod library;
mod members;
mod memory;
mod oob;
mod open_mpi;
mod pool;
mod private;
mod report;
mod request;
mod shared_object;
mod team;
