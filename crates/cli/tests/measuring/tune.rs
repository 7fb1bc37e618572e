use serde_json::json;

use crate::shell::sh;
use crate::{column, json};

const TABLE: &str = r"cd $SCRATCH
    printf 'version = 1\nwindow = 1m\n[[rules]]\ncollective = allreduce\nalgorithm = dbt' > old.toml
    export ALLHANDS_FILE=old.toml";

#[test]
fn a_table_chooses_the_algorithm() {
    let report = json(&format!("{TABLE}; allhands bench allreduce --max 8 --time 0 --json"), 0);
    assert_eq!(report["rows"][0]["algorithm"], "dbt");
    sh(&format!(r"{TABLE}; allhands run -n 2 sh -c '[ $ALLHANDS_RANK = 0 ] || unset ALLHANDS_FILE; exec allhands check' 2>&1 |
            grep -m 1 differs"))
    .says(1, "ALLHANDS_FILE or ALLHANDS_TUNE differs");
}

#[test]
fn tuning_again_keeps_the_settings_and_replaces_the_rules() {
    let both = json(
        &format!(
            "{TABLE}; set -e; echo [
             allhands tune allreduce,barrier --max 64 --time 0 -o old.toml --force --json; echo ,
             allhands info --json; echo ]"
        ),
        0,
    );
    let (report, found) = (&both[0], &both[1]);
    assert_eq!(column(&report["cells"], "bytes"), json!([16, 64, 0]));
    for cell in report["cells"].as_array().unwrap() {
        assert_ne!(cell["default"]["algorithm"], "dbt");
        assert!(cell["ratio"].as_f64() >= Some(if cell["rule"] == true { 1.05 } else { 1.0 }), "{cell}");
    }
    assert_eq!(found["settings"]["ALLHANDS_WINDOW"]["value"], "1m");
    assert_eq!(report["rules"], found["rules"].as_array().unwrap().len());
}

#[test]
fn it_runs_under_a_launcher_and_shows_progress() {
    sh("cd $SCRATCH; ALLHANDS_REPRODUCIBLE=on allhands run -n 2 allhands tune reduce fanin --max 16 --time 0 && ls")
        .exits(0)
        .says(1, "[###############---------------]  50% reduce")
        .says(1, "of 2 cells")
        .says(3, "allhands.toml");
}

#[test]
fn it_refuses_before_measuring_what_it_could_not_keep() {
    sh("cd $SCRATCH; echo mine > allhands.toml; allhands tune; cat allhands.toml")
        .says(1, "--force")
        .says(1, "mine");
    sh("allhands tune -o $SCRATCH/no/such.toml").exits(1).says(1, "cannot be written").says(0, "%");
    sh("allhands tune -n 1").exits(1).says(1, "nothing to tune");
}
