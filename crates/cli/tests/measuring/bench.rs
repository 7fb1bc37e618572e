use serde_json::json;

use crate::shell::sh;
use crate::{column, json};

#[test]
fn variants_take_turns_over_the_sizes() {
    let report = json(
        "allhands bench allreduce --min 5 --max 16 --time 0 --algorithm ring --algorithm knomial:radix=2 --shared --json",
        0,
    );
    let rows = &report["rows"];
    assert_eq!(report["ranks"], 2);
    assert!(report["transports"][0].as_str().unwrap().starts_with("shared memory"));
    assert_eq!(column(rows, "bytes"), json!([8, 8, 8, 8, 16, 16, 16, 16]));
    assert_eq!((&rows[1]["variant"], &rows[1]["algorithm"]), (&json!("ring, shared"), &json!("ring")));
    assert_eq!(rows[6]["algorithm"], "knomial:radix=2");
    let volume = rows[7]["latency_us"].as_f64().unwrap() * rows[7]["bandwidth_gb_s"].as_f64().unwrap() * 1e3;
    assert!((volume - 16.0).abs() < 1e-6, "{volume}");
}

#[test]
fn bus_bandwidth_is_that_of_nccl_tests() {
    // The bytes that the busiest of 3 ranks moves, for a vector or a block of 12.
    for (collective, moved) in [
        ("allreduce", 16.0),
        ("allgather", 24.0),
        ("reduce_scatter", 24.0),
        ("alltoall", 24.0),
        ("bcast", 12.0),
    ] {
        let report = json(&format!("allhands bench {collective} -n 3 --min 12 --max 12 --time 0 --json"), 0);
        let [latency, bus] =
            ["latency_us", "bus_bandwidth_gb_s"].map(|field| report["rows"][0][field].as_f64().unwrap());
        assert!((latency * bus * 1e3 - moved).abs() < 1e-6, "{report}");
    }
    sh("for IT in reduce scan; do allhands bench $IT --max 8 --time 0; done").exits(0).says(1, "bus (GB/s)");
}

#[test]
fn it_crosses_hosts_and_draws() {
    sh("ALLHANDS_NETWORK=ucx allhands bench alltoallv -n 3 --nodes 2 --in-place --min 1k --max 2k --time 0 --plot $SCRATCH/plot.svg &&
        grep -c -e '<svg' -e '^latency' -e '^bandwidth' $SCRATCH/plot.svg | sed 's/^/found /'")
    .exits(0)
    .says(1, "alltoallv of f32 in place on 3 ranks, over UCX tcp/lo and shared memory")
    .says(1, "2 KiB")
    .says(1, "found 3");
}

#[test]
fn every_datatype_adds_up() {
    sh("for TYPE in u8 i32 i64 f16 bf16 f64; do
            allhands bench scan --datatype $TYPE --min 16k --max 16k --time 0 || exit
        done")
    .exits(0)
    .says(6, "16 KiB");
}

#[test]
fn under_a_launcher_it_is_one_rank() {
    for (launcher, ranks) in [("allhands run -n 1", 1), ("/usr/bin/mpirun.openmpi --oversubscribe -n 3", 3)] {
        assert_eq!(json(&format!("{launcher} allhands bench barrier --time 0 --json"), 0)["ranks"], ranks);
    }
    sh("allhands run -n 1 allhands bench barrier -n 4").exits(1).says(1, "leave out -n");
}

#[test]
fn mistakes_are_told_once() {
    for (command, words) in [
        ("allhands bench bcast --algorithm ring", "bcast has no algorithm `ring`"),
        ("allhands bench bcast --min 2k --max 1k", "is above --max"),
        ("allhands bench bcast --max 2", "4-byte elements"),
        ("allhands bench bcast --plot plot.png", "draws SVG"),
        ("allhands bench bcast -n 1 --min 1000000T", "no memory"),
        ("ALLHANDS_WINDW=1 allhands bench bcast", "did you mean ALLHANDS_WINDOW?"),
    ] {
        sh(command).exits(1).says(1, words);
    }
}

#[test]
fn sizes_beyond_the_memory_are_an_error() {
    let refused = |script: String| {
        let run = sh(&script).exits(1).says(0, "memory allocation of").says(0, "killed");
        assert!(
            run.lines[0].contains("no memory for") || run.lines[0].contains("cannot be allocated"),
            "{script}: {run:#?}"
        );
    };
    for subject in ["tag", "am", "put", "get", "allreduce", "alltoall --shared"] {
        for sizes in ["--min 1000G --max 1000G", "--min 18446744073709551612", "--max 1000T"] {
            refused(format!("allhands bench {subject} {sizes}"));
        }
    }
    // The host has that much, but the process may not take it.
    for subject in ["tag", "am", "put", "get", "allreduce"] {
        refused(format!("ulimit -v 800000; allhands bench {subject} --min 800M"));
    }
    refused("allhands tune allreduce --max 1000T -o $SCRATCH/table".into());
    sh("ulimit -d 400000; allhands explain alltoall -n 30000 --budget 100000000000000")
        .exits(0)
        .says(1, "lowered to");
}

#[test]
fn it_measures_and_checks_device_memory() {
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/../cuda/tests/standin/build");
    sh(&format!(
        "[ \"$GPU\" = real ] || {{ {build} $SCRATCH && export LD_LIBRARY_PATH=$SCRATCH; }}
        for IT in allreduce 'alltoall --in-place' bcast; do
            allhands bench $IT --memory cuda -n 3 --min 4k --max 4k --time 0 || exit
        done"
    ))
    .exits(0)
    .says(3, "4 KiB");
    sh("echo > $SCRATCH/libcuda.so.1; LD_LIBRARY_PATH=$SCRATCH allhands bench allreduce --memory cuda -n 1 --max 8")
        .exits(1)
        .says(1, "loading libcuda.so.1 failed");
}
