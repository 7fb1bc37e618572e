//! What names a region, and its packed form.

use bytemuck::{Pod, Zeroable};

use crate::digest::digest;
use crate::wire::{Kind, Packet};

/// Where in a context a byte lies. The owner checks all three parts at each access.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    /// An index into the owner's table of regions.
    pub region: u32,
    /// Differs for all regions that ever have that index. Never zero.
    pub generation: u64,
    pub offset: usize,
}

impl Address {
    #[inline(always)]
    pub fn packet(self, kind: Kind, team: u64) -> Packet {
        Packet { name: self.generation, value: self.offset, ..Packet::new(kind, team, self.region) }
    }

    #[inline(always)]
    pub fn of(packet: &Packet) -> Self {
        Self { region: packet.index, generation: packet.name, offset: packet.value }
    }
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RegionKey {
    pub team: u64,
    pub generation: u64,
    pub len: u64,
    /// Where the region lies in `segment`.
    pub segment_offset: u64,
    /// The owner.
    pub rank: u32,
    pub region: u32,
    /// Bytes in an element.
    pub element: u32,
    /// The shared-memory segment, or a negative number.
    pub segment: i32,
}

impl RegionKey {
    const PACKED: usize = size_of::<Self>() + size_of::<u64>();

    #[inline(always)]
    pub fn at(&self, offset: usize) -> Address {
        Address { region: self.region, generation: self.generation, offset }
    }

    #[inline(always)]
    pub fn holds(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end as u64 <= self.len)
    }

    /// Describes a range that the region does not hold.
    #[cold]
    pub fn overrun(&self, offset: usize, len: usize) -> String {
        let [offset, len, all] = [offset as u64, len as u64, self.len].map(|it| it / u64::from(self.element));
        format!("{len} elements from index {offset} on are out of bounds, since the region has {all}")
    }

    pub fn pack(&self) -> Vec<u8> {
        let body = bytemuck::bytes_of(self);
        [body, &digest(&[body]).to_le_bytes()].concat()
    }

    pub fn unpack(packed: &[u8]) -> Result<Self, String> {
        if packed.len() != Self::PACKED {
            return Err(format!("it has {} bytes, but a key has {}", packed.len(), Self::PACKED));
        }
        let key: Self = bytemuck::pod_read_unaligned(&packed[..size_of::<Self>()]);
        let sound = key.pack() == packed && key.generation != 0 && key.len <= isize::MAX as u64;
        sound.then_some(key).ok_or_else(|| "its bytes are damaged, or are not a key".into())
    }
}
