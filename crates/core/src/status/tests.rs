use super::FindingKind::*;
use super::WaitKind::*;
use super::*;

/// An operation that has blocked a thread for long. Context ids are rank numbers here.
fn blocked(kind: WaitKind, awaited: &[u64]) -> Wait {
    Wait { kind, awaited: awaited.into(), waited: 2 * STUCK_AFTER, blocks: true, ..Wait::default() }
}

fn started(kind: WaitKind, awaited: &[u64]) -> Wait {
    Wait { blocks: false, ..blocked(kind, awaited) }
}

fn wildcard(awaited: &[u64]) -> Wait {
    Wait { is_wildcard: true, ..blocked(Message, awaited) }
}

fn job(ranks: impl IntoIterator<Item = Vec<Wait>>) -> Job {
    let rank = |(waits, id)| Rank {
        id,
        host: "node".into(),
        pid: 1,
        answer: Answer::Report(Report { waits, ..Report::default() }),
    };
    Job { ranks: ranks.into_iter().zip(0..).map(rank).collect() }
}

fn found(ranks: impl IntoIterator<Item = Vec<Wait>>) -> Vec<(FindingKind, Vec<usize>)> {
    job(ranks).findings().into_iter().map(|it| (it.kind, it.culprits)).collect()
}

#[test]
fn a_collective_blames_only_the_rank_at_the_end_of_the_chain() {
    let [a, b, c] = [[1], [2], [3]].map(|next| vec![blocked(Collective(1), &next)]);
    assert_eq!(found([a, b, c, vec![]]), [(NotArrived, vec![3])]);
}

#[test]
fn a_rank_that_has_started_the_collective_does_not_hold_it_up() {
    let both = vec![blocked(Message, &[0]), started(Collective(1), &[2])];
    assert_eq!(found([vec![blocked(Collective(1), &[1])], both, vec![]]), [(NotArrived, vec![2])]);
}

#[test]
fn slow_transfers_are_no_deadlock() {
    let send = || vec![blocked(Message, &[1])];
    assert_eq!(found([send(), vec![blocked(Receiving(0), &[0])]]), []);
    assert_eq!(found([send(), vec![blocked(Message, &[0]), started(Receiving(0), &[0])]]), []);
    assert_eq!(found([send(), vec![blocked(OneSided, &[0])]]), []);
}

#[test]
fn a_wildcard_is_deadlocked_only_with_all_its_senders() {
    let worker = || vec![blocked(Message, &[0])];
    assert_eq!(found([vec![wildcard(&[1, 2])], worker(), vec![]]), [(NotArrived, vec![2])]);
    assert_eq!(found([vec![wildcard(&[1, 2])], worker(), worker()]), [(Deadlock, vec![0, 1])]);
}

#[test]
fn a_second_thread_that_may_go_on_rules_a_deadlock_out() {
    let threads = vec![blocked(Message, &[1]), blocked(Message, &[2])];
    assert_eq!(found([threads, vec![blocked(Message, &[0])], vec![]]), [(NotArrived, vec![2])]);
}

#[test]
fn operations_that_block_nobody_or_have_just_begun_are_no_deadlock() {
    assert_eq!(found([vec![started(Message, &[1])], vec![started(Message, &[0])]]), [(Cycle, vec![0, 1])]);
    assert_eq!(found([vec![blocked(Message, &[1])], vec![started(Message, &[0])]]), [(NotArrived, vec![1])]);
    let fresh = |peer| vec![Wait { waited: Duration::ZERO, ..blocked(Message, &[peer]) }];
    assert_eq!(found([fresh(1), fresh(0)]), []);
}

#[test]
fn a_ring_of_thousands_is_one_deadlock_of_a_few_lines() {
    let findings = job((1..=5000).map(|next| vec![blocked(Message, &[next % 5000])])).findings();
    let [Finding { kind: Deadlock, culprits, text }] = &findings[..] else { panic!("{findings:?}") };
    assert!(culprits.iter().copied().eq(0..5000));
    assert!(text.contains("4992 more") && text.len() < 1000, "{text}");
}
