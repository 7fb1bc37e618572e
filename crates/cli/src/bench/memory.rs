//! Buffers whose size the user chooses.

use std::fs;

use allhands::{Team, Transport};
use bytemuck::Zeroable;
use rustix::process::{Resource, getrlimit};

use crate::{Fallible, show};

fn no_memory(bytes: usize) -> String {
    format!("there is no memory for buffers of {}; lower --max", show::bytes(bytes))
}

/// A vector of `count` zeros.
pub fn zeroed<T: Zeroable>(count: usize) -> Fallible<Vec<T>> {
    Ok(bytemuck::try_zeroed_vec(count).map_err(|()| no_memory(count.saturating_mul(size_of::<T>())))?)
}

/// Refuses a size if `buffers` of it on each of this host's ranks exceed the host's memory and swap.
///
/// Allocating does not show that: Linux grants each buffer, and kills the process when it writes to them.
pub fn check_fits(team: &Team, bytes: usize, buffers: usize) -> Fallible {
    let mut local_ranks = 0;
    for peer in 0..team.size() {
        local_ranks +=
            usize::from(matches!(team.transport(peer)?, Transport::Myself | Transport::SharedMemory { .. }));
    }
    if bytes.saturating_mul(buffers).saturating_mul(local_ranks) > of_host() {
        return Err(no_memory(bytes).into());
    }
    Ok(())
}

/// The bytes of this host's memory and swap.
fn of_host() -> usize {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let field = |name| {
        let kibibytes = info.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
        kibibytes.trim().parse::<usize>().ok()?.checked_mul(1024)
    };
    field("MemTotal:").map_or(isize::MAX as usize, |memory| memory + field("SwapTotal:").unwrap_or(0))
}

/// The most bytes that this process can have.
pub fn of_process() -> usize {
    let limits =
        [Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current);
    limits.fold(of_host(), |least, limit| least.min(limit as usize))
}
