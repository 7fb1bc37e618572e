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
mod surroundings;
mod unwinding;

use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use std::{fs, mem, ptr, thread};

use allhands::{Error, Result, Team};
use allhands_core::faults::{self, Hooks};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::common::{Job, Net, lookup, publish};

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

fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Tells the other ranks that `event` happens now.
fn stamp(event: &str) {
    publish(event, now().as_nanos().to_le_bytes());
}

fn moment_of(event: &str) -> Duration {
    Duration::from_nanos(u128::from_le_bytes(lookup(event).try_into().unwrap()) as u64)
}

#[track_caller]
fn assert_soon_after(event: &str, limit: Duration) {
    let delay = now().saturating_sub(moment_of(event));
    assert!(delay < limit, "this came {delay:?} after {event}");
}

/// Waits, outside the library, until all ranks have come here.
fn meet(world: &Team, place: &str) {
    stamp(&format!("{place}-{}", world.rank()));
    (0..world.size()).for_each(|rank| drop(lookup(&format!("{place}-{rank}"))));
}

fn die() -> ! {
    stamp("death");
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("the signal cannot be caught")
}

/// Stops this process until another rank calls [`wake`].
fn stop() {
    publish("stopped", std::process::id().to_le_bytes());
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Waits until the rank that called [`stop`] has stopped.
fn stopped() -> Pid {
    let id = i32::from_le_bytes(lookup("stopped").try_into().unwrap());
    let is_stopped = |task: std::io::Result<fs::DirEntry>| {
        fs::read_to_string(task.unwrap().path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    };
    while !fs::read_dir(format!("/proc/{id}/task")).unwrap().all(is_stopped) {
        pause(2);
    }
    Pid::from_raw(id).unwrap()
}

fn wake() {
    kill_process(stopped(), Signal::CONT).unwrap();
}

/// Stops this process for a while. The kernel's timer runs on, and repeats in case it comes too early.
fn freeze(time: Duration) {
    let time = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
    // SAFETY: zeroes are a valid event, all pointers are to locals, and the timer is deleted once.
    unsafe {
        let (mut event, mut timer): (libc::sigevent, _) = (mem::zeroed(), ptr::null_mut());
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
        assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
        libc::timer_settime(
            timer,
            0,
            &libc::itimerspec { it_interval: time, it_value: time },
            ptr::null_mut(),
        );
        libc::raise(libc::SIGSTOP);
        libc::timer_delete(timer);
    }
}

/// Calls `strike` when this rank is in one of these states for the `nth` time from now, counted from one.
fn strike_at(states: &'static [&str], nth: usize, strike: fn()) {
    let seen = AtomicUsize::new(0);
    let reach = move |state| {
        if states.contains(&state) && seen.fetch_add(1, Relaxed) + 1 == nth {
            strike();
        }
    };
    faults::install(Hooks { reach: Box::new(reach), holds: Box::new(|_| false) });
}

/// The states in the middle of sending a large message, and of receiving one.
const SENDING: &[&str] = &["piece sent", "rendezvous sent"];
const RECEIVING: &[&str] = &["piece taken", "rendezvous received"];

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
