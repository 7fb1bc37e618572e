//! One `allhands run` on each of several hosts.

use crate::failures::rank_program;
use crate::launchers::{OWN_SYSFS, TWO_HOSTS};
use crate::shell::{Finished, sh};

/// Runs a launcher with `near` on host 0 and one with `far` on host 1, in two network namespaces, and meanwhile
/// `script`. Each launcher's lines get its host in front, and a last one gives its status.
fn on_two_hosts(near: &str, far: &str, script: &str) -> Finished {
    sh(&format!(
        r#"{TWO_HOSTS} set +e; unset UCX_NET_DEVICES; export ALLHANDS_TOKEN=secret
        launch() {{
            host=$1; shift; [ $host = 0 ] && there= || there="nsenter -t $FAR --net --uts"
            ($there {OWN_SYSFS} allhands run --hosts 2 --host-index $host --rendezvous 10.9.0.1:29400 "$@" &
             echo $! > $SCRATCH/launcher$host; wait $!; echo "status $?.") 2>&1 | sed -u "s/^/$host: /"
        }}
        await() {{ for file; do until [ -s $SCRATCH/$file ]; do sleep 0.01; done; done; }}
        launch 1 {far} & far=$!
        launch 0 {near} & near=$!
        {script}
        wait $near $far"#
    ))
}

/// Starts `allhands run` on loopback with each of `options`, and prints their statuses.
fn on_loopback(variables: &str, options: &[&str]) -> Finished {
    let launch = |options: &&str| format!("(allhands run {options}; echo \"status $?.\") &");
    let launches = String::from_iter(options.iter().map(launch));
    sh(&format!("export ALLHANDS_RENDEZVOUS=127.0.0.1:29400 {variables}; {launches} wait"))
}

#[test]
fn hosts_with_different_numbers_of_ranks_form_one_job() {
    let job = |ranks| format!("-n {ranks} sh -c 'echo I am $ALLHANDS_RANK; exec $RANK_PROGRAM'");
    on_two_hosts(&job(2), &job(3), "").met(5).says(1, "0: I am 1").says(1, "1: I am 2").says(2, "status 0.");
}

#[test]
fn the_address_and_the_size_may_come_from_variables() {
    let options = [2, 0, 1].map(|host| format!("-n 2 --hosts 3 --host-index {host} $RANK_PROGRAM"));
    let options = options.each_ref().map(String::as_str);
    on_loopback("ALLHANDS_SIZE=6", &options).met(6).says(3, "status 0.").says(0, "not used");
    on_loopback("ALLHANDS_SIZE=4", &options).says(3, "ALLHANDS_SIZE is 4").says(3, "status 1.");
}

#[test]
fn a_failure_on_either_host_ends_the_job_on_both_and_is_named() {
    for (failing, others) in [(0, "ranks 1-3"), (3, "ranks 0-2")] {
        let job =
            format!("-n 2 --grace 0.1 sh -c '[ $ALLHANDS_RANK = {failing} ] && exit 7; exec sleep 1000'");
        on_two_hosts(&job, &job, "")
            .says(
                2,
                &format!("rank {failing} failed first: it exited with status 7; {others} had to be stopped"),
            )
            .says(2, "status 7.");
    }
}

#[test]
fn ranks_learn_of_one_that_ended_on_another_host_without_joining() {
    on_two_hosts("-n 1 --grace 60 $RANK_PROGRAM", "-n 1 --grace 60 no-such-program", "")
        .says(1, "1: allhands: cannot start no-such-program")
        .says(1, "0: failed: rank 1 has left: it exited with status 127")
        .says(2, "rank 1 failed first")
        .says(2, "status 127.");
}

#[test]
fn a_launcher_that_is_killed_or_interrupted_ends_the_job_on_the_other_host() {
    let job = "-n 1 --grace 0.1 sh -c 'echo > $SCRATCH/rank$ALLHANDS_RANK; exec sleep 1000'";
    for (host, other) in [(0, 1), (1, 0)] {
        let signal = |name| {
            on_two_hosts(
                job,
                job,
                &format!("await rank0 rank1 launcher{host}; kill -{name} $(< $SCRATCH/launcher{host})"),
            )
        };
        signal("KILL")
            .says(1, &format!("rank {host} failed first: it was lost with the launcher of host {host}"))
            .says(1, &format!("{other}: status 137."));
        signal("TERM").says(2, "status 143.");
    }
}

#[test]
fn a_launcher_whose_own_ranks_have_finished_can_interrupt_the_job() {
    for host in [0, 1] {
        let rank =
            format!("echo > $SCRATCH/rank$ALLHANDS_RANK; [ $ALLHANDS_RANK = {host} ] || exec sleep 1000");
        let job = format!("-n 1 --grace 0.1 sh -c '{rank}'");
        let script =
            format!("await rank0 rank1 launcher{host}; sleep 0.5; kill -TERM $(< $SCRATCH/launcher{host})");
        on_two_hosts(&job, &job, &script).says(2, "the job was interrupted").says(2, "status 143.");
    }
}

#[test]
fn a_job_that_is_ending_does_not_wait_long_for_a_host_that_is_cut_off() {
    let rank = "echo > $SCRATCH/rank$ALLHANDS_RANK; until [ -e $SCRATCH/cut ]; do sleep 0.01; done; exit 7";
    let job = format!("-n 1 --grace 0 sh -c '{rank}'");
    on_two_hosts(&job, &job, "await rank0 rank1; far ip link set wire down; touch $SCRATCH/cut")
        .says(1, "0: allhands: rank 0 failed first: it exited with status 7")
        .says(1, "1: allhands: rank 1 failed first: it exited with status 7")
        .says(2, "status 7.");
}

#[test]
fn with_keep_going_a_host_goes_on_without_the_other() {
    for (lost, other) in [(0, 1), (1, 0)] {
        let rank = format!(
            "echo > $SCRATCH/rank$ALLHANDS_RANK; [ $ALLHANDS_RANK = {lost} ] && exec sleep 1000
                            until [ -e $SCRATCH/killed ]; do sleep 0.01; done; sleep 0.5"
        );
        let job = format!("-n 1 --keep-going --grace 0 sh -c '{rank}'");
        let script = format!(
            "await rank0 rank1 launcher{lost}; kill -KILL $(< $SCRATCH/launcher{lost}); touch $SCRATCH/killed"
        );
        on_two_hosts(&job, &job, &script)
            .says(1, &format!("{other}: allhands: finished without rank {lost}"))
            .says(1, &format!("{other}: status 0."));
    }
}

#[test]
fn a_rank_that_was_shrunk_away_is_ended_on_its_own_host() {
    let job = |ranks| format!("-n {ranks} --keep-going --grace 0.1 {}", rank_program("shrink", 2));
    on_two_hosts(&job(2), &job(1), "").says(2, "finished without rank 2").says(2, "status 0.");
}

#[test]
fn launchers_that_disagree_all_say_so_and_start_nothing() {
    for (second, words) in [
        ("--hosts 3 --host-index 1", "give all hosts the same --hosts"),
        ("--hosts 2 --host-index 1 --keep-going", "has --keep-going; give it to all or none"),
    ] {
        on_loopback(
            "",
            &["-n 1 --hosts 2 --host-index 0 echo started", &format!("-n 1 {second} echo started")],
        )
        .says(2, words)
        .says(2, "status 1.")
        .says(0, "started");
    }
}

#[test]
fn mistakes_are_explained() {
    for (options, status, words) in [
        ("--hosts 2", 2, "required arguments were not provided"),
        ("--host-index 0", 2, "required arguments were not provided"),
        ("--rendezvous localhost:29400", 2, "required arguments were not provided"),
        ("--hosts 2 --host-index 0 --nodes 1", 2, "cannot be used with"),
        ("--hosts 2 --host-index 0", 1, "needs host 0's address"),
        ("--hosts 2 --host-index 2", 1, "2 hosts are 0 to 1"),
        ("--hosts 2 --host-index 0 --rendezvous node", 1, "write host:port"),
        ("--hosts 2 --host-index 1 --rendezvous 10.9.0.1:29400", 1, "needs a token"),
        ("--hosts 3 --host-index 0 --rendezvous localhost:29400", 1, "hosts 1-2 did not join"),
        ("--hosts 2 --host-index 1 --rendezvous localhost:29400", 1, "host 1 could not reach host 0"),
    ] {
        sh(&format!("ALLHANDS_BOOTSTRAP_TIMEOUT=1s allhands run -n 1 {options} true"))
            .exits(status)
            .says(1, words);
    }
    sh("timeout 0.5 allhands run -n 1 --hosts 2 --host-index 0 --rendezvous localhost:29400 true").exits(124);
}
