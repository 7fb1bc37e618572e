//! Starts the ranks of a job on this machine, and leaves nothing of them behind.
//!
//! The process that the user started, the *launcher*, only passes signals on to its child, the *supervisor*,
//! which starts the ranks, serves their rendezvous and forwards their output. Each of the two adopts orphans,
//! so whichever is killed, the other finds and ends all that the ranks started. All stay in the user's process
//! group, so the terminal's job control works and rank 0 can read from it.
//!
//! `coordinator` decides what the ranks' ends mean for the job. With `--hosts`, each host has a launcher and a
//! supervisor, which `hosts` connects, and `control` has host 0's coordinator decide for all.

mod control;
mod coordinator;
mod cores;
mod hosts;
mod output;
mod signals;
mod status;
mod supervisor;
mod tree;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitCode};
use std::time::Duration;

use allhands_oob::launcher::check_inherited;
use rustix::process::{Pid, kill_process};

use self::hosts::Hosts;
use self::signals::Signals;
pub use self::supervisor::supervise;
use crate::options::seconds;

/// How to start the ranks.
#[derive(clap::Args, Clone, Debug)]
pub struct Job {
    /// The number of ranks on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = count)]
    pub ranks: usize,

    /// Simulate K hosts: consecutive ranks share one, and use the network to reach the others
    #[arg(long, value_name = "K", value_parser = count)]
    pub nodes: Option<usize>,

    #[command(flatten)]
    pub hosts: Option<Hosts>,

    /// Let the other ranks go on when one fails. Succeed if some rank does and all others were killed by signals
    #[arg(long)]
    pub keep_going: bool,

    /// As --keep-going, and start a replacement for a rank that fails, up to TIMES for each rank
    #[arg(long, value_name = "TIMES", num_args = 0..=1, require_equals = true, default_missing_value = "3", value_parser = count, conflicts_with = "count")]
    pub respawn: Option<usize>,

    /// Do not bind ranks to cores of their own
    #[arg(long)]
    pub no_bind: bool,

    /// How long ranks have to end by themselves after a failure or a signal
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = seconds)]
    pub grace: Duration,

    /// Variables to set for the ranks.
    #[arg(skip)]
    pub env: Vec<(OsString, OsString)>,
}

fn count(text: &str) -> Result<usize, &'static str> {
    let hint = if text == "p" { "write -n, not -np" } else { "give a whole number from 1 to 65536" };
    text.parse().ok().filter(|count| (1..=65536).contains(count)).ok_or(hint)
}

/// Refuses a `--nodes` that would leave a host without ranks.
pub fn check_nodes(nodes: usize, ranks: usize) -> io::Result<()> {
    if nodes > ranks {
        return Err(io::Error::other(format!(
            "--nodes {nodes} needs at least {nodes} ranks, but there are {ranks}; lower it or raise -n"
        )));
    }
    Ok(())
}

/// The host on which `--nodes` puts a rank.
pub fn node_of(rank: usize, ranks: usize, nodes: usize) -> usize {
    rank * nodes / ranks
}

impl Job {
    /// A job of `ranks` ranks with the defaults of `allhands run`.
    pub fn new(ranks: usize) -> Job {
        Job {
            ranks,
            nodes: None,
            hosts: None,
            keep_going: false,
            respawn: None,
            no_bind: false,
            grace: Duration::from_secs(2),
            env: Vec::new(),
        }
    }

    /// The command that runs this executable with `args`.
    pub fn own_command(args: impl IntoIterator<Item = impl Into<OsString>>) -> io::Result<Vec<OsString>> {
        Ok([std::env::current_exe()?.into()].into_iter().chain(args.into_iter().map(Into::into)).collect())
    }

    /// Runs `command`, a program and its arguments, on every rank, and returns the job's status.
    pub fn run(&self, command: &[OsString]) -> io::Result<ExitCode> {
        check_nodes(self.nodes.unwrap_or(1), self.ranks)?;
        if self.hosts.is_none()
            && let Some(warning) = check_inherited(self.ranks)?
        {
            allhands_frontend::print(&warning);
        }
        let signals = Signals::catch()?;
        let unrelated = tree::adopt_orphans()?;
        let mut supervisor = self.supervisor(command)?.spawn()?;
        let status = loop {
            if let Some(status) = supervisor.try_wait()? {
                break status;
            }
            // The time limit matters only if another thread of the caller takes the SIGCHLD.
            if let Some(caught) =
                signals.next(Some(Duration::from_millis(100)))?.filter(|c| c.needs_forwarding)
            {
                kill_process(Pid::from_child(&supervisor), caught.signal)?;
            }
        };
        match status.code() {
            Some(code) => Ok(ExitCode::from(code as u8)),
            None => {
                tree::kill_descendants(&unrelated);
                Err(io::Error::other(format!("the ranks' supervisor {}", status::describe(status))))
            }
        }
    }

    fn supervisor(&self, command: &[OsString]) -> io::Result<Command> {
        let mut supervisor = Command::new(std::env::current_exe()?);
        supervisor
            .arg0("allhands")
            .args(["run", &format!("--supervise-for={}", process::id()), &format!("--ranks={}", self.ranks)])
            .arg(format!("--grace={}", self.grace.as_secs_f64()))
            .args(self.nodes.map(|nodes| format!("--nodes={nodes}")))
            .args(self.hosts.iter().flat_map(Hosts::arguments))
            .args((self.keep_going || self.respawn.is_some()).then_some("--keep-going"))
            .args(self.respawn.map(|times| format!("--respawn={times}")))
            .args(self.no_bind.then_some("--no-bind"))
            .arg("--")
            .args(command)
            .envs(self.env.iter().cloned());
        Ok(supervisor)
    }
}
