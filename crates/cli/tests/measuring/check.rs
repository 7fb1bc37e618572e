use serde_json::json;

use crate::json;
use crate::shell::sh;

#[test]
fn it_reports_the_transport_between_each_pair() {
    let report = json("ALLHANDS_SINGLE_COPY=off allhands check -n 4 --nodes 2 --json", 0);
    assert_eq!(report["passed"], true);
    assert_eq!(report["tests"].as_array().unwrap().len(), 19);
    let near = "shared memory";
    assert_eq!(report["ranks"][0]["peers"], json!({ near: [1], "UCX tcp/lo": [2, 3] }));
    assert_eq!(report["ranks"][3]["peers"], json!({ near: [2], "UCX tcp/lo": [0, 1] }));
}

#[test]
fn a_failing_collective_fails_the_check_and_the_others_still_run() {
    sh("ALLHANDS_TUNE=gather:0 /usr/bin/mpirun.openmpi --oversubscribe -n 3 allhands check")
        .exits(1)
        .says(1, "FAILED")
        .says(18, " ok ")
        .says(1, "gather failed on 3 ranks, first on rank 0")
        .says(1, "1-2 by shared memory");
}
