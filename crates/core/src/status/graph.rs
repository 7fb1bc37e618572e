//! The wait-for graph: which ranks' programs must act before a stuck operation can end.

use std::collections::VecDeque;

use super::{Answer, Job, Wait, WaitKind};
use crate::{Map, Set};

/// A stuck operation, and the ranks that it needs.
pub(super) struct Edge<'a> {
    pub wait: &'a Wait,
    pub needs: Vec<usize>,
}

/// Ranks that wait for each other, each with the operation in which it waits for the next.
pub(super) type Cycle<'a> = Vec<(usize, &'a Wait)>;

pub(super) struct Graph<'a> {
    /// By rank.
    pub edges: Vec<Vec<Edge<'a>>>,
    /// By rank, whether none of its stuck operations can ever end.
    pub deadlocked: Vec<bool>,
    /// Whether the edges are operations that block threads. If no rank has such a one, all stuck operations count.
    pub is_blocking: bool,
}

impl<'a> Graph<'a> {
    pub fn new(job: &'a Job) -> Self {
        let numbers = job.numbers();
        let is_blocking = job.ranks.iter().flat_map(|rank| rank.waits()).any(|it| it.blocks && it.is_stuck());
        let edges = |rank: usize| -> Vec<Edge<'a>> {
            let counted = job.ranks[rank].waits().iter().filter(|wait| wait.blocks || !is_blocking);
            // An operation that has only just begun shows that the rank's program is running.
            match counted.clone().all(Wait::is_stuck) {
                true => counted.map(|wait| Edge { wait, needs: needs(job, &numbers, rank, wait) }).collect(),
                false => Vec::new(),
            }
        };
        let edges: Vec<_> = (0..job.ranks.len()).map(edges).collect();
        Self { deadlocked: find_deadlocked(&edges), edges, is_blocking }
    }

    /// The shortest cycle of deadlocked ranks that begins at `first`.
    pub fn cycle_through(&self, first: usize) -> Option<Cycle<'a>> {
        let (mut reached_from, mut queue) = (Map::default(), VecDeque::from([first]));
        while let Some(rank) = queue.pop_front().filter(|_| !reached_from.contains_key(&first)) {
            for edge in self.edges[rank].iter().filter(|_| self.deadlocked[rank]) {
                for &next in &edge.needs {
                    reached_from.entry(next).or_insert_with(|| {
                        queue.push_back(next);
                        (rank, edge.wait)
                    });
                }
            }
        }
        let back = |&(rank, _): &(usize, &Wait)| (rank != first).then(|| reached_from[&rank]);
        let mut cycle: Cycle = std::iter::successors(Some(*reached_from.get(&first)?), back).collect();
        cycle.reverse();
        Some(cycle)
    }

    /// Cycles that have no rank in common.
    pub fn cycles(&self) -> Vec<Cycle<'a>> {
        let (mut cycles, mut shown) = (Vec::new(), Set::default());
        for rank in 0..self.edges.len() {
            if !shown.contains(&rank)
                && let Some(cycle) = self.cycle_through(rank)
                && cycle.iter().all(|(rank, _)| !shown.contains(rank))
            {
                shown.extend(cycle.iter().map(|(rank, _)| *rank));
                cycles.push(cycle);
            }
        }
        cycles
    }
}

impl Job {
    /// Each rank's number, by its context's id.
    pub fn numbers(&self) -> Map<u64, usize> {
        self.ranks.iter().enumerate().map(|(number, rank)| (rank.id, number)).collect()
    }
}

/// The ranks that a wait of `rank` needs. One that has made the same collective does its part whatever its program
/// does next, so those that it waits for in turn take its place.
fn needs(job: &Job, numbers: &Map<u64, usize>, rank: usize, wait: &Wait) -> Vec<usize> {
    if wait.is_wildcard {
        let senders: Vec<usize> = match wait.more_awaited {
            0 => wait.awaited.iter().filter_map(|id| numbers.get(id).copied()).collect(),
            _ => (0..job.ranks.len()).filter(|&other| other != rank).collect(),
        };
        let may_send = |&sender: &usize| match &job.ranks[sender].answer {
            Answer::Closed | Answer::Lost(_) => false,
            Answer::Report(report) => !report.is_closing,
            Answer::Silent | Answer::Stopped => true,
        };
        // A sender that the asking rank does not know may be free.
        let is_known = wait.more_awaited > 0 || senders.len() == wait.awaited.len();
        return senders.into_iter().filter(|sender| is_known && may_send(sender)).collect();
    }
    let (mut needed, mut seen, mut unexamined) = (Vec::new(), Set::default(), wait.awaited.clone());
    while let Some(id) = unexamined.pop() {
        let Some(&peer) = numbers.get(&id).filter(|_| seen.insert(id)) else { continue };
        let Some(report) = job.ranks[peer].report() else {
            needed.push(peer);
            continue;
        };
        let theirs = |kind| report.waits.iter().find(|it| it.team_id == wait.team_id && it.kind == kind);
        let has_done_its_part = match wait.kind {
            WaitKind::Collective(_) | WaitKind::Agreement => {
                theirs(wait.kind).inspect(|same| unexamined.extend(&same.awaited)).is_some()
            }
            WaitKind::Receiving(source) if source == id => true,
            WaitKind::Message | WaitKind::Receiving(_) => {
                theirs(WaitKind::Receiving(job.ranks[rank].id)).is_some()
            }
            WaitKind::OneSided => true,
        };
        if !has_done_its_part && !report.omits_matched {
            needed.push(peer);
        }
    }
    needed.sort_unstable();
    needed
}

/// Takes all waiting ranks for deadlocked, and then clears each that has an operation which may yet end.
fn find_deadlocked(edges: &[Vec<Edge>]) -> Vec<bool> {
    let mut waiting_for = vec![Vec::new(); edges.len()];
    for (rank, edges) in edges.iter().enumerate() {
        edges.iter().flat_map(|edge| &edge.needs).for_each(|&needed| waiting_for[needed].push(rank));
    }
    let mut deadlocked: Vec<bool> = edges.iter().map(|edges| !edges.is_empty()).collect();
    let mut unexamined: Vec<usize> = (0..edges.len()).collect();
    while let Some(rank) = unexamined.pop() {
        let may_end = |edge: &Edge| {
            let mut are_free = edge.needs.iter().map(|&needed| !deadlocked[needed]);
            if edge.wait.is_wildcard && !edge.needs.is_empty() {
                are_free.any(|it| it)
            } else {
                are_free.all(|it| it)
            }
        };
        if deadlocked[rank] && edges[rank].iter().any(may_end) {
            deadlocked[rank] = false;
            unexamined.append(&mut waiting_for[rank]);
        }
    }
    deadlocked
}
