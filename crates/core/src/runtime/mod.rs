//! The engine in a real process: the public handles, the lock, the threads, waiting, bootstrap and close.

mod context;
mod handlers;
mod irregular;
mod lock;
mod memory;
mod os;
mod progress;
mod recovery;
mod region;
mod request;
mod start;
mod status;
mod survey;
mod team;
mod trace;
mod transfer;
pub mod wait;
mod workers;

pub use self::context::{Context, Finished, Listener};
pub use self::handlers::{Handler, Notice};
pub use self::irregular::{Pieces, Vectors};
pub use self::memory::Memory;
pub use self::region::Region;
pub use self::request::Request;
pub use self::start::Prepared;
pub use self::status::StatusSocket;
pub use self::survey::Survey;
pub use self::team::Team;
pub use self::transfer::{Incoming, Outgoing, RecvBuffer, Transfer};
