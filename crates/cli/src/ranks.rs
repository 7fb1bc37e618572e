//! Finds or starts the ranks of a subcommand that is itself a collective program.

use std::env;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use allhands::{Builder, Context, Team};
use allhands_core::Settings;

use crate::launch::Job;
use crate::{Fallible, Outcome};

/// Marks the copies that this command started, which inherit its `-n` and `--nodes`.
const COPY: &str = "_ALLHANDS_COPY";
/// Its value if the user's standard error is a terminal.
const TERMINAL: &str = "terminal";

/// Each launcher sets one of these. They distinguish a job of one rank from a process with no launcher.
const LAUNCHED: [&str; 5] = ["ALLHANDS_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_STEP_NODELIST", "LOCAL_RANK"];

/// Whether this rank's standard error ends at a terminal, as far as it can tell.
pub fn has_terminal() -> bool {
    env::var_os(COPY).map_or(io::stderr().is_terminal(), |mark| mark == TERMINAL)
}

#[derive(clap::Args)]
pub struct Ranks {
    /// Start N ranks on this machine [default: the launcher's ranks, or else 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    ranks: Option<u16>,

    /// Let those ranks simulate K hosts, which use the network to reach each other
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u16).range(1..))]
    nodes: Option<u16>,
}

impl Ranks {
    /// Under a launcher, runs `body` as one rank. Otherwise starts copies of this command, which do.
    ///
    /// `body` returns `false` if all ranks know of a failure and rank 0 has reported it.
    pub fn run(&self, body: impl FnOnce(&Team) -> Fallible<bool>) -> Outcome {
        self.run_with(Context::builder(), body)
    }

    /// As [`run`](Self::run), with other settings.
    pub fn run_with(&self, builder: Builder, body: impl FnOnce(&Team) -> Fallible<bool>) -> Outcome {
        // A mistake in the settings is reported once, not by every copy.
        let settings = Settings::from_env()?;
        let channel = allhands_oob::from_env(settings.bootstrap_timeout())?;
        let (ranks, nodes) = (self.ranks.map(usize::from), self.nodes.map(usize::from));
        let is_copy = env::var_os(COPY).is_some();
        let size = channel.size();
        if size == 1 && !is_copy && LAUNCHED.iter().all(|name| env::var_os(name).is_none()) {
            let ranks = ranks.unwrap_or(nodes.unwrap_or_default().max(2));
            let mark = if io::stderr().is_terminal() { TERMINAL } else { "pipe" };
            let job = Job { nodes, env: vec![(COPY.into(), mark.into())], ..Job::new(ranks) };
            return Ok(job.run(&Job::own_command(env::args_os().skip(1))?)?);
        }
        if !is_copy && (nodes.is_some() || ranks.is_some_and(|ranks| ranks != size)) {
            return Err(
                format!("a launcher has started {size} ranks already; leave out -n and --nodes").into()
            );
        }
        let context = builder.oob(channel).build()?;
        let world = context.world();
        let passed = body(&world)?;
        context.close()?;
        Ok(if passed || world.rank() != 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
