//! Memory, descriptors, call numbers and processor time stay within bounds.

use allhands::{Allreduce, Context, Sum};

use super::*;
use crate::common::{count, descriptors, kibibytes, processor_time, segments, settle};

/// Asserts that this process holds about as much after `work` as before.
#[track_caller]
fn assert_flat(work: impl FnOnce()) {
    let measure = || {
        // What the allocator merely keeps of freed memory varies by megabytes.
        // SAFETY: it takes no pointers.
        unsafe { libc::malloc_trim(0) };
        (kibibytes("/proc/self/status", "VmRSS:"), descriptors(), segments())
    };
    let before = measure();
    work();
    let after =
        settle(measure, |after| after.0 < before.0 + 2048 && after.1 <= before.1 && after.2 <= before.2);
    assert!(after.is_ok(), "KiB, descriptors and segments went from {before:?} to {after:?}");
}

#[test]
fn a_hundred_thousand_teams_leave_nothing_behind() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let cycle = |index: usize| {
                let team = match index % 100 {
                    0 => world.shrink(),
                    1..10 => world.split(0, 0),
                    _ => world.duplicate(),
                };
                let mut ranks = [1];
                team.unwrap().allreduce(&mut ranks, Sum).unwrap();
                assert_eq!(ranks, [2]);
            };
            (0..10_000).for_each(cycle);
            assert_flat(|| (0..90_000).for_each(cycle));
            meet(world, "measured");
        });
    }
}

#[test]
fn teams_made_over_their_own_channels_leave_nothing_behind() {
    Job::new(1, Net::Shm).run(|world| {
        let (context, channel) = (world.context(), &mut allhands::Threads::group(1)[0]);
        let mut cycle = |_| assert_eq!(context.team_from_oob(channel).unwrap().size(), 1);
        (0..10_000).for_each(&mut cycle);
        assert_flat(|| (0..200_000).for_each(cycle));
    });
}

#[test]
fn a_hundred_contexts_leave_nothing_behind() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run_bare(|_| {
            let cycle = |_| Context::from_env().unwrap().world().allreduce(&mut [1; 100_000], Sum).unwrap();
            (0..20).for_each(cycle);
            assert_flat(|| (0..80).for_each(cycle));
        });
    }
}

#[test]
fn ranks_that_hold_different_teams_can_always_make_one_more() {
    Job::new(2, Net::Shm).run(|world| {
        let mut held: Vec<Team> = (0..5000).map(|_| world.duplicate().unwrap()).collect();
        let mut index = world.rank();
        held.retain(|_| {
            index += 1;
            index % 2 == 0
        });
        held.extend((0..100 * world.rank()).map(|_| world.subset(&[1]).unwrap()));
        assert_works(&world.split(0, 0).unwrap(), &[0, 1]);
    });
}

#[test]
fn a_sender_that_runs_ahead_is_held_back() {
    const WINDOW: u64 = 4 << 20;
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            world.barrier().unwrap();
            pause(500 * world.rank() as u64);
            for index in 0..4096u32 {
                let mut data = [index * (1 - world.rank() as u32); 8 << 10];
                world.bcast(&mut data, 0).unwrap();
                assert!(data == [index; 8 << 10]);
            }
            let held = count(world, "most_early_bytes");
            assert!(world.rank() == 0 || (1..=WINDOW + (32 << 10)).contains(&held), "{held} bytes were held");
        });
    }
}

#[test]
fn call_numbers_wrap_while_a_call_is_pending() {
    for net in [Net::Shm, Net::Tcp] {
        for limit in [u32::MAX, u32::MAX / 2] {
            Job::new(2, net).env("ALLHANDS_FIRST_SEQUENCE", limit - 50).run(|world| {
                let pending = world.start(Allreduce::new(vec![3u32; 8 << 20], Sum)).unwrap();
                for value in 0..300 {
                    // Long enough for the other rank to ask how far this one is.
                    pause(if (world.rank(), value) == (1, 50) { 300 } else { 0 });
                    let mut sum = [value];
                    world.allreduce(&mut sum, Sum).unwrap();
                    assert_eq!(sum, [2 * value]);
                }
                assert!(pending.wait().unwrap() == vec![6; 8 << 20]);
            });
        }
    }
}

fn time_used(work: impl FnOnce()) -> Duration {
    let before = processor_time();
    work();
    processor_time() - before
}

/// Rank 0 comes late to `call`, in which the others must use under a twentieth of a core.
fn assert_idle(world: &Team, milliseconds: u64, call: impl FnOnce()) {
    if world.rank() == 0 {
        pause(milliseconds);
    }
    let used = time_used(call);
    assert!(used < Duration::from_millis(milliseconds) / 20, "it used {used:?} in {milliseconds} ms");
}

#[test]
fn oversubscribed_ranks_lose_no_time_slices_and_blocked_ones_are_idle() {
    for (net, late) in [(Net::Shm, 2000), (Net::Mixed, 5000)] {
        Job::new(8, net).run(|world| {
            // A rank that spun away its slice at each step would use a millisecond or more for each.
            let used = time_used(|| (0..1000).for_each(|_| world.barrier().unwrap()));
            assert!(used < Duration::from_secs(1), "1000 barriers used {used:?}");
            assert_idle(world, late, || world.barrier().unwrap());
        });
    }
}

#[test]
fn ranks_that_wait_to_agree_or_to_close_are_idle() {
    Job::new(3, Net::Mixed).run(|world| {
        world.barrier().unwrap();
        // A wake-up that is left over from something else.
        thread::current().unpark();
        assert_idle(world, 1500, || assert!(world.agree(true).unwrap()));
        assert_idle(world, 2000, || world.context().close().unwrap());
    });
}
