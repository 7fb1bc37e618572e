//! A mistake gets an error that names the cause and the remedy, before any buffer is touched.

use std::net::TcpListener;
use std::ops::Range;
use std::time::Duration;

use allhands::*;

use crate::assert_fails;
use crate::common::{Job, Net, count};
use crate::model::{Case, Collective, Form};

/// Asserts that an operation is refused with these texts, and that its buffers stay as they were.
macro_rules! assert_refused {
    ($team:expr, $buffers:expr, |$name:ident| $operation:expr, $($text:expr),*) => {{
        let (mut buffers, before) = ($buffers, $buffers);
        let $name = buffers.as_buffers();
        assert_refusal($team.run($operation).err(), &[$(&*$text),*]);
        assert!(buffers == before);
    }};
}

#[track_caller]
#[inline(never)]
fn assert_refusal(error: Option<Error>, texts: &[&str]) {
    for text in texts.iter().chain(&["refused"]) {
        assert_fails!(error.clone().map_or(Ok(()), Err), InvalidArgument, *text);
    }
}

#[derive(PartialEq)]
struct One<T>(Vec<T>);

impl<T> One<T> {
    fn as_buffers(&mut self) -> &mut [T] {
        &mut self.0
    }
}

#[derive(PartialEq)]
struct Pair(Vec<u32>, Vec<u32>);

impl Pair {
    fn as_buffers(&mut self) -> (&[u32], &mut [u32]) {
        (&self.0, &mut self.1)
    }
}

fn pair(input: usize, output: usize) -> Pair {
    Pair(vec![1; input], vec![2; output])
}

#[test]
fn arguments_that_do_not_fit_are_refused_before_any_transfer() {
    Job::new(3, Net::Mixed).run(|world| {
        let me = world.rank();
        assert_refused!(world, One(vec![1]), |it| Bcast::new(it, 3), "bcast", "the root is 3", "0 to 2");
        assert_refused!(world, pair(1, 1), |it| Reduce::new(it, Sum, usize::MAX), "the root is 1844");
        assert_refused!(world, pair(1, 3), |it| Gather::new(it, 1 << 32), "the root is 4294967296");
        assert_fails!(world.run(Fanout::new(9)), InvalidArgument, "the root is 9");

        assert_refused!(
            world,
            pair(4, 3),
            |it| Allreduce::new(it, Sum),
            "4 elements",
            "output 3",
            "same length"
        );
        assert_refused!(world, pair(3, 4), |it| Exscan::new(it, Sum), "same length");
        assert_refused!(world, pair(3, 2), |it| Reduce::new(it, Sum, me), "same length");
        assert_refused!(world, pair(2, 5), |it| Allgather::new(it), "the output needs 6, but it has 5");
        assert_refused!(world, pair(2, 7), |it| Gather::new(it, me), "the output needs 6, but it has 7");
        assert_refused!(world, pair(5, 2), |it| Scatter::new(it, me), "the input needs 6, but it has 5");
        assert_refused!(world, pair(3, 3), |it| ReduceScatter::new(it, Sum), "the input needs 9");
        assert_refused!(world, pair(4, 4), |it| Alltoall::new(it), "3 equal blocks", "multiple");
        assert_refused!(world, pair(6, 3), |it| Alltoall::new(it), "same length");
        assert_refused!(world, One(vec![1; 4]), |it| Allgather::new(it), "3 equal blocks");
        assert_refused!(world, One(vec![1.0]), |it| Scan::new(it, Avg), "no average");
        assert_refused!(
            world,
            One(vec![[1u8; 8192]]),
            |it| Allreduce::new(it, Custom::ordered(|a: [u8; 8192], _| a)),
            "4096"
        );

        const MINUS_ONE: usize = usize::MAX;
        let negative = || [0..1, Range { start: MINUS_ONE, end: 0 }, 2..3];
        assert_refused!(world, pair(1, 3), |it| Allgatherv::new(it, [1, 1]), "2 entries", "3 ranks");
        assert_refused!(
            world,
            pair(1, 2),
            |it| Allgatherv::new(it, [1, 1, 1]),
            "receive entry 2",
            "2 elements"
        );
        assert_refused!(world, pair(2, 3), |it| Allgatherv::new(it, [1, 1, 1]), format!("entry {me}"), "own");
        assert_refused!(
            world,
            pair(1, 3),
            |it| Allgatherv::new(it, [1, MINUS_ONE, 1]),
            "entry 1",
            "overflowing"
        );
        assert_refused!(
            world,
            pair(1, 3),
            |it| Gatherv::new(it, negative(), me),
            "receive entry 1",
            "negative"
        );
        assert_refused!(world, pair(1, 3), |it| Gatherv::new(it, [0..1, 1..2, 0..1], me), "0 and 2 overlap");
        assert_refused!(
            world,
            pair(3, 1),
            |it| Scatterv::new(it, [0..1, 1..2, 1 << 62..(1 << 62) + 1], me),
            "send entry 2"
        );
        assert_refused!(world, pair(3, 2), |it| ReduceScatterv::new(it, [1, 1, 1], Sum), "the output has 2");
        assert_refused!(
            world,
            One(vec![1; 3]),
            |it| ReduceScatterv::new(it, [0..2, 1..2, 2..3], Sum),
            "overlap"
        );
        assert_refused!(world, pair(2, 3), |it| Alltoallv::new(it, [1; 3], [1; 3]), "send entry 2");
        assert_refused!(
            world,
            pair(3, 6),
            |it| Alltoallv::new(it, [1; 3], [2; 3]),
            format!("entry {me}"),
            "own"
        );
        assert_refused!(
            world,
            One(vec![1; 4]),
            |it| Alltoallv::in_place(it, [0..2, 1..3, 3..4]),
            "0 and 1 overlap"
        );

        for form in Form::ALL {
            assert_refusal(form.run(world, Bcast::new(vec![1], 3)).err(), &["bcast", "the root is 3"]);
            assert_refusal(form.run(world, Scan::new(vec![1], Avg)).err(), &["scan", "no average"]);
        }
        assert_eq!(world.start(Bcast::new(vec![1], 3)).unwrap_err().buffers, [1]);
        assert_eq!(world.prepare(Bcast::new(vec![1], 3)).unwrap_err().buffers, [1]);

        assert_eq!(
            count(world, "shm_messages") + count(world, "ucx_messages") + count(world, "tcp_messages"),
            0
        );
        assert_eq!(world.last_algorithm(), None);
        Case::new(Collective::Allreduce, 3).check(world);
    });
}

#[test]
fn a_call_refused_on_one_rank_fails_the_rank_that_waits_for_it() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(3, net).run(|world| {
            let team = world.duplicate().unwrap();
            let root = if world.rank() == 1 { 3 } else { 0 };
            let outcome = team.run(Gatherv::new((vec![1], vec![0; 3]), [1; 3], root));
            match world.rank() {
                0 => assert_fails!(outcome, Mismatch, "gatherv", "refused"),
                1 => assert_fails!(outcome, InvalidArgument, "the root is 3"),
                _ => {}
            }
            assert_fails!(team.barrier(), Mismatch);
            world.barrier().unwrap();
        });
    }
}

#[test]
fn bad_teams_and_rules_are_refused() {
    Job::new(2, Net::Shm).run(|world| {
        let (me, context) = (world.rank(), world.context());
        assert_fails!(world.subset(&[me, 2]), InvalidArgument, "no rank 2", "0 to 1");
        assert_fails!(world.subset(&[me, me]), InvalidArgument, "twice");
        assert_fails!(world.subset(&[1 - me]), InvalidArgument, "only members");
        assert_fails!(world.subset(&[]), InvalidArgument, "only members");
        assert_fails!(world.transport(2), InvalidArgument, "no rank 2");
        assert_fails!(world.tuned("allreduce:@rnig"), Settings, "`rnig`", "ring");
        assert_fails!(world.tuned("alreduce:@ring"), Settings, "`alreduce`", "allreduce");
        assert_fails!(world.tuned("allreduce:@knomial:radix=1"), Settings, "at least 2");
        assert_fails!(context.team_from_addresses(&[b"nonsense"]), InvalidArgument, "whole and unchanged");

        let outsider = Context::builder().without_oob().build().unwrap();
        let (ours, theirs) = (context.address(), outsider.address());
        assert_fails!(context.team_from_addresses(&[ours, theirs]), InvalidArgument, "rank 1", "world");
        assert_fails!(outsider.team_from_addresses(&[ours]), InvalidArgument, "own address");
        assert_fails!(outsider.team_from_addresses(&[theirs, theirs]), InvalidArgument, "twice");
        assert_fails!(outsider.team_from_addresses(&[theirs, &ours[..20]]), InvalidArgument, "rank 1");
        assert_fails!(outsider.team_from_addresses(&[theirs; 0]), InvalidArgument);
        world.barrier().unwrap();
    });
}

#[test]
fn bad_settings_are_refused() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let set = |name, value| Context::builder().set(name, value).check(true).build();
        assert_fails!(set("preconect", "4"), Settings, "did you mean ALLHANDS_PRECONNECT?");
        assert_fails!(set("window", "large"), Settings, "ALLHANDS_WINDOW", "64k");
        assert_fails!(Context::builder().tune("bcast:@bruck").build(), Settings, "`bruck`", "sag_knomial");
        assert_fails!(Context::builder().timeout(Duration::ZERO).build(), Settings, "above zero");
    });
    Job::new(1, Net::Shm).env("ALLHANDS_TIMEOUTT", "5s").run_bare(|_| {
        assert_fails!(Context::from_env(), Settings, "did you mean ALLHANDS_TIMEOUT?");
    });
    Job::new(3, Net::Shm).rank_env(1, "ALLHANDS_TUNE", "allreduce:@ring").run_bare(|_| {
        assert_fails!(Context::from_env(), Settings, "ALLHANDS_TUNE differs", "same value");
    });
}

#[test]
fn settings_in_code_win_over_variables() {
    Job::new(2, Net::Shm).env("ALLHANDS_TUNE", "allreduce:@flat").env("ALLHANDS_SHM", "on").run_bare(|_| {
        let builder = Context::builder().tune("allreduce:@ring").shared_memory(false).devices("lo");
        let builder =
            builder.timeout(Duration::MAX).peer_timeout(Duration::from_secs(60)).reproducible(false);
        let world = builder.build().unwrap().world();
        Case::new(Collective::Allreduce, 3).check(&world);
        assert_eq!(world.last_algorithm().unwrap().name(), "ring");
        Net::Tcp.assert_connects(&world);
    });
}

#[test]
fn a_remote_peer_without_ucx_or_a_device_fails_all_ranks() {
    Job::new(3, Net::Mixed).env("ALLHANDS_NETWORK", "ucx").rank_env(2, "ALLHANDS_UCX_PATH", "none").run_bare(
        |_| {
            assert_fails!(Context::from_env(), Transport, "rank 2", "UCX", "install");
        },
    );
    Job::new(3, Net::Mixed).rank_env(1, "UCX_NET_DEVICES", "nosuch0").run_bare(|_| {
        assert_fails!(Context::from_env(), Transport, "rank 1", "nosuch0", "UCX_NET_DEVICES");
    });
}

#[test]
fn a_rendezvous_that_nobody_joins_names_who_is_missing() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let limit = Duration::from_millis(200);
        let free_address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let channel = Rendezvous::new(&free_address, 0, 3).unwrap().timeout(limit);
        assert_fails!(Context::builder().oob(channel).build(), Bootstrap, "ranks 1-2", "did not join");

        let mut channels = Threads::group(2);
        let outcome = Context::builder().oob(channels.remove(0)).bootstrap_timeout(limit).build();
        assert_fails!(outcome, Bootstrap, "ALLHANDS_BOOTSTRAP_TIMEOUT");
    });
}
