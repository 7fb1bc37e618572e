//! Holds these declarations, our header and UCC's header against each other, with a C compiler.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::{CONSTANTS, LAYOUTS};

const OUR_INCLUDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include");
const OUR_HEADER: &str = include_str!("../../include/ucc/api/ucc.h");

pub struct Layout {
    pub name: &'static str,
    pub size: usize,
    /// Name, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// Runs the C compiler on the header in `include` followed by `code`, and returns its output.
fn compile(include: &Path, code: &str, options: &[&str]) -> String {
    let mut compiler = Command::new("cc")
        .args(["-x", "c", "-Werror", "-I"])
        .arg(include)
        .args(options)
        .arg("-")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("these tests need a C compiler");
    write!(compiler.stdin.take().unwrap(), "#include <ucc/api/ucc.h>\n{code}").unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success(), "the header in {} disagrees; see above", include.display());
    String::from_utf8(output.stdout).unwrap()
}

fn check_rust_declarations(include: &Path) {
    let mut code = String::new();
    let mut require = |fact: String| writeln!(code, "_Static_assert({fact}, \"{fact}\");").unwrap();
    for (name, value) in CONSTANTS {
        require(format!("UCC_{name} == {value}"));
    }
    for Layout { name, size, fields } in LAYOUTS {
        require(format!("sizeof({name}) == {size}"));
        for (field, offset, size) in *fields {
            let field = field.trim_start_matches("r#");
            require(format!("offsetof({name}, {field}) == {offset}"));
            require(format!("sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    compile(include, &code, &["-fsyntax-only"]);
}

/// The declarations of exported functions in our header.
fn prototypes() -> impl Iterator<Item = &'static str> {
    let starts = ["\nucc_status_t ucc_", "\nvoid ucc_", "\nconst char *ucc_"];
    let starts = starts.into_iter().flat_map(|start| OUR_HEADER.match_indices(start));
    starts.filter_map(|(at, _)| OUR_HEADER[at..].split_inclusive(';').next())
}

#[test]
fn rust_matches_our_header() {
    check_rust_declarations(Path::new(OUR_INCLUDE));
}

#[test]
fn rust_and_our_header_match_uccs() {
    let installed = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache/yardstick");
    let home = std::env::var_os("YARDSTICK_HOME").map_or_else(installed, PathBuf::from);
    let theirs = home.join("ompi/include");
    if !theirs.join("ucc/api/ucc.h").exists() {
        // Written past the test harness's capture, so that it is seen.
        let notice = "NOT CHECKED against UCC's header: benches/yardstick/peers installs it";
        return writeln!(std::io::stderr(), "{notice}").unwrap();
    }
    check_rust_declarations(&theirs);

    assert!(prototypes().count() > 30);
    compile(&theirs, &prototypes().collect::<String>(), &["-fsyntax-only"]);

    let words = OUR_HEADER.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let not_numbers =
        ["UCC_H_", "UCC_X", "UCC_BIT", "UCC_MASK", "UCC_VERSION", "UCC_VERSION_STRING", "UCC_PREDEFINED_DT"];
    let names: BTreeSet<_> =
        words.filter(|word| word.starts_with("UCC_") && !not_numbers.contains(word)).collect();
    let code: String = names.iter().map(|name| format!("const long long is_{name} = {name};\n")).collect();
    let [ours, theirs] =
        [Path::new(OUR_INCLUDE), &theirs].map(|include| compile(include, &code, &["-S", "-o-"]));
    assert!(names.len() > 150 && ours == theirs, "constants differ:\n{ours}\n{theirs}");
}
