//! The library as its users see it, with real processes for ranks. One binary, since each costs a link.

#[path = "../common/mod.rs"]
mod common;

mod active_messages;
mod allocation;
mod awaiting;
mod bad_input;
mod collectives;
mod connections;
mod endpoints;
mod examples;
mod failures;
mod foreign_code;
mod hybrid;
mod irregular;
mod large;
mod launching;
mod messages;
mod model;
mod namespaces;
mod networks;
mod outstanding;
mod reductions;
mod remote_memory;
mod requests;
mod shared_segments;
mod slow_channel;
mod streams;
mod teams;
mod tiers;
mod values;
mod window_allreduce;
