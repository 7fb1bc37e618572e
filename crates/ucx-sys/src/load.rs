//! Chooses the one UCX of this process and loads it.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt, ops};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use crate::bindings::{Functions, UCP_API_MAJOR, UCP_API_MINOR};
use crate::config::{self, user_setting};
use crate::process::loaded;
use crate::signals::Signals;

const SETTING: &str = "ALLHANDS_UCX_PATH";
const LIBUCP: &str = "libucp.so.0";
/// The libraries that libucp needs, lowest first. libucm and libucs need each other, so libucs brings it.
const BENEATH: [&str; 2] = ["libucs", "libuct"];
const INSTALL: &str = "install UCX 1.13 or later with `sudo apt-get install libucx0` (Debian, Ubuntu), \
    `sudo dnf install ucx` (Fedora, RHEL) or `conda install -c conda-forge ucx`, or set ALLHANDS_UCX_PATH \
    to the folder that holds libucp.so.0";

/// The loaded UCX. It dereferences to the table of its functions.
pub struct Ucx {
    functions: Functions,
    /// Its version.
    pub version: Version,
    /// Where libucp was loaded from.
    pub path: PathBuf,
}

impl ops::Deref for Ucx {
    type Target = Functions;

    fn deref(&self) -> &Functions {
        &self.functions
    }
}

/// A version of UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The 1 of 1.13.0.
    pub major: u32,
    /// The 13 of 1.13.0.
    pub minor: u32,
    /// The 0 of 1.13.0.
    pub release: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.release)
    }
}

/// Why the process has no usable UCX.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// None of the usual places has it. The text is the dynamic loader's.
    #[error("UCX is not installed ({0}): {INSTALL}")]
    Missing(String),
    /// The setting names a place from which it cannot be loaded.
    #[error("{SETTING} is {path:?}, but UCX cannot be loaded from there ({cause}): unset it, or {INSTALL}")]
    BadPath {
        /// The setting's value.
        path: PathBuf,
        /// What the dynamic loader said.
        cause: String,
    },
    /// The library that was found is too old, or is not UCX.
    #[error("{path:?} cannot be used ({cause}): {INSTALL}")]
    Unusable {
        /// The library.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
}

/// Returns this process's UCX, loading it at the first call. It is never unloaded.
///
/// `ALLHANDS_UCX_PATH=none` makes it behave as if none were installed. Otherwise the first of these is taken:
///
/// 1. the copy that is already in the process;
/// 2. the one that the process's Open MPI is going to load;
/// 3. the folder or file in `ALLHANDS_UCX_PATH`;
/// 4. the dynamic loader's choice, the folder that pkg-config named at build time, the active conda
///    environment, `/usr/local/lib` and `/opt/ucx/lib`.
///
/// Signal handlers, the alternate signal stack and the environment are left as they were, unless the user
/// asks for UCX's handlers with `UCX_HANDLE_ERRORS` or `UCX_DEBUG_SIGNO`.
pub fn load() -> Result<&'static Ucx, LoadError> {
    static UCX: OnceLock<Result<Ucx, LoadError>> = OnceLock::new();
    UCX.get_or_init(load_keeping_signals).as_ref().map_err(Clone::clone)
}

fn load_keeping_signals() -> Result<Ucx, LoadError> {
    let signals = Signals::save();
    let ucx = choose().and_then(bind);
    if ["HANDLE_ERRORS", "DEBUG_SIGNO"].iter().all(|name| user_setting(name).is_none()) {
        if let Ok(ucx) = &ucx {
            // UCX is told, or it would reinstate today's handlers at exit.
            // SAFETY: it takes any signal number.
            signals.taken().for_each(|signal| unsafe { ucx.ucs_debug_disable_signal(signal) });
        }
        signals.restore();
    }
    ucx
}

fn choose() -> Result<Library, LoadError> {
    let setting = setting();
    if setting.as_deref() == Some(Path::new("none")) {
        return Err(LoadError::Missing(format!("{SETTING} is `none`")));
    }
    if let Some(path) = in_process().or_else(of_open_mpi) {
        return open(&path).map_err(|cause| LoadError::Unusable { path, cause });
    }
    if let Some(path) = setting {
        let file = library_at(&path);
        return open_with_siblings(&file).map_err(|cause| LoadError::BadPath { path, cause });
    }
    open(Path::new(LIBUCP)).or_else(|cause| {
        let found = other_folders().map(|folder| folder.join(LIBUCP)).find(|file| file.exists());
        let path = found.ok_or(LoadError::Missing(cause))?;
        open_with_siblings(&path).map_err(|cause| LoadError::Unusable { path, cause })
    })
}

fn setting() -> Option<PathBuf> {
    env::var_os(SETTING).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The libucp that a file, a folder or an installation prefix stands for.
fn library_at(path: &Path) -> PathBuf {
    let inside = [path.join(LIBUCP), path.join("lib").join(LIBUCP)].into_iter().find(|file| file.exists());
    inside.unwrap_or_else(|| if path.is_dir() { path.join(LIBUCP) } else { path.into() })
}

/// Where to look if the dynamic loader finds no libucp.
fn other_folders() -> impl Iterator<Item = PathBuf> {
    let built = option_env!("ALLHANDS_UCX_BUILD_FOLDER").map(PathBuf::from);
    let conda = env::var_os("CONDA_PREFIX").map(|prefix| Path::new(&prefix).join("lib"));
    [built, conda, Some("/usr/local/lib".into()), Some("/opt/ucx/lib".into())].into_iter().flatten()
}

/// The folder that [`load`] would take libucp from, as far as that can be told without loading anything.
pub(crate) fn expected_folder() -> Option<PathBuf> {
    let beside_mpi = loaded("libmpi").map(|libmpi| libmpi.with_file_name(LIBUCP));
    let named = [in_process(), beside_mpi, setting().map(|path| library_at(&path))];
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let system =
        [format!("/usr/lib/{}-linux-gnu", env::consts::ARCH), "/usr/lib64".into(), "/usr/lib".into()];
    let folders = env::split_paths(&search_path).chain(system.map(PathBuf::from)).chain(other_folders());
    let mut files = named.into_iter().flatten().chain(folders.map(|folder| folder.join(LIBUCP)));
    Some(files.find(|file| file.is_file())?.parent()?.into())
}

/// The libucp that is loaded, or the one that belongs to a loaded libucs.
fn in_process() -> Option<PathBuf> {
    loaded("libucp").or_else(|| Some(loaded("libucs")?.with_file_name(LIBUCP)).filter(|file| file.exists()))
}

/// Open MPI may keep its UCX support in a plug-in that `MPI_Init` loads later. Loading that plug-in now lets
/// the dynamic loader pick the same UCX as it would then.
fn of_open_mpi() -> Option<PathBuf> {
    let libmpi = loaded("libmpi")?.canonicalize().ok()?;
    let plug_in = ["openmpi", "openmpi3", "openmpi/lib/openmpi3", "openmpi/lib/openmpi"]
        .map(|folder| libmpi.with_file_name(folder).join("mca_pml_ucx.so"))
        .into_iter()
        .find(|file| file.exists())?;
    open(&plug_in).ok()?;
    loaded("libucp")
}

/// Loads the libraries next to `libucp` first, so that no search path can mix in those of another UCX.
fn open_with_siblings(libucp: &Path) -> Result<Library, String> {
    if libucp.is_file() {
        for stem in BENEATH {
            let sibling = libucp.with_file_name(format!("{stem}.so.0"));
            if sibling.exists() && loaded(stem).is_none() {
                open(&sibling)?;
            }
        }
    }
    open(libucp)
}

/// Loads a library for good: UCX starts threads and registers exit handlers.
fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: the file is part of UCX or of Open MPI, whose initialisers may run at any time.
    unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL | libc::RTLD_NODELETE) }
        .map_err(|error| error.to_string())
}

fn bind(library: Library) -> Result<Ucx, LoadError> {
    let path = loaded("libucp").or_else(|| env::var_os(SETTING).map(PathBuf::from)).unwrap_or_default();
    let unusable = |cause| LoadError::Unusable { path: path.clone(), cause };
    let host = config::host_of(&library);
    // SAFETY: functions of these names have had these signatures in every UCX that has them all.
    let functions =
        unsafe { Functions::from_library(library) }.map_err(|error| unusable(error.to_string()))?;
    let mut version = Version { major: 0, minor: 0, release: 0 };
    // SAFETY: it writes one number through each pointer.
    unsafe { functions.ucp_get_version(&mut version.major, &mut version.minor, &mut version.release) };
    if version.major != UCP_API_MAJOR || version.minor < UCP_API_MINOR {
        return Err(unusable(format!("it is UCX {version}")));
    }
    config::read_at_load(&path, &host);
    Ok(Ucx { functions, version, path })
}
