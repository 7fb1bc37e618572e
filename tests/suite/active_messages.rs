//! Active messages and their handlers.

use std::sync::{Arc, Mutex, mpsc};

use allhands::{SendActive, wait_all};

use crate::assert_fails;
use crate::common::{Job, Net, count, lookup, publish, wait_until};
use crate::messages::{LONG, SIZES, each_way, pattern};

#[test]
fn headers_and_payloads_of_any_size_reach_their_handler_in_order() {
    for job in each_way(2) {
        job.run(|world| {
            let headers = [0, 13, 4096, 100_000];
            let cases: Vec<_> =
                headers.iter().flat_map(|&header| SIZES.map(|payload| (header, payload))).collect();
            let (handled, messages) = mpsc::channel();
            let _other_id = world.on_message(8, |_| panic!("this id gets no message")).unwrap();
            let _handler = world.on_message(7, move |it| {
                let intact =
                    it.header == pattern(it.header.len(), 1) && it.payload == pattern(it.payload.len(), 2);
                handled.send((it.source, (it.header.len(), it.payload.len()), intact)).unwrap();
            });
            assert_fails!(world.on_message(7, |_| ()), InvalidArgument, "id 7");
            for to in [1 - world.rank(), world.rank()] {
                let send = |&(header, payload)| {
                    world.start(SendActive::new(pattern(header, 1), pattern(payload, 2), to, 7))
                };
                wait_all(&mut cases.iter().map(|case| send(case).unwrap()).collect::<Vec<_>>()).unwrap();
                cases.iter().for_each(|&case| assert_eq!(messages.recv().unwrap(), (to, case, true)));
                world.barrier().unwrap();
            }
        });
    }
}

#[test]
fn handlers_call_the_library_while_the_application_is_away() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let (other, team, (answered, answers)) = (1 - world.rank(), world.clone(), mpsc::channel());
            let region = world.register(vec![0u8; 1]).unwrap();
            let key = region.key();
            // Both ranks answer at once, with a long message and after a blocking call.
            let _question = world.on_message(0, move |it| {
                team.unpack(it.header).unwrap().put(0, &[9u8]).unwrap();
                team.send_active(&[], &pattern(LONG, 3), it.source, 1).unwrap();
            });
            let _answer =
                world.on_message(1, move |it| answered.send(it.payload == pattern(LONG, 3)).unwrap());
            world.send_active::<u8>(&key, &[], other, 0).unwrap();
            assert!(answers.recv().unwrap());
            publish(&format!("answered-{other}"), "");
            lookup(&format!("answered-{}", world.rank()));
            assert_eq!(region.into_vec().unwrap(), [9]);
        });
    }
}

#[test]
fn messages_wait_in_bounded_memory_for_a_handler_that_may_remove_itself() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).env("ALLHANDS_WINDOW", "64k").run(|world| {
            const MESSAGES: usize = 2000;
            if world.rank() == 0 {
                (0..MESSAGES)
                    .for_each(|number| world.send_active(&[], &pattern(1000, number), 1, 0).unwrap());
                return world.barrier().unwrap();
            }
            wait_until(|| count(world, "most_early_bytes") >= 40_000);
            let (handled, payloads) = mpsc::channel();
            let (first, own) = (handled.clone(), Arc::new(Mutex::new(None)));
            let (mut slot, itself) = (own.lock().unwrap(), Arc::clone(&own));
            *slot = Some(world.on_message(0, move |it| {
                itself.lock().unwrap().take();
                first.send(it.payload.to_vec()).unwrap();
            }));
            drop(slot);
            assert!(payloads.recv().unwrap() == pattern(1000, 0));

            let _second = world.on_message(0, move |it| handled.send(it.payload.to_vec()).unwrap()).unwrap();
            for number in 1..MESSAGES {
                let payload = std::iter::repeat_with(|| world.progress().unwrap())
                    .find_map(|_| payloads.try_recv().ok());
                assert!(payload.unwrap() == pattern(1000, number), "{number}");
            }
            assert!(count(world, "most_early_bytes") < 100_000);
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_handler_that_panics_revokes_its_team_alone() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let team = world.duplicate().unwrap();
            let _handler = team.on_message(0, |_| panic!("on purpose")).unwrap();
            world.barrier().unwrap();
            if world.rank() == 0 {
                team.send_active(&[], &[1], 1, 0).unwrap();
            }
            let failure = std::iter::repeat_with(|| team.progress()).find(Result::is_err).unwrap();
            assert_fails!(failure, PeerFailed, "a handler on rank 1 panicked");
            world.barrier().unwrap();
        });
    }
}
