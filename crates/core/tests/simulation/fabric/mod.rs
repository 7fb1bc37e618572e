//! The simulated transports, and what lies between them. A rank's context id and its network link are its rank.

mod local;
mod network;
mod rendezvous;

use allhands_transport::{Header, Payload, Rts};

pub use self::local::SimulatedLocal;
pub use self::network::SimulatedNetwork;
use super::world::{Life, World};
use crate::wire::{self, Control, Packet};

pub struct Medium {
    queues: local::Queues,
    network: network::Network,
    pub transfers: rendezvous::Transfers,
}

impl Medium {
    pub fn new(size: usize) -> Self {
        Self {
            queues: Default::default(),
            network: network::Network::new(size),
            transfers: Default::default(),
        }
    }
}

struct Message {
    header: Header,
    bytes: Vec<u8>,
    rts: Option<Rts>,
}

impl Message {
    fn eager(header: &Header, payload: &[u8]) -> Self {
        Self { header: *header, bytes: payload.to_vec(), rts: None }
    }

    fn payload(&self) -> Payload<'_> {
        self.rts.map_or(Payload::Eager(&self.bytes), Payload::Rendezvous)
    }
}

impl std::fmt::Display for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (header, len) = (wire::Header::read(&self.header), self.bytes.len());
        match (header.is_packet().then(|| Packet::decode(&header)).flatten(), self.rts) {
            (Some(packet), _) => write!(f, "{packet:x?} with {len} bytes"),
            (_, Some(rts)) => write!(f, "an RTS for {} bytes of {:x?}", rts.len, { header.key }),
            _ if header.is_data() => write!(f, "{len} of {} bytes of {:x?}", header.value(), { header.key }),
            _ => write!(f, "{:x?}", Control::decode(&header, &self.bytes)),
        }
    }
}

impl World {
    fn record_message(&mut self, from: u32, to: u32, message: &Message) {
        let event = (to, message.header, message.bytes.len());
        self.record(from, event, format_args!("sends rank {to} {message}"));
    }

    /// Ends a process. What it has just sent may be lost.
    pub fn end_process(&mut self, rank: u32, life: Life) {
        self.processes[rank as usize].life = life;
        self.medium.transfers.end_process(rank, life);
        self.end_queues(rank, life);
        self.end_connections(rank);
    }
}
