//! Remote memory at the target: the table of regions, against which every access is checked.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::Post;
use super::letter::{Kind, Letter, Refusal};
use super::line::Outgoing;
use crate::engine::peers::PeerId;
use crate::onesided::{Address, Update, apply, copy};

pub(crate) struct Regions {
    /// Each region's generation and memory.
    table: Vec<Option<(u64, *mut [u8])>>,
    free: Vec<u32>,
    /// It starts at random, so that a key from another context or another run fits no region here.
    generation: u64,
}

impl Default for Regions {
    fn default() -> Self {
        Self { table: Vec::new(), free: Vec::new(), generation: RandomState::new().hash_one(0) >> 1 }
    }
}

impl Regions {
    /// # Safety
    /// The memory stays valid until it is removed, and nothing holds a plain reference to it.
    pub(super) unsafe fn add(&mut self, memory: *mut [u8]) -> Address {
        let region = self.free.pop().unwrap_or_else(|| {
            self.table.push(None);
            self.table.len() as u32 - 1
        });
        self.generation += 1;
        self.table[region as usize] = Some((self.generation, memory));
        Address { region, generation: self.generation, offset: 0 }
    }

    /// After this the engine never touches the region's memory. It may have been removed before.
    pub fn remove(&mut self, start: Address) {
        if self.find(start, 0).is_ok() {
            self.table[start.region as usize] = None;
            self.free.push(start.region);
        }
    }

    /// Where `len` bytes lie, if they are all in a region that still exists.
    #[inline]
    pub(super) fn find(&self, at: Address, len: usize) -> Result<*mut u8, Refusal> {
        let entry = self.table.get(at.region as usize).copied().flatten();
        let (_, memory) =
            entry.filter(|(generation, _)| *generation == at.generation).ok_or(Refusal::Stale)?;
        at.offset.checked_add(len).filter(|&end| end <= memory.len()).ok_or(Refusal::OutOfBounds)?;
        Ok(memory.cast::<u8>().wrapping_add(at.offset))
    }

    #[inline]
    pub(super) fn write(&self, at: Address, bytes: &[u8]) -> Result<(), Refusal> {
        let place = self.find(at, bytes.len())?;
        // Threads here read without the lock, and must see puts in the order in which they came.
        fence(std::sync::atomic::Ordering::Release);
        // SAFETY: the region holds the range.
        unsafe { copy(bytes.as_ptr(), place, bytes.len()) };
        Ok(())
    }

    fn update(&self, at: Address, payload: &[u8]) -> Result<u64, Refusal> {
        let (update, width) = Update::decode(payload).ok_or(Refusal::Misaligned)?;
        // SAFETY: the region holds the word, and there are no references to it.
        unsafe { apply(update, self.find(at, width)?, width) }.ok_or(Refusal::Misaligned)
    }
}

impl Post {
    /// Does what a peer asks of a region here.
    pub(super) fn serve_access(&mut self, from: PeerId, letter: &Letter, payload: &[u8]) {
        let at = letter.address();
        let outcome = match letter.kind {
            Kind::Piece => return self.regions.write(at, payload).unwrap_or_default(),
            Kind::Put => {
                let Err(refusal) = self.regions.write(at, payload) else { return };
                let refused = &mut self.line(from).refused;
                if refused.iter().all(|(team, _)| *team != letter.team) {
                    refused.push((letter.team, refusal));
                }
                return;
            }
            Kind::Get => {
                let len =
                    bytemuck::try_pod_read_unaligned::<u64>(payload).map_or(usize::MAX, |len| len as usize);
                return self.employ(from).outbox.push_back(Outgoing::Read { from: at, len });
            }
            Kind::PutAndAnswer => self.regions.write(at, payload).map(|()| None),
            Kind::Atomic => self.regions.update(at, payload).map(Some),
            _ => {
                let refused = self.line(from).refused.extract_if(.., |(team, _)| *team == letter.team).next();
                refused.map_or(Ok(None), |(_, refusal)| Err(refusal))
            }
        };
        fence(SeqCst);
        let code = outcome.err().map_or(0, |refusal| refusal as u32);
        self.note(from, Letter::new(Kind::Answer, 0, code), outcome.unwrap_or(None).as_slice());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_checks_id_generation_and_offset() {
        let (mut regions, mut memory) = (Regions::default(), [0u64; 2]);
        let bytes = std::ptr::slice_from_raw_parts_mut(memory.as_mut_ptr().cast(), 16);
        // SAFETY: the array outlives the table's use, and is not read meanwhile.
        let start = unsafe { regions.add(bytes) };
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
        // SAFETY: as above.
        assert_eq!(unsafe { regions.add(bytes) }.region, start.region);
        assert_eq!(regions.write(start, &[2]), Err(Refusal::Stale));
        assert_eq!(bytemuck::bytes_of(&memory), [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
    }
}
