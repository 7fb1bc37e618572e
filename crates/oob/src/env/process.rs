//! What this process can learn about itself and the processes that started it.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::{env, fs, io, iter};

use crate::invalid;

/// A process's environment. An empty variable counts as unset.
#[derive(Clone, Default)]
pub struct Vars(BTreeMap<String, String>);

impl Vars {
    pub fn own() -> Vars {
        env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
            .collect()
    }

    /// The environment that an ancestor was started with, if it is the same user's.
    pub fn of(pid: u32) -> Option<Vars> {
        let block = fs::read(format!("/proc/{pid}/environ")).ok()?;
        Some(String::from_utf8_lossy(&block).split('\0').filter_map(|entry| entry.split_once('=')).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn number<T: FromStr>(&self, name: &str) -> io::Result<Option<T>> {
        let parse = |value: &str| {
            let complaint = |_| invalid(format!("{name} is {value:?}, which is not a whole number in range"));
            value.trim().parse().map_err(complaint)
        };
        self.get(name).map(parse).transpose()
    }

    /// Shows those of `names` that are set, as "A=1, B=2".
    pub fn show(&self, names: &[&str]) -> String {
        let set = names.iter().filter_map(|name| Some(format!("{name}={}", self.get(name)?)));
        set.collect::<Vec<_>>().join(", ")
    }
}

impl<S: Into<String>> FromIterator<(S, S)> for Vars {
    fn from_iter<I: IntoIterator<Item = (S, S)>>(pairs: I) -> Vars {
        Vars(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// This process's parent, its parent, and so on.
pub fn ancestors() -> impl Iterator<Item = u32> {
    let parent_of = |process: &str| {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let parent: u32 = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
        (parent != 0).then_some(parent)
    };
    iter::successors(parent_of("self"), move |pid| parent_of(&pid.to_string())).take(64)
}

/// The path of a library in process `pid` whose file name starts with `name`.
pub fn mapped_library(pid: u32, name: &str) -> Option<String> {
    let maps = fs::read(format!("/proc/{pid}/maps")).ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.rsplit('/').next().is_some_and(|file| file.starts_with(name))).map(str::to_owned)
}
