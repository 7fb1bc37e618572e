//! Names the culprits of a hang.

use std::collections::{BTreeMap, BTreeSet};

use allhands_oob::launcher::name_ranks;
use serde::Serialize;

use super::graph::{Cycle, Graph};
use super::{Answer, Job, Wait};
use crate::error::{MAX_LISTED, listed};

/// A reason why ranks wait.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// What is wrong.
    pub kind: FindingKind,
    /// The ranks to look at. Those of a cycle are in its order.
    pub culprits: Vec<usize>,
    /// All that in a sentence.
    pub text: String,
}

/// What is wrong, from the likeliest first cause on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    /// A process is stopped.
    Stopped,
    /// A rank has not answered.
    Silent,
    /// Threads block on each other.
    Deadlock,
    /// Ranks are blocked in another call than the collective that others wait in.
    DifferentCall,
    /// Operations wait for each other, but no thread is known to block on them.
    Cycle,
    /// Ranks that wait for nothing themselves have not made the call that others wait for.
    NotArrived,
    /// A rank has died or is cut off.
    Lost,
    /// A team has been revoked.
    Revoked,
}

/// The ranks that wait in one call, and those that they need.
#[derive(Default)]
struct Call {
    waiting: BTreeSet<usize>,
    needed: BTreeSet<usize>,
    is_collective: bool,
}

impl Job {
    /// Why ranks wait. It is empty for a job in good health.
    pub fn findings(&self) -> Vec<Finding> {
        let graph = Graph::new(self);
        let mut findings = self.troubled_ranks();
        findings.extend(graph.cycles().iter().map(|cycle| self.describe_cycle(cycle, graph.is_blocking)));

        let mut calls = BTreeMap::<String, Call>::new();
        for (rank, edges) in graph.edges.iter().enumerate() {
            for edge in edges {
                let call = calls.entry(edge.wait.to_string()).or_default();
                call.waiting.insert(rank);
                call.needed.extend(&edge.needs);
                call.is_collective = edge.wait.number().is_some();
            }
        }
        if calls.is_empty() {
            let (waiting, needed): (BTreeSet<_>, _) = (0..self.ranks.len())
                .filter(|&rank| self.ranks[rank].report().is_some())
                .partition(|&rank| self.ranks[rank].report().is_some_and(|it| it.is_closing));
            if !waiting.is_empty() {
                calls.insert("the close".into(), Call { waiting, needed, is_collective: false });
            }
        }
        for (name, call) in &calls {
            findings.extend(self.examine_call(&graph, name, call));
        }
        findings.sort();
        findings
    }

    /// The deadlock that this rank is a part of.
    pub(crate) fn deadlock_of(&self, rank: usize) -> Option<Finding> {
        let graph = Graph::new(self);
        graph.cycle_through(rank).filter(|_| graph.is_blocking).map(|it| self.describe_cycle(&it, true))
    }

    /// Ranks that are stopped, silent or lost, and teams that have failed.
    fn troubled_ranks(&self) -> Vec<Finding> {
        let mut troubles = BTreeMap::<(FindingKind, String), Vec<usize>>::new();
        for (number, rank) in self.ranks.iter().enumerate() {
            let trouble = match &rank.answer {
                Answer::Stopped => (FindingKind::Stopped, "stopped by a signal or a debugger".into()),
                Answer::Silent => (FindingKind::Silent, "no answer, so stopped, starved or cut off".into()),
                Answer::Lost(cause) => (FindingKind::Lost, cause.clone()),
                Answer::Report(report) => match &report.failure {
                    Some(failure) => (FindingKind::Revoked, failure.clone()),
                    None => continue,
                },
                Answer::Closed => continue,
            };
            troubles.entry(trouble).or_default().push(number);
        }
        let finding = |((kind, what), ranks): ((FindingKind, String), Vec<usize>)| match kind {
            FindingKind::Revoked => Finding { kind, culprits: Vec::new(), text: what },
            _ => {
                let text = format!("{}: {what}{}", name_ranks(ranks.iter().copied()), self.locate(&ranks));
                Finding { kind, culprits: ranks, text }
            }
        };
        troubles.into_iter().map(finding).collect()
    }

    fn describe_cycle(&self, cycle: &Cycle, is_blocking: bool) -> Finding {
        let culprits: Vec<usize> = cycle.iter().map(|(rank, _)| *rank).collect();
        let step = |(index, (rank, wait)): (usize, &(usize, &Wait))| {
            format!("rank {rank} waits for rank {} in {wait}", culprits[(index + 1) % culprits.len()])
        };
        let (kind, title) = match is_blocking {
            true => (FindingKind::Deadlock, "deadlock"),
            false => (FindingKind::Cycle, "a cycle of started operations"),
        };
        let steps = listed(cycle.iter().enumerate().map(step));
        Finding { kind, text: format!("{title}: {steps}{}", self.locate(&culprits)), culprits }
    }

    /// The ranks that a call lacks, unless they only wait for yet another.
    fn examine_call(&self, graph: &Graph, name: &str, call: &Call) -> Vec<Finding> {
        let mut lacking = BTreeMap::<(FindingKind, String), Vec<usize>>::new();
        for &rank in call.needed.iter().filter(|&&rank| self.ranks[rank].report().is_some()) {
            let reason = match graph.edges[rank].first() {
                None => (FindingKind::NotArrived, "not arrived".into()),
                // Of two collectives that hold each other up, that of the fewer ranks is the odd one.
                Some(other)
                    if graph.is_blocking
                        && graph.deadlocked[rank]
                        && call.is_collective
                        && call.needed.len() <= call.waiting.len() =>
                {
                    (FindingKind::DifferentCall, format!("called {} instead", other.wait))
                }
                Some(_) => continue,
            };
            lacking.entry(reason).or_default().push(rank);
        }
        let finding = |((kind, what), culprits): ((FindingKind, String), Vec<usize>)| {
            let text = format!(
                "{} {} {what}; {} {} in {name}{}",
                name_ranks(culprits.iter().copied()),
                if culprits.len() == 1 { "has" } else { "have" },
                name_ranks(call.waiting.iter().copied()),
                if call.waiting.len() == 1 { "waits" } else { "wait" },
                self.locate(&culprits)
            );
            Finding { kind, culprits, text }
        };
        lacking.into_iter().map(finding).collect()
    }

    /// Says which processes these ranks are, as a clause to append.
    fn locate(&self, ranks: &[usize]) -> String {
        let locate = |&rank: &usize| {
            format!("; rank {rank} is pid {} on host {}", self.ranks[rank].pid, self.ranks[rank].host)
        };
        ranks.iter().take(MAX_LISTED).map(locate).collect()
    }
}
