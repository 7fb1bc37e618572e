//! `allhands bench` between two ranks. It checks the data itself, and no test here depends on a time.

use std::process::{Command, Output};

fn bench(arguments: &str) -> Output {
    bench_over("auto", arguments)
}

fn bench_over(network: &str, arguments: &str) -> Output {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120", env!("CARGO_BIN_EXE_allhands"), "bench"]);
    command
        .args(arguments.split(' '))
        .env("UCX_NET_DEVICES", "lo")
        .env("ALLHANDS_NETWORK", network)
        .output()
        .unwrap()
}

#[test]
fn each_test_reports_latency_bandwidth_and_rate_over_each_transport() {
    for (nodes, network, transport) in [(1, "auto", "shared memory"), (2, "ucx", "UCX"), (2, "tcp", "TCP")] {
        for test in ["tag", "am", "put", "get", "atomic"] {
            let output = bench_over(
                network,
                &format!("{test} --nodes {nodes} --min 32K --max 64K --time 0.001 --json"),
            );
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(report["transports"][0].as_str().unwrap().starts_with(transport), "{report}");
            let sizes = if test == "atomic" { [4, 8] } else { [32 << 10, 64 << 10] };
            for (index, size) in sizes.into_iter().enumerate() {
                let row = &report["rows"][index];
                assert_eq!(row["bytes"], size);
                for figure in ["latency_us", "bandwidth_gb_s", "messages_per_second"] {
                    assert!(row[figure].as_f64().unwrap() > 0.0, "{report}");
                }
            }
        }
    }
}

#[test]
fn the_table_has_a_rate_and_mistakes_are_refused() {
    assert!(String::from_utf8_lossy(&bench("tag --max 8 --time 0").stdout).contains("messages/s"));
    for (arguments, complaint) in [("put -n 3", "between 2 ranks"), ("get --in-place", "for collectives")] {
        let output = bench(arguments);
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(complaint));
    }
}
