//! Rewrites the command line of `mpirun`.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::PRELOAD;

/// The common options of Open MPI and Hydra that are followed by one value, without their dashes.
const WITH_ONE_VALUE: [&str; 15] = [
    "n",
    "np",
    "N",
    "ppn",
    "H",
    "host",
    "hosts",
    "f",
    "hostfile",
    "machinefile",
    "map-by",
    "rank-by",
    "bind-to",
    "wdir",
    "x",
];

/// Removes `flag` from the options of `mpirun`, and returns whether it was among them.
///
/// The search ends at the first word that may be the program, so a program's own arguments are never taken.
pub fn take_flag(args: &mut Vec<OsString>, flag: &str) -> bool {
    let mut at = 0;
    while let Some(option) =
        args.get(at).and_then(|arg| arg.to_str()).filter(|arg| arg.starts_with('-') && *arg != "--")
    {
        if option == flag {
            args.remove(at);
            return true;
        }
        let is_assignment = args.get(at + 1).is_some_and(|next| next.as_bytes().contains(&b'='));
        at += 1 + match option.trim_start_matches('-') {
            "env" | "genv" if is_assignment => 1,
            "env" | "genv" | "mca" => 2,
            name => usize::from(WITH_ONE_VALUE.contains(&name)),
        };
    }
    false
}

/// A value for `LD_PRELOAD`. Ours goes last, because a sanitizer's library insists on being first.
pub fn appended(preloaded: &OsStr, library: &Path) -> OsString {
    let separator = if preloaded.is_empty() { "" } else { ":" };
    OsString::from_iter([preloaded, separator.as_ref(), library.as_ref()])
}

/// The value in `NAME=VALUE`.
fn assigned<'a>(word: &'a OsStr, name: &OsStr) -> Option<&'a OsStr> {
    word.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=").map(OsStr::from_bytes)
}

/// One program's arguments for Open MPI, with `names` exported to its ranks and the user's own preloads kept.
pub fn with_exports(program: &[OsString], library: &Path, names: &BTreeSet<OsString>) -> Vec<OsString> {
    let export_of = |args: &[OsString], name: &OsStr| {
        args.windows(2)
            .position(|pair| pair[0] == "-x" && (pair[1] == name || assigned(&pair[1], name).is_some()))
    };
    let (mut preloaded, mut args) = (env::var_os(PRELOAD).unwrap_or_default(), program.to_vec());
    while let Some(at) = export_of(&args, PRELOAD.as_ref()) {
        preloaded = assigned(&args[at + 1], PRELOAD.as_ref()).map_or(preloaded, OsStr::to_owned);
        args.drain(at..at + 2);
    }
    let preload = OsString::from_iter([format!("{PRELOAD}=").into(), appended(&preloaded, library)]);
    let exports = names.iter().filter(|name| export_of(program, name).is_none()).cloned().chain([preload]);
    exports.flat_map(|export| ["-x".into(), export]).chain(args).collect()
}

/// The arguments for Hydra, the launcher of MPICH and Intel MPI. It exports the whole environment, but
/// `-env LD_PRELOAD VALUE` and its like would replace our value.
pub fn with_preloads_extended(mut args: Vec<OsString>, library: &Path) -> Vec<OsString> {
    for at in 1..args.len() {
        if !["-env", "-genv", "--env", "--genv"].iter().any(|option| args[at - 1] == *option) {
            continue;
        }
        let value = if args[at] == PRELOAD {
            Some(at + 1)
        } else {
            assigned(&args[at], PRELOAD.as_ref()).map(|_| at)
        };
        if let Some(value) = value.and_then(|at| args.get_mut(at)) {
            *value = appended(value, library);
        }
    }
    args
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_flag_is_taken_before_the_program_and_left_after_it() {
        let words = |line: &str| Vec::from_iter(line.split(' ').map(OsString::from));
        for options in ["-n 2", "--oversubscribe -np 2", "--mca pml ob1 -x A", "-env A 1 -genv B=2"] {
            let mut args = words(&format!("{options} --report ./program --report"));
            assert!(take_flag(&mut args, "--report"), "{options}");
            assert!(!take_flag(&mut args, "--report"), "{options}");
            assert_eq!(args, words(&format!("{options} ./program --report")));
        }
        assert!(!take_flag(&mut words("-n 2 -- --report"), "--report"));
    }
}
