//! The transport between real processes, on the UCX that the environment selects.

mod closing;
mod config_files;
mod failures;
#[path = "../../../transport/tests/harness/mod.rs"]
mod harness;
mod interleavings;
mod messages;
mod networks;
mod process;
mod removal;
mod rendezvous;
mod setup;
mod sockets;
mod support;
