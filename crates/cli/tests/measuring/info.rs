use serde_json::json;

use crate::json;
use crate::shell::sh;

#[test]
fn it_lists_devices_and_marks_the_best() {
    let found = json("allhands info --json", 0);
    let domains = found["ucx"]["domains"].as_array().unwrap();
    let devices = domains.iter().flat_map(|domain| domain["devices"].as_array().unwrap());
    let best: Vec<_> = devices.filter(|device| device["best"] == true).collect();
    assert_eq!(best.len(), 1);
    assert_eq!((&best[0]["transport"], &best[0]["name"]), (&json!("tcp"), &json!("lo")));
    assert!(best[0]["latency_ns"].as_u64() > Some(0) && best[0]["bandwidth_gb_s"].as_f64() > Some(0.0));
    assert_eq!((&found["shared_memory"]["works"], &found["network"]["works"]), (&json!(true), &json!(true)));
    sh("allhands info").exits(0).says(1, "* tcp").says(1, "ALLHANDS_WINDOW");
}

#[test]
fn it_says_which_network_would_be_used_and_why() {
    sh("UCX_TLS=tcp allhands info").exits(0).says(1, "between hosts  UCX, because UCX_TLS is set");
    sh("ALLHANDS_UCX_PATH=none allhands info")
        .exits(0)
        .says(1, "network (TCP)  works, at 127.0.0.1 (lo)")
        .says(1, "between hosts  TCP, because");
    sh("ALLHANDS_UCX_PATH=none ALLHANDS_DEVICES=nothing0 allhands info > /dev/null")
        .exits(1)
        .says(1, "some of: lo");
}

#[test]
fn it_leaves_no_trace() {
    sh("cd $SCRATCH; ALLHANDS_TRACE=timelines allhands info > /dev/null && ls").exits(0).says(0, "timelines");
}

#[test]
fn its_verdict_on_single_copy_is_what_two_processes_find() {
    for setting in ["off", "on"] {
        let run = |command| json(&format!("ALLHANDS_SINGLE_COPY={setting} allhands {command} --json"), 0);
        let is_used = run("check")["ranks"][0]["peers"]["shared memory with single copy"].is_array();
        assert_eq!(run("info")["single_copy"]["works"], is_used);
    }
}

#[test]
fn it_says_why_something_does_not_work() {
    sh("ALLHANDS_UCX_PATH=none allhands info")
        .exits(0)
        .says(1, "shared memory  works")
        .says(1, "network (UCX)  no:");
    for (setting, subject, cause) in [
        ("ALLHANDS_SHM=off", "shared_memory", "ALLHANDS_SHM is off"),
        ("UCX_TLS=tcp", "shared_memory", "`tcp` leaves it out"),
        ("ALLHANDS_SINGLE_COPY=off", "single_copy", "ALLHANDS_SINGLE_COPY is off"),
        (
            "unshare --ipc sh -c 'echo 4096 > /proc/sys/kernel/shmmax && exec \"$@\"' sh",
            "shared_memory",
            "shmmax",
        ),
    ] {
        let verdict = &json(&format!("{setting} allhands info --json"), 0)[subject];
        assert!(verdict["cause"].as_str().is_some_and(|text| text.contains(cause)), "{setting}: {verdict}");
    }
}

#[test]
fn an_empty_or_unmatched_list_is_an_error_that_lists_what_exists() {
    for setting in [
        "ALLHANDS_DEVICES=nothing0",
        "ALLHANDS_TRANSPORTS=rc",
        "UCX_NET_DEVICES=",
        "printf 'version = 1\\ndevices = []' > $SCRATCH/f; ALLHANDS_FILE=$SCRATCH/f",
    ] {
        sh(&format!("{setting} allhands info > /dev/null")).exits(1).says(1, "tcp/lo");
    }
}

#[test]
fn it_shows_each_origin_in_spite_of_mistakes() {
    let found = json(
        r"printf 'version = 1\nwindow = 1m\nchek = on\ntimeout = 5\n[[rules]]\nradix = 3' > $SCRATCH/f
          ALLHANDS_TIMEOUT=9 ALLHANDS_FILE=$SCRATCH/f ALLHANDS_TUNE=bcast:@dbt ALLHANDS_LOGG=1 allhands info --json",
        1,
    );
    for (name, value, origin) in
        [("WINDOW", "1m", "file"), ("TIMEOUT", "9", "environment"), ("CHECK", "off", "default")]
    {
        let setting = &found["settings"][format!("ALLHANDS_{name}")];
        assert_eq!((&setting["value"], &setting["origin"]), (&json!(value), &json!(origin)));
    }
    assert_eq!(found["rules"], json!(["bcast:@dbt", "radix=3"]));
    let mistakes = found["mistakes"].to_string();
    assert!(
        mistakes.contains("line 3: ALLHANDS_CHEK") && mistakes.contains("mean ALLHANDS_LOG?"),
        "{mistakes}"
    );
    assert!(found["ucx"]["version"].is_string());
}

#[test]
fn a_program_sees_the_origins_of_its_own_settings() {
    use allhands::discovery::Origin;

    let path = std::env::temp_dir().join(format!("allhands-origins-{}.toml", std::process::id()));
    std::fs::write(&path, "version = 1\nwindow = 1m\nservice_throttle = 5").unwrap();
    let builder = allhands::Context::builder().set("window", "2m").file(&path);
    std::fs::remove_file(&path).unwrap();
    let settings = builder.threads(1, |world| Ok(world.context().settings())).unwrap().remove(0);
    let find = |name| settings.iter().find(|it| it.name == name).map(|it| (it.value.as_str(), it.origin));
    assert_eq!(find("ALLHANDS_WINDOW"), Some(("2m", Origin::Code)));
    assert_eq!(find("ALLHANDS_SERVICE_THROTTLE"), Some(("5", Origin::File)));
}
