//! Two ranks take turns in one thread, and one leaves or cancels after each number of turns. That visits the
//! stages of UCX's handshakes, which real timing hits only now and then.

use std::thread;
use std::time::Duration;

use allhands_transport::{Lane, Progress, Sent};

use crate::support::*;

fn pair() -> [Rank; 2] {
    let [mut zero, mut one] = [0, 1].map(|rank| Rank::new(&config(rank)));
    zero.transport.add_peer(1, one.transport.address()).unwrap();
    one.transport.add_peer(0, zero.transport.address()).unwrap();
    [zero, one]
}

/// Each rank gets `calls_per_turn` calls of progress in a turn.
fn take_turns(ranks: &mut [Rank; 2], turns: usize, calls_per_turn: usize) {
    for turn in 0..turns {
        // UCX accepts connections on a thread of its own.
        thread::sleep(Duration::from_micros(300));
        let rank = &mut ranks[turn % 2];
        (0..calls_per_turn).for_each(|_| _ = rank.transport.poll(&mut rank.seen));
    }
}

/// Takes turns until `done`.
#[track_caller]
fn settle(ranks: &mut [Rank; 2], mut done: impl FnMut(&mut [Rank; 2]) -> bool) {
    let settled = (0..30_000).any(|_| {
        take_turns(ranks, 2, 16);
        done(ranks)
    });
    assert!(settled, "gave up");
}

fn stages() -> impl Iterator<Item = (usize, usize)> {
    (0..14).map(|turns| (turns, 1)).chain((1..8).map(|turns| (turns, 8)))
}

#[test]
fn a_rank_leaves_at_any_stage_of_connecting() {
    alone(&[("UCX_MEM_EVENTS", "n")], || {
        for ((turns, calls_per_turn), leaver) in stages().flat_map(|stage| [(stage, 0), (stage, 1)]) {
            let mut ranks = pair();
            for (rank, peer) in ranks.iter_mut().zip([1, 0]) {
                assert_eq!(rank.send(peer, Lane::Data, 0, 8), Sent::Done);
                rank.transport.begin_close(true);
            }
            take_turns(&mut ranks, turns, calls_per_turn);
            ranks.rotate_left(leaver);
            let [gone, mut survivor] = ranks;
            drop(gone);
            survivor.until(|rank| rank.transport.is_closed());

            let mut ranks = pair();
            ranks.iter_mut().zip([1, 0]).for_each(|(rank, peer)| _ = rank.send(peer, Lane::Data, 0, 8));
            take_turns(&mut ranks, turns, calls_per_turn);
            ranks.rotate_left(leaver);
            let [gone, mut survivor] = ranks;
            drop(gone);
            survivor.failure_of(leaver as u32);
            assert!(!survivor.transport.has_backlog());
        }
    });
}

#[test]
fn a_rendezvous_is_cancelled_or_abandoned_at_any_stage() {
    if !can_abort_rendezvous() {
        return;
    }
    alone(&[("UCX_MEM_EVENTS", "n")], || {
        let (data, mut buffer) = (pattern(0, 1 << 20), vec![0; 1 << 20]);
        for ((turns, calls_per_turn), ending) in
            stages().flat_map(|stage| [0, 1, 2].map(|ending| (stage, ending)))
        {
            let mut ranks = pair();
            // SAFETY: the data outlives the ranks.
            let send =
                unsafe { ranks[0].transport.send_rendezvous(Link(1), &header(0), &data[..], HINTS) }.unwrap();
            take_turns(&mut ranks, turns, calls_per_turn);
            let arrived = ranks[1].seen.rts.pop_front();
            // SAFETY: the buffer outlives the ranks.
            let receive = arrived.map(|(_, rts)| unsafe {
                ranks[1].transport.receive_rendezvous(Link(0), rts, buffer.as_mut_ptr())
            });
            if ending == 0 {
                assert!(!ranks[0].transport.cancel(send));
                ranks[0].finish(send).unwrap_err();
                if let Some(receive) = receive {
                    settle(&mut ranks, |[_, receiver]| {
                        matches!(receiver.transport.test(receive), Progress::Failed(_))
                    });
                }
                assert_eq!(ranks[0].send(1, Lane::Data, 0, 8), Sent::Done);
                settle(&mut ranks, |[_, receiver]| !receiver.seen.messages.is_empty());
                take_turns(&mut ranks, 8, 1024);
                assert_eq!(ranks[0].seen.failures, []);
            } else if ending == 1 {
                let [mut sender, receiver] = ranks;
                drop(receiver);
                sender.failure_of(1);
                let _ = sender.finish(send);
            } else {
                let [sender, mut receiver] = ranks;
                drop(sender);
                receiver.idle_for(Duration::from_millis(2));
                receive.into_iter().for_each(|receive| _ = receiver.finish(receive).unwrap_err());
            }
        }
    });
}
