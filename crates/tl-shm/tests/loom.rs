//! The queue and the rendezvous protocol, built on loom's primitives and run in every order that the memory model
//! allows. Loom also fails any access to a cell that races with another.

#![allow(dead_code, reason = "the transport uses more of these modules than the models do")]

#[path = "../src/handshake.rs"]
mod handshake;
#[path = "../src/queue.rs"]
mod queue;

mod sync {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
}

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::Arc;
use loom::thread;

use handshake::{CooperativeCopy, CopyState, RendezvousState, SendState};
use queue::{CELLS, Queue, Reader, Writer};
use sync::{AtomicU32, UnsafeCell};

/// Plain memory that two processes share.
#[derive(Default)]
struct Buffer(UnsafeCell<u32>);

impl Buffer {
    fn get(&self) -> u32 {
        // SAFETY: loom runs one thread at a time, and fails the model if this races.
        self.0.with(|value| unsafe { *value })
    }

    fn set(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

fn send(writer: &mut Writer, queue: &Queue, number: u8) -> bool {
    let room = writer.has_room(queue);
    if room {
        // SAFETY: each model has one writer, and there is room.
        unsafe { writer.push(queue, number, |cell| cell.header[0] = number) };
    }
    room
}

/// Takes the next message if it is there, and calls `read` while it is in place.
fn receive(reader: &mut Reader, queue: &Queue, number: u8, read: impl FnOnce()) -> bool {
    // SAFETY: each model has one reader.
    let Some((kind, cell)) = (unsafe { reader.peek(queue) }) else { return false };
    assert_eq!((kind, cell.header[0]), (number, number));
    read();
    reader.pop(queue);
    true
}

#[test]
fn messages_arrive_whole_and_in_order_while_the_queue_wraps() {
    for backlog in [0, CELLS as u8 - 1] {
        loom::model(move || {
            let (queue, mut writer, mut reader) =
                (Arc::new(Queue::default()), Writer::default(), Reader::default());
            (0..backlog).for_each(|number| assert!(send(&mut writer, &queue, number)));
            let theirs = queue.clone();
            let sender = thread::spawn(move || {
                (backlog..backlog + 3).take_while(|&number| send(&mut writer, &theirs, number)).count() as u8
            });
            let taken =
                (0..3).take_while(|&number| receive(&mut reader, &queue, number, || {})).count() as u8;
            let sent = backlog + sender.join().unwrap();
            assert!(sent > backlog);
            (taken..sent).for_each(|number| assert!(receive(&mut reader, &queue, number, || {})));
            assert!(!receive(&mut reader, &queue, sent, || {}));
        });
    }
}

#[test]
fn a_chunk_is_reused_only_after_its_reader_is_done() {
    loom::model(|| {
        let shared = Arc::new((Queue::default(), Buffer::default()));
        let theirs = shared.clone();
        let receiver = thread::spawn(move || {
            receive(&mut Reader::default(), &theirs.0, 0, || assert_eq!(theirs.1.get(), 1));
        });
        let ((queue, chunk), mut writer) = (&*shared, Writer::default());
        chunk.set(1);
        assert!(send(&mut writer, queue, 0));
        writer.refresh(queue);
        if writer.is_consumed(0) {
            chunk.set(2);
        }
        receiver.join().unwrap();
    });
}

#[test]
fn bytes_that_changed_after_a_withdrawal_never_count() {
    loom::model(|| {
        // The kernel's copy may race with the sender, so the bytes are an atomic with no ordering.
        let shared = Arc::new((RendezvousState::default(), AtomicU32::new(1)));
        shared.0.open(1);
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            theirs.0.withdraw();
            theirs.1.store(2, Relaxed);
            theirs.0.open(2);
        });
        let read = shared.1.load(Relaxed);
        assert!(!shared.0.is_open(1) || read == 1);
        shared.0.answer(1, true);
        sender.join().unwrap();
        assert!(shared.0.is_open(2), "a late answer has ended the next rendezvous");
    });
}

#[test]
fn a_completed_rendezvous_frees_the_senders_buffer() {
    loom::model(|| {
        let shared = Arc::new((RendezvousState::default(), Buffer::default()));
        shared.0.open(1);
        let theirs = shared.clone();
        let receiver = thread::spawn(move || {
            assert_eq!(theirs.1.get(), 0);
            theirs.0.answer(1, true);
        });
        if shared.0.send_state() == SendState::Taken {
            shared.1.set(1);
        }
        receiver.join().unwrap();
    });
}

/// Starts a cooperative copy whose sender writes as the kernel does, and lets `end` act as the receiver.
fn with_cooperating_sender(end: fn(&CooperativeCopy, &Buffer)) {
    loom::model(move || {
        let shared = Arc::new((CooperativeCopy::default(), Buffer::default()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let write = |offset| {
                assert_eq!((offset, theirs.0.target[0].load(Relaxed)), (64, 4096));
                (theirs.0.target[1].load(Relaxed) != 0).then(|| theirs.1.set(1)).is_some()
            };
            theirs.0.accept(1, || 77, write);
        });
        assert!(shared.0.request(1, 64, 4096, 4));
        end(&shared.0, &shared.1);
        sender.join().unwrap();
    });
}

#[test]
fn each_part_of_a_cooperative_copy_has_one_writer() {
    with_cooperating_sender(|copy, buffer| match copy.finish(1) {
        CopyState::Writing => {}
        CopyState::Written => assert_eq!(buffer.get(), 1),
        CopyState::Declined => buffer.set(2),
    });
}

#[test]
fn nothing_is_written_after_a_cancellation_that_names_no_writer() {
    with_cooperating_sender(|copy, buffer| match copy.cancel(1) {
        Some(thread) => assert_eq!(thread, 77),
        None => buffer.set(2),
    });
}
