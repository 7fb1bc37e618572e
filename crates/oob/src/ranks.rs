//! Wording that the channels share.

/// What messages call the members of a channel and their parameters.
pub(crate) struct Terms {
    pub member: &'static str,
    pub index: &'static str,
    pub size: &'static str,
    /// What sets the address.
    pub address: &'static str,
    /// What a member must do to join.
    pub to_join: &'static str,
}

pub(crate) const RANKS: Terms = Terms {
    member: "rank",
    index: "rank",
    size: "size",
    address: "ALLHANDS_RENDEZVOUS=host:port or Rendezvous::new",
    to_join: "was started and creates the same contexts in the same order",
};

/// For the channel between the launchers of a job's hosts.
pub(crate) const HOSTS: Terms = Terms {
    member: "host",
    index: "--host-index",
    size: "--hosts",
    address: "--rendezvous",
    to_join: "runs `allhands run` with its own --host-index and the same --rendezvous",
};

/// Names ascending ranks briefly: "rank 3", "ranks 1, 4-9".
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    name_members(&RANKS, ranks)
}

pub(crate) fn name_members(terms: &Terms, ranks: impl IntoIterator<Item = usize>) -> String {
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
    let plural = if matches!(runs[..], [(first, last)] if first == last) { "" } else { "s" };
    let runs: Vec<String> = runs
        .into_iter()
        .map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") })
        .collect();
    let more = if unnamed > 0 { format!(" and {unnamed} more") } else { String::new() };
    format!("{}{plural} {}{more}", terms.member, runs.join(", "))
}

pub(crate) fn left(terms: &Terms, rank: usize) -> String {
    format!("{} {rank} has left: it ended, or dropped its out-of-band channel", terms.member)
}

pub(crate) fn never_joined(terms: &Terms, missing: &str, timeout: std::time::Duration) -> String {
    let Terms { member, to_join, .. } = terms;
    format!(
        "{missing} did not join within {timeout:?}. Check that every {member} {to_join}, or allow more time with \
         ALLHANDS_BOOTSTRAP_TIMEOUT"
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
