//! Finds the other ranks through whichever launcher started this process.
//!
//! `detect` reads what each launcher's variables say and picks the launcher. Every launcher leads to the same
//! TCP rendezvous, so all fail alike: `derived` computes its address from variables, and `published` has
//! rank 0 tell it through the launcher's own key-value store, reached by `pmi` or `pmix`.

mod derived;
mod detect;
mod pmi;
mod pmix;
mod process;
mod published;
pub(crate) mod respawn;

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use self::detect::Launcher;
use self::pmi::Pmi;
use self::pmix::Pmix;
use self::process::Vars;
use crate::tcp::{Contact, Endpoint, Launchers, ServedBy, Token};
use crate::{Oob, Rendezvous, Threads, invalid};

const RANK: &str = "ALLHANDS_RANK";
const SIZE: &str = "ALLHANDS_SIZE";
const RENDEZVOUS: &str = "ALLHANDS_RENDEZVOUS";
const TOKEN: &str = "ALLHANDS_TOKEN";
const NO_TOKEN: &str = "ALLHANDS_NO_TOKEN";
const LAUNCHER_PID: &str = "ALLHANDS_LAUNCHER_PID";
const JOIN: &str = "ALLHANDS_JOIN";
const REPLACES: &str = "ALLHANDS_REPLACES";
const LIBPMIX: &str = "ALLHANDS_LIBPMIX";
/// Tells `allhands mpirun` where libucc.so is. Ranks inherit it.
pub const LIBUCC: &str = "ALLHANDS_LIBUCC";

const SEVERAL_HOSTS: &str = "For one job with an `allhands run` on each host, add --hosts and --host-index";

/// The `ALLHANDS_*` variables that [`from_env`] and the launchers read or set.
pub const VARIABLES: &[&str] =
    &[RANK, SIZE, RENDEZVOUS, TOKEN, NO_TOKEN, LAUNCHER_PID, JOIN, REPLACES, LIBPMIX, LIBUCC];

/// The variables that lead [`from_env`] in a child of this process to `server`.
pub fn rank_variables(server: &Contact, rank: usize, size: usize) -> [(&'static str, String); 5] {
    [
        (RANK, rank.to_string()),
        (SIZE, size.to_string()),
        (RENDEZVOUS, server.address.to_string()),
        (TOKEN, server.token.0.clone()),
        (LAUNCHER_PID, std::process::id().to_string()),
    ]
}

/// Checks the variables that a launcher is about to replace for a job of `size` ranks on this host alone.
///
/// It is an error if the user has set them for a job of another size. Returns a warning if they name an address.
pub fn check_inherited(size: usize) -> io::Result<Option<String>> {
    let vars = Vars::own();
    if !vars.has(RENDEZVOUS) || vars.has(LAUNCHER_PID) {
        return Ok(None);
    }
    check_inherited_size(size)?;
    Ok(Some(format!("{RENDEZVOUS} is not used: these ranks are a job of their own. {SEVERAL_HOSTS}")))
}

/// Refuses a job of `size` ranks if the user has set an address and another size for it.
pub fn check_inherited_size(size: usize) -> io::Result<()> {
    let vars = Vars::own();
    // With a rank as well, they are an outer launcher's, and launchers may nest.
    if !vars.has(RENDEZVOUS) || vars.has(RANK) {
        return Ok(());
    }
    match vars.number::<usize>(SIZE)? {
        Some(wanted) if wanted != size => Err(invalid(format!(
            "{RENDEZVOUS} is set and {SIZE} is {wanted}, but this would start a job of {size}. {SEVERAL_HOSTS}; \
             for a separate job, unset them"
        ))),
        _ => Ok(()),
    }
}

/// Joins the launchers of a job as host `index` of `count`, and returns the `data` of each in order.
///
/// Host 0 listens at `address`, by default the user's `ALLHANDS_RENDEZVOUS`. `pause` is called between polls.
pub fn join_launchers(
    address: Option<&str>,
    (index, count): (usize, usize),
    data: &[u8],
    timeout: Duration,
    pause: impl FnMut() -> io::Result<()>,
) -> io::Result<(Launchers, Vec<u8>)> {
    let vars = Vars::own();
    let endpoint = match address {
        Some(address) => Endpoint::parse(address)?,
        None if vars.has(RENDEZVOUS) && !vars.has(LAUNCHER_PID) => given_endpoint(&vars)?,
        None => {
            return Err(invalid(format!("--hosts needs host 0's address, in --rendezvous or {RENDEZVOUS}")));
        }
    };
    Launchers::join(secured(endpoint, &vars)?, (index, count), data, timeout, pause)
}

/// Makes a channel to the other ranks of the job that this process was started in.
///
/// It knows `allhands run`, PMIx (Open MPI's `mpirun`), PMI (MPICH's `mpiexec`), Slurm's `srun` and
/// torchrun's variables, and takes the innermost of nested launchers. With none, the process is a lone rank.
/// Variables that are half set or contradict each other are an error.
///
/// Each call makes a new channel, which is matched with the channels of the other ranks' calls in the order of the
/// calls. The ranks have `timeout` to join it. Under PMIx and PMI the first call may itself wait that long
/// for rank 0's address.
pub fn from_env(timeout: Duration) -> io::Result<Box<dyn Oob>> {
    static CHANNELS: AtomicU64 = AtomicU64::new(0);
    let alone = || Box::new(Threads::group(1).remove(0));
    let mut vars = Vars::own();
    let Some(identity) = detect::choose(&vars, process::ancestors().map_while(Vars::of))? else {
        return Ok(alone());
    };
    if identity.launcher != Launcher::Allhands && vars.has(LAUNCHER_PID) {
        // This address is that of an outer `allhands run`.
        vars.remove(RENDEZVOUS);
    }
    let (size, endpoint) = match (identity.launcher, identity.size) {
        (_, Some(1)) => return Ok(alone()),
        (_, Some(size)) if vars.has(RENDEZVOUS) => (size, secured(given_endpoint(&vars)?, &vars)?),
        (Launcher::Torchrun, Some(size)) => (size, secured(derived::torchrun(&vars, size)?, &vars)?),
        (Launcher::Slurm, Some(size)) => (size, secured(derived::slurm(&vars)?, &vars)?),
        (Launcher::Pmi, Some(size)) if is_slurms_pmi_taken(&vars) => {
            (size, secured(derived::slurm(&vars)?, &vars)?)
        }
        (Launcher::Pmi, Some(size)) => {
            published::endpoint(identity.rank, timeout, || Pmi::connect(&vars, identity.rank, size))?
        }
        // Only PMIx is left, since any other launcher gives a size, and `allhands run` gives an address.
        _ => published::endpoint(identity.rank, timeout, || Pmix::connect(&vars))?,
    };
    let channel = CHANNELS.fetch_add(1, Ordering::Relaxed);
    Ok(Box::new(Rendezvous::at(endpoint, channel, identity.rank, size)?.timeout(timeout)))
}

/// Slurm's PMI socket serves one client, and an MPI library in this process has the first right to it.
fn is_slurms_pmi_taken(vars: &Vars) -> bool {
    // Decided once, so that a library that is loaded later does not move the rendezvous.
    static TAKEN: OnceLock<bool> = OnceLock::new();
    *TAKEN.get_or_init(|| {
        let is_slurms =
            vars.has("SLURM_STEP_NODELIST") && vars.has("PMI_JOBID") && !vars.has("MPI_LOCALNRANKS");
        is_slurms && process::mapped_library(std::process::id(), "libmpi").is_some()
    })
}

fn given_endpoint(vars: &Vars) -> io::Result<Endpoint> {
    let address = vars.get(RENDEZVOUS).unwrap_or_default();
    let endpoint = Endpoint::parse(address).map_err(|error| invalid(format!("{RENDEZVOUS}: {error}")))?;
    let served_by = if vars.has(LAUNCHER_PID) { ServedBy::Launcher } else { ServedBy::RankZero };
    Ok(Endpoint { served_by, ..endpoint })
}

/// Adds the user's `ALLHANDS_TOKEN` and `ALLHANDS_NO_TOKEN`.
fn secured(endpoint: Endpoint, vars: &Vars) -> io::Result<Endpoint> {
    let token_waived = match vars.get(NO_TOKEN) {
        None | Some("0") => false,
        Some("1") => true,
        Some(other) => return Err(invalid(format!("{NO_TOKEN} is {other:?}; set it to 1 or 0"))),
    };
    Ok(Endpoint { token: Token(vars.get(TOKEN).unwrap_or_default().to_owned()), token_waived, ..endpoint })
}
