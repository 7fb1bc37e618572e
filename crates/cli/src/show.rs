//! How the subcommands print what they find.

use std::io::{self, Write};

use allhands::{Team, Transport};
pub use allhands_frontend::counted;
use comfy_table::{CellAlignment, Table, presets};

use crate::Fallible;

/// Prints a value as JSON, or else the text that is made from it.
pub fn print<T: serde::Serialize>(value: &T, json: bool, text: impl FnOnce(&T) -> String) -> Fallible {
    let text = if json { serde_json::to_string_pretty(value)? } else { text(value) };
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Lays out a table. Columns whose heading starts with `>` are aligned to the right, and empty ones left out.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(used.iter().map(|&column| headings[column].trim_start_matches('>')));
    table.add_rows(rows.iter().map(|row| used.iter().map(|&column| &row[column])));
    for (column, &index) in table.column_iter_mut().zip(&used) {
        column.set_padding((2, 0));
        if headings[index].starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A size in the largest unit that divides it.
pub fn bytes(bytes: usize) -> String {
    match bytes.trailing_zeros() {
        _ if bytes == 0 => "0 B".into(),
        30.. => format!("{} GiB", bytes >> 30),
        20.. => format!("{} MiB", bytes >> 20),
        10.. => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

/// How data reaches a member of a team.
pub fn transport(team: &Team, peer: usize) -> allhands::Result<String> {
    Ok(match team.transport(peer)? {
        Transport::Myself => "self".into(),
        Transport::SharedMemory { single_copy: true, .. } => "shared memory with single copy".into(),
        Transport::SharedMemory { .. } => "shared memory".into(),
        Transport::Ucx { lanes: Some(lanes), .. } if team.uses_zero_copy(peer)? => {
            format!("UCX {lanes} with zero-copy")
        }
        Transport::Ucx { lanes: Some(lanes), .. } if !lanes.starts_with("tcp/") => {
            format!("UCX {lanes} without zero-copy")
        }
        Transport::Ucx { lanes: Some(lanes), .. } => format!("UCX {lanes}"),
        Transport::Tcp { device: Some(device), .. } => format!("TCP {device}"),
        Transport::Tcp { .. } => "TCP".into(),
        _ => "UCX".into(),
    })
}

/// The different ways in which data reaches this rank's peers.
pub fn transports(team: &Team) -> allhands::Result<Vec<String>> {
    let peers = (0..team.size()).filter(|&peer| peer != team.rank() || team.size() == 1);
    let mut all = peers.map(|peer| transport(team, peer)).collect::<Result<Vec<_>, _>>()?;
    all.sort();
    all.dedup();
    // A peer that is not connected yet has no lanes to name.
    for network in ["UCX ", "TCP "] {
        if all.iter().any(|name| name.starts_with(network)) {
            all.retain(|name| name != network.trim());
        }
    }
    Ok(all)
}

/// This host's name, with any control characters escaped.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().escape_debug().to_string()
}
