//! `allhands mpirun`: the user's Open MPI, with its collectives served by our libucc.so.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, io};

use allhands_oob::launcher::LIBUCC;

use crate::Outcome;

const PRELOAD: &str = "LD_PRELOAD";

/// Open MPI's UCC components are off by default, and their default priorities lose to its own.
const SWITCHES: [(&str, &str); 4] = [
    ("OMPI_MCA_coll_ucc_enable", "1"),
    ("OMPI_MCA_coll_ucc_priority", "100"),
    ("OMPI_MCA_scoll_ucc_enable", "1"),
    ("OMPI_MCA_scoll_ucc_priority", "100"),
];

const HOW_TO_GET_OPEN_MPI: &str = "Put an Open MPI that was configured --with-ucc first on PATH, such as \
                                   conda-forge's (micromamba create -n ompi -c conda-forge openmpi ucc)";

#[derive(clap::Args)]
pub struct Args {
    /// Report at exit which collectives allhands served and which it refused (before mpirun's arguments)
    #[arg(long)]
    report: bool,

    /// The arguments of mpirun, as in: -n 4 ./program
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGS")]
    args: Vec<OsString>,
}

pub fn main(args: Args) -> Outcome {
    let library = find_library()?;
    let mpirun = find_mpirun()?;
    check_open_mpi(&mpirun, &library)?;

    let mut command = Command::new(&mpirun);
    // As variables, so that the user's own `--mca` or variable overrides them without a clash.
    command.envs(SWITCHES.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    // Each program of `a : b` has its own `-x` options.
    let programs =
        args.args.split(|arg| arg == ":").map(|program| with_exports(program, &library, args.report));
    command.args(programs.collect::<Vec<_>>().join(&OsString::from(":")));
    Err(cannot_run(&mpirun, &command.exec()).into())
}

fn find_library() -> Result<PathBuf, String> {
    let candidates = match env::var_os(LIBUCC).filter(|path| !path.is_empty()) {
        Some(path) => vec![PathBuf::from(path)],
        None => {
            let executable = env::current_exe().map_err(|error| format!("cannot find myself: {error}"))?;
            ["libucc.so", "../lib/libucc.so", "../lib/allhands/libucc.so"]
                .map(|relative| executable.with_file_name(relative))
                .into()
        }
    };
    let found = candidates.iter().filter(|path| path.is_file()).filter_map(|path| path.canonicalize().ok());
    // A shared prefix such as /usr can hold UCC's own library too, which has a folder of plug-ins beside it.
    let Some(library) = found.min_by_key(|path| path.with_file_name("ucc").is_dir()) else {
        let tried: Vec<String> = candidates.iter().map(|path| path.display().to_string()).collect();
        return Err(format!(
            "there is no libucc.so at {}. Build it with `cargo build --release -p allhands-ucc-abi` or install \
             it with `make install`; {LIBUCC} names the file if it is elsewhere",
            tried.join(" or ")
        ));
    };
    if library.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
        return Err(format!(
            "{} cannot be preloaded, because {PRELOAD} splits at spaces and colons; copy it to a path without \
             them and name that in {LIBUCC}",
            library.display()
        ));
    }
    Ok(library)
}

fn find_mpirun() -> Result<PathBuf, String> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mpirun = env::split_paths(&path).map(|folder| folder.join("mpirun")).find(|file| file.is_file());
    mpirun.ok_or_else(|| format!("there is no mpirun on PATH. {HOW_TO_GET_OPEN_MPI}"))
}

fn check_open_mpi(mpirun: &Path, library: &Path) -> Result<(), String> {
    let shown = mpirun.display();
    let version = ask(Command::new(mpirun).arg("--version"))?;
    let version = String::from_utf8_lossy(&version.stdout);
    let Some(version) = version.lines().find(|line| line.contains("Open MPI") || line.contains("OpenRTE"))
    else {
        return Err(format!(
            "{shown} is not Open MPI's, and only Open MPI can use libucc.so. {HOW_TO_GET_OPEN_MPI}"
        ));
    };

    let beside = mpirun.canonicalize().map(|real| real.with_file_name("ompi_info")).ok();
    let ompi_info = beside.filter(|file| file.is_file()).unwrap_or_else(|| "ompi_info".into());
    // With the library preloaded, the component loads even where UCC itself is not installed.
    let info = ask(Command::new(&ompi_info).arg("--parsable").env(PRELOAD, library))?;
    let complaints = String::from_utf8_lossy(&info.stderr);
    if let Some(line) = complaints.lines().find(|line| line.contains("cannot be preloaded")) {
        return Err(format!("{line} Rebuild libucc.so on this machine, or name another in {LIBUCC}"));
    }
    if !info.status.success() {
        return Err(format!("{} failed ({}): {}", ompi_info.display(), info.status, complaints.trim()));
    }
    if !String::from_utf8_lossy(&info.stdout).contains("mca:coll:ucc:") {
        return Err(format!(
            "this Open MPI was built without UCC, so it cannot use allhands: ompi_info lists no coll/ucc for \
             {shown}, {version}. {HOW_TO_GET_OPEN_MPI}"
        ));
    }
    Ok(())
}

fn ask(command: &mut Command) -> Result<Output, String> {
    command.stdin(Stdio::null()).output().map_err(|error| cannot_run(command.get_program().as_ref(), &error))
}

fn cannot_run(program: &Path, error: &io::Error) -> String {
    format!("cannot run {}: {error}; check the installation of Open MPI", program.display())
}

/// One program's arguments, with ours exported to its ranks and the user's own preloads kept.
fn with_exports(program: &[OsString], library: &Path, report: bool) -> Vec<OsString> {
    let mut preloaded = env::var_os(PRELOAD).unwrap_or_default();
    let mut args = program.to_vec();
    let exports_preload = |pair: &[OsString]| {
        pair[0] == "-x" && pair[1].as_bytes().split(|&byte| byte == b'=').next() == Some(PRELOAD.as_bytes())
    };
    while let Some(at) = args.windows(2).position(exports_preload) {
        if let Some(value) = args[at + 1].as_bytes().get(PRELOAD.len() + 1..) {
            preloaded = OsStr::from_bytes(value).to_owned();
        }
        args.drain(at..at + 2);
    }
    // Ours goes last, because a sanitizer's library insists on being first.
    let mut preload = OsString::from(format!("{PRELOAD}="));
    if !preloaded.is_empty() {
        preload.extend([preloaded, ":".into()]);
    }
    preload.push(library);
    let exports = [Some(preload), report.then(|| "ALLHANDS_REPORT=1".into())];
    exports.into_iter().flatten().flat_map(|export| ["-x".into(), export]).chain(args).collect()
}
