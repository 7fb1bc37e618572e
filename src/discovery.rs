//! What works on this host, and the settings in force: all that `allhands info` prints.
//!
//! ```
//! let found = allhands::discovery::discover();
//! if let Err(cause) = &found.single_copy {
//!     println!("large messages are copied twice: {cause}");
//! }
//! if let Some(device) = found.ucx.iter().flat_map(|ucx| ucx.devices()).find(|device| device.best) {
//!     println!("the fastest way to other hosts is {} on {}", device.transport, device.name);
//! }
//! assert!(found.settings.iter().any(|setting| setting.name == "ALLHANDS_TIMEOUT"));
//! ```

use std::path::PathBuf;
use std::time::Duration;

use allhands_core::{self as core, ucp};

use crate::{Context, Error, Network, Result};

/// Looks at this host under the `ALLHANDS_*` variables. It loads UCX if there is one, and contacts nobody.
///
/// It cannot fail: what does not work is reported with its cause, and a mistaken setting is skipped.
pub fn discover() -> Discovery {
    let (settings, mistakes) = core::Settings::from_env_lenient();
    let core::Survey { shared_memory, single_copy, network, tcp, choice } = core::Survey::new(&settings);
    let rules = settings.tuning().to_string();
    Discovery {
        ucx: ucp::discover().map(Ucx::of).map_err(|cause| Error::transport(cause.to_string())),
        warnings: network.clone().unwrap_or_default(),
        network: network.map(drop),
        tcp,
        chosen_network: Network::of(choice),
        shared_memory,
        single_copy,
        settings: Setting::all(&settings),
        rules: rules.split_terminator('#').map(str::to_owned).collect(),
        mistakes,
    }
}

/// What [`discover`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Discovery {
    /// UCX, or why there is none. Ranks of one host do without it, and so does the TCP transport.
    pub ucx: Result<Ucx>,
    /// Whether UCX starts with the chosen transports and devices. If not, the error lists those that exist.
    pub network: Result<()>,
    /// The interfaces and addresses at which the TCP transport would listen, or why it cannot.
    pub tcp: Result<Vec<(String, std::net::IpAddr)>>,
    /// The transport that ranks would use between hosts, if all hosts were like this one.
    pub chosen_network: Network,
    /// Whether ranks of this host talk through shared memory.
    pub shared_memory: Result<()>,
    /// Whether the kernel copies large messages straight between them, if they share a user and namespaces.
    pub single_copy: Result<()>,
    /// Every setting.
    pub settings: Vec<Setting>,
    /// The tuning rules of the variable and of the file, in falling priority.
    pub rules: Vec<String>,
    /// Mistakes in the variables and the file. Any of them would keep a context from being created.
    pub mistakes: Vec<Error>,
    /// The `UCX_*` variables that cost speed or safety, each with what is lost.
    pub warnings: Vec<String>,
}

/// The UCX of this process, with all that it can use, whatever the settings choose.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ucx {
    /// Such as `1.13.1`.
    pub version: String,
    /// Where libucp was loaded from.
    pub path: PathBuf,
    /// Its memory domains.
    pub domains: Vec<Domain>,
}

/// One of UCX's memory domains.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Domain {
    /// Such as `tcp` or `mlx5_0`.
    pub name: String,
    /// The component that provides it, such as `tcp` or `ib`.
    pub component: String,
    /// Such as `allocate` and `register`.
    pub capabilities: Vec<&'static str>,
    /// Its transports on each of its devices.
    pub devices: Vec<Device>,
}

/// One transport on one device. The figures are UCX's estimates, not measurements.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// Such as `tcp` or `rc_mlx5`.
    pub transport: String,
    /// Such as `eth0` or `mlx5_0:1`.
    pub name: String,
    /// What it connects.
    pub kind: DeviceKind,
    /// The time that a message is under way.
    pub latency: Duration,
    /// The processor's time for each message.
    pub overhead: Duration,
    /// In bytes a second.
    pub bandwidth: f64,
    /// Such as `am_short` and `peer_failure`.
    pub capabilities: Vec<&'static str>,
    /// Why it could not be opened, in which case the figures are zero.
    pub error: Option<Error>,
    /// Set on the device with the lowest latency among those that can reach another host and report its failure.
    /// Loopback counts only when there is nothing else.
    pub best: bool,
}

/// What a device connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// Hosts.
    Network,
    /// Processes of one host.
    SharedMemory,
    /// A process and an accelerator.
    Accelerator,
    /// A process with itself.
    Process,
}

/// One setting.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// Its variable, such as `ALLHANDS_TIMEOUT`.
    pub name: String,
    /// Its value, as it was written.
    pub value: String,
    /// Who set it.
    pub origin: Origin,
    /// What it means.
    pub about: &'static str,
}

/// Where a setting's value comes from. Each wins over those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nobody set it.
    Default,
    /// The settings file.
    File,
    /// An environment variable.
    Environment,
    /// The [`Builder`](crate::Builder).
    Code,
}

impl Context {
    /// The settings that it was created with.
    pub fn settings(&self) -> Vec<Setting> {
        Setting::all(self.inner.settings())
    }
}

impl Ucx {
    /// The devices of all domains.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.domains.iter().flat_map(|domain| &domain.devices)
    }

    fn of(found: ucp::Discovery) -> Self {
        let domain = |ucp::Domain { name, component, capabilities, devices }| Domain {
            name,
            component,
            capabilities,
            devices: devices.into_iter().map(Device::of).collect(),
        };
        Self {
            version: found.version,
            path: found.path,
            domains: found.domains.into_iter().map(domain).collect(),
        }
    }
}

impl Device {
    fn of(device: ucp::Device) -> Self {
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        Self {
            transport: device.transport,
            name: device.name,
            kind: match device.kind {
                ucp::DeviceKind::Network => DeviceKind::Network,
                ucp::DeviceKind::SharedMemory => DeviceKind::SharedMemory,
                ucp::DeviceKind::Accelerator => DeviceKind::Accelerator,
                ucp::DeviceKind::Process => DeviceKind::Process,
            },
            latency: time(device.latency),
            overhead: time(device.overhead),
            bandwidth: device.bandwidth,
            capabilities: device.capabilities,
            error: device.error.map(Error::transport),
            best: device.best,
        }
    }
}

impl Setting {
    fn all(settings: &core::Settings) -> Vec<Self> {
        let of = |core::Setting { name, value, origin, about, .. }| {
            let origin = match origin {
                core::Origin::Default => Origin::Default,
                core::Origin::File => Origin::File,
                core::Origin::Environment => Origin::Environment,
                _ => Origin::Code,
            };
            Self { name, value, origin, about }
        };
        settings.list().into_iter().map(of).collect()
    }
}
