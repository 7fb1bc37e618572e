//! `allhands bench`, and the measuring that `check` and `tune` share with it.

mod collective;
mod device;
pub mod memory;
mod pairs;
mod pattern;
mod plot;
mod report;
pub mod turns;
pub mod workload;

use std::iter::successors;
use std::path::PathBuf;
use std::time::Duration;

use allhands_core::Collective;
use allhands_core::algorithms::parse_bytes;
use clap::builder::{PossibleValuesParser, TypedValueParser};

pub use self::pattern::Datatype;
use crate::options::seconds;
use crate::ranks::Ranks;
use crate::{Fallible, Outcome, show};

#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    #[arg(ignore_case = true, value_parser = Subject::parser())]
    subject: Subject,

    #[command(flatten)]
    ranks: Ranks,

    /// The smallest size: the vector, or one rank's block where each has its own [default: 8]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    min: Option<usize>,

    /// The largest size. Sizes double on the way [default: 16M]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max: Option<usize>,

    /// The type of the elements. Reductions add them
    #[arg(long, default_value = "f32", ignore_case = true)]
    datatype: Datatype,

    /// Use one buffer for input and output
    #[arg(long)]
    in_place: bool,

    /// An algorithm (ring, knomial:radix=4), a tuning rule, or `default`. Repeat it to compare several
    #[arg(long, value_name = "RULE")]
    algorithm: Vec<String>,

    /// Compare ordinary buffers with those of `Team::alloc`
    #[arg(long)]
    shared: bool,

    /// Where the buffers are
    #[arg(long, default_value = "host", ignore_case = true, conflicts_with = "shared")]
    memory: device::Residence,

    /// How long to measure each size of each variant
    #[arg(long, value_name = "SECONDS", default_value = "0.05", value_parser = seconds)]
    time: Duration,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,

    /// Also draw latency and bandwidth into this file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum Subject {
    Collective(Collective),
    Pair(&'static str),
}

impl Subject {
    fn parser() -> impl TypedValueParser<Value = Self> {
        let names = Collective::ALL.map(Collective::name).into_iter().chain(pairs::TESTS);
        PossibleValuesParser::new(names).try_map(|name| {
            let pair = pairs::TESTS.into_iter().find(|test| test.eq_ignore_ascii_case(&name));
            pair.map_or_else(|| name.parse().map(Self::Collective), |test| Ok(Self::Pair(test)))
        })
    }
}

impl Args {
    /// The sizes from `--min` to `--max`, each a whole number of elements of `element` bytes.
    fn sizes(&self, element: usize) -> Fallible<Vec<usize>> {
        let min = self.min.unwrap_or(self.max.map_or(8, |max| max.min(8)));
        let max = self.max.unwrap_or(min.max(16 << 20));
        if min > max {
            return Err(format!("--min {min} is above --max {max}; swap them").into());
        }
        let double = |size: &usize| size.checked_mul(2).map(|size| size.max(element));
        let sizes = successors(min.checked_next_multiple_of(element), double);
        let sizes: Vec<_> = sizes.take_while(|&size| size <= max).collect();
        if sizes.is_empty() {
            return Err(
                format!("no size from {min} to {max} is a whole number of {element}-byte elements").into()
            );
        }
        Ok(sizes)
    }
}

pub fn main(args: Args) -> Outcome {
    if let Some(path) = &args.plot {
        plot::check_name(path)?;
    }
    let measure = match args.subject {
        Subject::Collective(collective) => collective::sweep(collective, &args)?,
        Subject::Pair(test) => pairs::sweep(test, &args)?,
    };
    args.ranks.run(|world| {
        let report = measure(world)?;
        if world.rank() == 0 {
            show::print(&report, args.json, report::Report::table)?;
            if let Some(path) = &args.plot {
                plot::draw(&report, path)?;
            }
        }
        Ok(true)
    })
}
