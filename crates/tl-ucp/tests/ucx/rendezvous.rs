//! Rendezvous transfers. Buffers are declared before the rank that uses them, so they outlive it.

use std::time::Duration;

use allhands_tl_ucp::Config;
use allhands_transport::{Lane, Progress, Sent, Transfer};

use crate::support::*;

/// More than the sockets between two ranks hold.
const HUGE: usize = 64 << 20;
const UNTOUCHED: u8 = 0xff;

fn start_send(rank: &mut Rank, key: u32, number: usize, data: &[u8]) -> Transfer {
    // SAFETY: the tests keep `data` unchanged until the transfer has ended or the rank is gone.
    unsafe { rank.transport.send_rendezvous(Link(key), &header(number), data, HINTS) }.unwrap()
}

/// Receives the next rendezvous into the buffer for its number. An RTS over UCX names its sender, whatever the link.
fn start_receive(rank: &mut Rank, buffers: &mut [Vec<u8>]) -> Transfer {
    rank.until(|rank| !rank.seen.rts.is_empty());
    let (number, rts) = rank.seen.rts.pop_front().unwrap();
    assert_eq!(rts.len, buffers[number].len());
    // SAFETY: the tests keep the buffer until the transfer has ended or the rank is gone.
    unsafe { rank.transport.receive_rendezvous(Link(0), rts, buffers[number].as_mut_ptr()) }
}

/// Starts a huge rendezvous receive, and returns when its first bytes are in.
fn receive_partly(rank: &mut Rank, buffers: &mut [Vec<u8>]) -> Transfer {
    let transfer = start_receive(rank, buffers);
    rank.until(|_| buffers[0][0] != UNTOUCHED);
    transfer
}

#[test]
fn many_transfers_cross_at_once() {
    fn swap(rank: u32, channel: &mut Channel) {
        let sizes = [0, 1, 4097, 32 << 10, 300_000, 5 << 20].repeat(2);
        let sent: Vec<_> = sizes.iter().enumerate().map(|(number, &len)| pattern(number, len)).collect();
        let mut received: Vec<_> = sizes.iter().map(|&len| vec![UNTOUCHED; len]).collect();
        let (peer, config) = (1 - rank, Config { rendezvous: Some(true), ..config(rank) });
        let mut rank = Rank::joined(&config, peer, channel);
        assert_eq!(!rank.uses_rendezvous(peer), is_ucx_1_13());
        assert_eq!(rank.transport.warnings().iter().any(|line| line.contains("ZERO_COPY")), is_ucx_1_13());
        let mut transfers: Vec<_> =
            (0..sent.len()).map(|number| start_send(&mut rank, peer, number, &sent[number])).collect();
        transfers.extend(sizes.iter().map(|_| start_receive(&mut rank, &mut received)));
        transfers.into_iter().for_each(|transfer| rank.finish(transfer).unwrap());
        assert!(received == sent);
        assert_eq!((rank.transport.stats().rendezvous, rank.transport.stats().endpoints), (12, 1));
        rank.close(true);
    }
    role(1, |channel| swap(1, channel));
    let mut other = spawn(1);
    swap(0, &mut other.channel);
    other.join();
}

#[test]
fn no_more_rendezvous_is_wanted_while_64_sends_to_a_peer_are_open() {
    if !can_abort_rendezvous() {
        return;
    }
    let data = pattern(0, 32 << 10);
    let mut rank = Rank::new(&Config { rendezvous: Some(true), ..config(0) });
    rank.add_itself(0);
    let mut transfers = Vec::new();
    while rank.uses_rendezvous(0) && transfers.len() < 100 {
        transfers.push(start_send(&mut rank, 0, 0, &data));
    }
    assert_eq!((transfers.len(), rank.uses_rendezvous(1)), (64, true));
    rank.until(|rank| rank.seen.rts.len() == 64);
    rank.seen.rts.drain(..).for_each(|(_, rts)| rank.transport.decline(rts));
    rank.finish(transfers[0]).unwrap();
    assert!(rank.uses_rendezvous(0));
}

#[test]
fn an_alltoall_of_4096_ranks_opens_few_endpoints_for_rendezvous() {
    if !can_abort_rendezvous() {
        return;
    }
    const PEERS: usize = 20;
    let data = pattern(0, 32 << 10);
    let mut rank = Rank::new(&Config { rendezvous: Some(true), rendezvous_peers: Some(PEERS), ..config(0) });
    let (address, mut transfers) = (rank.transport.address().to_vec(), Vec::new());
    (0..4096).for_each(|key| _ = rank.transport.add_peer(key, &address).unwrap());
    // Each round starts a further send to every peer, and none ends.
    for expected in [PEERS, 2 * PEERS, 3 * PEERS, 4 * PEERS, PEERS + 64, PEERS + 64] {
        for key in 0..4096 {
            if rank.uses_rendezvous(key) {
                transfers.push(start_send(&mut rank, key, 0, &data));
            }
        }
        assert_eq!(rank.transport.stats().rendezvous_endpoints, expected);
    }
    rank.until(|rank| rank.seen.rts.len() == transfers.len());
    rank.seen.rts.drain(..).for_each(|(_, rts)| rank.transport.decline(rts));
    transfers.into_iter().for_each(|transfer| rank.finish(transfer).unwrap());
    assert_eq!((rank.uses_rendezvous(0), rank.uses_rendezvous(4095)), (true, false));
    rank.transport.remove_peer(Link(0));
    assert_eq!(
        (rank.transport.stats().rendezvous_endpoints, rank.uses_rendezvous(4095)),
        (PEERS + 64 - 5, true)
    );
}

#[test]
fn a_send_ends_when_it_is_declined_or_its_receiver_closes() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.until(|rank| !rank.seen.rts.is_empty());
        rank.transport.decline(rank.seen.rts.pop_front().unwrap().1);
        rank.until(|rank| !rank.seen.rts.is_empty());
        rank.close(true);
        let late = start_receive(&mut rank, &mut [vec![0; 100_000]]);
        assert!(rank.finish(late).unwrap_err().contains("abandoned"));
        rank.until_signal(channel);
    });
    let (mut other, data) = (spawn(1), pattern(0, 100_000));
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    for _ in 0..2 {
        let transfer = start_send(&mut rank, 1, 0, &data);
        rank.finish(transfer).unwrap();
    }
    other.channel.signal();
    other.join();
}

#[test]
fn a_sender_cancels_at_any_stage_while_the_receiver_is_stopped() {
    if !can_abort_rendezvous() {
        return;
    }
    const UNSEEN: u8 = 0;
    const SEEN: u8 = 1;
    const FLOWING: u8 = 2;
    role(1, |channel| {
        let mut buffers = [vec![UNTOUCHED; HUGE], vec![UNTOUCHED; 100_000]];
        let mut rank = Rank::joined(&config(1), 0, channel);
        let stage = channel.get()[0];
        if stage == SEEN {
            rank.until(|rank| !rank.seen.rts.is_empty());
        }
        let flowing = (stage == FLOWING).then(|| receive_partly(&mut rank, &mut buffers));
        channel.signal();
        channel.get();
        if stage != UNSEEN {
            let transfer = flowing.unwrap_or_else(|| start_receive(&mut rank, &mut buffers));
            rank.finish(transfer).unwrap_err();
        }
        rank.exchange_message(0);
        let transfer = start_receive(&mut rank, &mut buffers);
        rank.finish(transfer).unwrap();
        assert!(buffers[1] == pattern(1, 100_000));
        rank.until_signal(channel);
        assert_eq!(rank.seen.failures, []);
    });
    let (huge, small) = (pattern(0, HUGE), pattern(1, 100_000));
    for stage in [UNSEEN, SEEN, FLOWING] {
        let mut other = spawn(1);
        let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
        other.channel.put(&[stage]);
        let transfer = start_send(&mut rank, 1, 0, &huge);
        rank.until_signal(&mut other.channel);
        other.stop();
        rank.idle_for(Duration::from_millis(50));
        assert_eq!(rank.transport.test(transfer), Progress::Waiting);
        assert!(!rank.transport.cancel(transfer));
        rank.finish(transfer).unwrap_err();
        other.resume();
        other.channel.signal();
        rank.exchange_message(1);
        let transfer = start_send(&mut rank, 1, 1, &small);
        rank.finish(transfer).unwrap();
        assert_eq!(rank.seen.failures, []);
        other.channel.signal();
        other.join();
    }
}

#[test]
fn cancelling_one_send_spares_the_others() {
    if !can_abort_rendezvous() {
        return;
    }
    role(1, |channel| {
        let mut buffers = [vec![0; 100_000], vec![0; 100_000]];
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.until(|rank| rank.seen.rts.len() == 2);
        channel.signal();
        rank.until_signal(channel);
        rank.seen.rts.retain(|rts| rts.0 == 1);
        let transfer = start_receive(&mut rank, &mut buffers);
        rank.finish(transfer).unwrap();
        assert!(buffers[1] == pattern(1, 100_000));
        rank.until_signal(channel);
    });
    let (mut other, data) = (spawn(1), pattern(1, 100_000));
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    let [cancelled, spared] = [0, 1].map(|number| start_send(&mut rank, 1, number, &data));
    rank.until_signal(&mut other.channel);
    assert!(!rank.transport.cancel(cancelled));
    rank.finish(cancelled).unwrap_err();
    other.channel.signal();
    rank.finish(spared).unwrap();
    other.channel.signal();
    other.join();
}

#[test]
fn nothing_is_written_after_a_receive_was_cancelled() {
    role(1, |channel| {
        let data = pattern(0, HUGE);
        let mut rank = Rank::joined(&config(1), 0, channel);
        let transfer = start_send(&mut rank, 0, 0, &data);
        rank.finish(transfer).unwrap();
        rank.exchange_message(0);
        rank.close(true);
    });
    let (mut other, mut buffers) = (spawn(1), [vec![UNTOUCHED; HUGE]]);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    let transfer = receive_partly(&mut rank, &mut buffers);
    other.stop();
    assert!(!rank.transport.cancel(transfer));
    rank.finish(transfer).unwrap_err();
    buffers[0].fill(UNTOUCHED);
    other.resume();
    rank.exchange_message(1);
    rank.failure_of(1);
    assert!(buffers[0] == vec![UNTOUCHED; HUGE]);
    other.join();
}

#[test]
fn transfers_in_both_directions_end_when_the_peer_is_killed() {
    if !can_abort_rendezvous() {
        return;
    }
    role(1, |channel| {
        let (data, mut buffers) = (pattern(0, HUGE), [vec![UNTOUCHED; HUGE]]);
        let mut rank = Rank::joined(&config(1), 0, channel);
        start_send(&mut rank, 0, 0, &data);
        start_send(&mut rank, 0, 0, &data);
        rank.until_signal(channel);
        receive_partly(&mut rank, &mut buffers);
        channel.signal();
        channel.get();
    });
    let (data, mut buffers) = (pattern(0, HUGE), [vec![UNTOUCHED; HUGE]]);
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    let sending = start_send(&mut rank, 1, 0, &data);
    rank.until(|rank| rank.seen.rts.len() == 2);
    other.channel.signal();
    let receiving = start_receive(&mut rank, &mut buffers);
    rank.until_signal(&mut other.channel);
    other.kill();
    rank.finish(sending).unwrap_err();
    // The sender may have got everything out before the receive was posted.
    if rank.finish(receiving).is_ok() {
        assert!(buffers[0] == data);
    }
    let late = start_receive(&mut rank, &mut buffers);
    rank.finish(late).unwrap_err();
    rank.failure_of(1);
    let refused = start_send(&mut rank, 1, 0, &data);
    rank.finish(refused).unwrap_err();
    assert_eq!(rank.send(1, Lane::Data, 0, 8), Sent::Failed);
    rank.close(true);
}

#[test]
fn a_rank_can_be_dropped_in_the_middle_of_transfers() {
    if !can_abort_rendezvous() {
        return;
    }
    fn abandon(rank: u32, channel: &mut Channel) {
        let (data, mut buffers) = (pattern(0, HUGE), [vec![UNTOUCHED; HUGE]]);
        let peer = 1 - rank;
        let mut rank = Rank::joined(&config(rank), peer, channel);
        (0..2).for_each(|_| _ = start_send(&mut rank, peer, 0, &data));
        rank.until(|rank| rank.seen.rts.len() == 2);
        receive_partly(&mut rank, &mut buffers);
        channel.signal();
        rank.until_signal(channel);
        start_send(&mut rank, peer, 0, &data);
    }
    role(1, |channel| abandon(1, channel));
    let mut other = spawn_with(1, &[], &[("UCX_LOG_LEVEL", "warn")]);
    abandon(0, &mut other.channel);
    other.join();
}
