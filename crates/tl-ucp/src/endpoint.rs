//! A connection to a peer's worker.

use std::ffi::c_void;
use std::ops::Deref;
use std::ptr;
use std::rc::Rc;

use allhands_ucx_sys::*;

use crate::log;
use crate::send_queue::SendQueue;
use crate::worker::{Request, Worker, is_rdma, printed, to_result};

/// A UCP endpoint. It dereferences to its send queue. Dropping it force-closes it.
pub(crate) struct Endpoint {
    pub(crate) worker: Rc<Worker>,
    pub(crate) raw: ucp_ep_h,
    send_queue: Rc<SendQueue>,
    /// Its transports and devices, such as `tcp/lo`. The lane for messages is first.
    pub(crate) lanes: String,
    pub(crate) over_tcp: bool,
    /// Whether it has a lane for bulk RDMA. Without one, UCX carries a rendezvous in active messages, which it copies.
    pub(crate) reads_remotely: bool,
}

impl Endpoint {
    /// Starts connecting. If the endpoint fails later, the peer `peer_key` is reported as failed.
    ///
    /// `address` comes from an [`Address`](crate::address::Address).
    pub(crate) fn new(worker: &Rc<Worker>, address: &[u8], peer_key: Option<u32>) -> Result<Self, String> {
        let (ucx, send_queue) = (worker.ucx, SendQueue::new(worker, peer_key));
        let fields = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        let params = ucp_ep_params_t {
            field_mask: fields.into(),
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(on_error),
                arg: Rc::as_ptr(&send_queue).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        log::take();
        // SAFETY: the address passed its checksum, so a worker made it. UCX calls the handler only until the
        // endpoint is closed, and `send_queue` lives longer.
        to_result(ucx, unsafe { ucx.ucp_ep_create(worker.raw, &params, &mut raw) })?;
        worker.shared.connections.note_outgoing();
        // SAFETY: the endpoint and the stream are open.
        let info = printed(|stream| unsafe { ucx.ucp_ep_print_info(raw, stream) });
        let (lanes, reads_remotely) = (parse_lanes(&info), has_bulk_rdma_lane(&info));
        let over_tcp = lanes.starts_with("tcp/");
        Ok(Self { worker: worker.clone(), raw, send_queue, lanes, over_tcp, reads_remotely })
    }

    /// Opens its send queue, which endpoints for rendezvous or keepalive do not use.
    pub(crate) fn for_messages(self) -> Self {
        // SAFETY: the endpoint is open and is the worker's, and dropping it closes the send queue first.
        unsafe { self.send_queue.open(&self.worker, self.raw, self.over_tcp) };
        self
    }
}

impl Deref for Endpoint {
    type Target = Rc<SendQueue>;

    #[inline]
    fn deref(&self) -> &Rc<SendQueue> {
        &self.send_queue
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.send_queue.close();
        // SAFETY: the endpoint is open, belongs to the worker, and is not used again.
        unsafe { force_close(&self.worker, self.raw) };
    }
}

/// Closes an endpoint without waiting for the peer. Its requests end with an error at a later progress.
///
/// # Safety
///
/// The endpoint is open and belongs to `worker`.
pub(crate) unsafe fn force_close(worker: &Rc<Worker>, endpoint: ucp_ep_h) {
    let param = ucp_request_param_t {
        op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
        flags: UCP_EP_CLOSE_FLAG_FORCE,
        ..Default::default()
    };
    // SAFETY: the caller guarantees that the endpoint is open, and that it belongs to this worker.
    drop(unsafe { Request::new(worker, worker.ucx.ucp_ep_close_nbx(endpoint, &param)) });
}

unsafe extern "C" fn on_error(send_queue: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: `Endpoint::new` passed this, and the endpoint is still open.
    unsafe { &*send_queue.cast::<SendQueue>() }.fail(status);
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

fn has_bulk_rdma_lane(info: &str) -> bool {
    let mut bulk = info.lines().filter(|line| line.contains(" lane[") && line.contains(" rma_bw#"));
    bulk.any(|line| is_rdma(parse_lanes(line).split('/').next().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_an_adapter_reads_remotely() {
        for (lane, expected) in [
            ("dc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[255] rma_bw#0 am", true),
            ("rc_verbs/mlx4_0:1.0 md[4] -> md[4]/ib/sysdev[255] am wireup", false),
            ("tcp/eth0.0 md[1] -> md[1]/tcp/sysdev[255] rma_bw#0 am", false),
            ("cuda_ipc/cuda.0 md[2] -> md[2]/cuda_ipc/sysdev[0] rma_bw#0", false),
        ] {
            assert_eq!(super::has_bulk_rdma_lane(&format!("#   lane[0]:  7:{lane}")), expected, "{lane}");
        }
    }

    #[test]
    fn the_lane_for_messages_comes_first() {
        let info = "#   lane[0]:  7:tcp/eth0.100.0 md[1] -> md[1]/tcp/sysdev[255] keepalive\n\
                    #   lane[1]: 12:rc_mlx5/mlx5_0:1.0 md[4] -> md[4]/ib/sysdev[255] rma_bw#0 am\n\
                    #   lane[2]: 12:rc_mlx5/mlx5_0:1.1 md[4] -> md[4]/ib/sysdev[255] rma_bw#1\n";
        assert_eq!(super::parse_lanes(info), "rc_mlx5/mlx5_0:1, tcp/eth0.100");
    }
}
