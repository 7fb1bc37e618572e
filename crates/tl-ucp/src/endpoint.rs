//! A connection to a peer's worker.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr;
use std::rc::Rc;

use allhands_ucx_sys::*;

use crate::log;
use crate::outlet::Outlet;
use crate::worker::{Request, Worker, printed, status_text};

/// It dereferences to its sending side. Dropping it forces it shut.
pub(crate) struct Endpoint {
    pub(crate) worker: Rc<Worker>,
    pub(crate) raw: ucp_ep_h,
    outlet: Rc<Outlet>,
    /// Its transports and devices, such as `tcp/lo`. The lane for messages is first.
    pub(crate) lanes: String,
    pub(crate) over_tcp: bool,
}

impl Endpoint {
    /// Starts connecting. If the endpoint fails later, `vital_to` is put among the inbox's broken peers.
    ///
    /// `address` comes from an [`Address`](crate::address::Address).
    pub(crate) fn new(worker: &Rc<Worker>, address: &[u8], vital_to: Option<u64>) -> Result<Self, String> {
        let (ucx, outlet) = (worker.ucx, Outlet::new(worker, vital_to));
        let fields = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t { cb: Some(on_error), arg: Rc::as_ptr(&outlet).cast_mut().cast() },
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        log::take();
        // SAFETY: the address passed its checksum, so a worker made it. UCX calls the handler only until the
        // endpoint is closed, and `outlet` lives longer.
        let status = unsafe { ucx.ucp_ep_create(worker.raw, &params, &mut raw) };
        if status != UCS_OK {
            return Err(log::explain(&status_text(ucx, status)));
        }
        // SAFETY: the endpoint and the stream are open.
        let lanes = parse_lanes(&printed(|stream| unsafe { ucx.ucp_ep_print_info(raw, stream) }));
        let over_tcp = lanes.starts_with("tcp/");
        Ok(Self { worker: worker.clone(), raw, outlet, lanes, over_tcp })
    }

    /// Readies it for messages.
    pub(crate) fn for_messages(self) -> Self {
        // SAFETY: the endpoint is open and is the worker's, and dropping it shuts the outlet first.
        unsafe { self.outlet.open(&self.worker, self.raw, self.over_tcp) };
        self
    }
}

impl Deref for Endpoint {
    type Target = Rc<Outlet>;

    #[inline]
    fn deref(&self) -> &Rc<Outlet> {
        &self.outlet
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.outlet.shut();
        // SAFETY: the endpoint is open, belongs to the worker, and is not used again.
        unsafe { force_shut(&self.worker, self.raw) };
    }
}

/// Closes an endpoint without waiting for the peer. Its requests end with an error at a later progress.
///
/// # Safety
///
/// The endpoint is open and belongs to `worker`.
pub(crate) unsafe fn force_shut(worker: &Rc<Worker>, endpoint: ucp_ep_h) {
    let param = ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
        flags: UCP_EP_CLOSE_FLAG_FORCE,
        ..Default::default()
    };
    // SAFETY: the caller vouches for the endpoint.
    drop(unsafe { Request::new(worker, worker.ucx.ucp_ep_close_nbx(endpoint, &param)) });
}

unsafe extern "C" fn on_error(outlet: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: `Endpoint::new` passed this, and the endpoint is still open.
    unsafe { &*outlet.cast::<Outlet>() }.fail(status);
}

/// Picks `tcp/lo` out of lines such as `#  lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] am wireup`.
fn parse_lanes(info: &str) -> String {
    let mut lanes = Vec::new();
    for line in info.lines().filter(|line| line.contains(" lane[")) {
        let resource = line.split_whitespace().find(|word| word.contains('/'));
        let Some((name, _path)) = resource.and_then(|word| word.split_once(':')?.1.rsplit_once('.')) else {
            continue;
        };
        if line.split_whitespace().any(|word| word == "am") {
            lanes.retain(|lane| *lane != name);
            lanes.insert(0, name);
        } else if !lanes.contains(&name) {
            lanes.push(name);
        }
    }
    lanes.join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_lane_for_messages_comes_first() {
        let info = "#   lane[0]:  7:tcp/eth0.100.0 md[1] -> md[1]/tcp/sysdev[255] keepalive\n\
                    #   lane[1]: 12:rc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[255] rma_bw#0 am\n\
                    #   lane[2]: 12:rc_mlx5/mlx5_0:1.1 md[4] -> md[4]/ib/sysdev[255] rma_bw#1\n";
        assert_eq!(super::parse_lanes(info), "rc_mlx5/mlx5_0:1, tcp/eth0.100");
    }
}
