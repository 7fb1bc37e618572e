//! Errors, long waits and traces say which process is meant, and how its team was made.

use allhands::Context;
use serde_json::Value;

use super::*;
use crate::assert_fails;
use crate::common::shared_file;

const SPLIT: &str = "world/split 1 (colour 7)";

/// The team of the world's ranks 2 and 3 on those, and how the latter is to be identified there.
fn upper_half(world: &Team) -> (Team, String) {
    if world.rank() == 3 {
        publish("pid", std::process::id().to_string());
    }
    let (pid, host) = (String::from_utf8(lookup("pid")), fs::read_to_string("/proc/sys/kernel/hostname"));
    let identity = format!("rank 1 is world rank 3, pid {} on host {}", pid.unwrap(), host.unwrap().trim());
    (world.split([5, 7][world.rank() / 2], 0).unwrap(), identity)
}

#[test]
fn a_death_in_a_smaller_team_names_the_process_and_the_team() {
    for job in each_net(4) {
        job.dies(3).run(|world| {
            let (half, identity) = upper_half(world);
            meet(world, "split");
            if world.rank() < 2 {
                return drop(lookup("checked"));
            }
            let [first, second] = [(); 2].map(|()| world.subset(&[2, 3]).unwrap());
            let shrunk = half.shrink().unwrap();
            shrunk.barrier().unwrap();
            stamp(&format!("made-{}", half.rank()));
            if world.rank() == 3 {
                lookup("made-0");
                die();
            }
            assert_fails!(half.barrier(), PeerFailed, identity, SPLIT);
            assert_fails!(first.recv(&mut [0u8], 1, 0), PeerFailed, identity, "world/subset 1");
            assert_fails!(second.barrier(), PeerFailed, identity, "world/subset 2");
            assert_fails!(shrunk.barrier(), PeerFailed, identity, format!("{SPLIT}/shrink 1"));
            stamp("checked");
        });
    }
}

/// A call that a rank can be stuck in, and its name.
type Wait = (&'static str, fn(&Team) -> Result<()>);

const WAITS: [Wait; 3] = [
    ("barrier()", Team::barrier),
    ("recv(from rank 1, tag 4)", |team| match team.rank() {
        0 => team.recv(&mut [0u8], 1, 4).map(drop),
        _ => team.send(&[0u8], 0, 4),
    }),
    ("agree()", |team| team.agree(true).map(drop)),
];

#[test]
fn long_waits_and_timeouts_name_the_process_and_the_team() {
    for job in each_net(4) {
        let outcome = job.rank_env(2, "ALLHANDS_LONG_WAIT", "100ms").run(|world| {
            let (half, identity) = upper_half(world);
            for (name, call) in WAITS {
                meet(world, name);
                if world.rank() == 3 {
                    await_line(2, &[name, SPLIT]);
                }
                call(&half).unwrap();
            }
            if world.rank() == 2 {
                println!("\nidentity: {identity}");
                half.set_timeout(Some(Duration::from_millis(20)));
                assert_fails!(half.barrier(), Timeout, identity, SPLIT);
            }
            meet(world, "checked");
        });
        let Some(outcome) = outcome else { continue };
        let identity = outcome.outputs[2].lines().find_map(|line| line.strip_prefix("identity: ")).unwrap();
        let lines = warnings(&outcome.outputs[2..3]);
        for (name, _) in WAITS {
            let is_right = |line: &&str| [name, SPLIT, identity].iter().all(|part| line.contains(part));
            assert!(lines.iter().any(is_right), "{name}: {lines:#?}");
        }
    }
}

/// The spans in the trace of the job's one traced rank.
fn spans() -> Vec<Value> {
    let mut paths = fs::read_dir(shared_file("trace")).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.extension().is_some_and(|it| it == "json")).unwrap();
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn any_long_wait_writes_the_trace_with_the_stuck_call() {
    const BEFORE: &str = "allreduce(1 x u8, sum)";
    let cases = Net::ALL.map(|net| WAITS.map(|wait| (net, wait))).concat();
    let job = |&(net, _): &(Net, _)| brief(Job::new(2, net));
    let body = |&(_, (name, call)): &(Net, Wait), rank| {
        let traced =
            Context::builder().set("TRACE", shared_file("trace").display()).set("LONG_WAIT", "300ms");
        let world = if rank == 0 { traced.build() } else { Context::from_env() }.unwrap().world();
        let team = world.split(7, 0).unwrap();
        team.allreduce(&mut [1u8], allhands::Sum).unwrap();
        if rank == 1 {
            let find = |name: &str, outcome: &str| {
                let is_it = |span: &Value| span["name"] == name && span["args"]["outcome"] == outcome;
                spans().into_iter().find(is_it)
            };
            wait_until(|| find(BEFORE, "done").is_some());
            assert_eq!(find(BEFORE, "done").unwrap()["args"]["team"], SPLIT);
            assert_eq!(find(name, "running").unwrap()["args"]["team"], SPLIT);
        }
        call(&team).unwrap();
    };
    Job::side_by_side(&cases, cases.len(), job, body, |_, _| ());
}
