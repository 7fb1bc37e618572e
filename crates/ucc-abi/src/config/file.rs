//! Finds and reads `ucc.conf`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Config;
use crate::abi::ERR_NOT_FOUND;
use crate::failure::{Failure, Result};
use crate::shared_object::SharedObject;

/// Returns the path and contents of the named file, or else of the first usual one that exists.
pub fn find(named: Option<&String>) -> Result<Option<(PathBuf, String)>> {
    let read =
        |path: PathBuf| std::fs::read(&path).map(|bytes| (path, String::from_utf8_lossy(&bytes).into()));
    match named.map(String::as_str) {
        Some("") => Ok(None),
        None | Some("auto") => {
            let home = std::env::var_os("HOME").map(|home| Path::new(&home).join("ucc.conf"));
            Ok(home.into_iter().chain(installed()).find_map(|path| read(path).ok()))
        }
        Some(path) => read(path.into()).map(Some).map_err(|error| {
            let remedy = "correct its name, or set UCC_CONFIG_FILE empty to use none";
            Failure::new(
                ERR_NOT_FOUND,
                format_args!("cannot read the configuration file {path}: {error}; {remedy}"),
            )
        }),
    }
}

/// `share/ucc.conf` beside the folder that holds this library.
fn installed() -> Option<PathBuf> {
    let library = SharedObject::ours()?;
    Some(Path::new(OsStr::from_bytes(library.path.to_bytes())).parent()?.join("../share/ucc.conf"))
}

impl Config {
    /// Adds `NAME=value` lines, which `[title condition=value ...]` lines divide into sections.
    pub(super) fn add_file(&mut self, path: &Path, contents: &str) {
        let mut sections = vec![("", Vec::new())];
        for (number, line) in (1..).zip(contents.lines().map(str::trim)) {
            if line.is_empty() || line.starts_with(['#', ';']) {
                continue;
            }
            if let Some(header) = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
                sections.push((header, Vec::new()));
            } else if let (Some((name, value)), Some((_, section))) =
                (line.split_once('='), sections.last_mut())
            {
                section.push((name.trim().to_owned(), value.to_owned()));
            } else {
                self.warnings.push(format!("{}:{number} is ignored: it is not NAME=value", path.display()));
            }
        }
        for (header, lines) in sections {
            let variables = self.ours(&lines);
            let conditions: Vec<_> =
                header.split_whitespace().filter_map(|word| word.split_once('=')).collect();
            match conditions[..] {
                [] => self.variables.extend(variables),
                [("team_size", sizes)] => self.sections.push((sizes.to_owned(), variables)),
                _ => self.warnings.push(format!(
                    "section [{header}] of {} is ignored: allhands has no condition but team_size",
                    path.display()
                )),
            }
        }
    }
}
