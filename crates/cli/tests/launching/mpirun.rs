//! What `allhands mpirun` hands to the ranks. An empty library stands in for each of ours.

use crate::shell::{Finished, PEERS, sh};

/// Runs `script` in a prefix that has `bin/allhands` and a `lib` folder, with `mpi` first on PATH.
fn installed(mpi: &str, script: &str) -> Finished {
    sh(&format!(
        "cd $SCRATCH; mkdir -p bin lib/allhands; cp $(command -v allhands) bin; PATH=$PWD/bin:{mpi}:$PATH; hash -r
         library() {{ cc -shared -x c /dev/null -o \"$1\"; }}
         show='echo \"${{LD_PRELOAD//$SCRATCH}} $OMPI_MCA_coll_ucc_enable $OMPI_MCA_coll_ucc_priority $ALLHANDS_REPORT\"'
         {script}"
    ))
}

fn with_ucc(script: &str) -> Finished {
    installed(&format!("{}/ompi/bin", *PEERS), script)
}

#[test]
fn every_program_gets_the_library_the_switches_and_the_users_preloads() {
    let script = "library lib/allhands/libucc.so; library a.so; library b.so
        LD_PRELOAD=$PWD/a.so allhands mpirun --ucc --report --oversubscribe \
            -n 1 bash -c \"$show\" : -n 1 -x LD_PRELOAD=$PWD/b.so bash -c \"$show\"";
    let lines = with_ucc(script).exits(0).sorted();
    assert_eq!(lines, ["/a.so:/lib/allhands/libucc.so 1 100 1", "/b.so:/lib/allhands/libucc.so 1 100 1"]);
}

#[test]
fn any_mpi_gets_the_preload_after_the_users_own() {
    let job = |own: &str| {
        format!(
            "library lib/liballhands_preload.so; library a.so; library b.so
             show='echo \"${{LD_PRELOAD//$SCRATCH}} $ALLHANDS_OTHER_WORLDS $ALLHANDS_REPORT$OMPI_MCA_coll_ucc_enable\"'
             LD_PRELOAD=$PWD/a.so allhands mpirun --report -n 1 bash -c \"$show\" : -n 1 {own} bash -c \"$show\""
        )
    };
    let open_mpi = job("-x LD_PRELOAD=$PWD/b.so");
    for finished in [
        installed("/usr/bin", &format!("ln -s /usr/bin/mpirun.openmpi bin/mpirun; {open_mpi}")),
        with_ucc(&open_mpi),
        installed(&format!("{}/mpich/bin", *PEERS), &job("-env LD_PRELOAD $PWD/b.so")),
        installed(&format!("{}/mpich/bin", *PEERS), &job("-env LD_PRELOAD=$PWD/b.so")),
    ] {
        let expected = ["a", "b"].map(|own| format!("/{own}.so:/lib/liballhands_preload.so on 1"));
        assert_eq!(finished.exits(0).sorted(), expected);
    }
}

#[test]
fn the_users_choices_and_the_ranks_status_come_through() {
    let script = "library bin/libucc.so; library own.so
        ALLHANDS_LIBUCC=own.so allhands mpirun --mca coll_ucc_priority 50 -n 1 bash -c \"$show; exit 6\"";
    with_ucc(script).exits(6).says(1, "/own.so 1 50 ");
}

#[test]
fn our_options_may_follow_those_of_mpirun_but_not_the_program() {
    let script = "library lib/libucc.so
        allhands mpirun -n 1 --report --ucc bash -c \"$show \\$0\" --report";
    with_ucc(script).exits(0).says(1, "/lib/libucc.so 1 100 1 --report");
}

#[test]
fn a_missing_or_broken_library_is_explained() {
    with_ucc("allhands mpirun -n 1 true").exits(1).says(1, "there is no liballhands_preload.so at");
    with_ucc("allhands mpirun --ucc -n 1 true").exits(1).says(1, "there is no libucc.so at");
    with_ucc("echo text > lib/liballhands_preload.so; allhands mpirun -n 1 true")
        .exits(1)
        .says(1, "cannot be preloaded");
    with_ucc("echo text > lib/libucc.so; allhands mpirun --ucc -n 1 true")
        .exits(1)
        .says(1, "cannot be preloaded");
    with_ucc("library 'a b'; ALLHANDS_LIBUCC='a b' allhands mpirun -n 1 true")
        .exits(1)
        .says(1, "splits at spaces");
}

#[test]
fn an_mpi_that_cannot_use_the_library_is_explained() {
    let job = "library lib/libucc.so; allhands mpirun --ucc -n 1 echo started";
    let debians = format!("ln -s /usr/bin/mpirun.openmpi bin/mpirun; {job}");
    installed("/usr/bin", &debians)
        .exits(1)
        .says(1, "this Open MPI was built without UCC")
        .says(0, "started");
    installed(&format!("{}/mpich/bin", *PEERS), job).exits(1).says(1, "is not Open MPI's");
    with_ucc("library lib/libucc.so; PATH=$PWD/bin allhands mpirun --ucc -n 1 true")
        .exits(1)
        .says(1, "no mpirun on PATH");
}
