//! `from_env` under each launcher. scripts/interop-slurm does the same for Slurm.

use crate::shell::{PEERS, sh};

const OPEN: &str = "a listener is open to other hosts";

struct Mpi {
    launcher: String,
    library: String,
    /// The options that start ranks through `$SCRATCH/rsh` on the hosts `$HOSTS`.
    remotely: &'static str,
}

fn mpis() -> [Mpi; 3] {
    let peers = &*PEERS;
    [
        Mpi {
            launcher: "/usr/bin/mpirun.openmpi --oversubscribe".into(),
            library: "libmpi.so.40".into(),
            remotely: "--mca plm_rsh_agent $SCRATCH/rsh --mca rtc ^hwloc --bind-to none -H $HOSTS",
        },
        Mpi {
            // PMIx 5.0.8's server answers PMIx_Finalize just before it notes the call. If the thread that it wakes
            // preempts it there, it counts the rank as lost, and a later MPI_Init hangs. Batch threads never preempt.
            launcher: format!("chrt --batch 0 {peers}/ompi/bin/mpirun --oversubscribe"),
            library: format!("{peers}/ompi/lib/libmpi.so.40"),
            remotely: "--prtemca plm_ssh_agent $SCRATCH/rsh --bind-to none -H $HOSTS",
        },
        Mpi {
            launcher: format!("{peers}/mpich/bin/mpiexec"),
            library: format!("{peers}/mpich/lib/libmpi.so.12"),
            remotely: "-launcher rsh -launcher-exec $SCRATCH/rsh -iface wire -hosts $HOSTS",
        },
    ]
}

/// Defines `far`, which runs a command on a second host: a network namespace at 10.9.0.2. This one is 10.9.0.1.
pub const TWO_HOSTS: &str = r#"
    set -e
    unshare --net --uts sh -c 'hostname far; echo; exec sleep 100' > $SCRATCH/ready & FAR=$!
    trap 'kill $FAR' EXIT
    until [ -s $SCRATCH/ready ]; do sleep 0.01; done
    far() { nsenter -t $FAR --net --uts "$@"; }
    ip link add wire type veth peer name wire netns $FAR
    ip address add 10.9.0.1/24 dev wire; ip link set wire up
    far sh -c 'ip address add 10.9.0.2/24 dev wire; ip link set wire up; ip link set lo up'
    until ip link show wire | grep -q 'state UP' && far ip link show wire | grep -q 'state UP'; do sleep 0.01; done
    HOSTS=10.9.0.1,10.9.0.2
    export UCX_NET_DEVICES=wire
    cat > $SCRATCH/rsh <<END
#!/bin/sh
[ \$1 = 10.9.0.2 ] && there="nsenter -t $FAR --net --uts"; shift; exec \$there sh -c "\$*"
END
    chmod +x $SCRATCH/rsh
"#;

/// UCX finds interfaces in /sys, which shows the network namespace that mounted it.
pub const OWN_SYSFS: &str = r#"unshare --mount sh -c 'mount -t sysfs none /sys && exec "$@"' -"#;

/// Starts the given ranks in the background with torchrun's variables, and fails if one of them does.
fn torchrun(ranks: &str, variables: &str) -> String {
    format!(
        "jobs=; for rank in {ranks}; do RANK=$rank {variables} $RANK_PROGRAM & jobs=\"$jobs $!\"; done
         status=0; for job in $jobs; do wait $job || status=$?; done; (exit $status)"
    )
}

#[test]
fn with_no_launcher_a_process_is_alone() {
    sh("$RANK_PROGRAM").met(1);
    sh("RANK=0 WORLD_SIZE=1 $RANK_PROGRAM").met(1);
}

#[test]
fn under_allhands_run() {
    sh("allhands run -n 5 $RANK_PROGRAM").met(5).says(0, OPEN);
    sh("allhands run -n 2 sh -c '$RANK_PROGRAM && $RANK_PROGRAM'").exits(0).says(4, "of 2 is done");
}

#[test]
fn under_mpi_launchers_on_one_host() {
    for Mpi { launcher, .. } in mpis() {
        sh(&format!("{launcher} -n 3 $RANK_PROGRAM")).met(3).says(0, OPEN);
    }
}

#[test]
fn under_mpi_launchers_on_two_hosts() {
    for Mpi { launcher, remotely, library } in mpis() {
        // Open MPI 5 adds its own libraries to the search path of remote ranks only, and UCX must match.
        let ucx = format!("ALLHANDS_UCX_PATH={}/ompi/lib", *PEERS);
        let job = format!("{ucx} {launcher} {remotely} -n 2 {OWN_SYSFS} $RANK_PROGRAM");
        sh(&format!("{TWO_HOSTS} {job}")).met(2).says(1, OPEN);

        let transports = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self UCX_TLS=tcp,self";
        // Whichever comes first leaves a copy of rank 0's keys on the other host.
        for order in ["init,meet,finalize", "meet,init,finalize"] {
            sh(&format!("{TWO_HOSTS} {transports} TEST_MPI={library} TEST_ORDER={order} {job}")).met(2);
        }
    }
}

#[test]
fn beside_an_mpi_library() {
    for Mpi { launcher, library, .. } in mpis() {
        for order in ["init,meet,finalize,meet", "meet,init,meet,finalize"] {
            sh(&format!("TEST_MPI={library} TEST_ORDER={order} {launcher} -n 2 $RANK_PROGRAM")).met(2);
        }
    }
}

#[test]
fn mpi_launchers_name_a_rank_that_never_joins() {
    std::thread::scope(|scope| {
        for (Mpi { launcher, .. }, absent) in
            [0, 1].into_iter().flat_map(|rank| mpis().map(|mpi| (mpi, rank)))
        {
            let rank = format!(
                "if [ ${{PMIX_RANK:-$PMI_RANK}} = {absent} ]; then until [ -e $SCRATCH/over ]; do sleep 0.1; done
                 else $RANK_PROGRAM; touch $SCRATCH/over; fi"
            );
            let script = format!(
                "cat > $SCRATCH/rank <<'END'\n{rank}\nEND\nTEST_TIMEOUT=1 {launcher} -n 2 sh $SCRATCH/rank"
            );
            scope.spawn(move || sh(&script).says(1, &format!("rank {absent} did not join within 1s")));
        }
    });
}

#[test]
fn nested_launchers_mean_the_inner_one() {
    for Mpi { launcher, .. } in &mpis()[1..] {
        sh(&format!("{launcher} -n 2 allhands run -n 3 $RANK_PROGRAM")).exits(0).says(6, "of 3 is done");
        sh(&format!("allhands run -n 1 --no-bind {launcher} -n 2 $RANK_PROGRAM")).met(2);
    }
    let inner = torchrun("0 1 2", "WORLD_SIZE=3 MASTER_ADDR=localhost");
    sh(&format!("allhands run -n 1 bash -c '{inner}'")).met(3);
    sh("RANK=7 WORLD_SIZE=8 MASTER_ADDR=localhost allhands run -n 2 $RANK_PROGRAM").met(2);
}

#[test]
fn torchrun_variables_leave_master_port_alone_and_pass_taken_ports() {
    let variables = "WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500";
    sh(&torchrun("2 1 0", &format!("{variables} TEST_HOLD=29500,29501"))).met(3).says(0, OPEN);
    sh(&torchrun("2 1 0", &format!("{variables} TEST_HOLD=29500,29637"))).met(3);
    sh(&torchrun("0 1", "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=unknown.invalid")).met(2).says(0, OPEN);
}

#[test]
fn jobs_whose_ports_overlap_stay_apart() {
    // The first job's second choice of port is the second job's first.
    let first = torchrun("0 1", "WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=29500 TEST_HOLD=29637");
    let second = torchrun("0 1 2", "WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=29637");
    sh(&format!("({first}) & other=$!; ({second}) && wait $other")).met(2).met(3);
}

#[test]
fn a_name_may_resolve_late() {
    let job = torchrun("0 1", "WORLD_SIZE=2 MASTER_ADDR=late.invalid");
    let hosts = "touch $SCRATCH/hosts; mount --bind $SCRATCH/hosts /etc/hosts || exit";
    let later = "(sleep 1; echo 127.0.0.1 late.invalid >> $SCRATCH/hosts) &";
    sh(&format!("unshare --mount bash -c '{hosts}; {later} {job}'")).met(2);
    sh("RANK=1 WORLD_SIZE=2 MASTER_ADDR=never.invalid TEST_TIMEOUT=1 $RANK_PROGRAM")
        .says(1, "does not resolve");
}

#[test]
fn ranks_may_know_different_addresses_of_a_name() {
    let both = "::1 first.invalid\\n127.0.0.1 first.invalid\\n127.0.0.1 first.invalid";
    let no_ipv6 = "ip address del ::1/128 dev lo;";
    for (setup, known_to_rank_1) in [
        ("", "127.0.0.1"),
        ("", "::1"),
        (no_ipv6, "127.0.0.1"),
        ("export ALLHANDS_TOKEN=secret;", "127.0.0.1"),
        ("export ALLHANDS_TOKEN=secret;", "::1"),
    ] {
        let rank =
            "unshare --mount sh -c 'mount --bind $SCRATCH/hosts$RANK /etc/hosts && exec $RANK_PROGRAM'";
        sh(&format!(
            "{setup} printf '{both}\\n' > $SCRATCH/hosts0; echo {known_to_rank_1} first.invalid > $SCRATCH/hosts1
             export WORLD_SIZE=2 MASTER_ADDR=first.invalid TEST_TIMEOUT=15 RESOLV_MULTI=on
             RANK=0 {rank} & RANK=1 {rank} && wait $!"
        ))
        .met(2)
        .says(usize::from(setup.contains("TOKEN")), OPEN);
    }
}

#[test]
fn off_loopback_a_token_is_needed_unless_waived() {
    let job = |security: &str| {
        let variables = format!("WORLD_SIZE=2 MASTER_ADDR=10.9.0.1 {security}");
        sh(&format!(
            "{TWO_HOSTS} RANK=0 {variables} {OWN_SYSFS} $RANK_PROGRAM & near=$!; status=0
            far env RANK=1 {variables} {OWN_SYSFS} $RANK_PROGRAM || status=$?; wait $near; exit $status"
        ))
    };
    job("").exits(9).says(2, "is not on loopback, so it needs a token");
    job("ALLHANDS_TOKEN=secret").met(2);
    job("ALLHANDS_NO_TOKEN=1").met(2);
}

#[test]
fn a_killed_rank_is_named_even_if_it_was_the_server() {
    for victim in [0, 2] {
        let variables = format!("WORLD_SIZE=3 MASTER_ADDR=localhost TEST_KILL={victim}");
        sh(&torchrun("0 1 2", &variables)).says(2, &format!("failed: rank {victim} has left"));
    }
}

#[test]
fn leftover_variables_are_an_error_and_not_a_lone_rank() {
    for (variables, words) in [
        ("WORLD_SIZE=2", "but not RANK"),
        ("PMI_RANK=0 PMI_SIZE=2 PMI_FD=99", "PMI_FD is 99"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=gone", "PMIX_NAMESPACE and PMIX_RANK are set, but"),
        ("PMIX_RANK=0 PMIX_NAMESPACE=gone ALLHANDS_LIBPMIX=/nowhere", "libpmix does not load"),
        ("ALLHANDS_RANK=0 ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS=node", "ALLHANDS_RENDEZVOUS: \"node\""),
        (
            "ALLHANDS_RANK=0 ALLHANDS_SIZE=2 ALLHANDS_RENDEZVOUS=localhost:9 ALLHANDS_LAUNCHER_PID=1",
            "left over",
        ),
    ] {
        sh(&format!("{variables} $RANK_PROGRAM")).exits(9).says(1, words);
    }
}
