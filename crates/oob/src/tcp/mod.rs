//! The TCP rendezvous: every rank holds one connection to a server, which gathers and sends back.
//!
//! `wire` defines the messages and `link` carries them. On the server, `sessions` decides, `service` does the I/O, and
//! `server` owns its thread. On a rank, `endpoint` names the server, `connect` authenticates and `rendezvous` runs
//! allgathers. A large result goes to each host once: `fanout` arranges that, and `host_copy` passes it on there.
//! `launchers` uses the same server to connect the launchers of several hosts, and `listener` for processes that were
//! started apart.

mod connect;
mod endpoint;
mod fanout;
mod host_copy;
mod launchers;
mod link;
pub(crate) mod listener;
mod rendezvous;
mod server;
mod service;
mod sessions;
mod token;
mod wire;

pub(crate) use endpoint::{Endpoint, ServedBy};
pub use launchers::{Launchers, Received};
pub use rendezvous::Rendezvous;
pub use server::{Contact, Server};
pub use sessions::Losses;
pub(crate) use token::Token;
pub use wire::Loss;

fn terms(channel: u64) -> &'static crate::ranks::Terms {
    if channel == wire::LAUNCHERS { &crate::ranks::HOSTS } else { &crate::ranks::RANKS }
}
