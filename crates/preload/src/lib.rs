//! MPI's blocking collectives on allhands, built as `liballhands_preload.so`. `docs/preload.md` says how it
//! behaves.
//!
//! The library defines some of MPI's functions and links no MPI. It finds the real one at the first call.
//! All ranks of a communicator must make the same choice between allhands and the MPI for each call, so
//! the choice may depend only on what MPI requires to be equal on all of them, or on what they have agreed.

// The entries that tell the MPI's own calls from the program's are written in assembly.
#![cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]

mod abi;
mod call;
mod channel;
mod communicator;
mod datatype;
mod decode;
mod exports;
mod loader;
mod mpi;
mod narrow;
mod pairs;
mod predefined;
mod progress;
mod serve;
mod symbol;
mod world;

/// An argument of an MPI function. Integers, pointers and every ABI's handles all take one such slot, whose
/// upper half is garbage if the argument is an `int`.
type Word = usize;

/// Why a call goes to the MPI, as the report shows it.
type Reason = &'static str;
