//! How `allhands run` reports a rank that returns an error, or that the others go on without.

use std::time::{Duration, Instant};
use std::{env, thread};

use allhands::{Context, Error, Fanin};
use rustix::process::{Signal, kill_process};

use crate::shell::{Shell, sh};

/// The command that runs [`program`] with `scenario`, in which `rank` is the one that fails or stops.
pub fn rank_program(scenario: &str, rank: usize) -> String {
    let tests = env::current_exe().unwrap();
    format!("env TEST_SCENARIO={scenario} TEST_RANK={rank} {} failures::program --nocapture", tests.display())
}

/// Checks all cases at once, which suits jobs that mostly sleep.
fn all_at_once<C: Send>(cases: impl IntoIterator<Item = C>, check: impl Fn(C) + Sync) {
    thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(|| check(case)))));
}

/// Stops the process before this thread runs on, which a signal to the whole process does not ensure.
fn stop() {
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// The ranks of the tests below. Run by itself, it is a lone rank that passes a barrier.
#[test]
fn program() -> Result<(), Box<dyn std::error::Error>> {
    let context = Context::from_env()?;
    let world = context.world();
    world.barrier()?;
    let Ok(scenario) = env::var("TEST_SCENARIO") else { return Ok(()) };
    let chosen: usize = env::var("TEST_RANK")?.parse()?;
    // The chosen rank goes on only once all others have left the barrier.
    world.run(Fanin::new(chosen))?;
    match (scenario.as_str(), world.rank() == chosen) {
        ("error", true) => {
            eprintln!("returning");
            return Err("the input is damaged".into());
        }
        ("error", false) => {
            thread::sleep(Duration::from_secs(10));
            eprintln!("computed");
            world.barrier()?;
        }
        ("slow-error", true) => {
            drop((world, context));
            thread::sleep(Duration::from_millis(500));
            return Err("the input is damaged".into());
        }
        ("slow-error", false) => world.barrier().inspect_err(|error| {
            assert!(matches!(error, Error::PeerFailed { .. }));
        })?,
        ("shrink", true) => stop(),
        ("shrink", false) => {
            world.set_timeout(Some(Duration::from_secs(2)));
            assert!(world.barrier().is_err());
            let team = world.shrink()?;
            team.barrier()?;
            eprintln!("{} ranks are left", team.size());
        }
        ("late", true) => {
            eprintln!("stopping {}", std::process::id());
            stop();
            eprintln!("wrote the results");
        }
        // The barrier in their close times out, but they have not shrunk the team.
        ("late", false) => world.set_timeout(Some(Duration::from_millis(100))),
        _ => panic!("there is no scenario {scenario}"),
    }
    Ok(())
}

#[test]
fn a_rank_that_returns_an_error_is_named_while_the_others_compute() {
    all_at_once([(1, ""), (0, ""), (1, "--nodes 2"), (0, "--nodes 2")], |(failing, options)| {
        let (other, program) = (1 - failing, rank_program("error", failing));
        let mut job = Shell::start(&format!("allhands run -n 2 --grace 3 {options} {program}"));
        job.await_lines(&["returning"]);
        let returned = Instant::now();
        job.await_lines(&[
            "the input is damaged",
            &format!("allhands: rank {failing} exited with status 101"),
        ]);
        assert!(returned.elapsed() < Duration::from_secs(3), "it was named only after the grace period");
        job.finish()
            .exits(101)
            .says(
                1,
                &format!("rank {failing} failed first: it exited with status 101; rank {other} had to be"),
            )
            .says(0, "computed");
    });
}

#[test]
fn a_rank_that_fails_because_another_left_is_not_blamed_for_exiting_sooner() {
    sh(&format!("allhands run -n 2 --grace 60 {}", rank_program("slow-error", 1)))
        .exits(101)
        .says(1, "rank 1 failed first: it exited with status 101; rank 0 failed too")
        .says(0, "allhands: rank 0");
}

#[test]
fn a_stopped_rank_is_ended_once_those_that_left_it_out_have_finished() {
    all_at_once([(2, ""), (0, "--nodes 3")], |(stopped, options)| {
        sh(&format!(
            "allhands run -n 3 --keep-going --grace 0.1 {options} {}",
            rank_program("shrink", stopped)
        ))
        .exits(0)
        .says(2, "2 ranks are left")
        .says(1, &format!("ending rank {stopped}, which the others left out"))
        .says(1, &format!("finished without rank {stopped}"));
    });
}

#[test]
fn a_stopped_rank_that_nobody_left_out_is_waited_for() {
    let rank = format!("sh -c '{}; echo ended'", rank_program("late", 0));
    let mut job = Shell::start(&format!("allhands run -n 3 --keep-going --grace 0 {rank}"));
    let lines = job.await_lines(&["stopping", "ended", "ended"]);
    // Longer than the grace period and the second that SIGTERM gets.
    thread::sleep(Duration::from_millis(1500));
    let pid = lines[0].rsplit(' ').next().unwrap().parse().unwrap();
    kill_process(rustix::process::Pid::from_raw(pid).unwrap(), Signal::CONT).unwrap();
    job.finish().exits(0).says(1, "wrote the results").says(0, "ending").says(0, "finished without");
}
