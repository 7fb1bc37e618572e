//! Kills and stops ranks at chosen moments, and lets ranks tell each other of that outside the library.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use std::{fs, mem, ptr, thread};

use allhands::Team;
use allhands_core::faults::{self, Hooks};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::common::{lookup, publish, wait_until};

pub fn pause(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Tells the other ranks that `event` happens now.
pub fn stamp(event: &str) {
    publish(event, now().as_nanos().to_le_bytes());
}

pub fn moment_of(event: &str) -> Duration {
    Duration::from_nanos(u128::from_le_bytes(lookup(event).try_into().unwrap()) as u64)
}

#[track_caller]
pub fn assert_soon_after(event: &str, limit: Duration) {
    let delay = now().saturating_sub(moment_of(event));
    assert!(delay < limit, "this came {delay:?} after {event}");
}

/// Waits, outside the library, until all ranks have come here.
pub fn meet(world: &Team, place: &str) {
    stamp(&format!("{place}-{}", world.rank()));
    (0..world.size()).for_each(|rank| drop(lookup(&format!("{place}-{rank}"))));
}

pub fn die() -> ! {
    stamp("death");
    kill_process(getpid(), Signal::KILL).unwrap();
    unreachable!("the signal cannot be caught")
}

/// Stops this process until another rank calls [`wake`].
pub fn stop() {
    publish("stopped", std::process::id().to_le_bytes());
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Waits until the rank that called [`stop`] has stopped.
pub fn stopped() -> Pid {
    let id = i32::from_le_bytes(lookup("stopped").try_into().unwrap());
    let is_stopped = |task: std::io::Result<fs::DirEntry>| {
        fs::read_to_string(task.unwrap().path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    };
    wait_until(|| fs::read_dir(format!("/proc/{id}/task")).unwrap().all(is_stopped));
    Pid::from_raw(id).unwrap()
}

pub fn wake() {
    kill_process(stopped(), Signal::CONT).unwrap();
}

/// Stops this process for a while. The kernel's timer runs on, and repeats in case it comes too early.
pub fn freeze(time: Duration) {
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

/// Calls `reach` with the name of each fail point that this process comes to.
pub fn on_fail_points(reach: impl Fn(&'static str) + Send + Sync + 'static) {
    faults::install(Hooks { reach: Box::new(reach), holds: Box::new(|_| false) });
}

/// Calls `strike` when this rank is in one of these states for the `nth` time from now, counted from one.
pub fn strike_at(states: &'static [&str], nth: usize, strike: fn()) {
    let seen = AtomicUsize::new(0);
    let reach = move |state| {
        if states.contains(&state) && seen.fetch_add(1, Relaxed) + 1 == nth {
            strike();
        }
    };
    on_fail_points(reach);
}

/// The states in the middle of sending a large message, and of receiving one.
pub const SENDING: &[&str] = &["piece sent", "rendezvous sent"];
pub const RECEIVING: &[&str] = &["piece taken", "rendezvous received"];
