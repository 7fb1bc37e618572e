//! Eager messages between ranks that stay alive.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use allhands_tl_ucp::Config;
use allhands_transport::{Header, Lane, Rts, Sent, Sink};

use crate::support::*;

/// What Rust code has allocated and not freed, in the whole process.
pub static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller meets the same requirements of `GlobalAlloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller meets the same requirements of `GlobalAlloc`.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Both ranks connect at once and send all sizes, mixed, before either waits.
fn flood(rank: &mut Rank, peer: u32) {
    let most = rank.transport.max_payload();
    let sizes = [0, 1, 8, most, 4095, 4096, most, most, 100, most - 1, 70_000];
    let expected: Vec<_> = (0..1500).map(|number| (id(peer), number, sizes[number % sizes.len()])).collect();
    for &(_, number, len) in &expected {
        assert_eq!(rank.send(peer, Lane::Data, number, len), Sent::Done);
    }
    rank.until(|rank| rank.seen.messages.len() == expected.len());
    assert!(rank.seen.messages == expected);
    assert_eq!(rank.transport.stats().messages, 1500);
    rank.close(true);
}

#[test]
fn a_two_way_flood_arrives_whole_and_in_order() {
    role(1, |channel| flood(&mut Rank::joined(&Config { ranks: None, ..config(1) }, 0, channel), 0));
    let mut other = spawn(1);
    flood(&mut Rank::joined(&config(0), 1, &mut other.channel), 1);
    other.join();
}

/// These settings keep UCX from taking some or all payloads directly, as RDMA lanes do.
#[test]
fn a_flood_stays_in_order_through_the_queue_of_ucx() {
    role(1, |channel| flood(&mut Rank::joined(&config(1), 0, channel), 0));
    for setting in [("UCX_RNDV_THRESH", "2k"), ("UCX_RNDV_THRESH", "0")] {
        let mut other = spawn_with(1, &[], &[setting]);
        flood(&mut Rank::joined(&config(0), 1, &mut other.channel), 1);
        other.join();
    }
}

#[test]
fn endpoints_are_made_at_first_use_and_the_service_worker_is_throttled() {
    role(1, |channel| {
        let mut rank = Rank::joined(&with_service(1), 0, channel);
        rank.until_signal(channel);
        assert_eq!(rank.seen.messages, [(id(0), 1, 10), (id(0), 2, 20)]);
        assert_eq!(rank.transport.stats().endpoints + rank.transport.stats().service_endpoints, 0);
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&with_service(0), 1, &mut other.channel);
    (0..800).for_each(|_| _ = rank.transport.poll(&mut rank.seen));
    let stats = rank.transport.stats();
    assert_eq!((stats.progress_calls, stats.service_progress_calls), (800, 100));
    assert_eq!((stats.endpoints, stats.by_rank, rank.transport.lanes(Link(1))), (0, true, None));

    assert_eq!(rank.send(1, Lane::Service, 1, 10), Sent::Done);
    assert_eq!(rank.send(1, Lane::Service, 2, 20), Sent::Done);
    let stats = rank.transport.stats();
    assert_eq!(
        (stats.endpoints, stats.service_endpoints, stats.messages, stats.service_messages),
        (0, 1, 0, 2)
    );
    rank.transport.connect(Link(1));
    assert_eq!(
        (rank.transport.stats().endpoints, rank.transport.lanes(Link(1)).as_deref()),
        (1, Some("tcp/lo"))
    );
    assert!(!rank.uses_rendezvous(1));
    rank.close(true);
    other.channel.signal();
    other.join();
}

#[test]
fn many_ranks_connect_all_to_all_at_once_and_close_as_one_batch() {
    let mut ranks: Vec<_> =
        (0..12).map(|rank| Rank::new(&Config { ranks: Some(12), ..config(rank) })).collect();
    let addresses: Vec<_> = ranks.iter().map(|rank| rank.transport.address().to_vec()).collect();
    thread::scope(|scope| {
        for (own, mut rank) in ranks.drain(..).enumerate() {
            let addresses = &addresses;
            scope.spawn(move || {
                for (key, address) in addresses.iter().enumerate().filter(|(key, _)| *key != own) {
                    rank.transport.add_peer(key as u32, address).unwrap();
                    assert_eq!(rank.send(key as u32, Lane::Data, own, 50_000), Sent::Done);
                }
                rank.until(|rank| rank.seen.messages.len() == 11);
                assert!(rank.seen.messages.iter().all(|message| message.0 == id(message.1 as u32)));
                let still_there = 11 - rank.seen.failures.len();
                rank.close(true);
                assert_eq!(rank.transport.stats().closes_started_before_first_wait, still_there);
            });
        }
    });
}

#[test]
fn a_rank_can_send_to_itself_and_move_between_threads() {
    let mut rank = Rank::new(&config(0));
    rank.add_itself(0);
    rank.exchange_message(0);
    let mut rank = thread::spawn(move || (rank.exchange_message(0), rank).1).join().unwrap();
    assert_eq!(rank.send(0, Lane::Service, 5, 5), Sent::Done);
    rank.close(true);
    assert_eq!(rank.seen.messages, [(id(0), 5, 5)]);
}

/// Counts messages, and panics at one of them.
struct Count {
    seen: usize,
    panic_at: usize,
}

impl Sink for Count {
    fn message(&mut self, _: u64, header: &Header, _: &[u8]) {
        assert_eq!(number(header), self.seen);
        self.seen += 1;
        if self.seen == self.panic_at {
            panic::resume_unwind(Box::new("from the sink"));
        }
    }

    fn rendezvous(&mut self, _: u64, _: &Header, _: Rts) {
        unreachable!("no rendezvous was started");
    }

    fn failed(&mut self, _: u32, cause: &str) {
        unreachable!("{cause}");
    }
}

#[test]
fn a_panic_in_the_sink_resumes_outside_ucx_and_loses_nothing() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.exchange_message(0);
        rank.until_signal(channel);
        (0..10).for_each(|number| assert_eq!(rank.send(0, Lane::Data, number, 8), Sent::Done));
        channel.signal();
        rank.until_signal(channel);
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    rank.exchange_message(1);
    other.channel.signal();
    other.channel.get();
    let (mut sink, mut panics) = (Count { seen: 0, panic_at: 3 }, Vec::new());
    while sink.seen < 10 {
        panics.extend(panic::catch_unwind(AssertUnwindSafe(|| rank.transport.poll(&mut sink))).err());
    }
    assert_eq!(panics.iter().map(|panic| panic.downcast_ref()).collect::<Vec<_>>(), [Some(&"from the sink")]);
    other.channel.signal();
    other.join();
}

#[test]
fn full_messages_go_uncopied_and_repeated_sends_allocate_nothing() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.exchange_message(0);
        rank.until_signal(channel);
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    rank.exchange_message(1);
    let payload = pattern(0, rank.transport.max_payload());
    assert!(payload.len() >= 8192);
    let before = ALLOCATIONS.get();
    for _ in 0..200 {
        while rank.transport.try_send(Link(1), Lane::Data, &header(0), &payload) != Sent::Done {
            rank.transport.poll(&mut rank.seen);
            thread::yield_now();
        }
        assert!(!rank.transport.has_backlog(), "the payload was copied and queued");
    }
    assert_eq!(ALLOCATIONS.get(), before);
    other.channel.signal();
    other.join();
}

#[test]
fn a_stopped_peer_holds_the_sender_back_and_is_not_taken_for_dead() {
    role(1, |channel| {
        let mut rank = Rank::joined(&config(1), 0, channel);
        rank.exchange_message(0);
        channel.signal();
        let count = usize::from_le_bytes(channel.get().try_into().unwrap());
        rank.until_signal(channel);
        assert!(rank.seen.messages.iter().map(|message| message.1).eq(0..count));
    });
    let mut other = spawn(1);
    let mut rank = Rank::joined(&config(0), 1, &mut other.channel);
    rank.exchange_message(1);
    rank.until_signal(&mut other.channel);
    other.stop();
    let mut count = rank.fill(1);
    let large = count;
    while rank.transport.try_send(Link(1), Lane::Data, &header(count), &pattern(count, 8)) == Sent::Done {
        count += 1;
        assert!(count - large < 1_000_000, "small messages queue without bound");
    }
    assert!(rank.transport.has_backlog());
    rank.idle_for(Duration::from_secs(1));
    assert_eq!(rank.seen.failures, []);
    other.resume();
    other.channel.put(&count.to_le_bytes());
    rank.until(|rank| !rank.transport.has_backlog());
    rank.close(true);
    other.channel.signal();
    other.join();
}
