//! Remote memory. Simulated regions are never mapped, so all access goes by packets.

use std::rc::Rc;

use super::super::buffer::Buffer;
use super::super::rank::Request;
use super::super::team::Team;
use super::Step;
use super::collectives::{Blocks, extents};
use crate::fabric::RacyBuf;
use crate::rma::{Access, AccessKind, Exposed, RegionKey};
use crate::transfer::TransferArgs;
use crate::{Collective, Extents, Remote, Result, Update, UpdateKind};

/// A region of this rank's, and those of all ranks.
struct Window<'a> {
    team: Rc<Team<'a>>,
    memory: Buffer,
    exposed: Exposed,
    remotes: Vec<Remote>,
}

impl<'a> Window<'a> {
    async fn new(team: &Rc<Team<'a>>, mut memory: Buffer) -> Result<Self> {
        let len = size_of_val(memory.words());
        let bytes = RacyBuf::from(memory.output());
        let start = team.rank.engine(|engine| {
            engine.update(|sub, _| {
                sub.expects_packets = true;
                sub.rma.regions.add(bytes)
            })
        });
        let key = RegionKey {
            team: team.id,
            generation: start.generation,
            len: len as u64,
            segment_offset: 0,
            rank: team.own as u32,
            region: start.region,
            element: 4,
            segment: -1,
        };
        let mut window =
            Self { team: Rc::clone(team), memory, exposed: Exposed { key, bytes }, remotes: Vec::new() };
        for key in team.exchange(key).await? {
            let health =
                team.rank.engine(|it| it.update(|sub, _| sub.rma.health(&sub.base, team.slot, key.rank)));
            window.remotes.push(Remote::new(key, None, health));
        }
        Ok(window)
    }

    /// The offset is in words.
    fn access(&self, rank: usize, offset: usize, kind: AccessKind, buffer: Buffer) -> Result<Request<'a>> {
        let access = Access { remote: &self.remotes[rank], offset: 4 * offset, kind };
        self.team.transfer(TransferArgs::Access(access), false, vec![buffer])
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        self.team.rank.clean_up(|it| it.update(|sub, _| sub.rma.regions.remove(self.exposed.key.at(0))));
    }
}

/// Each rank puts a block to one rank, gets two from another, and adds to a counter on rank 0.
pub(super) async fn access(mut step: Step<'_, '_>) -> Result<()> {
    let (team, len) = (Rc::clone(&step.team), step.length());
    let blocks = Blocks { name: step.rng.u64(..), len, is_vector: false };
    let (own, size) = (team.own, team.size());
    let (distance, source) = (step.rng.usize(..size), (own + step.rng.usize(..size)) % size);
    let block = |from, to| blocks.block(from, to).collect::<Vec<_>>();
    // A region has a block that is read, one that is put, one that is fetched, and the counter.
    let window = Window::new(&team, Buffer::of(&[block(own, 0), vec![0; 2 * len + 1]].concat())).await?;

    let (mut data, mut got, mut previous) = (Buffer::of(&block(own, 1)), Buffer::new(len), Buffer::new(2));
    let put = AccessKind::Put { data: data.input(), implicit: team.rank.once_in(2) };
    let add = AccessKind::Atomic(
        Update { kind: UpdateKind::Add, operand: 1 << own, expected: 0 },
        previous.output(),
    );
    let fetch = AccessKind::Fetch { len: 4 * len, into: &window.exposed, at: 8 * len };
    let expected = block(source, 0);
    let requests = [
        window.access((own + distance) % size, len, put, data)?,
        window
            .access(source, 0, AccessKind::Get(got.output()), got)?
            .checking(move |it| it[0].expect(0, &expected, "a get")),
        window.access(source, 0, fetch, Buffer::new(0))?,
        window
            .access(0, 3 * len, add, previous)?
            .checking(move |it| assert_eq!(it[0].words()[0] & !((1 << size) - 1 - (1 << own)), 0)),
    ];
    for request in requests {
        request.wait().await?;
    }
    team.transfer(TransferArgs::Flush(None), true, Vec::new())?.wait().await?;
    window.memory.expect(2 * len, &block(source, 0), "an implicit get");
    team.barrier().await?;
    window.memory.expect(len, &block((own + size - distance) % size, 1), "a put");
    window.memory.expect(3 * len, &[if own == 0 { (1 << size) - 1 } else { 0 }], "a counter");
    Ok(())
}

/// A few rounds into one window.
pub(super) async fn alltoall(mut step: Step<'_, '_>) -> Result<()> {
    let (team, len) = (Rc::clone(&step.team), step.length().min(2500));
    let (own, size) = (team.own, team.size());
    let window = Window::new(&team, Buffer::new(size * len)).await?;
    for _ in 0..step.rng.usize(1..=3) {
        let blocks = Blocks { name: step.rng.u64(..), len, is_vector: step.rng.bool() };
        let mut input = Buffer::of(&(0..size).flat_map(|to| blocks.block(own, to)).collect::<Vec<_>>());
        let sent = extents((0..size).map(|to| blocks.len(own, to)));
        let received = extents((0..size).map(|from| blocks.len(from, own)));
        let transfer = TransferArgs::Alltoall {
            collective: Collective::Alltoallv,
            window: &window.remotes,
            input: input.input(),
            extents: Extents { input: &sent, output: &received },
        };
        team.transfer(transfer, false, vec![input])?.wait().await?;
        let expected: Vec<u32> = (0..size).flat_map(|from| blocks.block(from, own)).collect();
        window.memory.expect(0, &expected, "a one-sided alltoall");
    }
    Ok(())
}
