//! `allhands run`.

use std::ffi::OsString;

use crate::Outcome;
use crate::launch::{self, Job};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: Job,

    /// Be the supervisor of the launcher with this process id
    #[arg(long, hide = true, value_name = "PID")]
    supervise_for: Option<i32>,

    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Outcome {
    Ok(match args.supervise_for {
        None => args.job.run(&args.command)?,
        Some(launcher) => launch::supervise(&args.job, &args.command, launcher)?,
    })
}
