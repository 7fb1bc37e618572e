//! Settings files, as they are meant to be and as people save them, and the page that describes them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use allhands_core::algorithms::Tuning;
use allhands_core::{Origin, Settings};

const VERSION_1: &str = include_str!("fixtures/version-1.toml");

fn load_path(path: &Path) -> Result<Settings, String> {
    let mut settings = Settings::default();
    settings.load(path).map(|()| settings).map_err(|error| error.to_string())
}

fn load(content: impl AsRef<[u8]>) -> Result<Settings, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    load_path(file.path())
}

/// What the file sets, and then its rules.
fn meaning(settings: &Settings) -> String {
    let set = settings.list().into_iter().filter(|setting| setting.origin == Origin::File);
    let set = set.map(|setting| format!("{}={} ", &setting.name["ALLHANDS_".len()..], setting.value));
    format!("{}{}", String::from_iter(set), settings.tuning()).to_lowercase()
}

#[test]
fn version_1_keeps_its_meaning() {
    let expected = [
        "shm=true single_copy=false single_copy_from=128 kib node_id=left transports=tcp,sm devices=lo",
        "zero_copy=off preconnect=16 service_worker=true service_transports=tcp service_devices=lo",
        "service_throttle=50 window=8 mib tune=barrier:@dissemination reproducible=false wide_halves=false",
        "threads=2 check=true bootstrap_timeout=2 min peer_timeout=45 timeout=90.5 long_wait=off log=info",
        "trace=timelines barrier:@dissemination#allreduce:0-4k:[2-8]:@knomial:radix=4\
         #allgather,reduce_scatter:1m-inf:[3,16-inf]:@ring:segment=256k:depth=2#radix=8",
    ];
    let settings = load(VERSION_1).unwrap();
    assert_eq!(meaning(&settings), expected.join(" "));
    assert_eq!(settings.bootstrap_timeout().as_secs(), 120);
}

#[test]
fn the_way_of_saving_makes_no_difference() {
    let windows = VERSION_1.replace('\n', "\r\n");
    let utf16 = |mark: &str, order: fn(u16) -> [u8; 2]| {
        format!("{mark}{windows}").encode_utf16().flat_map(order).collect::<Vec<_>>()
    };
    let unquoted =
        VERSION_1.lines().map(|line| if line.contains('[') { line.into() } else { line.replace('"', "") });
    let variants = [
        ("a mark", format!("\u{feff}{windows}").into_bytes()),
        ("UTF-16LE", utf16("\u{feff}", u16::to_le_bytes)),
        ("UTF-16BE", utf16("\u{feff}", u16::to_be_bytes)),
        ("UTF-16 with no mark", utf16("", u16::to_le_bytes)),
        ("CR", VERSION_1.replace('\n', "\r").into()),
        ("Latin-1", [b"# Z\xfcrich\n", VERSION_1.as_bytes()].concat()),
        ("upper case", VERSION_1.to_uppercase().into()),
        ("no quotes", Vec::from_iter(unquoted).join(" # note\n").into()),
        ("more quotes", VERSION_1.replace("= true", "= \"true\"").replace("= 1\n", "= '1'\n").into()),
        ("curly quotes", VERSION_1.replace("\"8 MiB\"", "“8\u{a0}MiB”").into()),
        ("a dash", VERSION_1.replace("B - 4", "B – 4").into()),
        ("variables", VERSION_1.replace("[settings]\nshm", "ALLHANDS_SHM").replace("_copy", "-copy").into()),
    ];
    let expected = meaning(&load(VERSION_1).unwrap());
    for (name, content) in variants {
        assert_eq!(load(content).as_ref().map(meaning), Ok(expected.clone()), "{name}");
    }
    let bare = load("version = 1\ntune = bcast:@dbt#barrier:@flat # two rules").unwrap();
    assert_eq!(bare.tuning().to_string(), "bcast:@dbt#barrier:@flat");
}

#[test]
fn a_mistake_names_its_line_and_cause() {
    for (body, line, cause) in [
        ("[settings]\nwindw = 1", 3, "did you mean ALLHANDS_WINDOW?"),
        ("shm = maybe", 2, "write on or off"),
        ("single_copy_from = 65.536", 2, "write a size"),
        ("shm = true\nSHM = false", 3, "set twice"),
        ("shm: true", 2, "\"shm: true\" is not TOML"),
        ("file = 'other.toml'", 2, "cannot load another"),
        ("token = 'x'", 2, "only be set in the environment"),
        ("\n[rules]\nradix = 2", 3, "[[rules]] for each rule"),
        ("[[rules]]\ncollective = 'bcast'", 2, "no effect"),
        ("[[rules]]\nradix = 2\nwindow = 4096", 4, "settings go under [settings]"),
        ("[[rules]]\nalgorithm = 'ring'\ncollective = 'bcast'", 3, "valid: bcast has no algorithm `ring`"),
        ("[[rules]]\nradix = 2\ncollective = 0", 4, "unknown collective `0`"),
        ("[[rules]]\nradix = 2\nbytes = 0", 4, "write a range"),
        ("[[rules]]\nradix = 1", 3, "at least 2"),
    ] {
        let message = load(format!("version = 1\n{body}").replace('\n', "\r\n")).unwrap_err();
        assert!(message.contains(&format!(", line {line}: ")) && message.contains(cause), "{message}");
    }
}

#[test]
fn other_versions_and_other_files_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU).unwrap();
    let padded = |size: usize| format!("version = 1\n{}", "#".repeat(size - 12));
    load(padded(1 << 20)).unwrap();
    for (outcome, cause) in [
        (
            load("novelty = 1\nversion = 2"),
            "line 2: it has version 2, and this release of allhands reads up to",
        ),
        (load("version = 0"), "not a version"),
        (load(""), "no version"),
        (load(b"\x7fELF\x02\x01\0\0\x03"), "is not text"),
        (load(format!("version = 1\nshm = {}", "[".repeat(100_000))), "line 2"),
        (load(padded((1 << 20) + 1)), "limit of 1 MiB"),
        (load_path("/dev/zero".as_ref()), "name an ordinary file"),
        (load_path(&pipe), "name an ordinary file"),
        (load_path(&folder.path().join("absent")), "absent cannot be read"),
    ] {
        let message = outcome.unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn code_wins_over_a_file_in_any_order_and_a_second_file_replaces_the_first() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/version-1.toml");
    let mut settings = Settings::default();
    settings.set("bootstrap_timeout", "7").unwrap();
    settings.tune_further(Tuning::parse("bcast:@dbt").unwrap());
    settings.load(&path).unwrap();
    settings.set("tune", "reduce:@dbt").unwrap();
    assert_eq!(settings.bootstrap_timeout().as_secs(), 7);
    assert!(settings.tuning().to_string().starts_with("reduce:@dbt#bcast:@dbt#allreduce:0-4k"));
    settings.set("file", "").unwrap();
    assert_eq!(meaning(&settings), "reduce:@dbt#bcast:@dbt");
}

#[test]
fn the_manual_lists_every_setting_and_variable() {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md")).unwrap();
    let settings = Settings::default().list();
    for setting in &settings {
        let default = if setting.value.is_empty() { "unset".into() } else { format!("`{}`", setting.value) };
        let row = format!("| `{}` | {default} | ", setting.name);
        assert!(page.contains(&row), "docs/settings.md needs a row that begins {row:?}");
    }
    let rows =
        page.lines().filter_map(|line| line.strip_prefix(['|', '-'])?.strip_prefix(" `")?.split('`').next());
    let listed: BTreeSet<_> = rows.filter(|name| name.starts_with("ALLHANDS_")).collect();
    let mut known: BTreeSet<&str> = Settings::other_variables().collect();
    known.extend(settings.iter().map(|setting| setting.name.as_str()));
    assert_eq!(listed, known);

    let example = page.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert!(!load(example).unwrap().tuning().is_empty());
}
