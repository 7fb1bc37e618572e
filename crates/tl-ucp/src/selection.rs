//! Which transports and devices a worker uses, and what to tell the user when they do not work.

use std::path::Path;
use std::rc::Rc;

use allhands_ucx_sys::{Ucx, user_setting};

use crate::settings::{Settings, host_has_rdma, user};
use crate::worker::{Context, is_rdma};
use crate::{Error, discovery, rdma};

#[derive(Debug)]
pub(crate) struct Selection {
    /// The lists from the configuration. Where there is none, the user's UCX setting applies.
    pub(crate) transports: Option<String>,
    pub(crate) devices: Option<String>,
    /// The network devices that UCX selected with these lists.
    found: Vec<String>,
    /// Whether any of them is an RDMA device.
    pub(crate) has_rdma: bool,
}

impl Selection {
    pub(crate) fn new(transports: Option<String>, devices: Option<String>) -> Self {
        Self { transports, devices, found: Vec::new(), has_rdma: false }
    }

    /// Makes a context that has a network device, and every device that the configuration names.
    pub(crate) fn open(&mut self, ucx: &'static Ucx, settings: &Settings) -> Result<Rc<Context>, Error> {
        let lists = [&self.transports, &self.devices];
        if lists.into_iter().flatten().any(|list| list.trim().is_empty() || list.contains('\0')) {
            return Err(self.no_device(ucx));
        }
        if host_has_rdma() {
            rdma::raise_locked_memory();
        }
        let context = match Context::new(ucx, &settings.for_traffic(self)) {
            Err(Error::Ucx { cause, .. }) if cause.starts_with("No such device") => {
                return Err(self.no_device(ucx));
            }
            other => other?,
        };
        self.found = context.network_devices().cloned().collect();
        self.found.sort();
        self.found.dedup();
        if self.found.is_empty() || !self.has_all_named() {
            return Err(self.no_device(ucx));
        }
        self.has_rdma = context.has_transport(is_rdma);
        if let Some(obstacle) = rdma::locked_memory_obstacle().filter(|_| self.has_rdma) {
            return Err(Error::Rdma(obstacle));
        }
        match self.without_bridges() {
            Some(list) => {
                self.devices = Some(list);
                self.open(ucx, settings)
            }
            None => Ok(context),
        }
    }

    /// The list of devices that applies, if there is one.
    pub(crate) fn device_list(&self) -> Option<String> {
        self.devices.clone().or_else(|| user("NET_DEVICES"))
    }

    /// Says why UCX has found no RDMA device, unless the user has chosen what it uses.
    pub(crate) fn warning(&self) -> Option<String> {
        let has_chosen = self.transports.is_some() || user("TLS").is_some() || self.device_list().is_some();
        let obstacle = (!self.has_rdma && !has_chosen).then(rdma::rdma_obstacle)??;
        Some(format!("UCX falls back on TCP, which is slower: {obstacle}"))
    }

    /// An RDMA device may be named without its port.
    fn has_all_named(&self) -> bool {
        let has = |name: &str| self.found.iter().any(|it| it == name || it.split(':').next() == Some(name));
        let named = self.devices.as_deref().filter(|list| *list != "all" && !list.starts_with('^'));
        named.is_none_or(|list| list.split(',').all(has))
    }

    /// The devices to use instead, if nobody chose any and there is a way out of the host besides its bridges.
    ///
    /// A container bridge has the same address on every host. UCX 1.22 skips bridges, but 1.13 may pick one.
    fn without_bridges(&self) -> Option<String> {
        let chosen = self.device_list().is_some_and(|list| list != "all");
        let is_bridge = |device: &&str| Path::new("/sys/class/net").join(device).join("bridge").exists();
        let (bridges, rest): (Vec<_>, Vec<_>) = self.found.iter().map(String::as_str).partition(is_bridge);
        let wanted = chosen || user("TCP_BRIDGE_ENABLE").is_some();
        (!wanted && !bridges.is_empty() && rest.iter().any(|device| *device != "lo")).then(|| rest.join(","))
    }

    fn no_device(&self, ucx: &Ucx) -> Error {
        let describe = |kind: &str, ours: &Option<String>, name: &str| match (ours, user_setting(name)) {
            (Some(list), _) => format!("{kind} `{list}`"),
            (None, Some(list)) => format!("UCX_{name}=`{}`{}", list.value, list.origin()),
            (None, None) => format!("all {kind}"),
        };
        let transports = describe("transports", &self.transports, "TLS");
        let wanted = format!("{transports} and {}", describe("devices", &self.devices, "NET_DEVICES"));
        let existing = match discovery::network_resources(ucx) {
            Ok(none) if none.is_empty() => "none, as no interface is up".into(),
            Ok(existing) => existing.join(", "),
            Err(error) => return error,
        };
        let note = rdma::inactive_ports().map(|ports| format!("; {ports}")).unwrap_or_default();
        Error::NoDevice { wanted, existing: existing + &note }
    }

    /// The error text for a peer that was never reached. Bad routing is then as likely as the peer's death.
    pub(crate) fn unreachable(&self, lanes: &str, cause: &str) -> String {
        format!(
            "it could not be reached over {lanes}: {cause}. Either it has exited, or UCX chose a device with no \
             route between the hosts (this one offers {}); if so, name one that all hosts share in UCX_NET_DEVICES",
            self.found.join(", ")
        )
    }
}
