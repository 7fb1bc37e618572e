//! Draws the messages of a small team's first segment as SVG.

use std::fmt::Write;

use hashbrown::HashMap;

use super::{TeamCall, human_bytes};
use crate::{Choice, Link, Operand, Rank, Schedule, Step, Topology};

/// More ranks than this make an unreadable picture.
const RANK_LIMIT: u32 = 32;

const ROW: usize = 34;
const COLUMN: usize = 120;
const LEFT: usize = 130;
const TOP: usize = 104;
const MOVED: &str = "#2563a8";
const ADDED: &str = "#c2571a";

/// The team is too large to draw.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a drawing shows at most {RANK_LIMIT} ranks, not {0}; ask for a smaller team")]
pub struct DrawError(u32);

struct Arrow {
    from: Rank,
    to: Rank,
    bytes: usize,
    is_reduced: bool,
    /// The round of the sender's plan, and of the receiver's.
    rounds: [usize; 2],
    /// How many messages must follow one another before this one can leave.
    column: usize,
}

/// A row for each rank, grouped by host, and an arrow for each message. Time runs to the right, one column for
/// each hop, and a message stands in the first column in which its sender has the data.
pub fn draw(call: &TeamCall, choice: Choice) -> Result<String, DrawError> {
    let topology = call.topology;
    if topology.size() > RANK_LIMIT {
        return Err(DrawError(topology.size()));
    }
    let mut arrows = arrows(&call.build(choice).1);
    arrange(&mut arrows);
    let title = format!(
        "{} of {} on {} ranks: {choice}",
        call.shape.collective.name(),
        human_bytes(call.shape.bytes),
        topology.size()
    );
    let mut svg = String::new();
    render(&mut svg, &title, topology, &arrows).expect("writing to a string cannot fail");
    Ok(svg)
}

/// The messages with segment number 0.
fn arrows(schedules: &[Schedule]) -> Vec<Arrow> {
    let (mut arrows, mut receives) = (Vec::new(), HashMap::new());
    for (rank, schedule) in (0..).zip(schedules) {
        for plan in schedule.stages.iter().filter(|stage| stage.first == 0).map(|stage| &stage.plan) {
            for (index, step) in (0..).zip(&plan.steps) {
                let round = plan.rounds.partition_point(|&end| end <= index);
                let mut receive = |link: &Link, is_reduced| {
                    _ = receives.insert((link.rank, rank, link.ordinal), (round, is_reduced))
                };
                match step {
                    Step::Send { from, to } => {
                        let links = plan.receivers(to);
                        arrows.extend(links.iter().map(|link| (rank, *link, from.len, round)));
                    }
                    Step::Recv { from, .. } => receive(from, false),
                    Step::Reduce { operands: range, .. } => {
                        for operand in plan.operands_of(range) {
                            if let Operand::Remote(link) = operand {
                                receive(link, true);
                            }
                        }
                    }
                    _ => {}
                }
            }
        }
    }
    let join = |(from, link, bytes, round): (Rank, Link, usize, usize)| {
        let (arrival, is_reduced) = receives[&(from, link.rank, link.ordinal)];
        Arrow { from, to: link.rank, bytes, is_reduced, rounds: [round, arrival], column: 0 }
    };
    arrows.into_iter().map(join).collect()
}

/// Moves each message to the right of all that its sender sends or receives in earlier rounds.
fn arrange(arrows: &mut [Arrow]) {
    loop {
        let mut ends: HashMap<Rank, Vec<usize>> = HashMap::new();
        for arrow in &*arrows {
            for (rank, round) in [arrow.from, arrow.to].into_iter().zip(arrow.rounds) {
                let ends = ends.entry(rank).or_default();
                ends.resize(ends.len().max(round + 1), 0);
                ends[round] = ends[round].max(arrow.column + 1);
            }
        }
        let mut moved = false;
        for arrow in &mut *arrows {
            let column = ends[&arrow.from][..arrow.rounds[0]].iter().copied().max().unwrap_or(0);
            moved |= std::mem::replace(&mut arrow.column, column) != column;
        }
        if !moved {
            return;
        }
    }
}

fn render(svg: &mut String, title: &str, topology: &Topology, arrows: &[Arrow]) -> std::fmt::Result {
    let columns = arrows.iter().map(|arrow| arrow.column + 1).max().unwrap_or(0);
    let (width, height) = ((LEFT + columns * COLUMN + 30).max(720), TOP + topology.size() as usize * ROW);
    let y = |rank: Rank| TOP + topology.position_of(rank) as usize * ROW;
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">"#
    )?;
    writeln!(svg, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
    writeln!(svg, r#"<text x="12" y="24" font-size="15" font-weight="bold">{title}</text>"#)?;
    writeln!(svg, r#"<text x="12" y="44">One segment. Dashed arrows cross the network.</text>"#)?;
    writeln!(svg, r#"<text x="340" y="44" fill="{ADDED}">Orange: reduced on arrival.</text>"#)?;
    writeln!(svg, r#"<text x="530" y="44" fill="{MOVED}">Blue: stored.</text>"#)?;

    for (host, run) in topology.host_starts().windows(2).enumerate() {
        let (top, tall) = (TOP + run[0] * ROW - ROW / 2 + 2, (run[1] - run[0]) * ROW - 4);
        writeln!(
            svg,
            r##"<rect x="6" y="{top}" width="{}" height="{tall}" rx="5" fill="#f1f3f5"/>"##,
            width - 12
        )?;
        writeln!(svg, r##"<text x="12" y="{}" fill="#666">host {host}</text>"##, top + ROW / 2 + 2)?;
    }
    for rank in 0..topology.size() {
        writeln!(svg, r#"<text x="68" y="{}">rank {rank}</text>"#, y(rank) + 4)?;
        writeln!(svg, r##"<path d="M{LEFT} {}H{}" stroke="#b8bec4"/>"##, y(rank), LEFT + columns * COLUMN)?;
    }
    for column in 0..columns {
        let bytes =
            arrows.iter().filter(|arrow| arrow.column == column).map(|arrow| arrow.bytes).max().unwrap_or(0);
        let x = LEFT + column * COLUMN + COLUMN / 2;
        writeln!(
            svg,
            r#"<text x="{x}" y="{}" text-anchor="middle">up to {}</text>"#,
            TOP - 26,
            human_bytes(bytes)
        )?;
    }
    for arrow in arrows {
        let (x, from, to) =
            ((LEFT + arrow.column * COLUMN + 6) as f64, y(arrow.from) as f64, y(arrow.to) as f64);
        let (dx, dy) = (COLUMN as f64 - 12.0, to - from);
        let colour = if arrow.is_reduced { ADDED } else { MOVED };
        let dashes = if topology.host_of(arrow.from) == topology.host_of(arrow.to) {
            ""
        } else {
            r#" stroke-dasharray="5 3""#
        };
        writeln!(
            svg,
            r#"<path class="message" d="M{x} {from}l{dx} {dy}" fill="none" stroke="{colour}"{dashes}/>"#
        )?;
        // The head: back along the arrow, and out to either side.
        let (u, v) = (dx / dx.hypot(dy), dy / dx.hypot(dy));
        let (back, out) = ((-9.0 * u - 3.0 * v, -9.0 * v + 3.0 * u), (6.0 * v, -6.0 * u));
        writeln!(
            svg,
            r#"<path d="M{} {to}l{:.1} {:.1}l{:.1} {:.1}z" fill="{colour}"/>"#,
            x + dx,
            back.0,
            back.1,
            out.0,
            out.1
        )?;
    }
    writeln!(svg, "</svg>")
}
