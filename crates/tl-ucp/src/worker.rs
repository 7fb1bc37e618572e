//! UCX's contexts, workers and requests as owned values. Each keeps alive what it was made from.

use std::ffi::{CStr, CString, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::{mem, slice};

use allhands_ucx_sys::*;

use crate::receive_handler::Handler;
use crate::shared::Shared;
use crate::{Error, log, rdma};

/// How often a worker that is going away is progressed, at most, so that UCX can finish closing its endpoints.
const FINAL_PROGRESS: usize = 100;

pub(crate) fn status_text(ucx: &Ucx, status: ucs_status_t) -> String {
    // SAFETY: UCX returns a static C string for any status.
    unsafe { CStr::from_ptr(ucx.ucs_status_string(status)) }.to_string_lossy().into()
}

/// Turns a failed status into its text, followed by what UCX has logged about it.
pub(crate) fn to_result(ucx: &Ucx, status: ucs_status_t) -> Result<(), String> {
    match status {
        UCS_OK => Ok(()),
        _ => Err(log::explain(&status_text(ucx, status))),
    }
}

pub(crate) fn check(ucx: &Ucx, action: &'static str, status: ucs_status_t) -> Result<(), Error> {
    to_result(ucx, status).map_err(|cause| Error::Ucx { action, cause })
}

/// UCX aborts the process if descriptors run out while it starts its own thread.
fn check_descriptors() -> Result<(), Error> {
    const SPARE: usize = 24;
    let spare = (0..SPARE).map(|_| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC));
    let lack = |cause: rustix::io::Errno| Error::Ucx { action: "get descriptors", cause: cause.to_string() };
    spare.collect::<Result<Vec<_>, _>>().map(drop).map_err(lack)
}

/// What one of UCX's `print_info` functions writes. In 1.13 nothing else tells which devices are in use.
pub(crate) fn printed(print: impl FnOnce(*mut libc::FILE)) -> String {
    let (mut text, mut length) = (ptr::null_mut(), 0);
    // SAFETY: closing the stream leaves `length` bytes at `text`, which are then ours to free.
    unsafe {
        let stream = libc::open_memstream(&mut text, &mut length);
        if stream.is_null() {
            return String::new();
        }
        print(stream);
        libc::fclose(stream);
        if text.is_null() {
            return String::new();
        }
        let copy = String::from_utf8_lossy(slice::from_raw_parts(text.cast(), length)).into();
        libc::free(text.cast());
        copy
    }
}

/// Runs `start` with this thread's signals blocked. A thread that UCX starts meanwhile inherits that, and so
/// never takes a signal that is meant for the application.
pub(crate) fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: both sets are valid, and the thread gets its own mask back.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        let result = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

pub(crate) struct Context {
    ucx: &'static Ucx,
    pub(crate) raw: ucp_context_h,
    /// The transport and device of each resource that it may use.
    pub(crate) resources: Vec<(String, String)>,
}

impl Context {
    pub(crate) fn new(ucx: &'static Ucx, keys: &[(&str, String)]) -> Result<Rc<Self>, Error> {
        // No stream carries data. A receive on one tells when UCX gives up a reply endpoint.
        Self::with_feature(ucx, keys, UCP_FEATURE_AM | UCP_FEATURE_STREAM)
    }

    pub(crate) fn with_feature(
        ucx: &'static Ucx,
        keys: &[(&str, String)],
        feature: ucp_feature,
    ) -> Result<Rc<Self>, Error> {
        check_descriptors()?;
        let params = ucp_params_t {
            field_mask: UCP_PARAM_FIELD_FEATURES.into(),
            features: (feature | UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        let (mut config, mut raw) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `config` is used only between a successful read and its release, and the strings outlive
        // the calls that copy them.
        let status = unsafe {
            check(ucx, "read its settings", ucx.ucp_config_read(ptr::null(), ptr::null(), &mut config))?;
            for (key, value) in keys {
                for key in spellings(ucx, key) {
                    if let (Ok(key), Ok(value)) = (CString::new(key), CString::new(value.as_str())) {
                        // A version that lacks the key refuses it, and then has no need of it.
                        ucx.ucp_config_modify(config, key.as_ptr(), value.as_ptr());
                    }
                }
            }
            log::take();
            let status = without_signals(|| {
                ucx.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &mut raw)
            });
            ucx.ucp_config_release(config);
            status
        };
        check(ucx, "start", status)?;
        // SAFETY: the context is alive and the stream is open.
        let resources = printed(|stream| unsafe { ucx.ucp_context_print_info(raw, stream) })
            .lines()
            .filter(|line| line.contains(" resource "))
            .filter_map(|line| line.split_whitespace().last()?.split_once('/'))
            .map(|(transport, device)| (transport.into(), device.into()))
            .collect();
        Ok(Rc::new(Self { ucx, raw, resources }))
    }

    pub(crate) fn has_accelerators(&self) -> bool {
        self.has_transport(is_accelerator)
    }

    pub(crate) fn has_transport(&self, chosen: impl Fn(&str) -> bool) -> bool {
        self.resources.iter().any(|(transport, _)| chosen(transport))
    }

    pub(crate) fn network_devices(&self) -> impl Iterator<Item = &String> {
        let network = |it: &&(String, String)| !is_accelerator(&it.0) && !it.1.starts_with("memory");
        self.resources.iter().filter(network).map(|(_, device)| device)
    }
}

pub(crate) fn is_rdma(transport: &str) -> bool {
    ["rc_", "dc_", "ud_", "srd"].iter().any(|family| transport.starts_with(family))
}

fn is_accelerator(transport: &str) -> bool {
    ["cuda", "gdr", "rocm", "ze_"].iter().any(|family| transport.starts_with(family))
}

/// UCX 1.13 takes a transport's keys without their prefix, 1.22 only with it, and those between vary.
fn spellings<'a>(ucx: &Ucx, key: &'a str) -> Vec<&'a str> {
    match (key.strip_prefix("TCP_"), ucx.version.minor) {
        (Some(bare), ..=13) => vec![bare],
        (Some(bare), 14..22) => vec![bare, key],
        _ => vec![key],
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every worker holds the context, so none is left.
        unsafe { self.ucx.ucp_cleanup(self.raw) };
    }
}

pub(crate) struct Worker {
    pub(crate) ucx: &'static Ucx,
    pub(crate) raw: ucp_worker_h,
    pub(crate) context: Rc<Context>,
    pub(crate) shared: Rc<Shared>,
    descriptor: RawFd,
}

impl Worker {
    pub(crate) fn new(context: Rc<Context>, shared: Rc<Shared>) -> Result<Rc<Self>, Error> {
        check_descriptors()?;
        if context.has_transport(is_rdma) {
            rdma::check_room_for_worker()?;
        }
        let ucx = context.ucx;
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the context is alive, and the mask names the fields that are set.
        let status = without_signals(|| unsafe { ucx.ucp_worker_create(context.raw, &params, &mut raw) });
        check(ucx, "create a worker", status)?;
        let mut worker = Self { ucx, raw, context, shared, descriptor: -1 };
        // SAFETY: the worker is alive.
        check(ucx, "give a descriptor", unsafe { ucx.ucp_worker_get_efd(raw, &mut worker.descriptor) })?;
        Ok(Rc::new(worker))
    }

    /// Registers the callback of an active-message id. Its argument is the transport's [`Shared`].
    pub(crate) fn set_handler(&self, id: u32, handler: Handler) -> Result<(), Error> {
        let fields = UCP_AM_HANDLER_PARAM_FIELD_ID
            | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
            | UCP_AM_HANDLER_PARAM_FIELD_CB
            | UCP_AM_HANDLER_PARAM_FIELD_ARG;
        let params = ucp_am_handler_param_t {
            field_mask: fields.into(),
            id,
            flags: UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(handler),
            arg: Rc::as_ptr(&self.shared).cast_mut().cast(),
        };
        // SAFETY: the worker keeps the argument alive until it has been destroyed.
        check(self.ucx, "set a handler", unsafe {
            self.ucx.ucp_worker_set_am_recv_handler(self.raw, &params)
        })
    }

    pub(crate) fn address(&self) -> Result<Vec<u8>, Error> {
        let (mut address, mut length) = (ptr::null_mut(), 0);
        // SAFETY: on success UCX lends `length` bytes until they are released.
        unsafe {
            let status = self.ucx.ucp_worker_get_address(self.raw, &mut address, &mut length);
            check(self.ucx, "give an address", status)?;
            let bytes = slice::from_raw_parts(address.cast::<u8>(), length).to_vec();
            self.ucx.ucp_worker_release_address(self.raw, address);
            Ok(bytes)
        }
    }

    #[inline]
    pub(crate) fn progress(&self) -> bool {
        self.shared.closes.note_progress();
        // SAFETY: the worker is alive, and no callback of ours calls this.
        unsafe { self.ucx.ucp_worker_progress(self.raw) != 0 }
    }

    /// Whether the descriptor will signal the next event. If not, there is more to progress.
    pub(crate) fn arm(&self) -> bool {
        // SAFETY: the worker is alive.
        unsafe { self.ucx.ucp_worker_arm(self.raw) == UCS_OK }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: UCX keeps it open until the worker is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        for _ in 0..FINAL_PROGRESS {
            if !self.progress() {
                break;
            }
        }
        // SAFETY: every endpoint and request holds the worker, so none is left.
        unsafe { self.ucx.ucp_worker_destroy(self.raw) };
    }
}

/// Splits what a non-blocking call returns into a request that is under way and an immediate status.
#[inline]
pub(crate) fn started(returned: ucs_status_ptr_t) -> Result<NonNull<c_void>, ucs_status_t> {
    match (NonNull::new(returned), returned as isize) {
        (Some(request), value) if !(UCS_ERR_LAST.into()..0).contains(&value) => Ok(request),
        (_, status) => Err(status as ucs_status_t),
    }
}

/// An operation of UCX. Dropping it stops nothing, but lets UCX free it when it ends.
pub(crate) struct Request {
    pub(crate) worker: Rc<Worker>,
    state: Result<NonNull<c_void>, ucs_status_t>,
}

impl Request {
    /// # Safety
    ///
    /// A non-blocking call on `worker` has just given `returned`.
    pub(crate) unsafe fn new(worker: &Rc<Worker>, returned: ucs_status_ptr_t) -> Self {
        Self { worker: worker.clone(), state: started(returned) }
    }

    /// How the operation ended, if it has.
    pub(crate) fn outcome(&self) -> Option<Result<(), String>> {
        let ucx = self.worker.ucx;
        // SAFETY: the request is ours until it is freed.
        let status = self.state.map(|request| unsafe { ucx.ucp_request_check_status(request.as_ptr()) });
        match status.unwrap_or_else(|immediate| immediate) {
            UCS_INPROGRESS => None,
            UCS_OK => Some(Ok(())),
            error => Some(Err(status_text(ucx, error))),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Ok(request) = self.state {
            // SAFETY: it is freed once, while its worker is alive.
            unsafe { self.worker.ucx.ucp_request_free(request.as_ptr()) };
        }
    }
}
