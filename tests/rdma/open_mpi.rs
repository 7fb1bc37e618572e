//! `libucc.so` under Open MPI. `scripts/rdma` builds the library and the program.

use std::env;
use std::path::Path;
use std::process::Command;

use crate::common::Processes;
use crate::guest::{DEVICE, LIMIT, has_device};

#[test]
fn libucc_serves_open_mpi_over_verbs() {
    if !has_device() {
        return;
    }
    let tests = env::current_exe().unwrap();
    let built = tests.ancestors().nth(2).unwrap();
    let mut mpirun = Command::new(Path::new(&env::var_os("OPEN_MPI").unwrap()).join("bin/mpirun"));
    // Open MPI's own messages stay in shared memory, so the lanes that UCX logs are the library's.
    let options = "--allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1 --mca btl self,sm \
        --mca osc ^ucx --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 -x UCX_LOG_LEVEL=info \
        -x ALLHANDS_SHM=off -x ALLHANDS_REPORT=1 -x";
    mpirun.args(options.split(' ')).arg(format!("LD_PRELOAD={}/libucc.so", built.display()));

    let folder = tempfile::tempdir().unwrap();
    let mut processes = Processes::new(folder.path());
    processes.spawn(mpirun.arg(built.join("rdma-open-mpi")));
    processes.wait(LIMIT, |_, _| true);
    let (statuses, outputs) = processes.finish();
    let (output, lane) = (&outputs[0], format!("am(rc_verbs/{DEVICE}"));
    assert!(statuses[0].success(), "{}: {output}", statuses[0]);
    for text in
        ["allreduce 2", "alltoall 2", "bcast 2", "refused: nothing", "sent 0 messages through shared", &lane]
    {
        assert!(output.contains(text), "{text:?} is missing from: {output}");
    }
}
