//! A rank that leaves says so at once, whatever it has in flight, and no wait hides its own error.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::exit;

use allhands::{Allreduce, Context, Get, Put, RecvFrom, SendActive, SendTo, Sum, Window, WindowAlltoall};

use super::*;
use crate::assert_fails;
use crate::common::Outcome;

/// More than a window, so a send of this length ends only once it is received.
const LONG: usize = 8 << 20;
/// How long a scope whose body has failed waits for its operations.
const SCOPE_GRACE: Duration = Duration::from_millis(500);
/// A line that is logged after a second would be logged again within this time, if it were repeated.
const REPEAT_WITHIN_MS: u64 = 1200;
/// Part of the error of [`refused_send`].
const OWN_ERROR: &str = "there is no rank 99";

/// Defines an enum, and `ALL`, which lists its variants.
macro_rules! listed_enum {
    ($(#[$doc:meta])* $name:ident: $($variant:ident),+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        enum $name { $($variant),+ }

        impl $name {
            const ALL: &[Self] = &[$(Self::$variant),+];
        }
    };
}

listed_enum! {
    /// How a rank leaves.
    Way: Close, Drop, QuestionMark, Panic, Exit
}

listed_enum! {
    /// What the leaving rank has in flight.
    Pending: Nothing, Collective, CollectiveOnAnotherTeam, ShortSend, LongSend, Receive, LongActiveMessage,
        PutAndGet, OneSidedAlltoall, Agreement, ScopedBorrow
}

listed_enum! {
    /// Where the other rank waits for it.
    Blocked: Collective, Receive, Agreement
}

#[derive(Clone, Copy, Debug)]
struct Case(Way, Pending, Blocked, Net);

impl Case {
    fn all() -> Vec<Self> {
        let mut cases = Vec::new();
        for &way in Way::ALL {
            for &pending in Pending::ALL {
                for &blocked in Blocked::ALL {
                    // Two ranks talk over TCP under both of these nets, so they take turns.
                    let remote = [Net::Tcp, Net::Mixed][cases.len() / 2 % 2];
                    cases.extend([Net::Shm, remote].map(|net| Self(way, pending, blocked, net)));
                }
            }
        }
        // A scope borrows its team, so no program can drop the context inside one.
        cases.retain(|case| (case.0, case.1) != (Way::Drop, Pending::ScopedBorrow));
        cases
    }

    fn fails_in_a_scope(self) -> bool {
        (self.0, self.1) == (Way::QuestionMark, Pending::ScopedBorrow)
    }

    fn promised_time(self) -> Duration {
        if self.fails_in_a_scope() { PROMPTLY + SCOPE_GRACE } else { PROMPTLY }
    }
}

/// What both ranks set up. The other rank waits on `team`.
struct Setup {
    team: Team,
    another: Team,
    window: Window<u8>,
}

impl Setup {
    fn new() -> Result<Self> {
        let team = Context::from_env()?.world();
        let another = team.duplicate()?;
        Ok(Self { window: another.window(2 << 20)?, team, another })
    }

    fn start(&self, pending: Pending) -> Result<Box<dyn Any>> {
        let Self { team, another, window } = self;
        let data = |len| vec![0u8; len];
        Ok(match pending {
            Pending::Nothing | Pending::ScopedBorrow => Box::new(()),
            Pending::Collective => Box::new(team.start(Allreduce::new(data(1 << 20), Sum))?),
            Pending::CollectiveOnAnotherTeam => Box::new(another.start(Allreduce::new(data(1 << 20), Sum))?),
            Pending::ShortSend => Box::new(team.start(SendTo::new(data(8), 1, 1))?),
            Pending::LongSend => Box::new(team.start(SendTo::new(data(LONG), 1, 1))?),
            Pending::Receive => Box::new(team.start(RecvFrom::new(data(8), 1, 1))?),
            Pending::LongActiveMessage => Box::new(team.start(SendActive::new(data(8), data(LONG), 1, 1))?),
            Pending::PutAndGet => {
                let remote = team.unpack::<u8>(&lookup("key"))?;
                let put = team.start(Put::new(data(1 << 20), &remote, 0))?;
                Box::new((put, team.start(Get::new(data(1 << 20), &remote, 0))?))
            }
            Pending::OneSidedAlltoall => Box::new(another.start(WindowAlltoall::new(data(2 << 20), window))?),
            Pending::Agreement => {
                drop(another.agree_async(true));
                Box::new(())
            }
        })
    }
}

fn refused_send(team: &Team) -> Result<()> {
    team.send(&[0u8], 99, 0)
}

/// Ends the process as the runtime does after a `main` like this, which must have returned within `limit`.
fn run_as_main(limit: Duration, main: impl FnOnce() -> Result<()>) {
    let status = match catch_unwind(AssertUnwindSafe(main)) {
        Ok(Ok(())) => return,
        Ok(Err(error)) => {
            eprintln!("Error: {error:?}");
            1
        }
        Err(_) => 2,
    };
    assert_soon_after("leaving", limit);
    exit(status)
}

/// Waits, outside the library, until the process that published "pid" has ended.
fn outlive_the_leaver() {
    let stat = format!("/proc/{}/stat", String::from_utf8(lookup("pid")).unwrap());
    wait_until(|| !fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")));
}

fn leave(Case(way, pending, ..): Case) -> Result<()> {
    publish("pid", std::process::id().to_string());
    let setup = Setup::new()?;
    lookup("blocked");
    pause(20);
    let _in_flight = setup.start(pending)?;
    let go = || {
        stamp("leaving");
        match way {
            Way::Close => setup.team.context().close(),
            Way::Drop => Ok(()),
            Way::QuestionMark => refused_send(&setup.team),
            Way::Panic => panic!("on purpose"),
            Way::Exit => exit(3),
        }
    };
    if pending != Pending::ScopedBorrow {
        return go();
    }
    let borrowed = vec![0u8; LONG];
    let outcome = setup.team.scope(|s| s.start(SendTo::new(&borrowed, 1, 1)).and_then(|_| go()));
    if way != Way::Close {
        return outcome;
    }
    assert_fails!(outcome, PeerFailed, "send(to rank 1");
    Ok(())
}

fn stay(case @ Case(way, pending, blocked, _): Case) {
    let setup = Setup::new().unwrap();
    let team = &setup.team;
    let region = team.register(vec![0u8; 1 << 20]).unwrap();
    publish("key", region.key());
    // The ranks keep one order of collectives on the team, so this rank waits in the call after that one.
    let _matching = (pending == Pending::Collective && blocked != Blocked::Receive)
        .then(|| setup.start(pending).unwrap());
    stamp("blocked");
    let outcome = match blocked {
        Blocked::Collective => team.barrier(),
        Blocked::Receive => team.recv(&mut [0u8], 0, 2).map(drop),
        Blocked::Agreement => team.agree(true).map(|flag| assert!(flag)),
    };
    assert_soon_after("leaving", case.promised_time());
    match blocked {
        Blocked::Agreement => outcome.unwrap(),
        _ if case.fails_in_a_scope() => assert_fails!(outcome, Revoked, "rank 0", OWN_ERROR),
        _ => assert!(matches!(outcome, Err(Error::PeerFailed { rank: 0, .. })), "{outcome:?}"),
    }
    if !matches!(way, Way::Close | Way::Drop) {
        outlive_the_leaver();
    }
    team.context().close().unwrap();
}

#[test]
fn every_way_to_leave_is_noticed_whatever_is_in_flight() {
    let job = |&Case(way, .., net): &Case| {
        let job = brief(Job::new(2, net));
        if matches!(way, Way::Close | Way::Drop) { job } else { job.dies(0) }
    };
    let body = |&case: &Case, rank| match rank {
        0 => run_as_main(case.promised_time(), || leave(case)),
        _ => stay(case),
    };
    let check = |case: &Case, Outcome { statuses, outputs }| {
        let (status, shown) = match case.0 {
            Way::Close | Way::Drop => (0, ""),
            Way::QuestionMark => (1, OWN_ERROR),
            Way::Panic => (2, "on purpose"),
            Way::Exit => (3, ""),
        };
        assert!(statuses[0].code() == Some(status) && outputs[0].contains(shown), "{case:?}: {}", outputs[0]);
    };
    Job::side_by_side(&Case::all(), 12, job, body, check);
}

#[test]
fn ranks_that_each_leave_a_collective_on_a_different_team_both_close() {
    for job in each_net(2) {
        job.run(|world| {
            let teams = [(); 2].map(|()| world.duplicate().unwrap());
            drop(teams[world.rank()].start(Allreduce::new(vec![1u32; 4], Sum)).unwrap());
            meet(world, "started");
            let other = 1 - world.rank();
            stamp(&format!("closing-{}", world.rank()));
            let outcome = world.context().close();
            assert_soon_after(&format!("closing-{other}"), PROMPTLY);
            publish(&format!("failed-{}", world.rank()), [u8::from(outcome.is_err())]);
            match outcome {
                // Its collective may have failed before it closed, but only if the other rank closed first.
                Ok(()) => assert_eq!(lookup(&format!("failed-{other}")), [1]),
                failed => {
                    assert_fails!(failed, PeerFailed, "allreduce(4 x u32", format!("rank {other} closed"))
                }
            }
        });
    }
}

#[test]
fn an_error_from_main_is_shown_while_the_others_compute() {
    for job in each_net(2) {
        let outcome = job.dies(1).run_bare(|rank| {
            run_as_main(PROMPTLY, || {
                let world = Context::from_env()?.world();
                world.barrier()?;
                meet(&world, "connected");
                if rank == 1 {
                    publish("pid", std::process::id().to_string());
                    stamp("leaving");
                    return refused_send(&world);
                }
                outlive_the_leaver();
                assert_soon_after("leaving", PROMPTLY);
                assert!(matches!(world.barrier(), Err(Error::PeerFailed { rank: 1, .. })));
                Ok(())
            });
        });
        outcome.inspect(|it| assert!(it.outputs[1].contains(OWN_ERROR), "{}", it.outputs[1]));
    }
}

#[test]
fn a_close_that_waits_logs_for_whom_and_still_delivers() {
    let cases: Vec<_> = Net::ALL
        .into_iter()
        .flat_map(|net| [Way::Close, Way::Drop].map(|way| [(net, way, 8), (net, way, LONG)]))
        .flatten()
        .collect();
    let job = |&(net, ..): &(Net, Way, usize)| brief(Job::new(2, net)).env("ALLHANDS_LONG_WAIT", "1s");
    // A close first waits for the rank's operations.
    let line_about =
        |len| [if len == LONG { "send(to rank 1" } else { "closing" }, "has waited", "for rank 1"];
    let body = |&(_, way, len): &(Net, Way, usize), rank| {
        let world = Context::from_env().unwrap().world();
        world.barrier().unwrap();
        if rank == 1 {
            await_line(0, &line_about(len));
            pause(REPEAT_WITHIN_MS);
            return assert!(world.recv_vec::<u8>(0, 0).unwrap().0 == vec![7; len]);
        }
        drop(world.start(SendTo::new(vec![7u8; len], 1, 0)).unwrap());
        stamp("leaving");
        if way == Way::Close {
            return world.context().close().unwrap();
        }
        drop(world);
        assert_soon_after("leaving", PROMPTLY);
    };
    Job::side_by_side(&cases, cases.len(), job, body, |case, outcome| {
        let lines = warnings(&outcome.outputs[..1]);
        let is_right = |line: &&&str| line_about(case.2).iter().all(|it| line.contains(it));
        assert_eq!(lines.iter().filter(is_right).count(), 1, "{case:?}: {lines:?}");
    });
}

#[test]
fn a_drop_with_a_channel_of_the_application_waits_and_soon_logs_for_whom() {
    let body = |_: &Net, rank| {
        // In a box, the library cannot tell that the channel is one of its own.
        let channel = allhands_core::oob::from_env(Duration::from_secs(60)).unwrap();
        let world = Context::builder().oob(channel).build().unwrap().world();
        world.barrier().unwrap();
        meet(&world, "connected");
        if rank == 1 {
            await_line(0, &["closing", "for rank 1"]);
            pause(REPEAT_WITHIN_MS);
        }
        stamp(&format!("dropping-{rank}"));
        drop(world);
        assert!(fs::exists(crate::common::shared_file("dropping-1")).unwrap());
    };
    Job::side_by_side(
        &Net::ALL,
        3,
        |&net| brief(Job::new(2, net)),
        body,
        |net, outcome| {
            let lines = warnings(&outcome.outputs);
            let is_right = |line: &str| line.contains("closing") && line.contains("for rank 1");
            assert!(matches!(lines[..], [line] if is_right(line)), "{net:?}: {lines:?}");
        },
    );
}

#[test]
fn a_scope_that_fails_withdraws_its_receives_and_spares_the_team() {
    for job in each_net(2) {
        job.run(|world| {
            if world.rank() == 1 {
                lookup("returned");
                return world.send(&[7u8], 0, 0).unwrap();
            }
            let mut buffers = [[0u8]; 2];
            let outcome = world.scope(|s| {
                let [dropped, forgotten] = &mut buffers;
                drop(s.start(RecvFrom::new(dropped, 1, 0))?);
                mem::forget(s.start(RecvFrom::new(forgotten, allhands::ANY_RANK, 0))?);
                stamp("failing");
                refused_send(world)
            });
            assert_soon_after("failing", SCOPE_GRACE);
            assert_fails!(outcome, InvalidArgument, OWN_ERROR);
            stamp("returned");
            assert_eq!((world.recv_vec::<u8>(1, 0).unwrap().0, buffers), (vec![7], [[0]; 2]));
        });
    }
}

#[test]
fn a_scope_that_fails_lets_operations_end_or_else_revokes_the_team() {
    for job in each_net(2) {
        job.run(|world| {
            let (team, mut sum) = (world.duplicate().unwrap(), [1]);
            // The first allreduce has only `SCOPE_GRACE`, so no time may go into connecting.
            world.barrier().unwrap();
            meet(world, "connected");
            if world.rank() == 1 {
                team.allreduce(&mut sum, Sum).unwrap();
                lookup("returned");
                return assert_fails!(team.barrier(), Revoked, "rank 0", OWN_ERROR);
            }
            team.scope(|s| s.start(Allreduce::new(&mut sum, Sum)).and_then(|_| refused_send(&team)))
                .unwrap_err();
            assert_eq!((sum, team.progress()), ([2], Ok(0)));

            stamp("failing");
            let outcome =
                team.scope(|s| s.start(Allreduce::new(&mut sum, Sum)).and_then(|_| refused_send(&team)));
            assert_soon_after("failing", PROMPTLY);
            assert_fails!(outcome, InvalidArgument, OWN_ERROR);
            stamp("returned");
        });
    }
}
