//! What UCX can use on this host, through the UCT query API.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::{ptr, slice};

use allhands_ucx_sys::*;

use crate::worker::{check, without_signals};
use crate::{Error, log};

const DOMAIN_FLAGS: [(u32, &str); 5] = [
    (UCT_MD_FLAG_ALLOC, "allocate"),
    (UCT_MD_FLAG_REG, "register"),
    (UCT_MD_FLAG_NEED_RKEY, "remote_key"),
    (UCT_MD_FLAG_RKEY_PTR, "remote_pointer"),
    (UCT_MD_FLAG_INVALIDATE, "invalidate"),
];

const DEVICE_FLAGS: [(u64, &str); 16] = [
    (UCT_IFACE_FLAG_AM_SHORT as u64, "am_short"),
    (UCT_IFACE_FLAG_AM_BCOPY as u64, "am_bcopy"),
    (UCT_IFACE_FLAG_AM_ZCOPY as u64, "am_zcopy"),
    (UCT_IFACE_FLAG_PUT_SHORT as u64, "put_short"),
    (UCT_IFACE_FLAG_PUT_BCOPY as u64, "put_bcopy"),
    (UCT_IFACE_FLAG_PUT_ZCOPY as u64, "put_zcopy"),
    (UCT_IFACE_FLAG_GET_SHORT as u64, "get_short"),
    (UCT_IFACE_FLAG_GET_BCOPY as u64, "get_bcopy"),
    (UCT_IFACE_FLAG_GET_ZCOPY as u64, "get_zcopy"),
    (UCT_IFACE_FLAG_ATOMIC_CPU as u64, "atomic_cpu"),
    (UCT_IFACE_FLAG_ATOMIC_DEVICE as u64, "atomic_device"),
    (UCT_IFACE_FLAG_CONNECT_TO_IFACE, "connect_to_iface"),
    (UCT_IFACE_FLAG_CONNECT_TO_EP, "connect_to_ep"),
    (UCT_IFACE_FLAG_EP_KEEPALIVE, "keepalive"),
    (UCT_IFACE_FLAG_TAG_EAGER_BCOPY, "tag_offload"),
    (UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE, PEER_FAILURE),
];
const PEER_FAILURE: &str = "peer_failure";

/// The UCX of this process and all that it can use.
#[derive(Clone, Debug)]
pub struct Discovery {
    /// Such as `1.13.1`.
    pub version: String,
    /// Where libucp was loaded from.
    pub path: PathBuf,
    /// Every memory domain that could be opened.
    pub domains: Vec<Domain>,
}

/// A memory domain.
#[derive(Clone, Debug)]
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

/// One transport on one device. The figures are UCX's models, not measurements.
#[derive(Clone, Debug)]
pub struct Device {
    /// Such as `tcp` or `rc_mlx5`.
    pub transport: String,
    /// Such as `eth0` or `mlx5_0:1`.
    pub name: String,
    /// What it connects.
    pub kind: DeviceKind,
    /// In seconds.
    pub latency: f64,
    /// The processor's time for each message, in seconds.
    pub overhead: f64,
    /// In bytes a second.
    pub bandwidth: f64,
    /// Such as `am_short` and `peer_failure`.
    pub capabilities: Vec<&'static str>,
    /// Why it could not be opened, in which case the figures are zero.
    pub error: Option<String>,
    /// Set on the network device with the lowest latency among those that report a peer's failure. Loopback
    /// reaches no other host, so it is chosen only when there is nothing else.
    pub best: bool,
}

/// What a device connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// Loads UCX and lists every memory domain, transport and device, whatever `UCX_TLS` and `UCX_NET_DEVICES` say.
pub fn discover() -> Result<Discovery, Error> {
    let ucx = load()?;
    log::install(ucx);
    let _capture = log::capture();
    let mut domains = without_signals(|| domains(ucx))?;
    let best = domains
        .iter_mut()
        .flat_map(|domain| &mut domain.devices)
        .filter(|device| device.kind == DeviceKind::Network && device.capabilities.contains(&PEER_FAILURE))
        .min_by(|a, b| (a.name == "lo").cmp(&(b.name == "lo")).then(a.latency.total_cmp(&b.latency)));
    if let Some(best) = best {
        best.best = true;
    }
    Ok(Discovery { version: ucx.version.to_string(), path: ucx.path.clone(), domains })
}

/// Each network device as `transport/device`.
pub(crate) fn network_resources(ucx: &Ucx) -> Result<Vec<String>, Error> {
    let devices = without_signals(|| domains(ucx))?.into_iter().flat_map(|domain| domain.devices);
    let network = devices.filter(|device| device.kind == DeviceKind::Network);
    Ok(network.map(|device| format!("{}/{}", device.transport, device.name)).collect())
}

/// Runs a clean-up when it goes out of scope.
struct Defer<F: FnMut()>(F);

impl<F: FnMut()> Drop for Defer<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// A structure that UCX fills in without being told its size, with room for a later version's additions.
#[derive(Default)]
#[repr(C)]
struct Padded<T>(T, [[u64; 32]; 4]);

fn domains(ucx: &Ucx) -> Result<Vec<Domain>, Error> {
    let (mut events, mut worker) = (ptr::null_mut(), ptr::null_mut());
    let (mut components, mut count) = (ptr::null_mut(), 0);
    let mut found = Vec::new();
    // SAFETY: each handle is used only between its creation and its deferred release, which come in the reverse
    // order. `resources` has room for as many entries as the component has.
    unsafe {
        check(
            ucx,
            "start its thread",
            ucx.ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &mut events),
        )?;
        let _events = Defer(|| ucx.ucs_async_context_destroy(events));
        check(ucx, "create a worker", ucx.uct_worker_create(events, UCS_THREAD_MODE_SINGLE, &mut worker))?;
        let _worker = Defer(|| ucx.uct_worker_destroy(worker));
        check(ucx, "list its components", ucx.uct_query_components(&mut components, &mut count))?;
        let _components = Defer(|| ucx.uct_release_component_list(components));

        for &component in listed(components, count) {
            let fields = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
            let mut about = uct_component_attr_t { field_mask: fields.into(), ..Default::default() };
            check(ucx, "query a component", ucx.uct_component_query(component, &mut about))?;
            let mut resources = vec![uct_md_resource_desc_t::default(); about.md_resource_count as usize];
            about.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES.into();
            about.md_resources = resources.as_mut_ptr();
            check(ucx, "query a component", ucx.uct_component_query(component, &mut about))?;
            let opened = resources.iter().map(|resource| domain(ucx, worker, component, &about, resource));
            found.extend(opened.filter_map(Result::ok));
        }
    }
    Ok(found)
}

/// # Safety
///
/// The worker and the component are alive.
unsafe fn domain(
    ucx: &Ucx,
    worker: uct_worker_h,
    component: uct_component_h,
    about: &uct_component_attr_t,
    resource: &uct_md_resource_desc_t,
) -> Result<Domain, Error> {
    let (mut config, mut md) = (ptr::null_mut(), ptr::null_mut());
    let (mut resources, mut count) = (ptr::null_mut(), 0);
    let mut attributes = Padded::<uct_md_attr_t>::default();
    // SAFETY: each handle is used only between its creation and its deferred release.
    unsafe {
        check(
            ucx,
            "read its settings",
            ucx.uct_md_config_read(component, ptr::null(), ptr::null(), &mut config),
        )?;
        let _config = Defer(|| ucx.uct_config_release(config.cast()));
        check(ucx, "open a domain", ucx.uct_md_open(component, resource.md_name.as_ptr(), config, &mut md))?;
        let _md = Defer(|| ucx.uct_md_close(md));
        check(ucx, "query a domain", ucx.uct_md_query(md, (&raw mut attributes).cast()))?;
        check(ucx, "list its devices", ucx.uct_md_query_tl_resources(md, &mut resources, &mut count))?;
        let _resources = Defer(|| ucx.uct_release_tl_resource_list(resources));
        Ok(Domain {
            name: text(&resource.md_name),
            component: text(&about.name),
            capabilities: names(&DOMAIN_FLAGS, attributes.0.cap.flags),
            devices: listed(resources, count)
                .iter()
                .map(|it| device(it, query(ucx, worker, md, it)))
                .collect(),
        })
    }
}

/// # Safety
///
/// The worker and the domain are alive.
unsafe fn query(
    ucx: &Ucx,
    worker: uct_worker_h,
    md: uct_md_h,
    resource: &uct_tl_resource_desc_t,
) -> Result<uct_iface_attr_t, Error> {
    let (tl_name, dev_name) = (resource.tl_name.as_ptr(), resource.dev_name.as_ptr());
    let mut params = uct_iface_params_t {
        field_mask: (UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE).into(),
        open_mode: UCT_IFACE_OPEN_MODE_DEVICE.into(),
        ..Default::default()
    };
    params.mode.device.tl_name = tl_name;
    params.mode.device.dev_name = dev_name;
    let (mut config, mut iface) = (ptr::null_mut(), ptr::null_mut());
    let mut attributes = Padded::<uct_iface_attr_t>::default();
    log::take();
    // SAFETY: each handle is used only between its creation and its deferred release.
    unsafe {
        let status = ucx.uct_md_iface_config_read(md, tl_name, ptr::null(), ptr::null(), &mut config);
        check(ucx, "read its settings", status)?;
        let _config = Defer(|| ucx.uct_config_release(config.cast()));
        check(ucx, "open the device", ucx.uct_iface_open(md, worker, &params, config, &mut iface))?;
        let _iface = Defer(|| ucx.uct_iface_close(iface));
        check(ucx, "query the device", ucx.uct_iface_query(iface, (&raw mut attributes).cast()))?;
    }
    Ok(attributes.0)
}

fn device(resource: &uct_tl_resource_desc_t, queried: Result<uct_iface_attr_t, Error>) -> Device {
    let error = queried.as_ref().err().map(Error::to_string);
    let attributes = queried.unwrap_or_default();
    Device {
        transport: text(&resource.tl_name),
        name: text(&resource.dev_name),
        kind: match resource.dev_type {
            UCT_DEVICE_TYPE_NET => DeviceKind::Network,
            UCT_DEVICE_TYPE_SHM => DeviceKind::SharedMemory,
            UCT_DEVICE_TYPE_SELF => DeviceKind::Process,
            _ => DeviceKind::Accelerator,
        },
        latency: attributes.latency.c,
        overhead: attributes.overhead,
        bandwidth: attributes.bandwidth.dedicated + attributes.bandwidth.shared,
        capabilities: names(&DEVICE_FLAGS, attributes.cap.flags),
        error,
        best: false,
    }
}

/// # Safety
///
/// Unless `count` is zero, that many items lie at `first` for as long as the slice is used.
unsafe fn listed<'a, T>(first: *const T, count: u32) -> &'a [T] {
    // SAFETY: the caller guarantees that `count` items at `first` stay valid while the slice is used.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(first, count as usize) } }
}

fn names<T: Copy + Into<u64>>(table: &[(T, &'static str)], flags: u64) -> Vec<&'static str> {
    table.iter().filter(|(flag, _)| flags & (*flag).into() != 0).map(|(_, name)| *name).collect()
}

fn text(name: &[c_char]) -> String {
    let bytes: Vec<u8> = name.iter().map(|&byte| byte.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}
