//! The library as its users see it, with real processes for ranks. One binary, since each costs a link.

#[path = "../common/mod.rs"]
mod common;

mod active_messages;
mod foreign_code;
mod launching;
mod messages;
mod remote_memory;
mod tiers;
