//! The transport between real processes, on loopback and in network namespaces.

mod connecting;
mod failures;
#[path = "../../../transport/tests/harness/mod.rs"]
mod harness;
mod messages;
mod networks;
mod support;
