//! The cores that a rank may use, which decide how it waits and whom it is grouped with.

use std::fs;

use bytemuck::{Pod, Zeroable};

use crate::digest::digest;

const WORDS: usize = 16;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Cores {
    /// Equal on ranks that run on one kernel, even if they play different hosts.
    pub machine: u64,
    affinity: [u64; WORDS],
    /// How many cores' worth of time the control group allows, or 0 if it is not the limit.
    quota: u32,
    /// Equal on ranks that are bound to one last-level cache and NUMA node; 0 on unbound ones.
    pub domain: u32,
}

impl Cores {
    pub fn here() -> Self {
        let allowed = rustix::thread::sched_getaffinity(None).ok();
        let cores: Vec<usize> =
            (0..WORDS * 64).filter(|&core| allowed.is_some_and(|set| set.is_set(core))).collect();
        let mut affinity = [0; WORDS];
        cores.iter().for_each(|core| affinity[core / 64] |= 1 << (core % 64));
        let ends = cores.first().zip(cores.last()).map(|(&first, &last)| (domain(first), domain(last)));
        Self {
            machine: digest(&[&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()]),
            affinity,
            quota: quota().unwrap_or(0),
            domain: ends.filter(|(first, last)| first == last).map_or(0, |(domain, _)| domain),
        }
    }

    /// Whether these ranks of one machine outnumber the cores that they may use.
    pub fn are_oversubscribed<'a>(ranks: impl Iterator<Item = &'a Self>) -> bool {
        let (mut count, mut union, mut quota) = (0, [0; WORDS], u32::MAX);
        for rank in ranks {
            count += 1;
            union.iter_mut().zip(rank.affinity).for_each(|(all, own)| *all |= own);
            quota = if rank.quota == 0 { quota } else { quota.min(rank.quota) };
        }
        count > union.iter().map(|word| word.count_ones()).sum::<u32>().min(quota)
    }
}

fn domain(core: usize) -> u32 {
    let folder = format!("/sys/devices/system/cpu/cpu{core}");
    let names = fs::read_dir(&folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().into_encoded_bytes());
    let node = names.into_iter().find(|name| name.starts_with(b"node"));
    let sharers = fs::read(format!("{folder}/cache/index3/shared_cpu_list"));
    digest(&[&node.unwrap_or_default(), &sharers.unwrap_or_default()]) as u32 | 1
}

/// The tightest quota of this process's control group and its ancestors, in whole cores.
fn quota() -> Option<u32> {
    let read = |path: &std::path::Path| fs::read_to_string(path).unwrap_or_default();
    let cores = |limits: String| {
        let mut numbers = limits.split_whitespace().map(|word| word.parse::<u64>().ok());
        u32::try_from(numbers.next()??.checked_div(numbers.next()??)?.max(1)).ok()
    };
    let groups = read("/proc/self/cgroup".as_ref());
    let own = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or("");
    let folder = std::path::PathBuf::from(format!("/sys/fs/cgroup{own}"));
    let first_version =
        ["quota", "period"].map(|name| read(format!("/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").as_ref()));
    folder
        .ancestors()
        .map(|group| read(&group.join("cpu.max")))
        .chain([first_version.join(" ")])
        .filter_map(cores)
        .min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oversubscription_counts_the_union_of_affinities_and_the_quota() {
        let rank = |mask, quota| {
            let mut cores = Cores { quota, ..Cores::zeroed() };
            cores.affinity[3] = mask;
            cores
        };
        assert!(!Cores::are_oversubscribed([rank(1, 0), rank(2, 0)].iter()));
        assert!(Cores::are_oversubscribed([rank(1, 0), rank(1, 0)].iter()));
        assert!(!Cores::are_oversubscribed([rank(0xff, 2); 2].iter()));
        assert!(Cores::are_oversubscribed([rank(0xff, 2); 3].iter()));
    }
}
