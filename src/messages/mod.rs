//! Messages between two ranks.

mod active;
mod shift;
mod stream;
mod tagged;

pub use active::{ActiveMessage, Departure, Handler, SendActive};
pub use shift::Shift;
pub use stream::Stream;
pub use tagged::{ANY_RANK, ANY_TAG, Probe, RecvFrom, RecvVec, SendRecv, SendTo, Status};
