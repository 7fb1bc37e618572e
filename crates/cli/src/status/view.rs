//! Jobs as `allhands status` prints them.

use allhands_core::status::{Answer, Finding, Job, Rank, Wait};
use allhands_oob::launcher::name_ranks;
use serde::Serialize;

use crate::show;

#[derive(Serialize)]
pub struct Jobs {
    pub jobs: Vec<JobView>,
}

#[derive(Serialize)]
pub struct JobView {
    ranks: Vec<RankView>,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct RankView {
    /// Unknown if no rank of the job could say.
    rank: Option<usize>,
    host: String,
    pid: u32,
    state: &'static str,
    latest_collective: Option<String>,
    operations: Vec<Operation>,
    omitted_operations: usize,
}

#[derive(Serialize)]
struct Operation {
    call: String,
    team: String,
    number: Option<u64>,
    blocks: bool,
    waited_seconds: f64,
    waits_for: Vec<usize>,
    omitted_ranks: usize,
    any_rank: bool,
    #[serde(skip)]
    text: String,
}

fn state(rank: &Rank) -> &'static str {
    match &rank.answer {
        Answer::Silent => "silent",
        Answer::Stopped => "stopped",
        Answer::Closed => "closed",
        Answer::Lost(_) => "lost",
        Answer::Report(report) if report.is_joining => "joining",
        Answer::Report(report) if report.is_closing => "closing",
        Answer::Report(report) if report.waits.iter().any(|wait| wait.blocks) => "blocked",
        Answer::Report(_) => "running",
    }
}

impl JobView {
    pub fn new(job: &Job) -> Self {
        Self { ranks: Self::ranks(job, Some), findings: job.findings() }
    }

    /// For contexts whose ranks are not known.
    pub fn unnumbered(job: &Job) -> Self {
        Self { ranks: Self::ranks(job, |_| None), findings: Vec::new() }
    }

    fn ranks(job: &Job, number: fn(usize) -> Option<usize>) -> Vec<RankView> {
        let numbers = job.numbers();
        let operation = |wait: &Wait| {
            let mut waits_for: Vec<_> =
                wait.awaited.iter().filter_map(|id| numbers.get(id).copied()).collect();
            waits_for.sort_unstable();
            Operation {
                call: wait.call.clone(),
                team: wait.team.clone(),
                number: wait.number(),
                blocks: wait.blocks,
                waited_seconds: wait.waited.as_secs_f64(),
                omitted_ranks: wait.more_awaited + wait.awaited.len() - waits_for.len(),
                waits_for,
                any_rank: wait.is_wildcard,
                text: wait.to_string(),
            }
        };
        let view = |(index, rank): (usize, &Rank)| RankView {
            rank: number(index),
            host: rank.host.clone(),
            pid: rank.pid,
            state: state(rank),
            latest_collective: rank.report().and_then(|it| it.latest.clone()),
            operations: rank.waits().iter().map(operation).collect(),
            omitted_operations: rank.report().map_or(0, |it| it.omitted),
        };
        job.ranks.iter().enumerate().map(view).collect()
    }

    fn text(&self) -> String {
        let headings = [">rank", "host", ">pid", "state", ">waited", "for", "call"];
        let mut text = format!("A job of {}\n", show::counted(self.ranks.len(), "rank"));
        if self.ranks.iter().all(|it| it.rank.is_none()) {
            text = "Ranks that cannot name their job\n".into();
        }
        text += &show::table(headings, self.ranks.iter().map(RankView::row));
        if !self.findings.is_empty() {
            text += "\n";
        }
        self.findings.iter().fold(text, |text, finding| text + "\n" + &finding.text)
    }
}

impl RankView {
    fn row(&self) -> [String; 7] {
        let [waited, whom, call] = match (self.operations.first(), &self.latest_collective) {
            (Some(first), _) => {
                let more = match self.operations.len() - 1 + self.omitted_operations {
                    0 => String::new(),
                    count => format!(", and {count} more"),
                };
                [format!("{:.1} s", first.waited_seconds), first.whom(), first.text.clone() + &more]
            }
            (None, Some(latest)) => [String::new(), String::new(), format!("none, after {latest}")],
            (None, None) => Default::default(),
        };
        let rank = self.rank.map(|it| it.to_string()).unwrap_or_default();
        [rank, self.host.clone(), self.pid.to_string(), self.state.into(), waited, whom, call]
    }
}

impl Operation {
    fn whom(&self) -> String {
        match (self.waits_for.len(), self.omitted_ranks) {
            _ if self.any_rank => "any rank".into(),
            (0, 0) => String::new(),
            (0, others) => show::counted(others, "rank"),
            (_, 0) => name_ranks(self.waits_for.iter().copied()),
            (_, others) => format!("{} and {others} more", name_ranks(self.waits_for.iter().copied())),
        }
    }
}

impl Jobs {
    pub fn text(&self) -> String {
        self.jobs.iter().map(JobView::text).collect::<Vec<_>>().join("\n\n")
    }
}
