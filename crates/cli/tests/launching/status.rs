//! `allhands status` on jobs that hang. Each job runs in a network namespace of its own, where it sees no other.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use allhands::{Context, Sum, Team};
use serde_json::{Value, json};

use crate::launchers::{OWN_SYSFS, TWO_HOSTS};
use crate::shell::{Finished, sh};

/// The options of `allhands run` for ranks that share memory, that do not, and a mix.
const LAYOUTS: [&str; 3] = ["-n 4", "-n 4 --nodes 4", "-n 4 --nodes 2"];

fn compute() -> ! {
    loop {
        thread::sleep(Duration::from_secs(1));
    }
}

fn hang(scenario: &str, world: &Team) -> allhands::Result<()> {
    let (rank, size) = (world.rank(), world.size());
    world.allreduce(&mut [1u16; 3], Sum)?;
    match (scenario, rank) {
        ("absent" | "closing", 2) => compute(),
        ("closing", _) => world.context().close(),
        ("stopped", 3) => {
            // SAFETY: it takes no pointers.
            unsafe { libc::raise(libc::SIGSTOP) };
            Ok(())
        }
        ("different", 1) => world.recv(&mut [0u8], 3, 7).map(drop),
        ("ring", _) => world.recv(&mut [0u8], (rank + 1) % size, 7).map(drop),
        ("revoked", _) => {
            world.revoke("out of \x1b[31mfuel");
            compute()
        }
        ("busy", _) => {
            let (mut round, done) = (0, env::var("SCRATCH").unwrap() + "/done");
            loop {
                let mut values = [round, usize::from(std::fs::exists(&done).unwrap())];
                world.allreduce(&mut values, Sum)?;
                assert_eq!(values[0], size * round);
                if values[1] > 0 {
                    return Ok(());
                }
                round += 1;
                thread::sleep(Duration::from_millis(1));
            }
        }
        _ => world.barrier(),
    }
}

/// The ranks of the other tests, and a client that reads whatever a socket gives it.
#[test]
fn program() {
    match env::var("TEST_HANG").as_deref() {
        Err(_) => {}
        Ok("read") => {
            let address = SocketAddr::from_abstract_name(env::var("TEST_SOCKET").unwrap()).unwrap();
            if let Ok(user) = env::var("TEST_USER") {
                // SAFETY: it takes no pointers.
                assert_eq!(unsafe { libc::setuid(user.parse().unwrap()) }, 0);
            }
            let bytes = UnixStream::connect_addr(&address).unwrap().read_to_end(&mut Vec::new()).unwrap();
            println!("it got {}", if bytes == 0 { "nothing" } else { "an answer" });
        }
        Ok("unjoined") if env::var("ALLHANDS_RANK").unwrap() == "0" => compute(),
        Ok(scenario) => hang(scenario, &Context::from_env().unwrap().world()).unwrap(),
    }
}

/// Defines `$program`; `start SCENARIO OPTIONS...`, which sets `$job`; `json`; and `await PATTERN`, which repeats
/// `allhands status` until its output has that. The jobs are ended afterwards.
fn script(body: &str) -> String {
    let tests = env::current_exe().unwrap();
    format!(
        r#"program="{} status::program --exact --nocapture"; jobs=
        start() {{ hang=$1; shift; TEST_HANG=$hang allhands run "$@" $program >> $SCRATCH/log 2>&1 & job=$!; jobs="$jobs $job"; }}
        await() {{ until allhands status $job 2>&1 | grep -Eq "$1"; do sleep 0.1; done; }}
        json() {{ allhands status --json "$@" | tr -d '\n'; echo; }}
        {body}
        kill $jobs 2> /dev/null; wait $jobs"#,
        tests.display()
    )
}

/// The lists of jobs that the script has printed.
fn printed(finished: &Finished) -> Vec<Value> {
    let lines = finished.lines.iter().filter(|line| line.starts_with('{'));
    lines.map(|line| serde_json::from_str::<Value>(line).unwrap()["jobs"].take()).collect()
}

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|it| it[field].clone()).collect()
}

/// Runs a scenario in each layout until the status has `pattern`. `check` gets all output, and the job as JSON.
fn in_each_layout(scenario: &str, pattern: &str, check: impl Fn(Finished, &Value) + Sync) {
    // Only a rank that does not answer makes the command take this long.
    let wait = if scenario == "stopped" { 5 } else { 20 };
    thread::scope(|scope| {
        for layout in LAYOUTS {
            let body = format!(
"start {scenario} {layout}; await '{pattern}'
                allhands status --timeout {wait} > $SCRATCH/text & json --timeout {wait}; wait $!; cat $SCRATCH/text");
            let check = &check;
            scope.spawn(move || {
                let finished = sh(&script(&body));
                let jobs = printed(&finished).remove(0);
                assert_eq!(jobs.as_array().unwrap().len(), 1, "{finished:#?}");
                check(finished, &jobs[0]);
            });
        }
    });
}

#[test]
fn the_rank_that_has_not_arrived_is_named() {
    const FINDING: &str = "rank 2 has not arrived; ranks 0-1, 3 wait in barrier";
    in_each_layout("absent", FINDING, |finished, job| {
        finished.says(2, FINDING).says(1, "none, after allreduce(3 x u16, sum)");
        assert_eq!(column(&job["ranks"], "state"), json!(["blocked", "blocked", "running", "blocked"]));
        assert_eq!(column(&job["findings"], "kind"), json!(["not_arrived"]));
        assert_eq!(job["findings"][0]["culprits"], json!([2]));
        let wait = &job["ranks"][3]["operations"][0];
        assert_eq!(
            [&wait["call"], &wait["team"], &wait["number"]],
            [&json!("barrier()"), &json!("world"), &json!(2)]
        );
        assert!(wait["waits_for"].as_array().unwrap().contains(&json!(2)), "{wait}");
    });
}

#[test]
fn the_differing_call_is_named() {
    const FINDING: &str =
        "rank 1 has called recv.from rank 3, tag 7. on team world instead; ranks 0, 2-3 wait";
    in_each_layout("different", FINDING, |_, job| {
        assert_eq!(column(&job["findings"], "kind"), json!(["deadlock", "different_call"]));
        assert_eq!(column(&job["findings"], "culprits"), json!([[1, 3], [1]]));
    });
}

#[test]
fn a_stopped_rank_is_named() {
    in_each_layout("stopped", "rank 3: stopped", |finished, job| {
        finished.says(2, "rank 3: stopped by a signal or a debugger; rank 3 is pid ");
        assert_eq!(job["ranks"][3]["state"], "stopped");
        assert_eq!(column(&job["findings"], "culprits"), json!([[3]]));
    });
}

#[test]
fn a_deadlock_is_shown_and_logged_once() {
    for (options, size) in [("-n 3", 3), ("-n 4 --nodes 4", 4), ("-n 12 --nodes 2", 12)] {
        let finished = sh(&script(&format!(
            "ALLHANDS_LONG_WAIT=1s start ring {options}
            until grep -q deadlock $SCRATCH/log; do sleep 0.1; done; json --timeout 20; cat $SCRATCH/log"
        )));
        let findings = &printed(&finished)[0][0]["findings"];
        assert_eq!(column(findings, "kind"), json!(["deadlock"]));
        assert_eq!(findings[0]["culprits"], Value::from_iter(0..size));
        let step = "rank 1 waits for rank 2 in recv(from rank 2, tag 7) on team world";
        assert!(findings[0]["text"].as_str().unwrap().contains(step), "{findings}");
        finished.says(1, "allhands: deadlock: rank ");
    }
}

#[test]
fn ranks_that_join_or_close_or_have_failed_say_so() {
    sh(&script(
        "start unjoined -n 2; await joining
        start closing -n 4 --nodes 2; await 'rank 2 has not arrived; ranks 0-1, 3 wait in the close'
        start revoked -n 1; await 'has failed'; allhands status --timeout 20",
    ))
    .says(1, "Ranks that cannot name their job")
    .says(1, "  joining")
    .says(3, "  closing")
    .says(1, "team world has failed: rank 0 revoked the team: out of  [31mfuel");
}

#[test]
fn a_job_in_good_health_is_not_disturbed() {
    for layout in LAYOUTS {
        sh(&script(&format!(
            "start busy {layout}; await 'A job of 4'; for _ in $(seq 10); do allhands status --timeout 20; done
            touch $SCRATCH/done; wait $job; echo \"status $?.\""
        )))
        .says(10, "A job of 4 ranks")
        .says(0, "silent")
        .says(1, "status 0.");
    }
}

#[test]
fn jobs_are_told_apart_and_killed_ones_leave_nothing() {
    let finished = sh(&script(
        r#"mkdir $SCRATCH/tmp; export TMPDIR=$SCRATCH/tmp XDG_RUNTIME_DIR=$SCRATCH/tmp
        start absent -n 3; await 'ranks 0-1 wait'; first=$job; start absent -n 4; await 'ranks 0-1, 3 wait'
        json --timeout 20; json --timeout 20 $first
        pids() { allhands status --json --timeout 20 "$@" | sed -n 's/.*"pid": \([0-9]*\),/\1/p'; }
        json --timeout 20 $(pids $job | tail -1)
        kill -KILL $(pids); wait $jobs
        allhands status; echo "status $?."; echo "left: $(grep -c allhands /proc/net/unix) $(ls $TMPDIR | wc -l).""#,
    ));
    let sizes = |jobs: &Value| {
        let mut sizes =
            Vec::from_iter(jobs.as_array().unwrap().iter().map(|it| it["ranks"].as_array().unwrap().len()));
        sizes.sort_unstable();
        sizes
    };
    assert_eq!(Vec::from_iter(printed(&finished).iter().map(sizes)), [vec![3, 4], vec![3], vec![4]]);
    finished.says(1, "no rank of yours runs on this host").says(1, "status 1.").says(1, "left: 0 0.");
}

#[test]
fn ranks_on_another_host_are_shown() {
    let finished = sh(&script(&format!(
        r#"{TWO_HOSTS} set +e; export ALLHANDS_TOKEN=secret TEST_HANG=absent
        options="-n 2 --hosts 2 --rendezvous 10.9.0.1:29400 --host-index"
        nsenter -t $FAR --net --uts {OWN_SYSFS} allhands run $options 1 $program > /dev/null 2>&1 & jobs=$!
        {OWN_SYSFS} allhands run $options 0 $program > /dev/null 2>&1 & jobs="$jobs $!"
        await 'rank 2 has not arrived; ranks 0-1, 3'; json --timeout 20
        kill -STOP $(allhands status --json --timeout 20 | sed -n 's/.*"pid": \([0-9]*\),/\1/p' | tail -1)
        await 'rank 3: no answer'"#
    )));
    let job = &printed(&finished)[0][0];
    assert_eq!(column(&job["ranks"], "state"), json!(["blocked", "blocked", "running", "blocked"]));
    assert!(job["ranks"][1]["host"] != "far" && job["ranks"][2]["host"] == "far", "{job}");
    assert!(job["findings"][0]["text"].as_str().unwrap().ends_with("on host far"), "{job}");
}

#[test]
fn another_user_gets_no_answer() {
    if Command::new("true").uid(65534).status().is_err() {
        let note = b"\nSKIPPED status::another_user_gets_no_answer: only root can play another user\n";
        rustix::io::write(std::io::stderr(), note).unwrap();
        return;
    }
    sh(&script(
        r#"start revoked -n 1; await 'has failed'
        export TEST_HANG=read TEST_SOCKET=$(grep -om1 'allhands-status.*' /proc/net/unix)
        TEST_USER=65534 $program; $program"#,
    ))
    .says(1, "it got nothing")
    .says(1, "it got an answer");
}
