//! `allhands bench`, `tune`, `info` and `check`, as a user runs them. No test depends on how fast anything is.

mod bench;
mod check;
mod info;
#[allow(dead_code, reason = "some of it serves only the tests of launching")]
#[path = "../launching/shell.rs"]
mod shell;
mod tune;

/// The JSON that a script prints before it exits with `status`. Its standard error is shown only on another status.
#[track_caller]
fn json(script: &str, status: i32) -> serde_json::Value {
    let script =
        format!("({script}) 2> $SCRATCH/errors; S=$?; [ $S = {status} ] || cat $SCRATCH/errors; exit $S");
    let text = shell::sh(&script).exits(status).lines.join("\n");
    serde_json::from_str(&text).unwrap_or_else(|cause| panic!("{cause} in {text}"))
}

/// One field of each object in a list.
fn column(list: &serde_json::Value, field: &str) -> serde_json::Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
