//! Nothing vanishes: no message, no failure, and no handler.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::sync::{Arc, Mutex, mpsc};

use allhands::{RecvFrom, SendTo, wait_all, wait_next};

use super::*;
use crate::assert_fails;
use crate::messages::{LONG, pattern};

#[test]
fn a_handler_that_is_dropped_and_installed_again_misses_no_message() {
    const MESSAGES: u8 = 100;
    for net in Net::ALL {
        Job::new(2, net).run(|world| {
            if world.rank() == 0 {
                let mut payload = vec![0u8; 16_000_000];
                for number in 0..=MESSAGES {
                    payload[15_999_999] = number;
                    // The last one is short, and marks the end.
                    let sent = if number < MESSAGES { &payload[..] } else { &payload[15_999_999..] };
                    world.send_active(&[number], sent, 1, 0).unwrap();
                }
                return world.barrier().unwrap();
            }
            let (handled, numbers) = mpsc::channel();
            let mut seen = Vec::new();
            while seen.last() != Some(&[MESSAGES; 2]) {
                let handled = handled.clone();
                let handler = world.on_message(0, move |it| {
                    handled.send([it.header[0], it.payload[it.payload.len() - 1]]).unwrap();
                });
                thread::sleep(Duration::from_micros(200));
                drop(handler.unwrap());
                seen.extend(numbers.try_iter());
            }
            assert!(seen.iter().copied().eq((0..=MESSAGES).map(|it| [it; 2])), "{}: {seen:?}", seen.len());
            world.barrier().unwrap();
        });
    }
}

struct PanicsWhenDropped;

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        panic!("on purpose, in a destructor");
    }
}

/// Rank 1 has `install` put a handler on a team. After a message for that, the world's handler must still run.
fn assert_other_handlers_go_on<T>(install: impl Fn(&Team, mpsc::Sender<()>) -> T) {
    for job in each_net(2) {
        job.run(|world| {
            let team = world.duplicate().unwrap();
            if world.rank() == 0 {
                world.barrier().unwrap();
                team.send_active(&[], &[0u8], 1, 0).unwrap();
                lookup("called");
                world.send_active(&[], &[7u8], 1, 0).unwrap();
                return world.barrier().unwrap();
            }
            let ((called, calls), (handled, payloads)) = (mpsc::channel(), mpsc::channel());
            let _healthy = world.on_message(0, move |it| handled.send(it.payload[0]).unwrap()).unwrap();
            let _faulty = install(&team, called);
            world.barrier().unwrap();
            calls.recv().unwrap();
            stamp("called");
            assert_eq!(payloads.recv(), Ok(7));
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_captured_value_that_panics_when_dropped_stops_no_other_handler() {
    assert_other_handlers_go_on(|team, called| {
        let captured = PanicsWhenDropped;
        let dropped_here = team.on_message(0, move |_| _ = &captured).unwrap();
        // The panic may reach the thread that drops it.
        drop(catch_unwind(AssertUnwindSafe(|| drop(dropped_here))));

        let (own, captured) = (Arc::new(Mutex::new(None)), PanicsWhenDropped);
        let itself = Arc::clone(&own);
        let removes_itself = team.on_message(0, move |_| {
            let _captured = &captured;
            itself.lock().unwrap().take();
            called.send(()).unwrap();
        });
        *own.lock().unwrap() = Some(removes_itself.unwrap());
    });
}

#[test]
fn a_panic_whose_payload_panics_when_dropped_stops_no_other_handler() {
    assert_other_handlers_go_on(|team, called| {
        let panics = team.on_message(0, move |_| {
            called.send(()).unwrap();
            panic_any(PanicsWhenDropped)
        });
        panics.unwrap()
    });
}

/// Rank 1 has `abandon` start a receive of tag 0, call its second argument, and give the receive up. That call
/// returns once a message of `len` bytes has met the receive. Later receives must get it, and then the next.
fn assert_message_stays(abandon: impl Fn(&Team, usize, &dyn Fn())) {
    for job in each_way(2) {
        brief(job).run(|world| {
            for (len, receive_is_first) in
                [100, 100_000, LONG].map(|len| [(len, true), (len, false)]).concat()
            {
                let messages = [pattern(len, 1), pattern(3, 2)];
                if world.rank() == 0 {
                    world.recv::<u8>(&mut [], 1, 1).unwrap();
                    let mut sends = messages.map(|it| world.start(SendTo::new(it, 1, 0)).unwrap());
                    world.send::<u8>(&[], 1, 1).unwrap();
                    wait_all(&mut sends).unwrap();
                    continue;
                }
                let fetch = || _ = world.sendrecv::<u8, u8>(&[], 0, &mut [], 0, 1).unwrap();
                if receive_is_first {
                    abandon(world, len, &fetch);
                } else {
                    fetch();
                    abandon(world, len, &|| ());
                }
                for message in messages {
                    let (received, _) = world.recv_vec::<u8>(0, 0).unwrap();
                    assert!(
                        received == message,
                        "{} bytes came in place of {}",
                        received.len(),
                        message.len()
                    );
                }
            }
        });
    }
}

#[test]
fn a_dropped_receive_that_is_too_short_leaves_its_message() {
    assert_message_stays(|world, len, meet_message| {
        let _request = world.start(RecvFrom::new(vec![0u8; len - 1], 0, 0)).unwrap();
        meet_message();
    });
    assert_message_stays(|world, _, meet_message| {
        let mut step = world.prepare(RecvFrom::new(vec![0u8; 1], 0, 0)).unwrap();
        step.start().unwrap();
        meet_message();
    });
}

#[test]
fn a_scope_that_fails_leaves_the_messages_of_its_receives() {
    assert_message_stays(|world, len, meet_message| {
        let mut buffer = vec![0u8; len];
        let outcome = world.scope(|s| {
            let _request = s.start(RecvFrom::new(&mut buffer, 0, 0))?;
            meet_message();
            world.send(&[0u8], 99, 0)
        });
        assert_fails!(outcome, InvalidArgument);
    });
}

#[test]
fn a_truncation_is_reported_by_the_next_start_if_nothing_else_has() {
    for job in each_net(2) {
        job.run(|world| {
            if world.rank() == 0 {
                return [3, 4, 5, 6, 1].iter().for_each(|&len| world.send(&vec![7u8; len], 1, 0).unwrap());
            }
            let mut steps = [(); 2].map(|()| world.prepare(RecvFrom::new(vec![0u8; 2], 0, 0)).unwrap());
            steps[0].start().unwrap();
            assert_fails!(steps[0].start(), Truncated, "has 3 bytes");
            steps[0].start().unwrap().buffers();
            assert_fails!(steps[0].start(), Truncated, "has 4 bytes");

            steps.iter_mut().for_each(|step| _ = step.start().unwrap());
            assert_fails!(wait_all(&mut steps), Truncated, "has 5 bytes");
            assert_fails!(steps[1].start(), Truncated, "has 6 bytes");
            assert_eq!(steps[0].start().unwrap().wait().unwrap().bytes, 1);
        });
    }
}

#[test]
fn buffers_of_a_failed_run_are_not_handed_out_in_silence() {
    for job in each_net(2) {
        let outcome = job.dies(1).run(|world| {
            if world.rank() == 1 {
                lookup("started");
                die();
            }
            let prepare =
                |len| world.prepare(allhands::Allreduce::new(vec![1u8; len], allhands::Sum)).unwrap();
            let mut steps = [1, 2, 3, 4].map(prepare);
            steps.iter_mut().for_each(|step| _ = step.start().unwrap());
            stamp("started");
            let [mut lent, given, mut tried, tried_to_give] = steps;
            (0..2).for_each(|_| assert_eq!(lent.buffers().len(), 1));
            assert_fails!(lent.start(), PeerFailed, "allreduce(1 x u8, sum), call 1");
            assert_eq!(given.into_buffers().len(), 2);
            assert_fails!(tried.try_buffers(), PeerFailed, "allreduce(3 x u8");
            assert_eq!(tried.into_buffers().len(), 3);
            let failed = tried_to_give.try_into_buffers().unwrap_err();
            assert!(matches!(failed.error, Error::PeerFailed { rank: 1, .. }) && failed.buffers.len() == 4);
        });
        let Some(outcome) = outcome else { continue };
        let lines = warnings(&outcome.outputs);
        let [lent, given] = lines[..] else { panic!("{lines:?}") };
        assert!(lent.contains("allreduce(1 x u8") && lent.contains("try_buffers"), "{lent}");
        assert!(given.contains("allreduce(2 x u8") && given.contains("rank 1"), "{given}");
    }
}

#[test]
fn waiting_for_the_next_request_finds_each_run_once() {
    for job in each_net(2) {
        job.run(|world| {
            if world.rank() == 0 {
                for (turn, (tag, len)) in [(1, 1), (3, 1), (2, 9), (4, 1), (1, 1)].into_iter().enumerate() {
                    lookup(&format!("turn-{turn}"));
                    world.send(&vec![7u8; len], 1, tag).unwrap();
                }
                return;
            }
            let receive = |tag: u64| RecvFrom::new(vec![0u8], 0, tag);
            let outcome = world.scope(|s| {
                let [mut idle, mut first, mut second] =
                    [0, 1, 2].map(|tag| world.prepare(receive(tag)).unwrap());
                let (mut owned, mut scoped) = (world.start(receive(3))?, s.start(receive(4))?);
                let mut all: [&mut dyn allhands::Pending; 5] =
                    [&mut idle, first.start()?, second.start()?, &mut owned, &mut scoped];
                for (turn, wanted) in [(1, true), (3, true), (2, false), (4, true)].into_iter().enumerate() {
                    stamp(&format!("turn-{turn}"));
                    assert_eq!(
                        wait_next(&mut all).map(|(index, result)| (index, result.is_ok())),
                        Some(wanted)
                    );
                }
                assert_eq!(wait_next(&mut all), None);
                assert_fails!(second.wait(), Truncated);
                assert_eq!([owned.wait()?.0, scoped.wait()?.0], [[7], [7]]);

                stamp("turn-4");
                assert_eq!(wait_next(&mut [&mut second, first.start()?]), Some((1, Ok(()))));
                assert_eq!((first.try_into_buffers()?, idle.try_buffers()?), (vec![7], &mut vec![0]));
                Ok(())
            });
            outcome.unwrap();
        });
    }
}
