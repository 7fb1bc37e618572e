//! Remote memory. Within a host, shared regions are reached by loads and stores, and over RDMA, puts and gets
//! are left to the adapters. All else goes by packets, which the target's engine serves.
//! Those need no credit, since the target keeps nothing.

mod allreduce;
mod alltoall;
mod collective;
mod exposure;
mod key;
mod native;
mod origin;
mod remote;
mod target;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use allhands_algorithms::Rank;
use smallvec::SmallVec;

pub(crate) use self::allreduce::{AllreduceArgs, check_allreduce};
pub(crate) use self::alltoall::check_alltoall;
use self::collective::Stage;
pub(crate) use self::collective::WindowCall;
use self::exposure::Exposure;
pub(crate) use self::key::{Address, RegionKey};
use self::native::Native;
use self::origin::{Expected, Target};
pub use self::remote::Remote;
pub(crate) use self::remote::{Access, AccessKind, Exposed, Health};
use self::target::Regions;
use crate::Map;
use crate::base::Base;
use crate::buffer::RawBuf;
use crate::channel::{PeerId, PerPeer};
use crate::fabric::Fabric;
use crate::parts::{Part, Refusal};
use crate::requests::RequestId;
use crate::wire::{Kind, Packet};

/// The most packets sent to one peer in one turn, so that other work gets its own.
const PACKETS_PER_TURN: usize = 32;

enum Queued {
    /// A packet that owns its payload.
    Short(Packet, SmallVec<[u64; 4]>),
    /// The same, for any number of bytes.
    Copied(Packet, Vec<u8>),
    /// What is left of a put, and its last packet's kind. A put that gets a reply has no part here.
    Put { part: Option<Part>, packet: Packet, data: RawBuf<'static> },
    /// What is left of the reply to a get.
    Read { from: Address, len: usize },
}

#[derive(Default)]
struct PeerState {
    queue: VecDeque<Queued>,
    /// The replies that we expect, in the order in which they will come.
    expected: VecDeque<Expected>,
    /// For each team, the first of this peer's implicit puts that we have refused since its last flush.
    refused: Vec<(u64, Refusal)>,
}

#[derive(Default)]
pub(crate) struct RemoteMemory {
    pub regions: Regions,
    peers: PerPeer<PeerState>,
    /// By team id and rank.
    targets: Map<u64, Map<Rank, Target>>,
    native: PerPeer<Native>,
    /// By the region's generation.
    exposures: Map<u64, Exposure>,
    /// The requests for keys and the withdrawals of keys that have come, which need the transport.
    key_packets: VecDeque<(PeerId, Packet)>,
    has_warned: bool,
    /// What follows the requests that are stages of collectives on windows.
    stages: Map<RequestId, Stage>,
    /// The parts that wait for a signal, by team id, sequence number and sender.
    signals: Map<(u64, u32, Rank), (Part, PeerId)>,
    /// Where a reply is put together.
    staging: Vec<u8>,
}

impl RemoteMemory {
    /// Generations start at `seed`, so that a key from another context or another run fits no region here.
    pub fn new(seed: u64) -> Self {
        Self { regions: Regions::new(seed), ..Self::default() }
    }

    /// Acts on a packet. This may run inside a transport, so it only copies and queues events.
    #[inline]
    pub fn receive_packet(&mut self, base: &mut Base, from: PeerId, packet: &Packet, payload: &[u8]) {
        match packet.kind {
            Kind::Reply => self.receive_reply(base, from, packet, payload),
            Kind::Signal => self.receive_signal(base, packet),
            Kind::Key => self.receive_key(from, packet, payload),
            Kind::KeyRequest | Kind::KeyWithdrawn => self.key_packets.push_back((from, *packet)),
            _ => self.serve(from, packet, payload),
        }
    }

    fn send_short(&mut self, to: PeerId, packet: Packet, payload: &[u64]) {
        self.peers.activate(to).queue.push_back(Queued::Short(packet, SmallVec::from_slice(payload)));
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.peers.has_work() | self.has_native_accesses() | !self.key_packets.is_empty()
    }

    /// Whether the adapter has accesses of this rank's, or is about to. Implicit ones have no request.
    #[inline(always)]
    pub fn has_native_accesses(&self) -> bool {
        self.native.has_work()
    }

    /// Whether this rank may still send something to the peer on this team.
    pub fn is_sending_to(&self, peer: PeerId, team: u64) -> bool {
        self.peers.find(peer).is_some_and(|state| !state.queue.is_empty())
            || self.has_native_work(peer)
            || self.stages.values().any(|it| it.team() == team)
    }

    /// Sends queued packets. Returns whether any left.
    pub fn progress(&mut self, base: &mut Base, fabric: &mut Fabric) -> bool {
        let is_native = self.has_native_accesses() || !self.key_packets.is_empty();
        let (mut moved, mut position) = (is_native && self.progress_native(base, fabric), 0);
        while let Some(peer) = self.peers.active(position) {
            if base.channel[peer].is_silent() {
                self.fail_peer(base, peer);
            }
            moved |= (0..PACKETS_PER_TURN).map_while(|_| self.send_next(base, fabric, peer)).count() > 0;
            match self.peers.get(peer).queue.is_empty() {
                true => self.peers.deactivate(position),
                false => position += 1,
            }
        }
        moved
    }

    /// Sends one packet. `None` if there is none, or no room.
    fn send_next(&mut self, base: &mut Base, fabric: &mut Fabric, to: PeerId) -> Option<()> {
        let (queue, most) = (&mut self.peers.get(to).queue, fabric.max_payload(base.channel[to].route));
        let mut send = |packet: &Packet, payload: &[u8]| {
            base.channel.send_packet(fabric, to, packet, payload).then_some(())
        };
        let is_last = match queue.front_mut()? {
            Queued::Short(packet, payload) => send(packet, bytemuck::cast_slice(payload)).map(|()| true)?,
            Queued::Copied(packet, payload) => send(packet, payload).map(|()| true)?,
            Queued::Put { part, packet, data } => {
                let (piece, rest) = (data.slice(0, data.len().min(most)), data.skip(most));
                send(
                    &Packet { kind: if rest.is_empty() { packet.kind } else { Kind::Piece }, ..*packet },
                    piece.as_slice(),
                )?;
                (packet.value, *data) = (packet.value + piece.len(), rest);
                part.filter(|_| rest.is_empty()).inspect(|&part| base.parts.end(part, Ok(())));
                rest.is_empty()
            }
            Queued::Read { from, len } => {
                match self.regions.find(*from, *len).and(self.regions.find(*from, most.min(*len))) {
                    Err(refusal) => send(&Packet::new(Kind::Reply, 0, refusal as u32), &[]).map(|()| true)?,
                    Ok(place) => {
                        let piece = most.min(*len);
                        self.staging.resize(self.staging.len().max(piece), 0);
                        place.read_into_slice(&mut self.staging);
                        send(
                            &Packet { value: *len - piece, ..Packet::new(Kind::Reply, 0, 0) },
                            &self.staging[..piece],
                        )?;
                        (from.offset, *len) = (from.offset + piece, *len - piece);
                        *len == 0
                    }
                }
            }
        };
        if is_last {
            queue.pop_front();
        }
        Some(())
    }

    /// Ends the parts that can no longer succeed: after a revocation, a departure or the start of the close.
    #[cold]
    pub fn fail_pending(&mut self, base: &mut Base, fabric: &mut Fabric) {
        for (&team, targets) in &self.targets {
            let Some(slot) = base.teams.find(team) else { continue };
            let is_over = base.closing || base.teams[slot].is_revoked();
            for (&rank, target) in targets {
                target.health.broken.fetch_or(is_over || base.peer(slot, rank).gone().is_some(), Relaxed);
            }
        }
        self.peers.ids().for_each(|peer| self.fail_peer(base, peer));
        self.native.ids().for_each(|peer| self.fail_native(base, fabric, peer));
        self.withdraw_revoked(base, fabric);
        self.fail_signals(base);
    }

    pub fn retire_team(&mut self, team: u64) {
        self.targets
            .remove(&team)
            .iter()
            .flat_map(Map::values)
            .for_each(|it| it.health.broken.store(true, Relaxed));
    }

    pub fn free_peer(&mut self, peer: PeerId) {
        self.peers.reset(peer);
        self.native.reset(peer);
        self.key_packets.retain(|&(from, _)| from != peer);
        self.exposures.values_mut().for_each(|it| _ = it.origins.remove(&peer));
    }
}
