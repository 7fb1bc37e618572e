//! Shares the cores that the launcher may use among the ranks.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// One set of CPUs for each rank, or `None` if there are too few.
pub fn share(ranks: usize) -> Option<Vec<CpuSet>> {
    let allowed = sched_getaffinity(None).ok()?;
    let mut cores: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let first_number = |file: &str| -> Option<usize> {
            let text =
                fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
            text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        };
        let core = (first_number("physical_package_id"), first_number("thread_siblings_list").unwrap_or(cpu));
        cores.entry(core).or_default().push(cpu);
    }
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    Some(split(cores.into_values().collect(), ranks)?.into_iter().map(to_set).collect())
}

/// Gives each rank a run of whole cores, so that its own threads have room, or else of hardware threads.
fn split(cores: Vec<Vec<usize>>, ranks: usize) -> Option<Vec<Vec<usize>>> {
    let units =
        if ranks <= cores.len() { cores } else { cores.concat().into_iter().map(|cpu| vec![cpu]).collect() };
    let edge = |rank: usize| rank * units.len() / ranks;
    (ranks <= units.len())
        .then(|| (0..ranks).map(|rank| units[edge(rank)..edge(rank + 1)].concat()).collect())
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn ranks_share_a_core_only_when_they_must() {
        let cores = || vec![vec![0, 3], vec![1, 4], vec![2, 5]];
        assert_eq!(split(cores(), 2), Some(vec![vec![0, 3], vec![1, 4, 2, 5]]));
        assert_eq!(split(cores(), 3), Some(cores()));
        assert_eq!(split(cores(), 4), Some(vec![vec![0], vec![3, 1], vec![4], vec![2, 5]]));
        assert_eq!(split(cores(), 7), None);
    }
}
