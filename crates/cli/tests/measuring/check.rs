use serde_json::json;

use crate::json;
use crate::shell::sh;

#[test]
fn it_reports_the_transport_between_each_pair() {
    for (network, far) in [("UCX", "UCX tcp/lo"), ("TCP", "TCP lo")] {
        let settings = format!("ALLHANDS_NETWORK={network} ALLHANDS_SINGLE_COPY=off");
        let report = json(&format!("{settings} allhands check -n 4 --nodes 2 --json"), 0);
        assert_eq!(report["passed"], true);
        assert_eq!(report["tests"].as_array().unwrap().len(), 19);
        let near = "shared memory";
        assert_eq!(report["ranks"][0]["peers"], json!({ near: [1], far: [2, 3] }));
        assert_eq!(report["ranks"][3]["peers"], json!({ near: [2], far: [0, 1] }));
        assert_eq!(report["network"], format!("{network}, because ALLHANDS_NETWORK says so"));
    }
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
