//! `allhands run`.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::shell::{Shell, WATCHDOG, sh};

#[test]
fn ranks_get_their_place_and_only_rank_0_gets_the_input() {
    let show =
        "sh -c 'echo $ALLHANDS_RANK/$ALLHANDS_SIZE $ALLHANDS_NODE_ID $UCX_NET_DEVICES $(cat) \"$@\"' -";
    let lines = sh(&format!("echo input | allhands run -n 3 --nodes 2 {show} -n --help")).exits(0).sorted();
    assert_eq!(lines, ["0/3 0 lo input -n --help", "1/3 0 lo -n --help", "2/3 1 lo -n --help"]);
    assert_eq!(sh(&format!("UCX_NET_DEVICES=mine allhands run -n 1 {show}")).lines, ["0/1 mine"]);
}

#[test]
fn the_devices_of_a_ucx_conf_are_not_overridden() {
    let script =
        "unset UCX_NET_DEVICES; export UCX_CONFIG_DIR=$(mktemp -d); trap 'rm -r $UCX_CONFIG_DIR' EXIT
        echo UCX_NET_DEVICES=mine > $UCX_CONFIG_DIR/ucx.conf
        allhands run -n 1 sh -c 'echo ${UCX_NET_DEVICES-unset}'";
    assert_eq!(sh(script).exits(0).lines, ["unset"]);
}

#[test]
fn each_job_has_a_fresh_token() {
    let tokens = sh("for job in 1 2; do allhands run -n 2 printenv ALLHANDS_TOKEN; done").exits(0).lines;
    assert!(tokens[0] == tokens[1] && tokens[1] != tokens[2] && tokens[2].len() == 32, "{tokens:?}");
}

#[test]
fn lines_stay_whole() {
    let rank = "for i in 1 2 3; do head -c 100000 /dev/zero | tr \\\\0 $ALLHANDS_RANK; sleep 0.02; echo; done
                printf unfinished >&2";
    let lines = sh(&format!("allhands run -n 3 sh -c '{rank}'")).exits(0).sorted();
    let wholes = ["0", "1", "2"].map(|digit| digit.repeat(100_000)).into_iter().chain(["unfinished".into()]);
    assert!(lines.into_iter().eq(wholes.flat_map(|line| vec![line; 3])));
}

#[test]
fn output_and_errors_stay_apart() {
    assert_eq!(sh("allhands run -n 2 sh -c 'echo out; echo err >&2' 2> /dev/null").lines, ["out", "out"]);
}

#[test]
fn a_closed_or_full_output_ends_the_job() {
    sh("allhands run -n 2 yes | head -n 1; exit ${PIPESTATUS[0]}").exits(128 + libc::SIGPIPE);
    sh("allhands run -n 2 echo lost > /dev/full").exits(1).says(1, "cannot forward the ranks' output");
}

#[test]
fn the_first_failure_sets_the_status_and_the_others_are_stopped() {
    let rank = "case $ALLHANDS_RANK in
        0) trap \"\" TERM; touch $SCRATCH/ignoring; exec sleep 1000;;
        1) until [ -e $SCRATCH/ignoring ]; do sleep 0.01; done; exit 7;;
        2) exec sleep 1000;; esac";
    sh(&format!("allhands run -n 3 --grace 0.1 sh -c '{rank}'"))
        .exits(7)
        .says(1, "rank 1 failed first: it exited with status 7; ranks 0, 2 had to be stopped");
}

#[test]
fn a_failed_rank_is_named_before_the_grace_period_is_over() {
    let rank = "[ $ALLHANDS_RANK = 1 ] && exit 7; exec sleep 1000";
    let mut job = Shell::start(&format!("exec allhands run -n 2 --grace 1000 sh -c '{rank}'"));
    assert_eq!(job.line().unwrap(), "allhands: rank 1 exited with status 7; ending the job");
    kill_process(job.pid(), Signal::TERM).unwrap();
    job.finish();
}

#[test]
fn survivors_get_to_report_a_killed_rank() {
    for victim in [0, 2] {
        sh(&format!("TEST_KILL={victim} allhands run -n 3 --grace 60 $RANK_PROGRAM"))
            .exits(137)
            .says(2, &format!("failed: rank {victim} has left"))
            .says(1, &format!("rank {victim} failed first: it was killed by signal 9 (SIGKILL)"));
    }
}

#[test]
fn nobody_waits_for_a_rank_that_ended_without_joining() {
    sh("TEST_TIMEOUT=1000 allhands run -n 3 --grace 60 sh -c '[ $ALLHANDS_RANK = 1 ] || exec $RANK_PROGRAM'")
        .exits(9)
        .says(2, "failed: rank 1 has left: it exited with status 0");
}

#[test]
fn keep_going_excuses_only_ranks_lost_to_signals() {
    let job = |first: &str, others: &str| {
        let rank = format!("if [ $ALLHANDS_RANK = 0 ]; then {first}; else sleep 0.5; {others}; fi");
        sh(&format!("allhands run -n 3 --keep-going --grace 0 sh -c '{rank}'"))
    };
    job("kill -9 $$", "echo survived").exits(0).says(2, "survived").says(1, "finished without rank 0");
    job("exit 3", "echo survived").exits(3).says(2, "survived");
    job("kill -9 $$", "kill -9 $$").exits(137);
}

#[test]
fn signals_reach_the_ranks() {
    let rank = "trap \"echo noted\" USR1; trap \"echo leaving; exit 5\" INT TERM HUP; echo ready
                while :; do sleep 0.05; done";
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let mut job = Shell::start(&format!("exec allhands run -n 2 --grace 60 sh -c '{rank}'"));
        for (line, signal) in [("ready", Signal::USR1), ("noted", signal)] {
            assert_eq!([job.line().unwrap(), job.line().unwrap()], [line; 2]);
            kill_process(job.pid(), signal).unwrap();
        }
        job.finish().exits(5).says(2, "leaving");
    }
}

#[test]
fn an_interrupted_job_fails_even_with_keep_going() {
    let rank = "[ $ALLHANDS_RANK = 0 ] && trap \"exit 0\" TERM; echo ready; while :; do sleep 0.05; done";
    let mut job = Shell::start(&format!("exec allhands run -n 2 --keep-going sh -c '{rank}'"));
    assert!(job.line().is_some() && job.line().is_some());
    kill_process(job.pid(), Signal::TERM).unwrap();
    job.finish().exits(128 + libc::SIGTERM).says(1, "the job was interrupted; rank 1 had to be stopped");
}

#[test]
fn nothing_is_left_behind_however_the_job_ends() {
    // The grandchild is orphaned, and has left the session and the environment.
    let rank = "echo $PPID $$ $(setsid env -i sleep 200 > /dev/null 2>&1 & echo $!); exec sleep 200";
    for ending in ["ranks", "launcher", "supervisor"] {
        let mut job = Shell::start(&format!("exec allhands run -n 2 sh -c '{rank}'"));
        let ids = [job.line().unwrap(), job.line().unwrap()].join(" ");
        let pids: Vec<Pid> = ids.split(' ').map(|id| Pid::from_raw(id.parse().unwrap()).unwrap()).collect();
        match ending {
            "ranks" => kill_process_group(job.pid(), Signal::TERM),
            "launcher" => kill_process(job.pid(), Signal::KILL),
            _ => kill_process(pids[0], Signal::KILL),
        }
        .unwrap();
        assert_ne!(job.finish().status, 0);
        // The supervisor may stay a zombie for as long as init likes.
        let mut started = pids.iter().filter(|&&pid| pid != pids[0]);
        assert_eq!(started.find(|pid| Path::new(&format!("/proc/{}", pid.as_raw_nonzero())).exists()), None);
    }
}

#[test]
fn a_successful_job_leaves_nothing_behind_and_spares_bystanders() {
    let mut job =
        Shell::start("sleep 200 >&- 2>&- & echo $!; exec allhands run -n 2 sh -c 'sleep 200 & echo $!'");
    let lines = job.finish().exits(0).lines;
    let alive: Vec<bool> = lines.iter().map(|pid| Path::new(&format!("/proc/{pid}/cwd")).exists()).collect();
    kill_process(Pid::from_raw(lines[0].parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    assert_eq!(alive, [true, false, false]);
}

#[test]
fn a_stalled_reader_does_not_keep_the_ranks_alive() {
    let ranks = "sh -c 'echo $$ >> $SCRATCH/ranks; exec yes'";
    let both_started = "until [ \"$(wc -l < $SCRATCH/ranks)\" = 2 ]; do sleep 0.01; done";
    let mut job = Shell::start(&format!(
        "touch $SCRATCH/ranks; mkfifo $SCRATCH/pipe; exec 3<> $SCRATCH/pipe
         ({both_started}; sleep 0.2; cat $SCRATCH/ranks) 3>&- & exec allhands run -n 2 {ranks} >&3"
    ));
    let ranks = [job.line().unwrap(), job.line().unwrap()];
    kill_process(job.pid(), Signal::TERM).unwrap();
    let began = Instant::now();
    while ranks.iter().any(|pid| Path::new(&format!("/proc/{pid}")).exists()) {
        assert!(began.elapsed() < WATCHDOG);
        thread::sleep(Duration::from_millis(10));
    }
    kill_process(job.pid(), Signal::KILL).unwrap();
    job.finish();
}

#[test]
fn ranks_get_cores_of_their_own_when_there_are_enough() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap().count();
    let usable = |options: String| sh(&format!("allhands run {options} nproc")).exits(0).lines;
    assert_eq!(usable(format!("-n {cpus}")), vec!["1"; cpus as usize]);
    let lists = sh(&format!("allhands run -n {cpus} grep Cpus_allowed_list /proc/self/status")).sorted();
    assert!(lists.len() == cpus as usize && lists.windows(2).all(|pair| pair[0] != pair[1]), "{lists:?}");
    for (ranks, options) in [(cpus, "--no-bind"), (cpus + 1, "")] {
        assert_eq!(usable(format!("-n {ranks} {options}")), vec![cpus.to_string(); ranks as usize]);
    }
}

#[test]
fn many_ranks_fit_a_low_descriptor_limit_and_keep_it() {
    let lines = sh("ulimit -Sn 64; allhands run -n 100 sh -c 'ulimit -Sn'").exits(0).lines;
    assert_eq!(lines, ["64"; 100]);
    sh("ulimit -n 64; allhands run -n 100 sleep 200").exits(126).says(1, "raise `ulimit -n`");
}

#[test]
fn mistakes_are_explained() {
    sh("allhands run -n 2 no-such-program").exits(127).says(1, "cannot start no-such-program");
    sh("allhands run -n 2 target/release/none").exits(127).says(1, "check the path");
    sh("allhands run -n 2 /dev/null").exits(126).says(1, "executable file");
    sh("allhands run -n 0 true").exits(2).says(1, "from 1 to");
    sh("allhands run -np 2 true").exits(2).says(1, "write -n, not -np");
    sh("allhands run -n 2 --nodes 3 true").exits(1).says(1, "needs at least 3 ranks");
    sh("allhands run -n 2 --keep-goin true").exits(2).says(1, "unexpected argument");
}

#[test]
fn variables_of_a_larger_job_are_not_silently_replaced() {
    let address = "ALLHANDS_RENDEZVOUS=127.0.0.1:29400";
    sh(&format!(
        "export {address} ALLHANDS_SIZE=4; allhands run -n 2 echo started & allhands run -n 2 echo started"
    ))
    .exits(1)
    .says(2, "ALLHANDS_SIZE is 4")
    .says(0, "started");
    for variables in ["", "ALLHANDS_SIZE=2", "ALLHANDS_RANK=1 ALLHANDS_SIZE=4"] {
        sh(&format!("{address} {variables} allhands run -n 2 $RANK_PROGRAM"))
            .met(2)
            .says(1, "ALLHANDS_RENDEZVOUS is not used");
    }
    assert_eq!(sh("allhands run -n 1 allhands run -n 2 echo nested").exits(0).lines, ["nested"; 2]);
}

#[test]
fn completions_are_a_script_that_the_shell_accepts() {
    let complete = "COMP_WORDS=(allhands run --keep); COMP_CWORD=2; _allhands allhands --keep run";
    let lines = sh(&format!("source <(allhands completions bash); {complete}; echo $COMPREPLY")).lines;
    assert_eq!(lines, ["--keep-going"]);
}
