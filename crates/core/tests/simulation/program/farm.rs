//! A random program on a farm. It goes on after errors, and checks that only what needs a lost rank fails.

use fastrand::Rng;

use super::super::rank::{Rank, Request};
use super::super::scenario::{Fault, Scenario, pick};
use super::super::world;
use super::{LONGEST, collectives, messages};
use crate::{Collective, Error, Result};

/// A seed's scenario, with losses of ranks in place of the faults that revoke a farm or cut it in two.
pub fn scenario(seed: u64) -> Scenario {
    let mut scenario = Scenario::new(seed);
    scenario.settings.retain(|(name, _)| *name != "TIMEOUT");
    for (_, fault) in &mut scenario.faults {
        *fault = match *fault {
            Fault::Partition => Fault::Kill,
            Fault::TimeOut => Fault::Panic,
            Fault::Revoke => Fault::Leave,
            other => other,
        };
    }
    scenario
}

/// Waits for an operation that needs this rank, or all ranks.
async fn check(needs: Option<usize>, request: Result<Request<'_>>) {
    let outcome = async { request?.wait().await }.await.map(drop);
    world::with(|world| match (outcome, needs) {
        (Ok(_), Some(_)) if !world.ledger.lost.is_empty() => world.count("messages after a loss"),
        (Ok(_), _) => {}
        (Err(Error::PeerFailed { rank, .. }), _)
            if needs.is_none_or(|it| it == rank) && world.ledger.lost.contains(&(rank as u32)) => {}
        (Err(error), _) => panic!("it needs {needs:?}, and {:?} are lost: {error}", world.ledger.lost),
    })
}

pub async fn random(rank: &Rank, scenario: &Scenario) -> Result<()> {
    let (mut rng, farm) = (Rng::with_seed(scenario.seed ^ 0xFA12), rank.world().farm());
    for round in 0..(scenario.phases * scenario.steps) as u64 {
        let mut started = Vec::new();
        if rng.u8(..3) == 0 {
            started.push((None, collectives::start(&farm, Collective::Allreduce, 100, &mut rng.fork())));
        }
        for tag in (round << 8..).take(rng.usize(..2 * farm.size())) {
            let (from, to) = (rng.usize(..farm.size()), rng.usize(..farm.size()));
            let len = pick(&mut rng, &[0, 5, 1100, LONGEST]);
            if from == farm.own {
                started.push((Some(to), messages::send(&farm, to, tag, None, len)));
            }
            if to == farm.own {
                started
                    .push((Some(from), messages::receive(&farm, (Some(from), Some(tag)), len, false, drop)));
            }
        }
        world::with(|world| world.rng.shuffle(&mut started));
        rank.doing.set("on a farm");
        for (needs, request) in started {
            check(needs, request).await;
        }
    }
    farm.shrink().await.map(drop)
}
