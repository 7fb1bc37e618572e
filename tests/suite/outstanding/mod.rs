//! Cost in proportion: many outstanding operations, many teams, many peers and many plans.
//!
//! The counts are such that work which grew with their square would run into the jobs' time limit.

mod loads;

use std::time::Duration;

use allhands::{ANY_RANK, ANY_TAG, Allreduce, Alltoallv, Context, Error, RecvFrom, SendTo, Sum, Team};

use self::loads::{
    Order, await_sends, await_sums, duplicates, let_rank_1_go, start_receives, start_sends, start_sums,
};
use crate::common::{
    Job, Net, await_line, count, descriptors, in_world, kibibytes, lookup, publish, segments, settle,
    wait_until,
};
use crate::failures::strikes::{die, pause};

const MANY: u64 = 100_000;
/// Two ranks have no third way to be connected.
const PAIRS: [Net; 2] = [Net::Shm, Net::Tcp];

fn job(size: usize, net: Net) -> Job {
    Job::new(size, net).limit(Duration::from_secs(60))
}

/// Each message beyond the window needs a round trip for credit, which takes a time slice on a busy machine.
fn job_beyond_the_window(net: Net) -> Job {
    Job::new(2, net).limit(Duration::from_secs(240))
}

#[test]
fn thousands_of_collectives_wait_for_a_late_rank_and_log_one_line() {
    let body = |world: &Team| {
        if world.rank() == 1 {
            await_line(0, &[" has waited "]);
            // A second line would come within this time.
            pause(2300);
        }
        let requests = start_sums(world, 0..4000);
        await_sums(requests, 4, Order::Forward);
    };
    Job::side_by_side(
        &Net::ALL,
        3,
        |&net| job(4, net).env("ALLHANDS_LONG_WAIT", "2s"),
        |_, _| in_world(body),
        |_, outcome| {
            let lines: Vec<_> = outcome.outputs.iter().map(|it| it.matches(" has waited ").count()).collect();
            assert!(lines[0] == 1 && lines.iter().all(|&it| it <= 1), "{:?}", outcome.outputs);
            assert!(outcome.outputs[0].contains("allreduce(16 x f32, sum), call 1 on rank 0"));
        },
    );
}

#[test]
fn collectives_far_beyond_the_window_end_in_either_order() {
    for (net, order) in PAIRS.into_iter().zip([Order::Reversed, Order::Forward]) {
        job_beyond_the_window(net)
            .run(|world| loads::collectives(world, &duplicates(world, 1), MANY as usize, order));
    }
}

#[test]
fn collectives_on_thousands_of_teams_can_start_in_opposite_orders() {
    for net in Net::ALL {
        // The window is spent long before the last team's turn.
        job(3, net).env("ALLHANDS_WINDOW", "1M").run(|world| {
            loads::collectives(world, &duplicates(world, 3000), 9000, Order::Reversed);
        });
    }
}

#[test]
fn a_blocking_call_gets_past_the_long_collectives_of_many_other_teams() {
    const LENGTH: usize = 48 << 10;
    for net in Net::ALL {
        job(3, net).env("ALLHANDS_ZERO_COPY", "on").run(|world| {
            let teams = duplicates(world, 200);
            let call = |index: usize| Allreduce::new(vec![index as u32; LENGTH], Sum);
            let sums: Vec<_> = if world.rank() == 1 {
                let_rank_1_go(world);
                Order::Reversed.of((0..200).rev().map(|it| teams[it].run(call(it)).unwrap())).collect()
            } else {
                let requests: Vec<_> = (0..200).map(|it| teams[it].start(call(it)).unwrap()).collect();
                let_rank_1_go(world);
                requests.into_iter().map(|it| it.wait().unwrap()).collect()
            };
            assert!(sums.iter().zip(0u32..).all(|(sum, index)| *sum == [3 * index; LENGTH]));
        });
    }
}

#[test]
fn a_death_fails_the_operations_of_thousands_of_teams() {
    for net in Net::ALL {
        job(3, net).dies(2).run(|world| {
            let teams = duplicates(world, 3000);
            if world.rank() == 2 {
                (0..2).for_each(|rank| drop(lookup(&format!("started-{rank}"))));
                die();
            }
            let order = [Order::Forward, Order::Reversed][world.rank()];
            let receive = |team: &Team| team.start(RecvFrom::new(vec![0u8], 2, ANY_TAG)).unwrap();
            let receives: Vec<_> = teams.iter().cycle().take(30_000).map(receive).collect();
            let mut sums = start_sums(world, 0..10_000);
            sums.extend(order.of(&teams).flat_map(|team| start_sums(team, 0..2)));
            publish(&format!("started-{}", world.rank()), "");

            let errors = order.of(sums).map(|it| Error::from(it.wait().unwrap_err()));
            for error in errors.chain(order.of(receives).map(|it| it.wait().unwrap_err().into())) {
                assert!(matches!(error, Error::PeerFailed { rank: 2, .. }), "{error}");
            }
            // A rank that left would be blamed by one that has not seen the death yet.
            world.shrink().unwrap().barrier().unwrap();
        });
    }
}

#[test]
fn receives_are_matched_in_reverse() {
    for net in PAIRS {
        job(2, net).run(|world| loads::receives(world, MANY, Order::Reversed));
    }
}

#[test]
fn unexpected_messages_are_matched_in_reverse() {
    for net in PAIRS {
        job(2, net).run(|world| loads::unexpected_messages(world, MANY, Order::Reversed));
    }
}

/// Each tag has three messages and three receives, and the tags go one way on one rank and the other way on the other.
/// The receives of a tag get its messages in order, whichever wildcard they have. Those with no tag get the rest.
#[test]
fn wildcards_keep_their_order_in_long_queues() {
    const TAGS: u64 = 10_000;
    for (net, receives_first) in PAIRS.into_iter().flat_map(|net| [(net, true), (net, false)]) {
        job(2, net).run(|world| {
            let sender = usize::from(receives_first);
            let tagged =
                |order: Order| (0..3).flat_map(move |round| order.of(0..TAGS).map(move |it| (round, it)));
            let rest = || (0..TAGS).map(|it| (3, it));
            if world.rank() == 1 {
                let_rank_1_go(world);
            }
            let go = || (world.rank() == 0).then(|| let_rank_1_go(world));
            if world.rank() == sender {
                let send = |(round, tag): (u64, u64)| {
                    world.start(SendTo::new(vec![round], 1 - sender, tag)).unwrap()
                };
                let requests = tagged(Order::Forward).chain(rest()).map(send).collect();
                go();
                return await_sends(requests);
            }
            let wanted = || tagged(Order::Reversed).chain(rest());
            let receive = |(round, tag): (u64, u64)| {
                let from = if (round + tag).is_multiple_of(2) { ANY_RANK } else { Some(sender) };
                world.start(RecvFrom::new(vec![9u64], from, (round < 3).then_some(tag))).unwrap()
            };
            let requests: Vec<_> = wanted().map(receive).collect();
            go();
            for (request, wanted) in requests.into_iter().zip(wanted()) {
                let (data, status) = request.wait().unwrap();
                assert_eq!((data[0], status.tag), wanted);
            }
        });
    }
}

#[test]
fn thirty_thousand_long_messages_are_outstanding_at_once() {
    const LENGTH: usize = 40_000 / size_of::<u64>();
    for net in PAIRS {
        job(2, net).run(|world| {
            if world.rank() == 0 {
                let receive = |_| world.start(allhands::RecvVec::<u64>::new(1, 7)).unwrap();
                let requests: Vec<_> = (0..30_000).map(receive).collect();
                let_rank_1_go(world);
                for (index, request) in requests.into_iter().enumerate() {
                    let (data, _) = request.wait().unwrap();
                    assert_eq!(
                        (data.len(), data[0], data[LENGTH - 1]),
                        (LENGTH, index as u64, (index + LENGTH - 1) as u64)
                    );
                }
            } else {
                // The messages overlap, so that they take little memory.
                let data: Vec<u64> = (0..(30_000 + LENGTH) as u64).collect();
                let_rank_1_go(world);
                let sent = world.scope(|scope| {
                    let send = |part| scope.start(SendTo::new(part, 0, 7));
                    let requests =
                        data.windows(LENGTH).take(30_000).map(send).collect::<Result<Vec<_>, _>>()?;
                    requests.into_iter().try_for_each(|it| it.wait().map(drop))
                });
                sent.unwrap();
            }
        });
    }
}

#[test]
fn dropped_requests_take_no_message_and_run_on() {
    job_beyond_the_window(Net::Shm).run(|world| {
        if world.rank() == 0 {
            for order in [Order::Forward, Order::Reversed] {
                order.of(start_receives(world, 0..MANY, 1)).for_each(drop);
            }
        }
        world.barrier().unwrap();
        if world.rank() == 0 {
            Order::Reversed.of(start_sums(world, 0..MANY as usize)).for_each(drop);
            let_rank_1_go(world);
            (0..MANY).for_each(|tag| assert_eq!(world.recv_vec::<u64>(1, ANY_TAG).unwrap().0, [tag]));
        } else {
            let_rank_1_go(world);
            drop(start_sends(world, 0..MANY, 1));
            await_sums(start_sums(world, 0..MANY as usize), 2, Order::Forward);
        }
    });
}

#[test]
fn a_blocked_rank_is_idle_however_much_is_pending() {
    let body = |world: &Team| {
        let teams = duplicates(world, 1000);
        let share = loads::blocked_with_work_pending(world, &teams, MANY as usize, Duration::from_secs(2));
        assert!(share.is_none_or(|it| it < 0.05), "it used {share:?} of a core");
    };
    Job::all_at_once(&PAIRS, |&net| job_beyond_the_window(net), |_, world| body(world));
}

/// What a context holds once all its peers have gone: address space in KiB, segments and descriptors.
fn footprint(context: &Context) -> [usize; 3] {
    // The watchdog frees them.
    wait_until(|| count(&context.world(), "peers") <= 1);
    pause(100);
    [kibibytes("/proc/self/status", "VmSize:"), segments(), descriptors()]
}

/// Rank 0 keeps one context, and rank 1 makes a new one for each meeting. The world only passes their addresses on.
fn meet_one_after_another(world: &Team, peers: usize) {
    let create = || Context::builder().without_oob().build().unwrap();
    let meet = |context: &Context, number: usize| {
        let other = 1 - world.rank();
        world.send(context.address(), other, 0).unwrap();
        let mut addresses = vec![context.address().to_vec()];
        addresses.insert(other, world.recv_vec(other, 0).unwrap().0);
        let team = context.team_from_addresses(&addresses).unwrap();
        // Nobody receives this, and it must not keep its sender from being freed.
        team.send(&[number], other, 1).unwrap();
        assert_eq!(team.run(Allreduce::new(vec![number; 100], Sum)).unwrap(), [2 * number; 100]);
    };
    if world.rank() == 1 {
        for number in 0..peers {
            let context = create();
            meet(&context, number);
            context.close().unwrap();
        }
        return world.barrier().unwrap();
    }
    let context = create();
    (0..peers / 10).for_each(|number| meet(&context, number));
    let before = footprint(&context);
    (peers / 10..peers).for_each(|number| meet(&context, number));
    // A peer's segment takes 8 MiB. The allocator may add one arena of 64 MiB.
    let is_flat = |after: &[usize; 3]| {
        after[0] < before[0] + (80 << 10) && after[1] <= before[1] && after[2] <= before[2]
    };
    let after = settle(|| footprint(&context), is_flat);
    assert!(after.is_ok(), "KiB, segments and descriptors went from {before:?} to {after:?}");
    world.barrier().unwrap();
}

#[test]
fn local_peers_that_have_gone_are_freed() {
    job(2, Net::Shm).env("ALLHANDS_UCX_PATH", "none").run(|world| meet_one_after_another(world, 2100));
}

#[test]
fn network_peers_that_have_gone_are_freed() {
    job(2, Net::Tcp).run(|world| meet_one_after_another(world, 200));
}

#[test]
fn prepared_operations_keep_their_plans() {
    for operations in [5, 200] {
        job(3, Net::Mixed).run(|world| {
            let rank = world.rank();
            // In operation n, each rank sends n + r elements to rank r.
            let prepare = |n: usize| {
                let buffers = (vec![0usize; 3 * n + 3], vec![0usize; 3 * (n + rank)]);
                world.prepare(Alltoallv::new(buffers, [n, n + 1, n + 2], [n + rank; 3])).unwrap()
            };
            let before = count(world, "plans_built");
            let mut prepared: Vec<_> = (0..operations).map(prepare).collect();
            let built = count(world, "plans_built");
            assert_eq!(built - before, operations as u64);
            for cycle in 0..3 {
                for (n, operation) in prepared.iter_mut().enumerate() {
                    operation.buffers().0.fill(10 * cycle + rank);
                    operation.start().unwrap().wait().unwrap();
                    let wanted = (0..3).flat_map(|from| vec![10 * cycle + from; n + rank]);
                    assert!(operation.buffers().1.iter().copied().eq(wanted));
                }
            }
            assert_eq!(count(world, "plans_built"), built);
        });
    }
}
