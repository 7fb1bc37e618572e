//! Wording that the channels share.

/// Names ascending ranks briefly: "rank 3", "ranks 1, 4-9".
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const MAX_RUNS: usize = 16;
    let mut runs: Vec<(usize, usize)> = Vec::new();
    let mut unnamed = 0;
    for rank in ranks {
        let full = runs.len() == MAX_RUNS;
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == rank => *last = rank,
            _ if full => unnamed += 1,
            _ => runs.push((rank, rank)),
        }
    }
    let noun = if matches!(runs[..], [(first, last)] if first == last) { "rank" } else { "ranks" };
    let runs: Vec<String> = runs
        .into_iter()
        .map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") })
        .collect();
    let more = if unnamed > 0 { format!(" and {unnamed} more") } else { String::new() };
    format!("{noun} {}{more}", runs.join(", "))
}

pub(crate) fn left(rank: usize) -> String {
    format!("rank {rank} has left: it ended, or dropped its out-of-band channel")
}

pub(crate) fn never_joined(ranks: &str, timeout: std::time::Duration) -> String {
    format!(
        "{ranks} did not join within {timeout:?}. Check that every rank was started and creates the same \
         contexts in the same order, or allow more time with ALLHANDS_BOOTSTRAP_TIMEOUT"
    )
}

/// Complains if two ranks, given with the lengths of their data, disagree.
pub(crate) fn unequal_lengths(one: (usize, usize), other: (usize, usize)) -> Option<String> {
    (one.1 != other.1).then(|| {
        format!(
            "rank {} gave {} bytes to an out-of-band allgather and rank {} gave {}; all ranks must run the \
             same version and make the same calls in the same order",
            one.0, one.1, other.0, other.1
        )
    })
}

#[cfg(test)]
mod tests {
    use super::name_ranks;

    #[test]
    fn ranks_are_named_briefly() {
        assert_eq!(name_ranks([3]), "rank 3");
        assert_eq!(name_ranks([1, 4, 5, 6, 9]), "ranks 1, 4-6, 9");
        assert!(name_ranks((0..1000).step_by(2)).ends_with("28, 30 and 484 more"));
    }
}
