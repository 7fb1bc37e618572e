//! The settings: one table gives each its name, default, meaning and parser.

mod file;
mod parse;
mod text;

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use allhands_algorithms::Tuning;

pub use self::parse::switch;
use crate::log::Level;
use crate::{Error, NetworkKind, Result};

const PREFIX: &str = "ALLHANDS_";
const FILE: &str = "FILE";

/// Variables with our prefix that other parts of the product read.
const READ_ELSEWHERE: &[&str] = &[
    "ALLHANDS_UCX_PATH",
    "ALLHANDS_LIBUCC",
    "ALLHANDS_REPORT",
    "ALLHANDS_UNKNOWN_MEMORY",
    "ALLHANDS_MPI_DATATYPES",
    "ALLHANDS_LIBPRELOAD",
    "ALLHANDS_OTHER_WORLDS",
    "ALLHANDS_DEFER",
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Values {
    pub file: Option<String>,
    pub shm: bool,
    pub single_copy: Option<bool>,
    pub single_copy_from: usize,
    pub node_id: Option<String>,
    pub network: Option<NetworkKind>,
    pub link_speed: u32,
    pub ports: Option<RangeInclusive<u16>>,
    pub transports: Option<String>,
    pub devices: Option<String>,
    pub rendezvous: Option<bool>,
    pub rendezvous_from: usize,
    pub rendezvous_peers: usize,
    pub preconnect: usize,
    pub service_worker: bool,
    pub service_transports: Option<String>,
    pub service_devices: Option<String>,
    pub service_throttle: u32,
    pub window: usize,
    pub length_limit: usize,
    /// All rules: those of `TUNE`, then further ones, then the file's.
    pub tune: Tuning,
    pub first_rules: Tuning,
    pub reproducible: bool,
    pub wide_halves: bool,
    pub threads: usize,
    pub check: bool,
    pub cuda_ipc: bool,
    pub native_rma: bool,
    pub bootstrap_timeout: Duration,
    pub peer_timeout: Duration,
    pub timeout: Option<Duration>,
    pub long_wait: Option<Duration>,
    pub log: Level,
    pub trace: Option<String>,
    pub first_sequence: u32,
}

struct Definition {
    name: &'static str,
    default: &'static str,
    about: &'static str,
    apply: fn(&mut Values, &str) -> Result<(), String>,
}

macro_rules! settings {
    ($($name:literal = $default:literal, $field:ident: $parse:ident, $about:literal;)*) => {
        const TABLE: &[Definition] = &[$(Definition {
            name: $name,
            default: $default,
            about: $about,
            apply: |values, text| parse::$parse(text).map(|value| values.$field = value),
        }),*];
    };
}

settings! {
    "FILE" = "", file: optional, "A settings file or tuning table to load";
    "SHM" = "on", shm: switch, "Use shared memory between ranks of one host";
    "SINGLE_COPY" = "auto", single_copy: automatic, "Let the kernel copy large messages; auto: if that is measured to be faster";
    "SINGLE_COPY_FROM" = "64 KiB", single_copy_from: size, "The smallest message that is copied so";
    "NODE_ID" = "", node_id: optional, "Ranks with different values count as different hosts";
    "NETWORK" = "auto", network: network, "The transport between hosts: ucx or tcp; auto: UCX for RDMA or its own settings";
    "LINK_SPEED" = "0", link_speed: number, "The Mbit/s between hosts, for choosing algorithms; 0: what the devices report";
    "PORTS" = "", ports: ports, "The ports on which the TCP transport listens, such as 7800-7863";
    "TRANSPORTS" = "", transports: list, "UCX transports, as in UCX_TLS";
    "DEVICES" = "", devices: list, "Network devices, as in UCX_NET_DEVICES";
    "ZERO_COPY" = "auto", rendezvous: automatic, "Send large messages over UCX without copying; auto: on RDMA";
    "ZERO_COPY_FROM" = "32 KiB", rendezvous_from: size, "The smallest message that is sent so";
    "ZERO_COPY_PEERS" = "256", rendezvous_peers: number, "The most peers to which a rank sends so";
    "PRECONNECT" = "0", preconnect: number, "Teams smaller than this connect all endpoints at creation";
    "SERVICE_WORKER" = "off", service_worker: switch, "Carry team set-up and control traffic on a second worker";
    "SERVICE_TRANSPORTS" = "", service_transports: optional, "That worker's UCX transports";
    "SERVICE_DEVICES" = "", service_devices: optional, "That worker's network devices";
    "SERVICE_THROTTLE" = "100", service_throttle: number, "That worker is progressed once in this many calls";
    "WINDOW" = "4 MiB", window: window, "How far a peer may send ahead of this rank's calls";
    "LENGTH_LIMIT" = "1 GiB", length_limit: size, "The most that one collective receives in vectors of unknown length";
    "TUNE" = "", first_rules: tuning, "Rules that choose algorithms, such as allreduce:0-4k:@knomial";
    "REPRODUCIBLE" = "off", reproducible: switch, "Reduce in one order, whatever the length and placement";
    "WIDE_HALVES" = "on", wide_halves: switch, "Accumulate f16 and bf16 in f32";
    "THREADS" = "1", threads: number, "Threads that share a large reduction, if the rank has as many cores";
    "CHECK" = "off", check: switch, "Compare all ranks' calls before each collective";
    "CUDA_IPC" = "off", cuda_ipc: switch, "Go from device to device within a host, which has never run on a GPU";
    "NATIVE_RMA" = "on", native_rma: switch, "Leave puts and gets over RDMA to the adapters";
    "BOOTSTRAP_TIMEOUT" = "120 s", bootstrap_timeout: duration, "How long ranks wait for each other to join";
    "PEER_TIMEOUT" = "30 s", peer_timeout: duration, "How long a host may be unreachable before it has failed";
    "TIMEOUT" = "off", timeout: limit, "A deadline for every operation, and for closing";
    "LONG_WAIT" = "30 s", long_wait: limit, "An operation that is stuck for this long logs whom it waits for";
    "LOG" = "warn", log: level, "What is logged: off, warn or info";
    "TRACE" = "", trace: optional, "A folder in which each rank writes a timeline for Perfetto";
    "FIRST_SEQUENCE" = "0", first_sequence: number, "The number of a team's first call, to test wrap-around";
}

/// How many settings all ranks must agree on.
pub(crate) const AGREED: usize = 6;

impl Values {
    /// Whether the kernel is to copy large messages. Threads need longer pieces than chunks are.
    pub fn wants_single_copy(&self) -> bool {
        self.single_copy.unwrap_or_else(|| self.threads > 1 || crate::fabric::kernel_copies_faster())
    }

    /// The settings that all ranks must agree on: each one's name, and a digest of its value.
    pub fn agreed(&self) -> [(&'static str, u32); AGREED] {
        [
            ("FILE or ALLHANDS_TUNE", crate::digest::digest_tuning(&self.tune, false)),
            ("REPRODUCIBLE", self.reproducible.into()),
            ("WIDE_HALVES", self.wide_halves.into()),
            ("THREADS", (self.threads > 1).into()),
            ("CUDA_IPC or ALLHANDS_CHECK", u32::from(self.check) | u32::from(self.cuda_ipc) << 1),
            ("FIRST_SEQUENCE", self.first_sequence),
        ]
    }
}

/// Where a setting's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nobody set it.
    Default,
    /// The settings file.
    File,
    /// An environment variable.
    Environment,
    /// The program.
    Code,
}

/// One setting, for display.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The variable's name.
    pub name: String,
    /// The value, as it was written.
    pub value: String,
    /// Who set it.
    pub origin: Origin,
    /// What it means.
    pub about: &'static str,
}

/// The settings of a context.
#[derive(Clone, Debug)]
pub struct Settings {
    pub(crate) values: Values,
    written: Vec<(String, Origin)>,
    further_rules: Tuning,
    file_rules: Tuning,
}

impl Default for Settings {
    fn default() -> Self {
        let mut values = Values::default();
        for definition in TABLE.iter().filter(|definition| !definition.default.is_empty()) {
            (definition.apply)(&mut values, definition.default).expect("defaults are valid");
        }
        let written = TABLE.iter().map(|it| (it.default.to_owned(), Origin::Default)).collect();
        Self { values, written, further_rules: Tuning::default(), file_rules: Tuning::default() }
    }
}

impl Settings {
    /// The defaults, changed by the file in `ALLHANDS_FILE` and then by the other `ALLHANDS_*` variables.
    ///
    /// An empty variable counts as unset.
    pub fn from_env() -> Result<Self> {
        let (settings, mistakes) = Self::from_env_lenient();
        mistakes.into_iter().next().map_or(Ok(settings), Err)
    }

    /// The same, but it skips each mistake, and returns them all.
    pub fn from_env_lenient() -> (Self, Vec<Error>) {
        let (mut settings, mut mistakes) = (Self::default(), Vec::new());
        for (name, raw) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), raw.to_string_lossy());
            let foreign = Self::other_variables().any(|known| known == name);
            if !name.starts_with(PREFIX) || foreign || value.trim().is_empty() {
                continue;
            }
            if canonical(&name) == FILE {
                mistakes.extend(settings.load_lenient(raw.as_ref(), Origin::Environment));
            } else {
                mistakes.extend(settings.assign(&name, &value, Origin::Environment).err());
            }
        }
        (settings, mistakes)
    }

    /// The `ALLHANDS_*` variables that are no settings, since other parts of the product read them.
    pub fn other_variables() -> impl Iterator<Item = &'static str> {
        READ_ELSEWHERE.iter().chain(allhands_oob::VARIABLES).copied()
    }

    /// Sets one setting. Its name may be in either case, with or without `ALLHANDS_`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match canonical(name) == FILE {
            true => self.load(value.trim().as_ref()),
            false => self.assign(name, value, Origin::Code),
        }
    }

    /// Loads a settings file in place of any earlier one, or none if the path is empty.
    ///
    /// Variables and code win over it, whether they came before or come after.
    pub fn load(&mut self, path: &Path) -> Result<()> {
        self.load_lenient(path, Origin::Code).into_iter().next().map_or(Ok(()), Err)
    }

    fn load_lenient(&mut self, path: &Path, named_by: Origin) -> Vec<Error> {
        let (mut fresh, mut mistakes) = match path.as_os_str().is_empty() {
            true => Default::default(),
            false => file::load(path),
        };
        fresh.further_rules = std::mem::take(&mut self.further_rules);
        for (definition, (value, origin)) in TABLE.iter().zip(&self.written) {
            if matches!(origin, Origin::Environment | Origin::Code) {
                mistakes.extend(fresh.assign(definition.name, value, *origin).err());
            }
        }
        mistakes.extend(fresh.assign(FILE, &path.to_string_lossy(), named_by).err());
        *self = fresh;
        mistakes
    }

    /// Adds rules that count where those of `TUNE` do not, and win over the file's.
    pub fn tune_further(&mut self, rules: Tuning) {
        self.further_rules = std::mem::take(&mut self.further_rules).then(rules);
        self.join_rules();
    }

    fn join_rules(&mut self) {
        let first = self.values.first_rules.clone();
        self.values.tune = first.then(self.further_rules.clone()).then(self.file_rules.clone().advisory());
    }

    /// The rules that choose algorithms.
    pub fn tuning(&self) -> &Tuning {
        &self.values.tune
    }

    /// How long ranks wait for each other to join.
    pub fn bootstrap_timeout(&self) -> Duration {
        self.values.bootstrap_timeout
    }

    /// What is logged.
    pub fn log(&self) -> Level {
        self.values.log
    }

    /// All settings.
    pub fn list(&self) -> Vec<Setting> {
        let show = |(definition, (value, origin)): (&Definition, &(String, Origin))| Setting {
            name: format!("{PREFIX}{}", definition.name),
            value: value.clone(),
            origin: *origin,
            about: definition.about,
        };
        TABLE.iter().zip(&self.written).map(show).collect()
    }

    fn assign(&mut self, name: &str, value: &str, origin: Origin) -> Result<()> {
        let name = &canonical(name);
        let index = TABLE.iter().position(|it| it.name == name).ok_or_else(|| unknown(name))?;
        let value = value.trim();
        (TABLE[index].apply)(&mut self.values, value)
            .map_err(|cause| Error::settings(format!("{PREFIX}{name}={value:?} is not valid: {cause}")))?;
        self.written[index] = (value.to_owned(), origin);
        self.join_rules();
        Ok(())
    }
}

/// A setting's name as the table has it.
fn canonical(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase().replace(['-', ' '], "_");
    name.strip_prefix(PREFIX).unwrap_or(&name).to_owned()
}

fn unknown(name: &str) -> Error {
    let elsewhere = Settings::other_variables().filter_map(|it| it.strip_prefix(PREFIX));
    let nearest = TABLE
        .iter()
        .map(|it| it.name)
        .chain(elsewhere)
        .min_by_key(|it| strsim::damerau_levenshtein(it, name));
    let hint = match nearest.filter(|it| strsim::normalized_damerau_levenshtein(it, name) >= 0.5) {
        Some(nearest) if nearest == name => "it can only be set in the environment".to_owned(),
        Some(nearest) => format!("did you mean {PREFIX}{nearest}?"),
        None => "`allhands info` lists the settings".to_owned(),
    };
    Error::settings(format!("{PREFIX}{name} is not a setting; {hint}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(name: &str, value: &str) -> String {
        Settings::default().set(name, value).unwrap_err().to_string()
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        let mut settings = Settings::default();
        for (name, value) in [("window", " 64 KiB"), ("ALLHANDS_TIMEOUT", "1.5 m"), ("Shm", "No")] {
            settings.set(name, value).unwrap();
        }
        assert_eq!(settings.values.window, 65_536);
        assert_eq!(settings.values.timeout, Some(Duration::from_secs(90)));
        assert!(!settings.values.shm);
        assert_eq!(settings.list().iter().filter(|it| it.origin == Origin::Code).count(), 3);
    }

    #[test]
    fn mistakes_name_the_remedy() {
        assert!(refusal("PRECONECT", "4").contains("did you mean ALLHANDS_PRECONNECT?"));
        assert!(refusal("QQQQQQQQ", "4").contains("allhands info"));
        assert!(refusal("SHM", "maybe").contains("on or off"));
        assert!(refusal("NETWORK", "rdma").contains("auto, ucx or tcp"));
        for ports in ["0-9", "9-8", "1-65536", "7800-", "all"] {
            assert!(refusal("PORTS", ports).contains("such as 7800-7863"), "{ports}");
        }
        for time in ["-1", "soon", "1e999 years", "nan"] {
            assert!(refusal("PEER_TIMEOUT", time).contains("such as 500ms"), "{time}");
        }
    }
}
