//! Every queue has a bound, and an allocation whose size a user or a peer chooses may fail.

use std::sync::mpsc;

use allhands::{Handler, RecvFrom, SendTo, wait_all};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::assert_fails;
use crate::common::kibibytes;

const MIB: usize = 1 << 20;
const MESSAGES: usize = 1500;

/// Asserts that the process's peak memory grows by no more than a few windows in `work`.
#[track_caller]
fn assert_bounded(work: impl FnOnce()) {
    let peak = || kibibytes("/proc/self/status", "VmHWM:") / 1024;
    let before = peak();
    work();
    assert!(peak() < before + 48, "the peak went from {before} to {} MiB", peak());
}

/// Sends up to [`MESSAGES`] numbered messages of 1 MiB. Returns how many went, and what stopped the next.
fn flood(mut send: impl FnMut(&[usize]) -> Result<()>) -> (usize, Option<Error>) {
    let mut message = vec![0; MIB / size_of::<usize>()];
    for number in 0..MESSAGES {
        message[0] = number;
        if let Err(error) = send(&message) {
            return (number, Some(error));
        }
    }
    (MESSAGES, None)
}

/// Installs a handler with id 0 and waits until it has had the first `count` messages of a flood, in order.
fn handle_flood(team: &Team, count: usize) {
    let (handled, numbers) = mpsc::channel();
    let number = |payload: &[u8]| bytemuck::pod_read_unaligned::<usize>(&payload[..size_of::<usize>()]);
    let _handler = team.on_message(0, move |it| handled.send(number(it.payload)).unwrap()).unwrap();
    assert!(numbers.iter().take(count).eq(0..count));
}

fn receive_flood(team: &Team, from: usize, count: usize) {
    let mut message = vec![0; MIB / size_of::<usize>()];
    for number in 0..count {
        team.recv(&mut message, from, 0).unwrap();
        assert_eq!(message[0], number);
    }
}

/// Installs a handler, and returns a way to run `work` in it.
fn in_handler<T: Send + 'static>(
    team: &Team,
    mut work: impl FnMut(&Team) -> T + Send + 'static,
) -> (Handler, impl Fn() -> T) {
    let (own, (done, results)) = (team.clone(), mpsc::channel());
    let handler = team.on_message(9, move |_| done.send(work(&own)).unwrap()).unwrap();
    (handler, move || {
        team.send_active::<u8>(&[], &[], team.rank(), 9).map(|()| results.recv().unwrap()).unwrap()
    })
}

#[track_caller]
fn assert_stopped_by_the_window((sent, error): (usize, Option<Error>)) -> usize {
    assert_fails!(error.map_or(Ok(()), Err), Transport, "ALLHANDS_WINDOW");
    assert!((1..16).contains(&sent), "{sent} messages were taken");
    sent
}

#[test]
fn sends_to_oneself_wait_for_a_slow_receiver() {
    for active in [false, true] {
        Job::new(1, Net::Shm).run(|world| {
            let send =
                |it: &[usize]| if active { world.send_active(&[], it, 0, 0) } else { world.send(it, 0, 0) };
            let receive = || {
                pause(500);
                if active { handle_flood(world, MESSAGES) } else { receive_flood(world, 0, MESSAGES) }
            };
            assert_bounded(|| {
                thread::scope(|threads| {
                    threads.spawn(receive);
                    assert_eq!(flood(send), (MESSAGES, None));
                });
            });
        });
    }
}

#[test]
fn sends_to_oneself_that_nobody_receives_fail_and_name_the_limit() {
    Job::new(1, Net::Shm).run(|world| {
        let sent = assert_stopped_by_the_window(flood(|message| world.send(message, 0, 0)));
        receive_flood(world, 0, sent);
        assert_eq!(world.try_probe(0, 0), Ok(None));
        world.send(&[7u8], 0, 0).unwrap();
        assert_eq!(world.recv_vec::<u8>(0, 0).unwrap().0, [7]);
    });
}

#[test]
fn started_sends_to_oneself_wait_in_their_buffers_and_are_received_in_any_order() {
    brief(Job::new(1, Net::Shm)).run(|world| {
        let (data, mut buffer) = (crate::messages::pattern(MIB + 200, 0), vec![0u8; MIB]);
        let message = |tag: u64| &data[tag as usize..][..MIB];
        assert_bounded(|| {
            let outcome = world.scope(|s| {
                let start = |tag| s.start(SendTo::new(message(tag), 0, tag));
                let mut sends = (0..200).map(start).collect::<Result<Vec<_>>>()?;
                // Longer than a blocking send would wait.
                pause(2200);
                for tag in (0..200).rev() {
                    world.recv(&mut buffer, 0, tag)?;
                    assert!(buffer == message(tag));
                }
                wait_all(&mut sends)
            });
            outcome.unwrap();
        });
    });
}

#[test]
fn sends_from_a_handler_wait_for_a_slow_receiver() {
    for net in Net::ALL {
        Job::new(2, net).run(|world| {
            world.barrier().unwrap();
            assert_bounded(|| {
                if world.rank() == 0 {
                    let (_handler, run) =
                        in_handler(world, |team| flood(|it| team.send_active(&[], it, 1, 0)));
                    assert_eq!(run(), (MESSAGES, None));
                } else {
                    pause(500);
                    handle_flood(world, MESSAGES);
                }
            });
            world.barrier().unwrap();
        });
    }
}

#[test]
fn sends_from_a_handler_that_nobody_receives_fail_and_name_the_limit() {
    let cases = [(Net::Shm, 0), (Net::Shm, 1), (Net::Tcp, 1), (Net::Mixed, 1)];
    let body = |&(_, to): &(Net, usize), rank| {
        let world = allhands::Context::from_env().unwrap().world();
        if rank == 0 {
            let (_handler, run) =
                in_handler(&world, move |team| flood(|it| team.send_active(&[], it, to, 0)));
            publish("sent", assert_stopped_by_the_window(run()).to_le_bytes());
        }
        if rank == to {
            handle_flood(&world, usize::from_le_bytes(lookup("sent").try_into().unwrap()));
        }
        world.barrier().unwrap();
    };
    Job::side_by_side(&cases, cases.len(), |&(net, _)| Job::new(2, net), body, |_, _| ());
}

/// Runs `work` with 100 MiB of address space left.
fn short_of_memory<T>(work: impl FnOnce() -> T) -> T {
    let (before, used) = (getrlimit(Resource::As), kibibytes("/proc/self/status", "VmSize:") * 1024);
    setrlimit(Resource::As, Rlimit { current: Some((used + 100 * MIB) as u64), ..before }).unwrap();
    let outcome = work();
    setrlimit(Resource::As, before).unwrap();
    outcome
}

/// Whether a call has succeeded. If not, its error must name what ran out.
#[track_caller]
fn succeeded<T>(outcome: Result<T>) -> bool {
    let names_the_cause = |text: String| text.contains("memory") || text.contains("ALLHANDS_WINDOW");
    outcome.inspect_err(|error| assert!(names_the_cause(error.to_string()), "{error}")).is_ok()
}

/// Zeroes, which take no memory until they are written, and a last byte of 7.
fn marked(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes[len - 1] = 7;
    bytes
}

#[test]
fn a_send_to_oneself_that_memory_cannot_hold_succeeds_or_fails() {
    for window in ["4m", "1g"] {
        Job::new(1, Net::Shm).env("ALLHANDS_WINDOW", window).run(|world| {
            let message = marked(128 * MIB);
            if succeeded(short_of_memory(|| world.send(&message, 0, 0))) {
                assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == message);
            }
            assert_eq!(world.try_probe(0, 0), Ok(None));
        });
    }
}

/// Has rank 0 `send` an active message with id 0, and asserts that rank 1 gets it if that succeeds.
fn assert_arrives_or_fails(header: usize, send: impl Fn(&Team, Vec<u8>, Vec<u8>) -> Result<()>) {
    for job in each_net(2) {
        job.run(|world| {
            let (handled, messages) = mpsc::channel();
            let note = move |it: allhands::ActiveMessage| {
                handled.send((it.header.len(), it.payload.len(), it.payload.last().copied())).unwrap();
            };
            let _handler = world.on_message(0, note).unwrap();
            world.barrier().unwrap();
            let mut sent =
                [u8::from(world.rank() == 0 && succeeded(send(world, vec![1; header], marked(128 * MIB))))];
            world.bcast(&mut sent, 0).unwrap();
            if (world.rank(), sent) == (1, [1]) {
                assert_eq!(messages.recv(), Ok((header, 128 * MIB, Some(7))));
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_long_header_on_a_message_that_memory_cannot_hold_succeeds_or_fails() {
    assert_arrives_or_fails(5000, |team, header, payload| {
        short_of_memory(|| team.send_active(&header, &payload, 1, 0))
    });
}

#[test]
fn a_send_from_a_handler_that_memory_cannot_hold_succeeds_or_fails() {
    assert_arrives_or_fails(8, |team, header, payload| {
        let (_handler, run) =
            in_handler(team, move |team| short_of_memory(|| team.send_active(&header, &payload, 1, 0)));
        run()
    });
}

#[test]
fn a_dropped_receive_that_memory_cannot_hold_keeps_its_message_or_says_so() {
    for job in each_net(2) {
        job.run(|world| {
            const LEN: usize = 256 * MIB;
            let team = world.duplicate().unwrap();
            if world.rank() == 0 {
                team.send(&marked(LEN), 1, 0).unwrap();
                return (0..2).for_each(|_| world.barrier().unwrap());
            }
            let (request, mut next) =
                (team.start(RecvFrom::new(vec![0u8; LEN], 0, 0)).unwrap(), vec![0u8; LEN]);
            world.barrier().unwrap();
            let outcome = short_of_memory(|| {
                drop(request);
                team.recv(&mut next, 0, 0)
            });
            assert!(!succeeded(outcome) || next[LEN - 1] == 7);
            world.barrier().unwrap();
        });
    }
}

/// Has rank 0 `send` a message to each of many teams that rank 1 has dropped. `closed` checks how rank 1 closes.
fn assert_credit_comes_back(send: fn(&Team, &mut [u8]) -> Result<()>, closed: fn(Result<()>)) {
    // In both cases, the messages to all but the latest 4,096 teams add up to more than a window.
    let cases = Net::ALL.map(|net| [(net, 5_000, 8 << 10), (net, 50_000, 8)]).concat();
    let body = |&(_, count, len): &(Net, usize, usize), rank| {
        let world = allhands::Context::from_env().unwrap().world();
        let teams: Vec<_> = (0..count).map(|_| world.duplicate().unwrap()).collect();
        if rank == 1 {
            drop(teams);
            world.barrier().unwrap();
            // A send that had no credit would wait for this receive.
            lookup("sent");
            assert_eq!(world.recv_vec::<u8>(0, 0).unwrap().0, [7]);
            return closed(world.context().close());
        }
        world.barrier().unwrap();
        for team in &teams {
            let outcome = send(team, &mut vec![0; len]);
            assert!(matches!(outcome, Ok(()) | Err(Error::PeerFailed { rank: 1, .. })), "{outcome:?}");
        }
        pause(200);
        world.send(&[7u8], 1, 0).unwrap();
        stamp("sent");
        world.context().close().unwrap();
    };
    Job::side_by_side(&cases, 3, |&(net, ..)| Job::new(2, net), body, |_, _| ());
}

#[test]
fn credit_comes_back_from_messages_to_dropped_teams() {
    assert_credit_comes_back(|team, data| team.send(data, 1, 0), Result::unwrap);
}

#[test]
fn credit_comes_back_from_collectives_on_dropped_teams() {
    assert_credit_comes_back(|team, data| team.bcast(data, 0), |closed| assert_fails!(closed, Mismatch));
}
