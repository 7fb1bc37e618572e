//! Remote memory at the target: the table of regions, against which every access is checked.

use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use slab::Slab;

use super::{Address, Queued, RemoteMemory};
use crate::channel::PeerId;
use crate::fabric::RacyBuf;
use crate::parts::Refusal;
use crate::wire::{Kind, Packet, Update};

#[derive(Default)]
pub(crate) struct Regions {
    /// Each region's generation and memory.
    table: Slab<(u64, RacyBuf)>,
    generation: u64,
}

impl Regions {
    pub(super) fn new(seed: u64) -> Self {
        Self { table: Slab::new(), generation: seed >> 1 }
    }

    /// The engine uses the memory until it is removed.
    pub fn add(&mut self, memory: RacyBuf) -> Address {
        self.generation += 1;
        Address {
            region: self.table.insert((self.generation, memory)) as u32,
            generation: self.generation,
            offset: 0,
        }
    }

    /// It may have been removed before.
    pub fn remove(&mut self, start: Address) {
        if self.find(start, 0).is_ok() {
            self.table.remove(start.region as usize);
        }
    }

    /// Where `len` bytes lie, if they are all in a region that still exists.
    #[inline]
    pub(super) fn find(&self, at: Address, len: usize) -> Result<RacyBuf, Refusal> {
        self.whole(at)?.slice(at.offset, len).ok_or(Refusal::OutOfBounds)
    }

    #[inline]
    pub(super) fn whole(&self, at: Address) -> Result<RacyBuf, Refusal> {
        let entry = self.table.get(at.region as usize).filter(|(generation, _)| *generation == at.generation);
        entry.map(|&(_, memory)| memory).ok_or(Refusal::Stale)
    }

    #[inline]
    pub(super) fn write(&self, at: Address, bytes: &[u8]) -> Result<(), Refusal> {
        let place = self.find(at, bytes.len())?;
        // Threads here read without the lock, and must see puts in the order in which they came.
        fence(Release);
        place.write(bytes.into());
        Ok(())
    }

    fn update(&self, at: Address, payload: &[u8]) -> Result<u64, Refusal> {
        let (update, width) = Update::decode(payload).ok_or(Refusal::Misaligned)?;
        self.find(at, width)?.update(update).ok_or(Refusal::Misaligned)
    }
}

impl RemoteMemory {
    /// Does what a peer asks of a region here.
    pub(super) fn serve(&mut self, from: PeerId, packet: &Packet, payload: &[u8]) {
        let at = Address::of(packet);
        let outcome = match packet.kind {
            Kind::Piece => return self.regions.write(at, payload).unwrap_or_default(),
            Kind::Put => {
                let Err(refusal) = self.regions.write(at, payload) else { return };
                let refused = &mut self.peers.get(from).refused;
                if refused.iter().all(|(team, _)| *team != packet.team) {
                    refused.push((packet.team, refusal));
                }
                return;
            }
            Kind::Get => {
                let len =
                    bytemuck::try_pod_read_unaligned::<u64>(payload).map_or(usize::MAX, |len| len as usize);
                return self.peers.activate(from).queue.push_back(Queued::Read { from: at, len });
            }
            Kind::PutAndReply => self.regions.write(at, payload).map(|()| None),
            Kind::Atomic => self.regions.update(at, payload).map(Some),
            _ => {
                let refused =
                    self.peers.get(from).refused.extract_if(.., |(team, _)| *team == packet.team).next();
                refused.map_or(Ok(None), |(_, refusal)| Err(refusal))
            }
        };
        fence(SeqCst);
        let code = outcome.err().map_or(0, |refusal| refusal as u32);
        self.send_short(from, Packet::new(Kind::Reply, 0, code), outcome.unwrap_or(None).as_slice());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_checks_id_generation_and_offset() {
        let (mut regions, bytes) = (Regions::default(), RacyBuf::leaked(16));
        let start = regions.add(bytes);
        let at = |offset| Address { offset, ..start };
        assert_eq!(regions.write(at(15), &[1]), Ok(()));
        for offset in [16, 17, usize::MAX] {
            assert_eq!(regions.write(at(offset), &[2]), Err(Refusal::OutOfBounds));
        }
        assert_eq!(regions.write(Address { region: 1, ..start }, &[2]), Err(Refusal::Stale));
        let add = Update { kind: crate::UpdateKind::Add, operand: 2, expected: 0 }.encode(8);
        assert_eq!(regions.update(at(4), bytemuck::bytes_of(&add)), Err(Refusal::Misaligned));
        assert_eq!(regions.update(at(16), bytemuck::bytes_of(&add)), Err(Refusal::OutOfBounds));

        regions.remove(start);
        assert_eq!(regions.add(bytes).region, start.region);
        assert_eq!(regions.write(start, &[2]), Err(Refusal::Stale));
        let mut memory = [9; 16];
        bytes.read_into_slice(&mut memory);
        assert_eq!(memory, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
    }
}
