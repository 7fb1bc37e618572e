//! `allhands mpirun`: the user's `mpirun`, with one of our libraries preloaded into its ranks.

mod arguments;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, io};

use allhands_oob::launcher::LIBUCC;

use self::arguments::{appended, take_flag, with_exports, with_preloads_extended};
use crate::Outcome;

const PRELOAD: &str = "LD_PRELOAD";
const REPORT: &str = "ALLHANDS_REPORT";
/// The variables that Open MPI 5 gives to processes that are spawned on other hosts, and its default.
const INHERITED: (&str, &str) = ("PMIX_MCA_pmdl_ompi_include_envars", "OMPI_*,OPAL_*");

/// A library of ours that takes over an MPI's collectives.
struct Hook {
    file: &'static str,
    package: &'static str,
    /// The variable that names the file if it is not beside this program.
    variable: &'static str,
    /// Variables that are set unless the user has, so that theirs, or a `--mca`, wins without a clash.
    defaults: &'static [(&'static str, &'static str)],
}

/// The preload, for any MPI. Spawned processes inherit the library, so it may serve their communicators too.
const ANY_MPI: Hook = Hook {
    file: "liballhands_preload.so",
    package: "allhands-preload",
    variable: "ALLHANDS_LIBPRELOAD",
    defaults: &[("ALLHANDS_OTHER_WORLDS", "on")],
};

/// Open MPI's UCC components are off by default, and their default priorities lose to its own.
const UCC: Hook = Hook {
    file: "libucc.so",
    package: "allhands-ucc-abi",
    variable: LIBUCC,
    defaults: &[
        ("OMPI_MCA_coll_ucc_enable", "1"),
        ("OMPI_MCA_coll_ucc_priority", "100"),
        ("OMPI_MCA_scoll_ucc_enable", "1"),
        ("OMPI_MCA_scoll_ucc_priority", "100"),
    ],
};

const HOW_TO_GET_UCC: &str = "Leave out --ucc and ALLHANDS_LIBUCC, or put an Open MPI that was configured \
                              --with-ucc first on PATH, such as conda-forge's (micromamba create -n ompi -c \
                              conda-forge openmpi ucc)";

#[derive(clap::Args)]
pub struct Args {
    /// Report at exit which collectives allhands served and which it left to the MPI
    #[arg(long)]
    report: bool,

    /// Go through Open MPI's UCC hook, with libucc.so; ALLHANDS_LIBUCC implies this
    #[arg(long)]
    ucc: bool,

    /// The arguments of mpirun, as in: -n 4 ./program
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGS")]
    args: Vec<OsString>,
}

pub fn main(mut args: Args) -> Outcome {
    args.report |= take_flag(&mut args.args, "--report");
    args.ucc |= take_flag(&mut args.args, "--ucc");
    let through_ucc = args.ucc || variable(LIBUCC).is_some();
    let hook = if through_ucc { UCC } else { ANY_MPI };
    let library = find_library(&hook)?;
    let mpirun = find_mpirun()?;
    let open_mpi = open_mpi_version(&mpirun, &hook, &library)?;
    if through_ucc {
        check_ucc_hook(&mpirun, open_mpi.as_deref(), &library)?;
    }

    // Processes that the ranks spawn get the launcher's environment, but not what its options export.
    let mut command = Command::new(&mpirun);
    command.env(PRELOAD, appended(&env::var_os(PRELOAD).unwrap_or_default(), &library));
    command.envs(hook.defaults.iter().copied().filter(|(name, _)| env::var_os(name).is_none()));
    if args.report && variable(REPORT).is_none_or(|value| value != "all") {
        command.env(REPORT, "1");
    }
    if open_mpi.is_some() {
        // Open MPI takes the environment to other hosts only by name, and for each program of `a : b` apart.
        let names =
            env::vars_os().map(|(name, _)| name).chain(command.get_envs().map(|(name, _)| name.into()));
        let ours: BTreeSet<_> = names.filter(|name| is_for_all_ranks(name)).collect();
        let users = variable(INHERITED.0).unwrap_or_else(|| INHERITED.1.into());
        let inherited: Vec<_> = [users, PRELOAD.into()].into_iter().chain(ours.iter().cloned()).collect();
        command.env(INHERITED.0, inherited.join(OsStr::new(",")));
        let programs =
            args.args.split(|arg| arg == ":").map(|program| with_exports(program, &library, &ours));
        command.args(programs.collect::<Vec<_>>().join(&OsString::from(":")));
    } else {
        command.args(with_preloads_extended(args.args, &library));
    }
    Err(cannot_run(&mpirun, &command.exec()).into())
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn is_for_all_ranks(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b"ALLHANDS_") && name != "ALLHANDS_NODE_ID"
}

fn find_library(Hook { file, package, variable: name, .. }: &Hook) -> Result<PathBuf, String> {
    let candidates = match variable(name) {
        Some(path) => vec![PathBuf::from(path)],
        None => {
            let executable = env::current_exe().map_err(|error| format!("cannot find myself: {error}"))?;
            ["", "../lib/", "../lib/allhands/"]
                .map(|folder| executable.with_file_name(format!("{folder}{file}")))
                .into()
        }
    };
    let found = candidates.iter().filter(|path| path.is_file()).filter_map(|path| path.canonicalize().ok());
    // A shared prefix such as /usr can hold UCC's own library too, which has a folder of plug-ins beside it.
    let Some(library) = found.min_by_key(|path| path.with_file_name("ucc").is_dir()) else {
        let tried: Vec<String> = candidates.iter().map(|path| path.display().to_string()).collect();
        return Err(format!(
            "there is no {file} at {}. Build it with `cargo build --release -p {package}` or install it with \
             `make install`; {name} names the file if it is elsewhere",
            tried.join(" or ")
        ));
    };
    if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(format!(
            "{} cannot be preloaded, because {PRELOAD} splits at spaces and colons; copy it to a path without \
             them and name that in {name}",
            library.display()
        ));
    }
    Ok(library)
}

fn find_mpirun() -> Result<PathBuf, String> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mpirun = env::split_paths(&path).map(|folder| folder.join("mpirun")).find(|file| file.is_file());
    mpirun.ok_or_else(|| "there is no mpirun on PATH. Put that of your program's MPI there".into())
}

/// The line that shows the launcher's version, if it is Open MPI's. Asking also shows that the library loads.
fn open_mpi_version(mpirun: &Path, hook: &Hook, library: &Path) -> Result<Option<String>, String> {
    let answer = ask(Command::new(mpirun).arg("--version").env(PRELOAD, library))?;
    let complaints = String::from_utf8_lossy(&answer.stderr);
    if let Some(line) = complaints.lines().find(|line| line.contains("cannot be preloaded")) {
        return Err(format!(
            "{line} Rebuild {} on this machine, or name another in {}",
            hook.file, hook.variable
        ));
    }
    let version = String::from_utf8_lossy(&answer.stdout);
    Ok(version.lines().find(|line| line.contains("Open MPI") || line.contains("OpenRTE")).map(str::to_owned))
}

fn check_ucc_hook(mpirun: &Path, version: Option<&str>, library: &Path) -> Result<(), String> {
    let shown = mpirun.display();
    let Some(version) = version else {
        return Err(format!(
            "{shown} is not Open MPI's, and only Open MPI can use libucc.so. {HOW_TO_GET_UCC}"
        ));
    };
    let beside = mpirun.canonicalize().map(|real| real.with_file_name("ompi_info")).ok();
    let ompi_info = beside.filter(|file| file.is_file()).unwrap_or_else(|| "ompi_info".into());
    // With the library preloaded, the component loads even where UCC itself is not installed.
    let info = ask(Command::new(&ompi_info).arg("--parsable").env(PRELOAD, library))?;
    if !info.status.success() {
        let complaints = String::from_utf8_lossy(&info.stderr);
        return Err(format!("{} failed ({}): {}", ompi_info.display(), info.status, complaints.trim()));
    }
    if !String::from_utf8_lossy(&info.stdout).contains("mca:coll:ucc:") {
        return Err(format!(
            "this Open MPI was built without UCC, so it cannot use libucc.so: ompi_info lists no coll/ucc for \
             {shown}, {version}. {HOW_TO_GET_UCC}"
        ));
    }
    Ok(())
}

fn ask(command: &mut Command) -> Result<Output, String> {
    command.stdin(Stdio::null()).output().map_err(|error| cannot_run(command.get_program().as_ref(), &error))
}

fn cannot_run(program: &Path, error: &io::Error) -> String {
    format!("cannot run {}: {error}; check the installation of MPI", program.display())
}
