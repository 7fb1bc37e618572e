//! Messages between ranks that stay alive.

use allhands_transport::{Progress, Transfer};

use crate::support::*;

#[test]
fn messages_of_every_length_arrive_whole_and_in_order_both_ways() {
    let mut ranks = Rank::pair();
    let most = ranks[0].tcp.max_payload();
    let lengths = [0, 1, 31, 1024, 1025, 16_383, 16_384, 16_385, 70_001, most - 1, most].repeat(20);
    let mut sent = [0, 0];
    drive(&mut ranks, |ranks| {
        for (rank, sent) in ranks.iter_mut().zip(&mut sent) {
            while lengths.get(*sent).is_some_and(|&len| rank.send(*sent as u8, len) == Sent::Done) {
                *sent += 1;
            }
        }
        ranks.iter().all(|rank| rank.seen.messages.len() == lengths.len())
    });
    for (rank, source) in ranks.iter().zip([2, 1]) {
        let expected = lengths.iter().enumerate().map(|(number, &len)| (source, number as u8, len));
        assert_eq!(rank.seen.messages, Vec::from_iter(expected));
    }
}

#[test]
fn a_posted_receive_is_read_into_directly() {
    let mut ranks = connected();
    ranks[1].seen.posted = Some(vec![0; 100_000]);
    assert_eq!(ranks[0].send(5, 100_000), Sent::Done);
    drive(&mut ranks, |[_, receiver]| receiver.seen.messages == [(1, 5, 100_000)]);
    assert_eq!((ranks[1].tcp.stats().direct_reads, &ranks[1].seen.posted), (1, &None));
}

/// Sends `bytes` as message 9 until the socket takes only a part. Returns how many messages that made.
fn send_until_borrowed(rank: &mut Rank, bytes: &[u8]) -> (usize, Transfer) {
    let send = |count| {
        // SAFETY: each caller keeps the bytes until the transfer has ended.
        let (sent, transfer) = unsafe { rank.tcp.try_send_borrowed(rank.link, &header(9), bytes) };
        assert_eq!(sent, Sent::Done);
        Some((count, transfer?))
    };
    (1..1000).find_map(send).unwrap()
}

#[test]
fn a_send_that_does_not_fit_goes_on_from_its_buffer_or_is_cancelled_at_once() {
    for cancels in [false, true] {
        let (mut ranks, mut bytes) = (connected(), payload(9, 250_000));
        let (count, transfer) = send_until_borrowed(&mut ranks[0], &bytes);
        assert_eq!((ranks[0].tcp.test(transfer), ranks[0].send(1, 1)), (Progress::Waiting, Sent::Busy));
        match cancels {
            true => assert!(ranks[0].tcp.cancel(transfer)),
            false => drive(&mut ranks, |[sender, _]| sender.tcp.test(transfer) == Progress::Done),
        }
        bytes.fill(0);
        drive(&mut ranks, |[sender, _]| sender.send(1, 1) == Sent::Done);
        drive(&mut ranks, |[_, receiver]| receiver.seen.messages.len() == count + 1);
        std::hint::black_box(bytes);
    }
}

#[test]
fn a_receive_that_is_cancelled_midway_is_left_alone_and_the_stream_goes_on() {
    let (mut ranks, bytes) = (connected(), payload(9, 250_000));
    let (count, _) = send_until_borrowed(&mut ranks[0], &bytes);
    // The sender does not poll, so its last message stays incomplete.
    ranks[1].until(|receiver| {
        let posted = receiver.seen.posted.get_or_insert_with(|| vec![0; bytes.len()]);
        posted[0] != 0 && receiver.seen.messages.len() == count - 1
    });
    ranks[1].seen.posted = None;
    drive(&mut ranks, |[sender, _]| sender.send(1, 1) == Sent::Done);
    drive(&mut ranks, |[_, receiver]| receiver.seen.messages.last() == Some(&(1, 1, 1)));
    assert_eq!((ranks[1].seen.dropped, ranks[1].seen.messages.len()), (1, count));
}

#[test]
fn a_graceful_close_delivers_all_that_was_sent() {
    for is_connected in [false, true] {
        let mut ranks = if is_connected { connected() } else { Rank::pair() };
        let count = ranks[0].fill();
        ranks[0].tcp.begin_close(true);
        assert!(!ranks[0].tcp.is_closed());
        drive(&mut ranks, |[sender, _]| sender.tcp.is_closed());
        let [sender, mut receiver] = ranks;
        drop(sender);
        // This is answered with a reset, which must not cost what the kernel has taken in.
        let _ = receiver.send(0, 8);
        assert_eq!(receiver.failure().0, PeerState::Dead);
        assert_eq!(receiver.seen.failure.unwrap().1, count);
    }
}
