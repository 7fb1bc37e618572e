//! Internal to allhands: the out-of-band trait and its channels.

mod env;
mod ranks;
mod tcp;
mod threads;

use std::io;

pub use env::respawn::{Respawn, report_admission};
pub use env::{VARIABLES, from_env};
pub use tcp::{Loss, Rendezvous};
pub use threads::Threads;

/// Connections between processes that were started apart.
pub mod listener {
    pub use crate::tcp::Server;
    pub use crate::tcp::listener::{Clients, Connection, Dial, listen};
}

/// The launcher's side of [`from_env`], for `allhands run`.
pub mod launcher {
    pub use crate::env::respawn::RespawnPort;
    pub use crate::env::{LIBUCC, check_inherited, check_inherited_size, join_launchers, rank_variables};
    pub use crate::ranks::name_ranks;
    pub use crate::tcp::{Contact, Launchers, Losses, Received, Server};
}

/// A channel on which the ranks of a job can exchange data before the library connects them.
///
/// It offers one operation, a non-blocking allgather. All ranks run the same allgathers in the same order,
/// one at a time. The library calls the channel only from the thread that creates or closes the context or
/// team. It abandons an allgather by dropping the channel, which therefore must not block.
pub trait Oob: Send + 'static {
    /// This process's rank, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Starts an allgather of `data`, which has the same length on all ranks.
    fn start(&mut self, data: &[u8]) -> io::Result<()>;

    /// Advances the allgather without blocking. At its end, returns all ranks' data in rank order.
    fn poll(&mut self) -> io::Result<Option<Vec<u8>>>;

    /// Tells the launcher, without blocking, that this rank has lost `ranks` of this channel.
    ///
    /// `allhands run` needs this to tell a failure from its consequences, and a rank that the others went on
    /// without from one that is only slow. Other channels do nothing.
    #[doc(hidden)]
    fn report(&mut self, _loss: Loss, _ranks: &[usize]) {}
}

impl Oob for Box<dyn Oob> {
    fn rank(&self) -> usize {
        (**self).rank()
    }

    fn size(&self) -> usize {
        (**self).size()
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        (**self).start(data)
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        (**self).poll()
    }

    fn report(&mut self, loss: Loss, ranks: &[usize]) {
        (**self).report(loss, ranks);
    }
}

fn invalid(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message.into())
}

fn already_started() -> io::Error {
    invalid("an allgather is still under way on this channel; poll it to its end before starting another")
}

fn not_started() -> io::Error {
    invalid("no allgather is under way on this channel; start one before polling")
}
