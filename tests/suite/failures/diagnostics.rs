//! The line of a long wait, the recent calls in errors, and the trace.

use allhands::{Allreduce, Context, Sum};
use serde_json::Value;

use super::*;
use crate::assert_fails;
use crate::common::shared_file;

#[test]
fn a_long_wait_logs_one_line_that_says_for_whom() {
    for net in [Net::Shm, Net::Tcp] {
        let outcome = Job::new(2, net).rank_env(0, "ALLHANDS_LONG_WAIT", "700ms").run(|world| {
            let _the_library_must_not_need_this = std::io::stderr().lock();
            world.allreduce(&mut [1u16; 3], Sum).unwrap();
            if world.rank() == 1 {
                await_line(0, &["barrier()", "has waited"]);
                // A second line would come within this time.
                pause(900);
            }
            world.barrier().unwrap();
            if world.rank() == 1 {
                await_line(0, &["agree()", "has waited"]);
            }
            world.agree(true).unwrap();
        });
        let Some(outcome) = outcome else { continue };
        let lines = warnings(&outcome.outputs);
        let [collective, agreement] = lines[..] else { panic!("{lines:?}") };
        for part in ["barrier(), call 2 on rank 0", "for rank 1", "its last was allreduce(3 x u16, sum)"] {
            assert!(collective.contains(part), "{collective}");
        }
        let whom = "for rank 1; rank 1 is world rank 1, pid ";
        assert!(agreement.contains("agree() on rank 0") && agreement.contains(whom), "{agreement}");
    }
}

#[test]
fn mismatches_and_timeouts_quote_the_calls_before() {
    const BEFORE: &str =
        "it came after allreduce(3 x u8, sum), after allreduce(2 x u8, sum), after barrier())";
    Job::new(2, Net::Shm).run(|world| {
        let [differing, late] = [(); 2].map(|()| {
            let team = world.duplicate().unwrap();
            team.allreduce(&mut [0u8], Sum).unwrap();
            team.barrier().unwrap();
            (2..4).for_each(|length| team.allreduce(&mut vec![0u8; length], Sum).unwrap());
            team
        });
        assert_fails!(differing.allreduce(&mut vec![0u8; 4 + world.rank()], Sum), Mismatch, BEFORE);
        if world.rank() == 0 {
            late.set_timeout(Some(Duration::from_millis(50)));
            assert_fails!(late.barrier(), Timeout, BEFORE);
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_stuck_message_points_to_one_that_nobody_receives() {
    let outcome = Job::new(2, Net::Shm).env("ALLHANDS_LONG_WAIT", "100ms").run(|world| {
        let other = 1 - world.rank();
        world.barrier().unwrap();
        // The line is written only once, so rank 1's message must be there before rank 0's begins to wait.
        if world.rank() == 0 {
            world.probe(1, 7).unwrap();
        }
        let request = world.start(allhands::SendTo::new(vec![0u8; 8 << 20], other, 7)).unwrap();
        await_line(0, &["send(to rank 1", "has waited"]);
        world.recv_vec::<u8>(other, 7).unwrap();
        request.wait().unwrap();
    });
    let hint = "for rank 1 (a message from rank 1 with tag 7 waits here for a receive)";
    outcome.inspect(|it| assert!(it.outputs[0].contains(hint), "{}", it.outputs[0]));
}

/// A traced context, and a way to read the spans in its file.
fn traced(rank: usize) -> (Context, impl Fn() -> Vec<Value>) {
    let folder = shared_file(&format!("trace-{rank}"));
    let context = Context::builder().set("TRACE", folder.display()).build().unwrap();
    let spans = move || {
        let files: Vec<_> = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path()).collect();
        assert_eq!(files.len(), 1);
        let events: Vec<Value> = serde_json::from_slice(&fs::read(&files[0]).unwrap()).unwrap();
        assert_eq!(events[0]["args"]["name"], format!("rank {rank}"));
        assert!(events[1..].iter().all(|span| span["ph"] == "X" && span["pid"] == rank));
        events[1..].to_vec()
    };
    (context, spans)
}

#[test]
fn the_trace_shows_each_call_with_its_time_and_outcome() {
    Job::new(2, Net::Mixed).run_bare(|rank| {
        let (context, spans) = traced(rank);
        let (world, start) = (context.world(), now());
        if rank == 1 {
            lookup("started");
            pause(50);
        }
        let first = world.start(Allreduce::new(vec![1f64; 5], Sum)).unwrap();
        let second = world.start(allhands::Barrier::new()).unwrap();
        stamp(["started", "followed"][rank]);
        first.wait().unwrap();
        second.wait().unwrap();
        if rank == 1 {
            lookup("waiting");
            return world.revoke("a \"quoted\"\nreason");
        }
        let third = world.start(allhands::Barrier::new()).unwrap();
        stamp("waiting");
        assert_fails!(third.wait(), Revoked);

        // A failure writes the file, without waiting for the close.
        let spans = spans();
        let names: Vec<_> = spans.iter().map(|span| span["name"].as_str().unwrap()).collect();
        assert_eq!(names, ["allreduce(5 x f64, sum)", "barrier()", "barrier()"]);
        let time = |field| Duration::from_secs_f64(spans[0][field].as_f64().unwrap() / 1e6);
        assert!(time("ts") + Duration::from_millis(1) > start && time("ts") + time("dur") < now());
        assert!(time("dur") >= Duration::from_millis(50));
        assert_ne!(spans[0]["tid"], spans[1]["tid"], "calls that overlap share a track");
        assert_eq!(spans[0]["args"]["outcome"], "done");
        assert_ne!(spans[0]["args"]["algorithm"], "");
        assert!(spans[2]["args"]["outcome"].as_str().unwrap().contains("a \"quoted\"\nreason"));
    });
}

#[test]
fn the_trace_keeps_only_the_latest_calls() {
    Job::new(1, Net::Shm).run_bare(|rank| {
        let (context, spans) = traced(rank);
        (0..70_000).for_each(|_| context.world().barrier().unwrap());
        context.close().unwrap();
        let spans = spans();
        assert_eq!((spans.len(), spans[65_535]["args"]["call"].as_u64()), (65_536, Some(70_000)));
        assert_fails!(Context::builder().set("TRACE", "/dev/null/trace").build(), Settings, "ALLHANDS_TRACE");
    });
}
