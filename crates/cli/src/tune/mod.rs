//! `allhands tune`: compares the candidate algorithms in each *cell*, a collective at one size.

mod progress;
mod search;
mod table;

use std::iter::successors;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use allhands::{Context, Team};
use allhands_core::algorithms::parse_bytes;
use allhands_core::{Collective, Origin, Settings};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;

use self::progress::Progress;
use self::search::{Candidates, Cell};
use crate::bench::Datatype;
use crate::bench::workload::{Call, carries_data, shape};
use crate::options::seconds;
use crate::ranks::Ranks;
use crate::{Fallible, Outcome, show};

const SMALLEST: usize = 16;
/// The factor from one size to the next. A cell stands for the sizes from half of its own to twice that.
const STEP: usize = 4;
/// The most bytes for all blocks together, unless `--max` asks for more.
const MAX_TOTAL_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The collectives to tune [default: all]
    #[arg(value_name = "COLLECTIVE", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(Collective::ALL.map(Collective::name)).try_map(|name| name.parse::<Collective>()))]
    collectives: Vec<Collective>,

    #[command(flatten)]
    ranks: Ranks,

    /// Where rank 0 writes the table
    #[arg(short, long, value_name = "FILE", default_value = "allhands.toml")]
    output: PathBuf,

    /// Replace that file if it exists
    #[arg(long)]
    force: bool,

    /// The largest size: the vector, or one rank's block where each has its own [default: 4M]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    max: Option<usize>,

    /// About how long to measure in all
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    time: Duration,

    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    ranks: usize,
    transports: Vec<String>,
    cells: Vec<Cell>,
    file: String,
    rules: usize,
}

pub fn main(args: Args) -> Outcome {
    if args.max.is_some_and(|max| max < SMALLEST) {
        return Err(format!("--max must be at least {SMALLEST}").into());
    }
    // Rules from an earlier table would be measured as the default. Its settings stay, here and in the new table.
    let mut kept = Settings::from_env()?.list();
    kept.retain(|setting| setting.origin == Origin::File && setting.name != "ALLHANDS_TUNE");
    let builder = kept.iter().fold(Context::builder(), |builder, it| builder.set(&it.name, &it.value));
    args.ranks.run_with(builder.file("").tune(""), |world| {
        if world.size() == 1 {
            return Err("one rank has nothing to tune; start as many as the application will have".into());
        }
        let writable = if world.rank() == 0 { table::check_place(&args.output, args.force) } else { Ok(()) };
        if !world.bcast_one(writable.is_ok(), 0)? {
            return writable.map(|()| true);
        }
        let mut cells = measure(world, &args)?;
        if world.rank() == 0 {
            let rules = table::rules(&mut cells, world.size());
            let (transports, file) = (show::transports(world)?, args.output.display().to_string());
            let report = Report { ranks: world.size(), transports, cells, file, rules: rules.len() };
            table::write(&args.output, &report.setting(), &kept, &rules)?;
            show::print(&report, args.json, Report::text)?;
        }
        Ok(true)
    })
}

fn measure(world: &Team, args: &Args) -> Fallible<Vec<Cell>> {
    let wanted =
        |collective: &Collective| args.collectives.is_empty() || args.collectives.contains(collective);
    let collectives = Collective::ALL.into_iter().filter(wanted);
    let plan: Vec<_> = collectives.map(|it| (it, sizes(it, args.max, world.size()))).collect();
    for (collective, sizes) in &plan {
        Call::new(*collective, Datatype::F32, sizes.last().copied().unwrap_or(0)).check_fits(world, 1)?;
    }
    let total = plan.iter().map(|(_, sizes)| sizes.len()).sum();
    let (progress, began) = (Progress::new(total, world.rank() == 0), Instant::now());
    let mut cells = Vec::new();
    for (collective, sizes) in plan {
        let candidates = Candidates::new(world, collective)?;
        progress.begin(collective.name());
        for bytes in sizes {
            let share = args.time.saturating_sub(began.elapsed()) / (total - cells.len()) as u32;
            cells.push(candidates.search(world, bytes, share)?);
            progress.advance();
        }
    }
    Ok(cells)
}

fn sizes(collective: Collective, max: Option<usize>, ranks: usize) -> Vec<usize> {
    if !carries_data(collective) {
        return vec![0];
    }
    let fits = |&bytes: &usize| match max {
        Some(max) => bytes <= max,
        None => bytes <= 4 << 20 && shape(collective, bytes).rule_bytes(ranks as u32) <= MAX_TOTAL_BYTES,
    };
    let all = successors(Some(SMALLEST), |bytes| bytes.checked_mul(STEP)).take_while(fits);
    match collective.is_vector() {
        // One rule covers all sizes, so a few tell enough.
        true => all.filter(|bytes| bytes.saturating_mul(ranks) <= MAX_TOTAL_BYTES).step_by(4).collect(),
        false => all.collect(),
    }
}

impl Report {
    fn setting(&self) -> String {
        format!("{} ranks, over {}", self.ranks, self.transports.join(" and "))
    }

    fn text(&self) -> String {
        let rows = self.cells.iter().map(|cell| {
            [
                cell.collective.name().into(),
                show::bytes(cell.bytes),
                cell.default.algorithm.clone(),
                format!("{:.2}", cell.default.latency_us),
                cell.best.algorithm.clone(),
                format!("{:.2}", cell.best.latency_us),
                format!("{:.2}", cell.ratio),
                if cell.rule.is_some() { "yes" } else { "" }.into(),
            ]
        });
        let headings = ["collective", ">size", "default", ">us", "best", ">us", ">default/best", "rule"];
        let close = self.cells.iter().filter(|cell| cell.ratio <= 1.1).count();
        format!(
            "{}\n\n{}\n\nThe default is within 10% of the best in {close} of {}.\n\
             Wrote {} to {file}. To use it, set ALLHANDS_FILE={file} on all ranks.",
            self.setting(),
            show::table(headings, rows),
            show::counted(self.cells.len(), "cell"),
            show::counted(self.rules, "rule"),
            file = self.file,
        )
    }
}
