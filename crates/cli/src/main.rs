//! The `allhands` command.

mod bench;
mod check;
mod explain;
mod info;
mod launch;
mod mpirun;
mod options;
mod process;
mod ranks;
mod run;
mod show;
mod status;
mod tune;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A value, or an error for the user to read.
type Fallible<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// What a subcommand returns: its exit status, or an error that is printed and gives status 1.
type Outcome = Fallible<ExitCode>;

/// Run, measure and inspect collective programs.
#[derive(Parser)]
#[command(name = "allhands", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the ranks of a program on this machine. For an MPI program, use `allhands mpirun`
    Run(run::Args),
    /// Run mpirun with its collectives served by allhands
    #[command(alias = "mpiexec")]
    Mpirun(mpirun::Args),
    /// Show what the ranks of your running jobs are doing, and who holds up the others
    Status(status::Args),
    /// Show which algorithm a call gets, and simulate the alternatives
    Explain(explain::Args),
    /// Measure latency and bandwidth over a range of sizes
    Bench(bench::Args),
    /// Find the fastest algorithms for these ranks, and write a tuning table
    Tune(tune::Args),
    /// Show what works on this machine, and every setting
    Info(info::Args),
    /// Test every collective, and show the transport between each pair of ranks
    Check(check::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read the script
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Mpirun(args) => mpirun::main(args),
        Command::Status(args) => status::main(args),
        Command::Explain(args) => explain::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Info(args) => info::main(args),
        Command::Check(args) => check::main(args),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, is no error worth a message.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            allhands_frontend::print(&error.to_string());
        }
        ExitCode::FAILURE
    })
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "allhands", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
