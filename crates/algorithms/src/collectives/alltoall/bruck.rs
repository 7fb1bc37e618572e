use crate::Span;
use crate::builder::{Blocks, PlanBuilder};
use crate::peers::Group;

/// Up to this many blocks are put in their final order by one step each.
const REVERSED_ONE_BY_ONE: u32 = 48;

/// Bruck's alltoall: `⌈log_k n⌉` exchanges of up to `k - 1` messages, each of about `n b / k` bytes.
///
/// Block `i` of the work area has `i` ranks to go. An exchange moves each block by one base-`k` digit of that.
pub fn bruck(plan: &mut PlanBuilder, group: Group, radix: u32, input: Blocks, output: Blocks) {
    let (n, me) = (group.size, group.me);
    let [work, outgoing, incoming] = [(); 3].map(|()| input.packed_in(plan.scratch(input.total())));
    plan.round().copy_blocks(n - me, (input, me), (work, 0)).copy_blocks(me, (input, 0), (work, n - me));
    for (run, distances) in group.spreading(radix) {
        let messages = distances.scan(0, |packed, distance| {
            let message = Message::new(n, distance, run, run.saturating_mul(radix), *packed);
            *packed += message.blocks();
            Some(message)
        });
        plan.round();
        for (repeat, in_work, packed) in messages.clone().flat_map(|message| message.runs(work, outgoing)) {
            plan.copy_runs(repeat, in_work, packed);
        }
        plan.round();
        for message in messages.clone() {
            plan.send(group.rank(group.ahead(message.distance)), message.span(outgoing));
        }
        for message in messages.clone() {
            plan.recv(group.rank(group.behind(message.distance)), message.span(incoming));
        }
        plan.round();
        for (repeat, in_work, packed) in messages.flat_map(|message| message.runs(work, incoming)) {
            plan.copy_runs(repeat, packed, in_work);
        }
    }
    reverse(plan, group, work, outgoing, output);
}

/// The blocks that have one value of one digit: `full` runs of `run` blocks, `period` apart from block
/// `distance` on, and then a `tail`. They are packed from block `packed` on.
#[derive(Clone, Copy)]
struct Message {
    distance: u32,
    run: u32,
    period: u32,
    full: u32,
    tail: u32,
    packed: u32,
}

/// A count of runs, and the first run and the stride on either side.
type Runs = (usize, (Span, usize), (Span, usize));

impl Message {
    fn new(size: u32, distance: u32, run: u32, period: u32, packed: u32) -> Self {
        let (full, rest) = ((size - distance) / period, (size - distance) % period);
        let (full, tail) = if rest >= run { (full + 1, 0) } else { (full, rest) };
        Self { distance, run, period, full, tail, packed }
    }

    fn blocks(self) -> u32 {
        self.full * self.run + self.tail
    }

    fn span(self, buffer: Blocks) -> Span {
        buffer.range(self.packed..self.packed + self.blocks())
    }

    fn runs(self, work: Blocks, buffer: Blocks) -> [Runs; 2] {
        let block = work.of(0).len;
        let (period, run) = (self.period as usize * block, self.run as usize * block);
        let (first, packed, full) = (work.of(self.distance), self.span(buffer), self.full as usize);
        let tail = self.tail as usize * block;
        [
            (full, (first.part(0, run), period), (packed.part(0, run), run)),
            (1, (first.part(full * period, tail), 0), (packed.part(full * run, tail), 0)),
        ]
    }
}

/// Block `i` of the work area has come from `i` ranks behind, so the blocks must be reversed. A large team
/// first reverses them within rows of `√n`, and then moves whole rows: two passes, but only `2 √n` steps.
fn reverse(plan: &mut PlanBuilder, group: Group, work: Blocks, spare: Blocks, output: Blocks) {
    let n = group.size;
    let row = if n > REVERSED_ONE_BY_ONE { n.isqrt() } else { 0 };
    let rows = n.checked_div(row).unwrap_or(0);
    let stride = work.range(0..row).len;
    plan.round();
    for column in 0..row {
        plan.copy_runs(rows as usize, (work.of(column), stride), (spare.of(row - 1 - column), stride));
    }
    plan.round();
    for mut next in (0..rows).map(|index| index * row) {
        for ranks in group.arc(group.behind(next + row - 1), row) {
            plan.copy_blocks(ranks.len() as u32, (spare, next), (output, ranks.start));
            next += ranks.len() as u32;
        }
    }
    for index in rows * row..n {
        plan.copy(work.of(index), output.of(group.behind(index)));
    }
}
