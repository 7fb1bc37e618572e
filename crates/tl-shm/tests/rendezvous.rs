//! Rendezvous transfers by cross-memory attach, between two ends in one process.

use std::ptr;

use allhands_tl_shm::Transport as Shm;
use allhands_transport::{HEADER, Hints, InPlace, Link, Payload, Progress, Transfer, Transport};
use rustix::mm::{self, MapFlags, ProtFlags};

const IDLE: Hints = Hints { single_receiver: true, busy: false, read_in_place: false, oversubscribed: false };
const BUSY: Hints = Hints { busy: true, ..IDLE };
/// Each end has one peer.
const PEER: Link = Link(0);
const LEN: usize = 9 << 20;

/// Runs `body` with a sender and a receiver, which see each other as alive.
fn with_pair(body: impl FnOnce(Shm, Shm)) {
    let thread = rustix::thread::gettid().as_raw_nonzero().get() as u64;
    let [(mut sender, first), (mut receiver, second)] =
        [1, 2].map(|id| Shm::new(thread << 32 | id, true).unwrap());
    assert_eq!(sender.add_peer(1, bytemuck::bytes_of(&receiver.address())), Ok(PEER));
    assert_eq!(receiver.add_peer(0, bytemuck::bytes_of(&sender.address())), Ok(PEER));
    sender.set_single_copy_from(64 << 10);
    first.hold(|held| second.hold(|too| held.and(too).map(|()| body(sender, receiver)).unwrap()));
}

/// Starts both sides of a transfer.
///
/// # Safety
/// Both buffers outlive it.
unsafe fn start(
    sender: &mut Shm,
    receiver: &mut Shm,
    bytes: *const [u8],
    into: &mut [u8],
    hints: Hints,
) -> [Transfer; 2] {
    assert!(bytes.len() == into.len() && sender.wants_rendezvous(PEER, bytes, hints));
    // SAFETY: the caller keeps the bytes.
    let send = unsafe { sender.send_rendezvous(PEER, &[0; HEADER], bytes, hints) }.unwrap();
    let Some((_, Payload::Rendezvous(rts))) = receiver.peek(PEER) else { panic!("no RTS has arrived") };
    receiver.pop(PEER);
    // SAFETY: the caller keeps the buffer, which has the message's length.
    [send, unsafe { receiver.receive_rendezvous(PEER, rts, into.as_mut_ptr()) }]
}

fn message() -> Vec<u8> {
    let mut bytes = (1..=251).collect::<Vec<u8>>().repeat(LEN / 251 + 1);
    bytes.truncate(LEN);
    bytes
}

#[test]
fn a_message_is_copied_in_bounded_steps_and_an_idle_sender_writes_half() {
    for (hints, sender_runs, steps) in [(BUSY, true, 3), (IDLE, true, 2), (IDLE, false, 4)] {
        with_pair(|mut sender, mut receiver| {
            let (bytes, mut got) = (message(), vec![0; LEN]);
            // SAFETY: the transfer ends below.
            let [send, receive] = unsafe { start(&mut sender, &mut receiver, &bytes[..], &mut got, hints) };
            if sender_runs {
                assert_eq!(sender.test(send), Progress::Waiting);
            }
            (1..steps).for_each(|_| assert_eq!(receiver.test(receive), Progress::Advanced));
            assert_eq!((receiver.test(receive), sender.test(send)), (Progress::Done, Progress::Done));
            assert!(got == bytes);
        });
    }
}

#[test]
fn a_sender_that_cancels_or_is_dropped_withdraws_its_message() {
    for dropped in [false, true] {
        with_pair(|mut sender, mut receiver| {
            let (bytes, mut got) = (message(), vec![0; LEN]);
            // SAFETY: the transfer ends below.
            let [send, receive] = unsafe { start(&mut sender, &mut receiver, &bytes[..], &mut got, IDLE) };
            assert_eq!(receiver.test(receive), Progress::Advanced);
            if dropped {
                drop(sender)
            } else {
                assert!(sender.cancel(send))
            }
            assert_eq!(receiver.test(receive), Progress::Withdrawn);
        });
    }
}

#[test]
fn nothing_is_written_to_a_receiver_that_has_cancelled_or_is_dropped() {
    for dropped in [false, true] {
        with_pair(|mut sender, mut receiver| {
            let (bytes, mut got) = (message(), vec![0; LEN]);
            // SAFETY: the transfer ends below.
            let [send, receive] = unsafe { start(&mut sender, &mut receiver, &bytes[..], &mut got, IDLE) };
            if dropped {
                drop(receiver)
            } else {
                assert!(receiver.cancel(receive))
            }
            assert_eq!(sender.test(send), Progress::Waiting);
            assert!(sender.cancel(send) && got == vec![0; LEN]);
        });
    }
}

#[test]
fn both_sides_fall_back_to_eager_when_the_kernel_refuses() {
    with_pair(|mut sender, mut receiver| {
        // SAFETY: the mapping is new.
        let unreadable =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), LEN, ProtFlags::empty(), MapFlags::PRIVATE) };
        let (bytes, mut got) = (ptr::slice_from_raw_parts(unreadable.unwrap().cast(), LEN), vec![0; LEN]);
        // SAFETY: only the kernel reads the bytes, and the transfer ends below.
        let [send, receive] = unsafe { start(&mut sender, &mut receiver, bytes, &mut got, IDLE) };
        assert_eq!((receiver.test(receive), sender.test(send)), (Progress::UseEager, Progress::UseEager));
    });
}
