//! Writes the winners as a settings file.

use std::fs::{self, File};
use std::path::Path;

use allhands_core::Setting;

use super::SMALLEST;
use super::search::Cell;
use crate::bench::workload::shape;
use crate::{Fallible, show};

/// Finds out before the measurement whether its result can be kept.
pub fn check_place(path: &Path, force: bool) -> Fallible {
    let exists = path.symlink_metadata().is_ok();
    if exists && !force {
        return Err(
            format!("{} exists; replace it with --force, or name another with -o", path.display()).into()
        );
    }
    File::options().append(true).create(true).open(path).map_err(|cause| unwritable(path, cause))?;
    if !exists {
        fs::remove_file(path)?;
    }
    Ok(())
}

/// The text of a rule for each run of cells with one winner. It clears `rule` in cells that get none.
pub fn rules(cells: &mut [Cell], ranks: usize) -> Vec<String> {
    // A rule for a v-collective holds at all sizes, so it must have won at all of them.
    for cells in cells.chunk_by_mut(|a, b| a.collective == b.collective) {
        if cells[0].collective.is_vector() && cells.iter().any(|cell| cell.rule != cells[0].rule) {
            cells.iter_mut().for_each(|cell| cell.rule = None);
        }
    }
    let rule = |run: &[Cell]| {
        let (first, last) = (&run[0], &run[run.len() - 1]);
        let (algorithm, radix) = first.rule?;
        let bound = |bytes| shape(first.collective, bytes).rule_bytes(ranks as u32);
        let (low, high) =
            (if first.bytes == SMALLEST { 0 } else { bound(first.bytes / 2) }, bound(last.bytes * 2));
        let gains = Vec::from_iter(run.iter().map(|cell| format!("{:.2}", cell.ratio))).join(", ");
        let lines = [
            Some(format!("[[rules]] # {gains} times as fast as the default")),
            Some(format!("collective = \"{}\"", first.collective.name())),
            Some(format!("ranks = {ranks}")),
            (high != 0).then(|| format!("bytes = \"{} - {}\"", show::bytes(low), show::bytes(high))),
            Some(format!("algorithm = \"{algorithm}\"")),
            radix.map(|radix| format!("radix = {radix}")),
        ];
        Some(Vec::from_iter(lines.into_iter().flatten()).join("\n"))
    };
    cells.chunk_by(|a, b| (a.collective, a.rule) == (b.collective, b.rule)).filter_map(rule).collect()
}

pub fn write(path: &Path, measured_on: &str, settings: &[Setting], rules: &[String]) -> Fallible {
    let version = env!("CARGO_PKG_VERSION");
    let mut parts = vec![format!("# Measured by allhands tune {version} on {measured_on}.\nversion = 1")];
    if !settings.is_empty() {
        let lines = settings.iter().map(|setting| {
            let name = setting.name.trim_start_matches("ALLHANDS_").to_ascii_lowercase();
            // A JSON string is a TOML string too.
            format!("\n{name} = {}", serde_json::Value::from(setting.value.as_str()))
        });
        parts.push(format!("[settings]{}", String::from_iter(lines)));
    }
    parts.extend_from_slice(rules);
    Ok(fs::write(path, parts.join("\n\n") + "\n").map_err(|cause| unwritable(path, cause))?)
}

fn unwritable(path: &Path, cause: std::io::Error) -> String {
    format!("{} cannot be written: {cause}; name another file with -o", path.display())
}

#[cfg(test)]
mod tests {
    use allhands_core::Collective::{self, *};
    use allhands_core::Settings;

    use super::super::search::Candidate;
    use super::*;

    #[test]
    fn the_library_reads_the_winners_back_as_ranges() {
        let (ring, knomial, flat) = (Some(("ring", None)), Some(("knomial", Some(3))), Some(("flat", None)));
        let winners: [(Collective, usize, Option<Candidate>); 11] = [
            (Allreduce, 16, knomial),
            (Allreduce, 64, knomial),
            (Allreduce, 256, None),
            (Allreduce, 1024, ring),
            (Allgather, 16, None),
            (Allgather, 64, ring),
            (Allgatherv, 16, ring),
            (Allgatherv, 4096, None),
            (Gatherv, 16, flat),
            (Gatherv, 4096, flat),
            (Barrier, 0, flat),
        ];
        let mut cells = winners.map(|(collective, bytes, rule)| Cell {
            collective,
            bytes,
            default: Default::default(),
            best: Default::default(),
            ratio: 1.5,
            rule,
        });
        let path = std::env::temp_dir().join(format!("allhands-table-{}.toml", std::process::id()));
        write(&path, "3 ranks", &[], &rules(&mut cells, 3)).unwrap();
        let mut settings = Settings::default();
        let loaded = settings.load(&path);
        fs::remove_file(&path).unwrap();
        loaded.unwrap();
        assert_eq!(
            settings.tuning().to_string(),
            "allreduce:0-128:[3]:@knomial:radix=3#allreduce:512-2k:[3]:@ring#allgather:96-384:[3]:@ring\
             #gatherv:[3]:@flat#barrier:[3]:@flat"
        );
    }
}
