//! The one-sided alltoall. In the first stage each rank tells every other where its block goes.

use allhands_algorithms::{Collective, Extent, Extents, Rank};

use super::collective::{Work, check_window};
use super::{Access, AccessKind, Remote, RemoteMemory, WindowCall};
use crate::Operation;
use crate::base::Base;
use crate::buffer::RawBuf;
use crate::fabric::Fabric;
use crate::parts::Part;
use crate::teams::Team;

/// Where a rank wants a block: the generation of its region, the offset and the length.
type Place = [u64; 3];

pub(super) struct Alltoall {
    window: Vec<Remote>,
    input: RawBuf<'static>,
    sent: Vec<Extent>,
    received: Vec<Extent>,
}

/// Says what is wrong with the arguments.
pub(crate) fn check_alltoall(team: &Team, window: &[Remote], extents: Extents) -> Result<(), String> {
    let (rank, size) = (team.rank as usize, team.members.len());
    check_window(team, window)?;
    Operation { extents, ..Operation::new(Collective::Alltoallv) }.validate(rank, size, 1)?;
    let own = window[rank].key();
    match extents.output.iter().find(|block| block.len > 0 && !own.holds(block.offset, block.len)) {
        Some(block) => Err(format!("the window is too small: {}", own.overrun(block.offset, block.len))),
        None => Ok(()),
    }
}

impl WindowCall {
    pub fn alltoall(
        team: &Team,
        whole: Part,
        window: &[Remote],
        input: RawBuf<'static>,
        extents: Extents,
    ) -> Self {
        let generation = window[team.rank as usize].key().generation;
        let place = |block: &Extent| [generation, block.offset as u64, block.len as u64];
        let places: Vec<Place> = extents.output.iter().map(place).collect();
        let (sent, received) = (extents.input.to_vec(), extents.output.to_vec());
        Self::new(
            team,
            whole,
            &places,
            Work::Alltoall(Alltoall { window: window.to_vec(), input, sent, received }),
        )
    }
}

impl Alltoall {
    pub fn receives_from(&self, rank: Rank) -> bool {
        self.received[rank as usize].len > 0
    }

    pub fn mismatch(&self, own: Rank, places: &[Place]) -> Option<String> {
        places.iter().enumerate().find_map(|(rank, &[generation, offset, len])| {
            let (key, sent) = (self.window[rank].key(), self.sent[rank].len);
            if generation != key.generation || len > 0 && !key.holds(offset as usize, len as usize) {
                return Some(format!("ranks {own} and {rank} passed different windows to an alltoall"));
            }
            (sent as u64 != len)
                .then(|| format!("rank {own} sent {sent} bytes where the counts of rank {rank} expect {len}"))
        })
    }
}

impl RemoteMemory {
    /// Puts each block, with a signal behind it.
    pub(super) fn put_blocks(
        &mut self,
        base: &mut Base,
        fabric: &mut Fabric,
        (whole, seq): (Part, u32),
        Alltoall { window, input, sent, .. }: &Alltoall,
        places: &[Place],
    ) {
        let (own, size) = (base.teams[base.requests[whole.request].team].rank as usize, window.len());
        // Each rank starts with its neighbour, so that they do not all write to the same one.
        for rank in (1..=size).map(|step| (own + step) % size).filter(|&rank| sent[rank].len > 0) {
            let kind =
                AccessKind::Put { data: input.slice(sent[rank].offset, sent[rank].len), implicit: false };
            let put = Access { remote: &window[rank], offset: places[rank][1] as usize, kind };
            self.access_now_or_queue(base, fabric, whole, &put);
            self.signal(base, (whole, seq), rank as Rank);
        }
    }
}
