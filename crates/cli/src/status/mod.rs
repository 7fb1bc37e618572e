//! `allhands status`: finds this user's jobs on this host, and has one rank of each ask the others.

mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::Duration;

use allhands_core::status::{Answer, Job, Rank, StatusSocket};

use self::view::{JobView, Jobs};
use crate::options::positive_seconds;
use crate::process::Process;
use crate::{Outcome, show};

#[derive(clap::Args)]
pub struct Args {
    /// Show only the job of this rank, launcher or other ancestor of ranks [default: all of your jobs here]
    pid: Option<u32>,

    /// Give up on the ranks that are left once none has answered for so many seconds
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = positive_seconds)]
    timeout: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Outcome {
    let all = StatusSocket::list().map_err(|cause| format!("/proc/net/unix cannot be read: {cause}"))?;
    let is_wanted = |socket: &&StatusSocket| args.pid.is_none_or(|pid| descends_from(socket.pid, pid));
    let (mut jobs, mut shown, mut unattached) = (Vec::new(), BTreeSet::new(), Vec::new());
    for &socket in all.iter().filter(is_wanted) {
        if shown.contains(&socket) {
            continue;
        }
        match ask(socket, args.timeout) {
            Ok(mut job) => {
                for rank in &mut job.ranks {
                    let socket = StatusSocket::of(rank.pid, rank.id);
                    if matches!(rank.answer, Answer::Silent) && all.contains(&socket) && is_stopped(rank.pid)
                    {
                        rank.answer = Answer::Stopped;
                    }
                    shown.insert(socket);
                }
                jobs.push(JobView::new(&job));
            }
            Err(answer) => unattached.extend(answer.map(|answer| (socket, answer))),
        }
    }
    unattached.retain(|(socket, _)| !shown.contains(socket));
    jobs.extend(by_parent(unattached).map(|job| JobView::unnumbered(&job)));
    if jobs.is_empty() {
        let scope = args.pid.map(|pid| format!(" in or under process {pid}")).unwrap_or_default();
        return Err(format!(
            "no rank of yours runs on this host{scope}. Run this as the job's user, in the job's container if it has one"
        )
        .into());
    }
    show::print(&Jobs { jobs }, args.json, Jobs::text)?;
    Ok(ExitCode::SUCCESS)
}

/// Asks a context for its job. The error is the context's own state, or `None` if it has ended.
fn ask(socket: StatusSocket, timeout: Duration) -> Result<Job, Option<Answer>> {
    if is_stopped(socket.pid) {
        return Err(Some(Answer::Stopped));
    }
    match socket.ask(timeout) {
        Ok(job) => match job.ranks.first().filter(|it| it.report().is_some_and(|it| it.is_joining)) {
            Some(joining) => Err(Some(joining.answer.clone())),
            None => Ok(job),
        },
        // The socket of a dead process may live on in its forked child.
        Err(cause) => Err(Process::find(socket.pid)
            .filter(|_| cause.kind() == ErrorKind::TimedOut)
            .map(|_| Answer::Silent)),
    }
}

/// Groups contexts that cannot name their job by the process that started them.
fn by_parent(contexts: Vec<(StatusSocket, Answer)>) -> impl Iterator<Item = Job> {
    let host = show::host_name();
    let mut jobs = BTreeMap::<_, Job>::new();
    for (StatusSocket { pid, .. }, answer) in contexts {
        let job = jobs.entry(Process::find(pid).map(|it| it.parent)).or_default();
        job.ranks.push(Rank { id: 0, host: host.clone(), pid, answer });
    }
    jobs.into_values()
}

fn is_stopped(pid: u32) -> bool {
    Process::find(pid).is_some_and(|it| it.is_stopped())
}

fn descends_from(pid: u32, ancestor: u32) -> bool {
    std::iter::successors(Some(pid), |&pid| Some(Process::find(pid)?.parent)).any(|it| it == ancestor)
}
