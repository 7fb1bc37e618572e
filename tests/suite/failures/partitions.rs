//! Hosts that are cut off from each other. Ranks 0 and 3 are on one, and ranks 1, 2 and 4 on the other.

use std::process::Command;

use allhands::Sum;

use super::*;
use crate::assert_fails;
use crate::common::skip;
use crate::namespaces::{Hosts, NEEDS};

const PEER_TIMEOUT: Duration = Duration::from_secs(3);
/// The kernel's keepalive timers are this coarse.
const SLACK: Duration = Duration::from_secs(2);
const MAJORITY: [usize; 3] = [1, 2, 4];

fn job(hosts: &Hosts) -> Job {
    hosts.job().env("ALLHANDS_PEER_TIMEOUT", PEER_TIMEOUT.as_secs())
}

/// Has each host send its packets for the other to nobody, so that they vanish without an error; or no longer.
fn set_cut(world: &Team, cut: bool) {
    if let Some(other) = ["10.77.0.2", "10.77.0.1"].get(world.rank()) {
        let change = if cut { "replace lladdr 02:00:00:00:00:01 nud permanent" } else { "delete" };
        let mut command = Command::new("ip");
        assert!(
            command
                .arg("neighbour")
                .args(change.split(' '))
                .args([other, "dev", "cable"])
                .status()
                .unwrap()
                .success()
        );
    }
    meet(world, if cut { "cut" } else { "healed" });
}

fn connect_all(world: &Team) {
    world.alltoall(&[0u8; 5 << 12], &mut [0; 5 << 12]).unwrap();
    world.barrier().unwrap();
    meet(world, "connected");
}

fn assert_cut_off(world: &Team, within: Duration) {
    let result = world.allreduce(&mut vec![1u8; 1 << 20], Sum);
    assert_soon_after("cut-0", within + SLACK);
    let is_across = |rank| MAJORITY.contains(&rank) != MAJORITY.contains(&world.rank());
    assert!(matches!(result, Err(Error::PeerFailed { rank, .. }) if is_across(rank)), "{result:?}");
}

#[test]
fn a_partition_is_noticed_and_only_the_majority_goes_on() {
    for connected in [true, false] {
        let Some(hosts) = Hosts::new("") else { return skip(NEEDS) };
        job(&hosts).run(|world| {
            if connected {
                connect_all(world);
                pause(300);
            }
            meet(world, "start");
            set_cut(world, true);
            assert_cut_off(world, PEER_TIMEOUT);
            if MAJORITY.contains(&world.rank()) {
                assert_works(&world.shrink().unwrap(), &MAJORITY);
            } else {
                assert_fails!(world.shrink(), Excluded, "no majority");
            }
        });
    }
}

/// Once the link is back, each side meets connections that the other has shut, as a dead rank's would be.
#[test]
fn a_partition_that_heals_yields_no_second_team() {
    let Some(hosts) = Hosts::new("") else { return skip(NEEDS) };
    job(&hosts).run(|world| {
        // One connection's timers run ahead, so that the others have not given up when the link comes back.
        if world.rank() < 2 {
            world.subset(&[0, 1]).unwrap().barrier().unwrap();
        }
        pause(500);
        connect_all(world);
        set_cut(world, true);
        // The cut may have caught the end of a handshake.
        assert_cut_off(world, 2 * PEER_TIMEOUT);
        set_cut(world, false);
        let result = world.shrink();
        assert!(matches!(result, Ok(_) | Err(Error::Excluded { .. })), "{result:?}");
        let own = result.as_ref().map(members).unwrap_or_default();
        assert!(own.is_empty() || own.len() >= 3, "{own:?} is a minority");
        let view: Vec<u8> = own.into_iter().map(|rank| rank as u8).collect();
        publish(&format!("view-{}", world.rank()), &view);
        let views: Vec<_> = (0..5).map(|rank| lookup(&format!("view-{rank}"))).collect();
        assert!(view.is_empty() || views.iter().all(|other| other.is_empty() || *other == view), "{views:?}");
    });
}

/// Rank 1 has given up on rank 0, which does not know, and first turns to rank 1 when the link is back.
#[test]
fn a_rank_that_was_given_up_on_is_told() {
    let Some(hosts) = Hosts::new("") else { return skip(NEEDS) };
    job(&hosts).run(|world| {
        meet(world, "start");
        set_cut(world, true);
        if world.rank() == 1 {
            assert_fails!(world.subset(&[0, 1]).unwrap().barrier(), PeerFailed, "rank 0");
            pause(1500);
        }
        meet(world, "given up");
        set_cut(world, false);
        if world.rank() == 0 {
            assert_fails!(
                world.subset(&[1, 0]).unwrap().barrier(),
                PeerFailed,
                "rank 0 could not be reached"
            );
        }
        meet(world, "told");
    });
}

#[test]
fn on_another_host_a_stopped_rank_is_waited_for_and_dead_ones_need_no_majority() {
    let Some(hosts) = Hosts::new("") else { return skip(NEEDS) };
    MAJORITY.into_iter().fold(job(&hosts), Job::dies).run(|world| {
        connect_all(world);
        if world.rank() == 1 {
            freeze(PEER_TIMEOUT + SLACK);
        }
        world.allreduce(&mut vec![1u8; 16 << 20], Sum).unwrap();
        meet(world, "waited");
        if MAJORITY.contains(&world.rank()) {
            die();
        }
        assert_fails!(world.barrier(), PeerFailed);
        assert_soon_after("death", PROMPTLY);
        assert_works(&world.shrink().unwrap(), &[0, 3]);
    });
}
