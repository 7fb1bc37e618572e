//! CUDA memory, against a stand-in for the driver. With `GPU=real`, as under `make gpu`, against the real one.

#[path = "../common/mod.rs"]
mod common;

mod collectives;
mod direct;
mod driver;
mod failures;
mod memory;
mod messages;
