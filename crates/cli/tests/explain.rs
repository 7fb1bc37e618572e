//! `allhands explain`, as a user runs it.

use std::process::Command;

/// What it prints: its output if it succeeds, or else its complaint.
fn explain(arguments: &str, rules: &str, more: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_allhands"));
    let output = command
        .arg("explain")
        .args(arguments.split(' '))
        .args(more)
        .env("ALLHANDS_TUNE", rules)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn row<'a>(output: &'a str, start: &str) -> Vec<&'a str> {
    let line = output.lines().find(|line| line.starts_with(start));
    line.unwrap_or_else(|| panic!("no `{start}` in\n{output}")).split_whitespace().collect()
}

#[test]
fn a_cluster_gets_a_choice_and_a_time_for_every_candidate() {
    let output = explain("allreduce --ranks 6000 --per-node 48 --bytes 1M --budget 300000", "", &[]).unwrap();
    assert!(
        output.starts_with("allreduce of 1 MiB on 6000 ranks on 125 hosts\nchoice: hier_multi\n"),
        "{output}"
    );
    assert_eq!(row(&output, "* hier_multi").iter().filter(|word| word.ends_with('s')).count(), 2);
    let ring = row(&output, "  ring");
    assert_eq!((ring[1], &ring[3..5], ring[7]), ("11998", &["2", "MiB"][..], "-"));
    assert!(output.contains("No time here was measured. All are simulated"));
}

#[test]
fn nodes_share_the_ranks_as_under_run() {
    let on = |placement| explain(&format!("allreduce -n 12 {placement}"), "", &[]).unwrap();
    assert_eq!(on("--nodes 3"), on("--per-node 4"));
    // No number of ranks for each host gives this.
    assert!(on("--nodes 5").starts_with("allreduce of 1 KiB on 12 ranks on 5 hosts\n"));
}

#[test]
fn rules_come_from_the_flag_or_else_the_environment() {
    assert!(explain("bcast -n 5", "@dbt", &[]).unwrap().contains("choice: dbt\n"));
    assert!(explain("bcast -n 5 --tune @circulant", "@dbt", &[]).unwrap().contains("choice: circulant\n"));
}

#[test]
fn a_small_team_is_drawn() {
    let path = format!("{}/explain-{}.svg", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    explain("allgather -n 4 --tune @ring", "", &["--svg", &path]).unwrap();
    let svg = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(&path).unwrap();
    assert!(svg.starts_with("<svg") && svg.ends_with("</svg>\n"));
    assert_eq!(svg.matches(r#"class="message""#).count(), 4 * 3);
}

#[test]
fn mistakes_are_named() {
    for (arguments, rules, complaint) in [
        ("alreduce -n 4", "", "use one of allgather"),
        ("bcast -n 4 --nodes 5", "", "needs at least 5 ranks"),
        ("bcast -n 4 --nodes 2 --per-node 2", "", "cannot be used with"),
        ("bcast -n 0", "", "0 is not in 1..="),
        ("bcast -n 4 --root 4", "", "use 0 to 3"),
        ("bcast -n 4 --bytes 2t", "", "the most is 1 TiB"),
        ("allreduce -n 4 --bytes 6", "", "multiple of 4"),
        ("allreduce -n 4 --order ranks", "@ring", "cannot keep the rank order"),
        ("bcast -n 4", "@rnig", "ALLHANDS_TUNE: tuning rule `@rnig`"),
        ("bcast -n 100 --svg unwritten.svg", "", "at most 32 ranks"),
    ] {
        let message = explain(arguments, rules, &[]).unwrap_err();
        assert!(message.contains(complaint), "{arguments}: {message}");
    }
}
