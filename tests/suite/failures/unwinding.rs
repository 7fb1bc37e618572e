//! Once a call has ended, in whatever way, no other code sees its buffers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::AtomicBool;

use allhands::{Custom, Reduce};

use super::*;
use crate::assert_fails;

const LONG: usize = 16 << 20;

/// Panics inside the engine, once, when this thread reaches one of these states.
fn panic_at(states: &'static [&str]) {
    let (caller, armed) = (thread::current().id(), AtomicBool::new(true));
    let reach = move |state| {
        if states.contains(&state) && thread::current().id() == caller && armed.swap(false, Relaxed) {
            panic!("on purpose");
        }
        // The progress thread gets the engine as the panic has left it.
        if state == "unlocked by a panic" {
            pause(300);
        }
    };
    on_fail_points(reach);
}

/// Has `call` move a buffer from rank 0 to rank 1, while the engine panics under one of the two.
fn assert_unwinds_cleanly(call: fn(&Team, &mut [u8]) -> Result<()>) {
    for victim in [0, 1] {
        for job in each_net(2) {
            job.run(|world| {
                let (team, mut buffer) = (world.duplicate().unwrap(), vec![[7, 0][world.rank()]; LONG]);
                world.barrier().unwrap();
                if world.rank() == 1 {
                    // With data on its way, the receiver's own thread takes some before it would sleep.
                    lookup(["unwound", "sending"][victim]);
                    pause(100);
                } else if victim == 1 {
                    strike_at(SENDING, 1, || stamp("sending"));
                }
                if world.rank() == victim {
                    panic_at([SENDING, RECEIVING][victim]);
                    catch_unwind(AssertUnwindSafe(|| call(&team, &mut buffer))).unwrap_err();
                    buffer.fill(9);
                    stamp("unwound");
                    lookup("ended");
                    assert!(buffer == vec![9; LONG], "the engine wrote to the buffer after the call");
                    assert_fails!(team.progress(), PeerFailed, format!("rank {victim} panicked"));
                } else {
                    let outcome = call(&team, &mut buffer);
                    assert!(
                        outcome.is_err() || buffer == vec![7; LONG],
                        "the buffer was read after the call"
                    );
                    pause(100);
                    stamp("ended");
                    assert_fails!(team.barrier(), PeerFailed, format!("rank {victim} panicked"));
                }
                meet(world, "checked");
            });
        }
    }
}

#[test]
fn a_panic_in_the_engine_ends_a_blocking_collective_before_its_borrow() {
    assert_unwinds_cleanly(|team, buffer| team.bcast(buffer, 0));
}

#[test]
fn a_panic_in_the_engine_ends_a_blocking_message_before_its_borrow() {
    assert_unwinds_cleanly(|team, buffer| match team.rank() {
        0 => team.send(buffer, 1, 0),
        _ => team.recv(buffer, 0, 0).map(drop),
    });
}

#[test]
fn a_closure_never_sees_what_a_peer_writes_after_giving_up() {
    const LATER: u32 = u32::MAX;
    brief(Job::new(2, Net::Shm)).run(|world| {
        let team = world.tuned("reduce:@knomial").unwrap();
        let mut buffer = team.alloc::<u32>(1 << 18).unwrap();
        buffer.fill(1);
        let (first, saw_later) = (Once::new(), AtomicBool::new(false));
        let add = Custom::commutative(|a: u32, b: u32| {
            first.call_once(|| {
                stamp("reducing");
                lookup("overwritten");
            });
            saw_later.fetch_or(a == LATER || b == LATER, Relaxed);
            a.wrapping_add(b)
        });
        let outcome = team.scope(|s| {
            let request = s.start(Reduce::new(&mut buffer[..], add, 0))?;
            if team.rank() == 1 {
                lookup("reducing");
                team.revoke("enough");
            }
            request.wait().map(drop)
        });
        if team.rank() == 1 {
            buffer.fill(LATER);
            stamp("overwritten");
        } else {
            assert!(!saw_later.into_inner());
            assert!(outcome.is_err() || buffer.iter().all(|&sum| sum == 2));
        }
        world.barrier().unwrap();
    });
}
