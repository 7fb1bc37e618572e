//! The TCP rendezvous: every rank holds one connection to a server, which gathers and sends back.
//!
//! `wire` defines the messages and `link` carries them. On the server, `hub` decides and `server` does the
//! I/O. On a rank, `place` says where to meet, `dial` gets admitted there and `rendezvous` runs allgathers.

mod dial;
mod hub;
mod link;
mod place;
mod rendezvous;
mod server;
mod token;
mod wire;

pub(crate) use place::{Host, Place};
pub use rendezvous::Rendezvous;
pub use server::Server;
pub(crate) use token::Token;
