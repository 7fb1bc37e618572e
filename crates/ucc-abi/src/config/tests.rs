use std::path::Path;

use allhands_core::Settings;
use allhands_core::algorithms::Tuning;

use super::translate::Translated;
use super::{Config, file};

fn configured(file: &str, environment: &[(&str, &str)]) -> Config {
    let mut config = Config { prefix: Some("OMPI".into()), ..Config::default() };
    config.add_file(Path::new("ucc.conf"), file);
    let environment: Vec<_> = environment.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    config.overlay(config.ours(&environment));
    config
}

fn translated(config: &Config) -> Translated {
    config.translate_onto(Settings::default()).unwrap()
}

fn value(config: &Config, name: &str) -> String {
    translated(config).settings.list().into_iter().find(|setting| setting.name == name).unwrap().value
}

#[track_caller]
fn assert_rules(config: &Config, rules: &str) {
    assert_eq!(translated(config).settings.tuning(), &Tuning::parse(rules).unwrap());
}

#[test]
fn the_program_beats_the_prefix_beats_the_environment_beats_the_file() {
    let file = "# a comment\nUCC_TL_UCP_PRECONNECT = 1";
    let environment = [
        ("OSHMEM_UCC_TL_UCP_PRECONNECT", "9"),
        ("OMPI_UCC_TL_UCP_PRECONNECT", "3"),
        ("UCC_TL_UCP_PRECONNECT", "2"),
    ];
    assert_eq!(value(&configured(file, &environment[..1]), "ALLHANDS_PRECONNECT"), "1");
    assert_eq!(value(&configured(file, &environment[2..]), "ALLHANDS_PRECONNECT"), "2");
    let mut config = configured(file, &environment);
    assert_eq!(value(&config, "ALLHANDS_PRECONNECT"), "3");
    config.modify(Some("tl/ucp"), "PRECONNECT", "4");
    assert_eq!(value(&config, "ALLHANDS_PRECONNECT"), "4");
}

#[test]
fn settings_get_our_names() {
    let environment = [
        ("UCC_TL_UCP_SERVICE_WORKER", "y"),
        ("UCC_TL_UCP_SERVICE_THROTTLING_THRESH", "7"),
        ("OMPI_UCC_UCX_TLS", "tcp"),
        ("UCC_LOG_LEVEL", "DEBUG"),
        ("UCC_TLS", "^cuda"),
        ("UCC_ESTIMATED_NUM_EPS", "4"),
    ];
    let config = configured("", &environment);
    for (name, wanted) in
        [("SERVICE_WORKER", "y"), ("SERVICE_THROTTLE", "7"), ("TRANSPORTS", "tcp"), ("LOG", "info")]
    {
        assert_eq!(value(&config, &format!("ALLHANDS_{name}")), wanted);
    }
    assert_eq!(translated(&config).warnings, [""; 0]);
}

#[test]
fn radices_and_sections_become_rules() {
    let radices =
        [("UCC_TL_UCP_ALLREDUCE_KN_RADIX", "3,0-8k:host:8,8k-inf:auto"), ("UCC_TL_UCP_KN_RADIX", "0")];
    assert_rules(
        &configured("", &radices),
        "allreduce:0-8k:when=knomial:radix=8#allreduce:when=knomial:radix=3",
    );

    let file = "UCC_TL_UCP_TUNE=bcast:0\n[small team_size=2-8]\nUCC_TL_UCP_TUNE=allreduce:@flat";
    assert_rules(&configured(file, &[]), "[2-8]:allreduce:@flat#bcast:0");
    assert_rules(&configured(file, &[("UCC_TL_UCP_TUNE", "reduce:0")]), "reduce:0");
}

#[test]
fn every_radix_variable_is_served() {
    for (name, _) in super::translate::RADICES {
        let result = translated(&configured("", &[(&format!("UCC_{name}"), "4")]));
        assert_eq!(result.warnings, [""; 0]);
        assert!(!result.settings.tuning().is_empty());
    }
}

#[test]
fn what_we_lack_gets_one_warning_each_and_the_default() {
    let environment = [
        ("UCC_TL_UCP_TUNE", "alltoallv:@onesided#bcast:0"),
        ("UCC_TL_UCP_NPOLLS", "5"),
        ("UCC_TL_UCP_PRECONNECT", "many"),
        ("UCC_TLS", "nccl"),
    ];
    let config = configured("nonsense\n[big vendor=amd]\nUCC_TL_UCP_KN_RADIX=2", &environment);
    let result = translated(&config);
    let topics =
        ["ucc.conf:1", "vendor=amd", "`onesided`", "UCC_TL_UCP_PRECONNECT", "UCC_TLS", "UCC_TL_UCP_NPOLLS"];
    assert_eq!(result.warnings.len(), topics.len(), "{:?}", result.warnings);
    for (warning, topic) in result.warnings.iter().zip(topics) {
        assert!(warning.contains(topic), "{warning}");
    }
    assert!(result.one_sided);
    assert_rules(&config, "bcast:0");
    assert_eq!(value(&config, "ALLHANDS_PRECONNECT"), "0");
}

#[test]
fn a_named_file_must_exist() {
    assert!(file::find(Some(&"/no/such/ucc.conf".into())).unwrap_err().cause().contains("/no/such/ucc.conf"));
    assert!(file::find(Some(&String::new())).unwrap().is_none());
}
