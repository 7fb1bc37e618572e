//! What a message costs over verbs. An emulator cannot time that, so `counters.c` counts it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allhands::{Bcast, SendTo, Sum, Team, Transport};

use crate::common::{count, lookup, publish};
use crate::guest::{assert_lanes, has_device, job};

const TAG: u64 = 1;
/// The test's `ALLHANDS_ZERO_COPY_FROM`, which is not the default.
const THRESHOLD: usize = 48 << 10;

struct Counts {
    copied_bytes: usize,
    allocations: usize,
    registrations: usize,
}

/// What this process does during `work`.
fn counted(work: impl FnOnce()) -> Counts {
    // SAFETY: the name is a C string, and `counters.c` defines it as a static array of three atomic `size_t`.
    let counters = unsafe {
        libc::dlsym(libc::RTLD_DEFAULT, c"allhands_counters".as_ptr()).cast::<[AtomicUsize; 3]>().as_ref()
    };
    let read = || counters.expect("scripts/rdma builds counters.c").each_ref().map(|it| it.load(Relaxed));
    let before = read();
    work();
    let after = read();
    let [copied_bytes, allocations, registrations] = std::array::from_fn(|kind| after[kind] - before[kind]);
    Counts { copied_bytes, allocations, registrations }
}

/// Bytes that `counters.c` recognises.
fn payload(seed: usize, len: usize) -> Vec<u8> {
    let period = Vec::from_iter((seed..seed + 13).map(|index| 0xa0 | (index % 13) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// Moves rank 0's buffer to rank 1, once that has posted its receive.
fn transfer(world: &Team, buffer: &mut [u8], is_collective: bool) {
    let outcome = match (world.rank(), is_collective) {
        (0, false) => world.recv(&mut [0u8], 1, TAG).and_then(|_| world.send(buffer, 1, TAG)),
        (0, true) => world.recv(&mut [0u8], 1, TAG).and_then(|_| world.bcast(buffer, 0)),
        (_, false) => world.sendrecv(&[0u8], 0, buffer, 0, TAG).map(drop),
        (_, true) => world.scope(|scope| {
            let bcast = scope.start(Bcast::new(buffer, 0))?;
            world.send(&[0u8], 0, TAG)?;
            bcast.wait().map(drop)
        }),
    };
    outcome.unwrap();
}

#[test]
fn eager_messages_are_copied_once_and_larger_ones_never() {
    if !has_device() {
        return;
    }
    let counters = std::env::current_exe().unwrap().with_file_name("rdma-counters.so");
    let job = job(2).env("LD_PRELOAD", counters.display()).env("ALLHANDS_ZERO_COPY_FROM", THRESHOLD);
    // UCX's own copying routine would go uncounted.
    let job = job.env("UCX_BUILTIN_MEMCPY_MIN", "inf");
    job.env("ALLHANDS_TUNE", "bcast:@knomial").run(|world| {
        let buffer_for = |len| if world.rank() == 0 { payload(len, len) } else { vec![0; len] };
        let mut first = buffer_for(1 << 20);
        assert_eq!(count(world, "endpoints"), 0);
        let counts = counted(|| world.bcast(&mut first, 0).unwrap());
        assert_eq!(counts.copied_bytes, 0, "the first message");
        assert!(first == payload(first.len(), first.len()));
        world.barrier().unwrap();

        for len in [100, 3000, 8192, 20_000, THRESHOLD - 64, THRESHOLD, 200_000] {
            for is_collective in [false, true] {
                let mut buffer = buffer_for(len);
                let expected = if len < THRESHOLD { len } else { 0 };
                // Pools grow at first use, and the progress thread allocates for a while after a new connection.
                let ceases_to_allocate = (0..100).any(|_| {
                    let mut counts = counted(|| transfer(world, &mut buffer, is_collective));
                    assert_eq!(counts.copied_bytes, expected, "{len} bytes, collective: {is_collective}");
                    world.allreduce(std::slice::from_mut(&mut counts.allocations), Sum).unwrap();
                    counts.allocations == 0
                });
                assert!(ceases_to_allocate, "{len} bytes, collective: {is_collective}");
                assert!(buffer == payload(len, len));
            }
        }

        let mut fresh = buffer_for(2 << 20);
        let [first, second, third] =
            [(); 3].map(|()| counted(|| transfer(world, &mut fresh, false)).registrations);
        assert!(first > 0 && second + third == 0, "registrations: {first}, {second}, {third}");
        assert!(world.uses_zero_copy(1 - world.rank()).unwrap());
        assert_lanes(world);
    });
}

#[test]
fn messages_keep_their_order_and_endpoints_their_limit() {
    if !has_device() {
        return;
    }
    let job = job(3).env("ALLHANDS_ZERO_COPY_PEERS", 1).env("UCX_MAX_EAGER_RAILS", 2);
    let outcome = job.run(|world| {
        send_before_any_receive(world);
        let (sent, mut received) = (payload(0, 3 * 13 * 5000), vec![0; 3 * 13 * 5000]);
        world.tuned("alltoall:@pairwise").unwrap().alltoall(&sent, &mut received).unwrap();
        assert!(received == sent);
        assert_eq!((count(world, "rendezvous_endpoints"), count(world, "ucx_rendezvous")), (1, 1));
        assert_eq!((0..3).filter(|&peer| world.uses_zero_copy(peer).unwrap()).count(), 1);
        assert_lanes(world);
    });
    assert!(outcome.is_none_or(|it| it.outputs.concat().contains("UCX_MAX_EAGER_RAILS=2")));
}

/// The first of these wait in UCX's queue for the connection, while their buffers are freed.
fn send_before_any_receive(world: &Team) {
    let lengths = [3000, 8192, 1, 20_000, 32 << 10].repeat(15);
    let messages = || lengths.iter().enumerate().map(|(seed, &len)| payload(seed, len));
    if world.rank() == 0 {
        let mut messages = messages();
        for mut message in messages.by_ref().take(5) {
            world.send(&message, 1, TAG).unwrap();
            std::hint::black_box(&mut message).fill(0);
        }
        let sends = Vec::from_iter(messages.map(|it| world.start(SendTo::new(it, 1, TAG)).unwrap()));
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        publish("sent", "");
    } else if world.rank() == 1 {
        lookup("sent");
        messages().for_each(|message| assert!(world.recv_vec::<u8>(0, TAG).unwrap().0 == message));
    }
}

/// UCX leaves RC for DC when a job has more ranks than `UCX_RC_MAX_NUM_EPS`. This device has only UD instead.
#[test]
fn ucx_is_told_the_size_of_the_job() {
    if !has_device() {
        return;
    }
    let job = job(2).env("UCX_RC_MAX_NUM_EPS", 1).rank_env(0, "UCX_LOG_LEVEL", "debug");
    let outcome = job.run(|world| {
        let mut data = if world.rank() == 0 { payload(0, 100_000) } else { vec![0; 100_000] };
        transfer(world, &mut data, false);
        assert!(data == payload(0, 100_000));
        let peer = 1 - world.rank();
        let transport = world.transport(peer).unwrap();
        let is_ud =
            matches!(&transport, Transport::Ucx { lanes: Some(it), .. } if it.starts_with("ud_verbs/"));
        assert!(is_ud, "{transport:?}");
        assert_eq!((world.uses_zero_copy(peer).unwrap(), count(world, "ucx_rendezvous")), (false, 0));
    });
    assert!(outcome.is_none_or(|it| it.outputs[0].contains("estimated number of endpoints per node is 2")));
}
