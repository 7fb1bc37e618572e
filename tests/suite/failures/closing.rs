//! Closing: in good order, after a failure, and when a rank dies at it.

use std::io;
use std::time::Instant;

use allhands::{Context, Oob};

use super::*;
use crate::assert_fails;
use crate::common::wanted;

/// A channel that never reports a failure, as an MPI library's would not.
struct HidesFailures(Box<dyn Oob>);

impl Oob for HidesFailures {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        self.0.start(data).or(Ok(()))
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.0.poll().or(Ok(None))
    }
}

fn context_that_hides_failures() -> Context {
    let channel = allhands_core::oob::from_env(Duration::from_secs(60)).unwrap();
    Context::builder().oob(HidesFailures(channel)).build().unwrap()
}

#[test]
fn a_barrier_and_then_a_close_always_ends_well() {
    for run in (wanted("SOAK_SEED", 0)..).take(wanted("SOAK_RUNS", 12) as usize) {
        let outcome = Job::new(4, Net::ALL[run as usize % 3]).run(|world| {
            let mut random = fastrand::Rng::with_seed(run * 4 + world.rank() as u64);
            if run % 4 != 3 {
                pause(random.u64(..=50));
                world.barrier().unwrap();
            }
            pause(random.u64(..=50));
        });
        outcome.inspect(|outcome| assert_eq!(warnings(&outcome.outputs), [""; 0]));
    }
}

#[test]
fn survivors_close_without_a_rank_that_dies_before_or_while_closing() {
    for net in Net::ALL {
        for state in [&[][..], &["FIN sent"], &["barrier passed"]] {
            Job::new(5, net).dies(3).run_bare(|rank| {
                let context = context_that_hides_failures();
                meet(&context.world(), "start");
                match (rank, state) {
                    (3, []) => die(),
                    (3, _) => strike_at(state, 1, || die()),
                    _ => {}
                }
                context.close().unwrap();
                assert_soon_after("death", 2 * PROMPTLY);
            });
        }
    }
}

#[test]
fn after_a_deadline_closing_does_not_wait_for_a_stopped_rank() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run_bare(|rank| {
            let context = context_that_hides_failures();
            let team = context.world().duplicate().unwrap();
            team.barrier().unwrap();
            meet(&team, "connected");
            if rank == 1 {
                stop();
                return context.close().unwrap();
            }
            stopped();
            team.set_timeout(Some(Duration::from_millis(100)));
            assert_fails!(team.barrier(), Timeout);
            let start = Instant::now();
            context.close().unwrap();
            assert!(start.elapsed() < 5 * PROMPTLY, "{:?}", start.elapsed());
            wake();
        });
    }
}

#[test]
fn what_a_root_sent_before_it_closed_arrives_whole_or_not_at_all() {
    let cases = [Net::Shm, Net::Tcp]
        .map(|net| [(net, 8, false), (net, 8, true), (net, 3 << 20, true), (net, 64 << 20, true)]);
    let body = |&(_, length, forced): &(Net, usize, bool), rank: usize| {
        let builder = if forced { Context::builder().without_oob() } else { Context::builder() };
        let context = builder.build().unwrap();
        publish(&format!("address-{rank}"), context.address());
        let team = context.team_from_addresses(&[lookup("address-0"), lookup("address-1")]).unwrap();
        pause([0, if length == 8 { 1000 } else { 200 }][rank]);
        let mut data = vec![1 - rank as u8; length];
        match team.bcast(&mut data, 0) {
            Ok(()) => assert!(data == vec![1; length]),
            Err(error) => {
                assert!(forced && matches!(error, Error::PeerFailed { rank: 0, .. }), "{error}")
            }
        }
        context.close().unwrap();
    };
    Job::side_by_side(&cases.concat(), 4, |&(net, ..)| Job::new(2, net), body, |_, _| ());
}
