//! Never a hang and never a lie: dead, stopped and cut-off ranks, mismatched calls, and going on afterwards.

mod bounds;
mod chaos;
mod closing;
mod deadlines;
mod deaths;
mod diagnostics;
mod dropped_teams;
mod farms;
mod growing;
mod leaving;
mod losses;
mod mismatches;
mod naming;
mod partitions;
mod recovery;
mod resources;
mod retrying;
pub mod strikes;
mod surroundings;
mod unwinding;

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, mem, thread};

use allhands::{Error, Result, Team};

use self::strikes::*;
use crate::common::{Job, Net, await_line, lookup, publish, wait_until};

/// The time within which a failure is promised to be known.
const PROMPTLY: Duration = Duration::from_secs(1);

/// A brief job for each net.
fn each_net(size: usize) -> [Job; 3] {
    Net::ALL.map(|net| brief(Job::new(size, net)))
}

/// A job that takes seconds at most. It prints no backtraces, each of which would take about one.
fn brief(job: Job) -> Job {
    job.limit(Duration::from_secs(30)).env("RUST_BACKTRACE", 0)
}

/// A job for each way that a large message can take.
fn each_way(size: usize) -> [Job; 5] {
    [
        Job::new(size, Net::Shm),
        Job::new(size, Net::Shm).env("ALLHANDS_SINGLE_COPY", "off"),
        Job::new(size, Net::Tcp),
        Job::new(size, Net::Tcp).env("ALLHANDS_ZERO_COPY", "on"),
        Job::new(size, Net::Mixed),
    ]
}

/// Asserts that a call has failed for the loss of `victim`, and promptly.
#[track_caller]
fn assert_lost<T: Debug>(result: Result<T>, victim: usize) -> Error {
    let error = result.unwrap_err();
    assert_soon_after("death", PROMPTLY);
    assert!(matches!(error, Error::PeerFailed { rank, .. } if rank == victim), "{error}");
    assert!(error.to_string().contains(&format!("failed: rank {victim} ")), "{error}");
    error
}

/// The members' ranks in the world.
fn members(team: &Team) -> Vec<usize> {
    (0..team.size()).map(|rank| team.world_rank(rank).unwrap()).collect()
}

/// Asserts that a team works, and has these members on all its ranks.
#[track_caller]
fn assert_works(team: &Team, wanted: &[usize]) {
    let mut all = vec![0; team.size()];
    team.allgather(&[members(team)[team.rank()]], &mut all).unwrap();
    assert_eq!((&all[..], &members(team)[..]), (wanted, wanted));
}

/// The lines that the library has logged in these outputs.
fn warnings(outputs: &[String]) -> Vec<&str> {
    outputs.iter().flat_map(|output| output.lines()).filter(|line| line.starts_with("allhands: ")).collect()
}
