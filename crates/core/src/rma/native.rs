//! Native access at the origin: puts and gets that the RDMA adapters carry out.
//!
//! The first access to a region asks its owner for the key, and later ones need nothing of the owner's processor.
//! Ranges are checked here. An access that the adapter refuses or loses is repeated by packets, which the target
//! checks, so every error has the same cause and words as on other networks. Atomics always go by packets: those of an
//! adapter are not atomic against a processor's.

use std::collections::VecDeque;

use allhands_transport::{MIN_PIECE, Transfer};

use super::exposure::is_revoked;
use super::{Access, AccessKind, Exposed, Queued, Remote, RemoteMemory};
use crate::base::Base;
use crate::buffer::Owned;
use crate::channel::PeerId;
use crate::fabric::{Buffer, Fabric};
use crate::log::Level;
use crate::parts::{Cause, Part};
use crate::wire::{Kind, Packet};
use crate::{Map, fail_points};

/// The most accesses to one peer that the adapter has at a time.
const MAX_RUNNING: usize = 128;
/// An implicit access up to this length goes through a copy, and its caller does not wait for it.
const MAX_COPIED: usize = 16 << 10;
/// After so many failures in a row with one peer, a region that fails is reached by packets from then on.
const MAX_FAILURES: u32 = 3;

enum Key {
    Requested,
    Known(Box<[u8]>),
    /// The region is reached by packets.
    None,
}

#[derive(Clone, Copy)]
enum Direction {
    /// A put or a get.
    Plain(AccessKind<'static>),
    Fetch {
        len: usize,
        into: Exposed,
        at: usize,
    },
}

struct Pending {
    remote: Remote,
    offset: usize,
    direction: Direction,
    /// `None` if nobody waits for it. Its bytes are then in `copy`.
    part: Option<Part>,
    copy: Owned,
    /// `None` until it starts, and if it cannot.
    transfer: Option<Transfer>,
}

enum Entry {
    Access(Pending),
    /// These two take effect when the accesses before them have ended.
    Flush(Part),
    Signal(Part, Packet),
}

impl Entry {
    /// Why it can no longer succeed.
    fn obstacle(&self, base: &Base, peer: PeerId) -> Option<Cause> {
        match self {
            Self::Access(Pending { part: None, remote, .. }) => (base.channel[peer].is_silent()
                || is_revoked(base, remote.key().team))
            .then_some(Cause::Revoked),
            Self::Access(Pending { part: Some(part), .. }) | Self::Flush(part) | Self::Signal(part, _) => {
                base.obstacle(*part, peer, true)
            }
        }
    }
}

/// The native access to one peer. Entries start and end in order.
#[derive(Default)]
pub(super) struct Native {
    /// By the region's generation.
    keys: Map<u64, Key>,
    waiting: VecDeque<Entry>,
    running: VecDeque<Entry>,
    /// The copies of accesses that have ended.
    spare: Vec<Owned>,
    /// How many keys have been dropped after a failure since an access last succeeded.
    failures: u32,
}

impl Native {
    pub fn len(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    /// Whether a later access to the peer may go by the adapter without a packet first.
    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Has the next access ask for the key again. The cause may well have been another region on the same connection.
    fn drop_key(&mut self, region: u64) {
        let Some(key @ Key::Known(_)) = self.keys.get_mut(&region) else { return };
        self.failures += 1;
        if self.failures < MAX_FAILURES { _ = self.keys.remove(&region) } else { *key = Key::None }
    }
}

impl Pending {
    fn buffer(&mut self) -> Buffer {
        match (self.direction, self.part) {
            (Direction::Plain(_), None) => Buffer::From(self.copy.raw().as_const()),
            (Direction::Plain(AccessKind::Put { data, .. }), _) => Buffer::From(data),
            (Direction::Plain(AccessKind::Get(into)), _) => Buffer::Into(into),
            (Direction::Plain(_), _) => unreachable!("only puts and gets are queued"),
            (Direction::Fetch { .. }, None) => Buffer::Into(self.copy.raw()),
            (Direction::Fetch { len, into, at }, _) => {
                Buffer::IntoRegion(into.bytes.slice(at, len).expect("the range has been checked"))
            }
        }
    }
}

impl RemoteMemory {
    /// Queues a put or a get for the adapter.
    pub(super) fn access_natively(&mut self, base: &mut Base, peer: PeerId, part: Part, access: &Access) {
        let native = self.native.activate(peer);
        let (direction, is_implicit) = match access.kind {
            AccessKind::Put { data, implicit } => {
                (Direction::Plain(AccessKind::Put { data, implicit }), implicit)
            }
            AccessKind::Get(into) => (Direction::Plain(AccessKind::Get(into)), false),
            AccessKind::Fetch { len, into, at } => (Direction::Fetch { len, into: *into, at }, true),
            AccessKind::Atomic(..) => unreachable!("atomics go by packets"),
        };
        let mut pending = Pending {
            remote: access.remote.clone(),
            offset: access.offset,
            direction,
            part: Some(part),
            copy: Owned::default(),
            transfer: None,
        };
        if is_implicit && access.len() <= MAX_COPIED && native.len() < MAX_RUNNING {
            pending.copy = native.spare.pop().unwrap_or_default();
            if let Some(copy) = pending.copy.resize(access.len()) {
                if let AccessKind::Put { data, .. } = access.kind {
                    copy.copy_from(data);
                }
                pending.part = None;
                base.parts.end(part, Ok(()));
            }
        }
        native.waiting.push_back(Entry::Access(pending));
    }

    /// Whether native accesses to a peer have not ended.
    pub(super) fn has_native_work(&self, peer: PeerId) -> bool {
        self.native.find(peer).is_some_and(|native| native.len() > 0)
    }

    pub(super) fn flush_after_native(&mut self, peer: PeerId, part: Part) {
        self.native.activate(peer).waiting.push_back(Entry::Flush(part));
    }

    pub(super) fn signal_after_native(&mut self, peer: PeerId, part: Part, packet: Packet) {
        self.native.activate(peer).waiting.push_back(Entry::Signal(part, packet));
    }

    pub(super) fn receive_key(&mut self, from: PeerId, packet: &Packet, payload: &[u8]) {
        if let Some(key @ Key::Requested) = self.native.get(from).keys.get_mut(&packet.name) {
            *key = if payload.is_empty() { Key::None } else { Key::Known(payload.into()) };
        }
    }

    /// Acts on the requests for keys and their withdrawals, and starts and ends accesses. Returns whether any did.
    pub(super) fn progress_native(&mut self, base: &mut Base, fabric: &mut Fabric) -> bool {
        let (mut moved, mut position) = (!self.key_packets.is_empty(), 0);
        while let Some((peer, packet)) = self.key_packets.pop_front() {
            if packet.kind == Kind::KeyRequest {
                self.give_key(base, fabric, peer, &packet);
            } else {
                self.native.get(peer).keys.remove(&packet.name);
                fabric.forget_key(base.channel[peer].route, packet.name);
            }
        }
        while let Some(peer) = self.native.active(position) {
            while self.start_next(base, fabric, peer).or_else(|| self.end_next(base, fabric, peer)).is_some()
            {
                moved = true;
            }
            match self.native.get(peer).len() {
                0 => self.native.deactivate(position),
                _ => position += 1,
            }
        }
        moved
    }

    /// Starts the oldest entry that waits. `None` if there is none, or no room, or its key has not come.
    fn start_next(&mut self, base: &mut Base, fabric: &mut Fabric, peer: PeerId) -> Option<()> {
        let Native { keys, waiting, running, .. } = self.native.get(peer);
        let mut refusal = None;
        if let Entry::Access(pending) = waiting.front_mut().filter(|_| running.len() < MAX_RUNNING)? {
            let key = *pending.remote.key();
            let link = fabric.rdma_link(base.channel[peer].route);
            match (keys.get(&key.generation), link) {
                (Some(Key::None), _) | (_, None) => {}
                (Some(Key::Requested), _) => return None,
                (None, _) => {
                    keys.insert(key.generation, Key::Requested);
                    self.send_short(peer, key.at(0).packet(Kind::KeyRequest, key.team), &[]);
                    return None;
                }
                (Some(Key::Known(bytes)), Some(link)) => {
                    fail_points::reach("using a key");
                    match fabric.start_access((link, key.generation, bytes), pending.offset, pending.buffer())
                    {
                        Ok(transfer) => pending.transfer = Some(transfer),
                        Err(cause) => refusal = keys.insert(key.generation, Key::None).map(|_| cause),
                    }
                }
            }
        }
        running.extend(waiting.pop_front());
        refusal.inspect(|cause| self.warn_of_packets(base, cause));
        Some(())
    }

    /// Ends the oldest entry that has started. `None` if there is none, or the adapter still has it.
    fn end_next(&mut self, base: &mut Base, fabric: &mut Fabric, peer: PeerId) -> Option<()> {
        let native = self.native.get(peer);
        let outcome = match native.running.front()? {
            Entry::Access(Pending { transfer: Some(transfer), .. }) => Some(fabric.test_access(*transfer)?),
            _ => None,
        };
        let entry = native.running.pop_front()?;
        match (entry.obstacle(base, peer), entry, outcome) {
            (_, Entry::Access(pending), Some(Ok(()))) => {
                fabric.statistics.native_accesses += 1;
                native.failures = 0;
                self.complete(base, peer, pending);
            }
            (Some(cause), entry, _) => self.fail_entry(base, entry, cause),
            (None, Entry::Access(pending), outcome) => {
                if let Some(Err(cause)) = outcome {
                    let rank = pending.remote.rank();
                    base.log(Level::Info, |_| {
                        format!(
                            "RDMA to a region of rank {rank} failed ({cause}) and is repeated by messages"
                        )
                    });
                    native.drop_key(pending.remote.key().generation);
                }
                self.send_as_packets(base, peer, pending);
            }
            (None, Entry::Flush(part), _) => {
                let slot = base.requests[part.request].team;
                part.rank().inspect(|&rank| self.flush_packets(base, slot, part, rank));
                base.parts.end(part, Ok(()));
            }
            (None, Entry::Signal(part, packet), _) => self.send_signal(peer, part, packet),
        }
        Some(())
    }

    fn complete(&mut self, base: &mut Base, peer: PeerId, mut pending: Pending) {
        if let Some(part) = pending.part {
            return base.parts.end(part, Ok(()));
        }
        if let Direction::Fetch { into, at, .. } = pending.direction
            && self.regions.write(into.key.at(at), pending.copy.as_mut_slice()).is_err()
        {
            self.lose_destination(pending.remote.key());
        }
        self.native.get(peer).spare.push(pending.copy);
    }

    fn send_as_packets(&mut self, base: &mut Base, peer: PeerId, mut pending: Pending) {
        let (remote, offset, key) = (&pending.remote, pending.offset, pending.remote.key());
        match (&pending.direction, pending.part) {
            (_, None) if base.teams.find(key.team).is_none() => {}
            (Direction::Plain(_), None) => {
                for (start, piece) in
                    (offset..).step_by(MIN_PIECE).zip(pending.copy.as_mut_slice().chunks(MIN_PIECE))
                {
                    self.issue(key.team, key.rank);
                    let put = Queued::Copied(key.at(start).packet(Kind::Put, key.team), piece.into());
                    self.peers.activate(peer).queue.push_back(put);
                }
            }
            (&Direction::Plain(kind), part) => {
                self.send_access(base, peer, part, &Access { remote, offset, kind })
            }
            (&Direction::Fetch { len, ref into, at }, part) => self.send_access(
                base,
                peer,
                part,
                &Access { remote, offset, kind: AccessKind::Fetch { len, into, at } },
            ),
        }
    }

    fn fail_entry(&mut self, base: &mut Base, entry: Entry, cause: Cause) {
        match entry {
            // It counts as sent and never confirmed, so that a flush fails.
            Entry::Access(Pending { part: None, remote, .. }) => {
                if base.teams.find(remote.key().team).is_some() {
                    self.issue(remote.key().team, remote.key().rank);
                }
            }
            Entry::Access(Pending { part: Some(part), .. }) | Entry::Flush(part) | Entry::Signal(part, _) => {
                base.parts.end(part, Err(cause))
            }
        }
    }

    /// Ends the entries that can no longer succeed. Those that have started end once the adapter has let go of them.
    pub(super) fn fail_native(&mut self, base: &mut Base, fabric: &mut Fabric, peer: PeerId) {
        let native = self.native.get(peer);
        if base.channel[peer].is_silent() || native.running.iter().any(|it| it.obstacle(base, peer).is_some())
        {
            fabric.abort_accesses(base.channel[peer].route);
        }
        for entry in std::mem::take(&mut native.waiting) {
            match entry.obstacle(base, peer) {
                Some(cause) => self.fail_entry(base, entry, cause),
                None => self.native.get(peer).waiting.push_back(entry),
            }
        }
    }

    /// Says once that RDMA cannot be used where it should be.
    pub(super) fn warn_of_packets(&mut self, base: &mut Base, cause: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            base.log(Level::Warn, |_| {
                format!("a region is reached by messages instead of RDMA, since {cause}")
            });
        }
    }
}
