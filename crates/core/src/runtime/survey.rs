//! Tries what a context would use on this host, and says why anything does not work.

use std::time::SystemTime;
use std::{fs, process, thread};

use allhands_oob::Threads;
use rustix::process::{DumpableBehavior, dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities};

use crate::digest::digest;
use crate::fabric::{NetworkChoice, Preference, probe_local, probe_sockets, probe_ucx, ucp};
use crate::wait::block_on;
use crate::{Context, Error, Path, Result, Settings};

/// What works here under some settings.
pub struct Survey {
    /// Whether ranks of this host talk through shared memory.
    pub shared_memory: Result<()>,
    /// Whether the kernel copies large messages between them.
    pub single_copy: Result<()>,
    /// Whether UCX starts with the chosen transports and devices, and if so, its warnings.
    pub network: Result<Vec<String>>,
    /// Whether our own sockets start, and if so, on which interfaces and addresses.
    pub tcp: Result<Vec<(String, std::net::IpAddr)>>,
    /// Which of the two this host would choose.
    pub choice: NetworkChoice,
}

impl Survey {
    /// Tries it all. No other process or host is contacted.
    pub fn new(settings: &Settings) -> Self {
        let readable = attach_own_segment();
        let shared_memory = match &readable {
            _ if !settings.values.shm => Err(Error::unsupported("ALLHANDS_SHM is off")),
            Err(cause) => Err(cause.clone()),
            Ok(_) => check_chosen(settings),
        };
        let single_copy = match readable {
            _ if shared_memory.is_err() => Err(Error::unsupported("it needs shared memory")),
            _ if settings.values.single_copy == Some(false) => {
                Err(Error::unsupported("ALLHANDS_SINGLE_COPY is off"))
            }
            Ok(true) => check_tracing().and_then(|()| match settings.values.wants_single_copy() {
                true => Ok(()),
                false => Err(Error::unsupported(
                    "it would work, but is measured to be slower on this machine; ALLHANDS_SINGLE_COPY=on uses it",
                )),
            }),
            _ => Err(Error::transport(
                "the kernel refuses process_vm_readv, as a seccomp filter makes it do; in a container, add the \
                 capability SYS_PTRACE",
            )),
        };
        Self {
            shared_memory,
            single_copy,
            network: probe_ucx(&settings.values).map_err(Error::transport),
            tcp: probe_sockets(&settings.values).map_err(Error::transport),
            choice: Preference::of(&settings.values).choice(&settings.values),
        }
    }
}

/// Attaches one transport to another, and returns whether it can read that one's memory.
fn attach_own_segment() -> Result<bool> {
    let id =
        digest(&[format!("{:?}", (process::id(), thread::current().id(), SystemTime::now())).as_bytes()]);
    probe_local(id).map_err(|cause| {
        Error::transport(format!(
            "a System V segment cannot be made and attached: {cause}. `ipcs -l` shows the limits; raise \
             kernel.shmmax, kernel.shmall or kernel.shmmni"
        ))
    })
}

/// Whether two contexts with these settings do choose shared memory.
fn check_chosen(settings: &Settings) -> Result<()> {
    let mut settings = settings.clone();
    // They must log and write nothing: a timeline of theirs would replace that of a real job.
    for (name, value) in [("LOG", "off"), ("TRACE", ""), ("PRECONNECT", "0"), ("THREADS", "1")] {
        settings.set(name, value)?;
    }
    let path = |channel: Threads| {
        let context = block_on(Context::new(settings.clone(), Box::new(channel)))?;
        context.world().path(1 - context.rank())
    };
    let mut channels = Threads::group(2);
    let (second, first) = (channels.remove(1), channels.remove(0));
    let path = thread::scope(|scope| {
        // If it does not start, its channel is dropped, which the first rank reports.
        let _ = thread::Builder::new().spawn_scoped(scope, || path(second));
        path(first)
    });
    let own = settings.values.transports.map(|value| ucp::UserSetting { value, file: None });
    match (path, own.or_else(|| ucp::user_setting("TLS"))) {
        (Ok(Path::Shm { .. }), _) => Ok(()),
        (_, Some(list)) => Err(Error::unsupported(format!(
            "the transport list `{}`{} leaves it out; let ALLHANDS_TRANSPORTS or UCX_TLS include `sm`",
            list.value,
            list.origin()
        ))),
        (path, None) => {
            Err(path.err().unwrap_or_else(|| Error::transport("two contexts could not share it")))
        }
    }
}

/// A process may always read itself. Reading another is subject to the rules for tracing.
fn check_tracing() -> Result<()> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let privileged = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    let dumpable = dumpable_behavior().is_ok_and(|it| it == DumpableBehavior::Dumpable);
    tracing_obstacle(scope.trim(), privileged, dumpable).map_or(Ok(()), |cause| Err(Error::transport(cause)))
}

fn tracing_obstacle(scope: &str, privileged: bool, dumpable: bool) -> Option<&'static str> {
    match scope {
        "3" => Some("kernel.yama.ptrace_scope is 3, which forbids it until a reboot; boot with 0 or 1"),
        _ if privileged => None,
        "2" => Some("kernel.yama.ptrace_scope is 2; set it to 0 or 1, or add the capability SYS_PTRACE"),
        _ if !dumpable => Some("this process may not be traced; run it without setuid or file capabilities"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::tracing_obstacle;

    #[test]
    fn only_the_strictest_yama_stops_a_privileged_process() {
        for (scope, ordinary, privileged) in
            [("", true, true), ("1", true, true), ("2", false, true), ("3", false, false)]
        {
            assert_eq!(tracing_obstacle(scope, false, true).is_none(), ordinary, "{scope}");
            assert_eq!(tracing_obstacle(scope, true, true).is_none(), privileged, "{scope}");
        }
        assert!(tracing_obstacle("0", false, false).is_some_and(|cause| cause.contains("setuid")));
    }
}
