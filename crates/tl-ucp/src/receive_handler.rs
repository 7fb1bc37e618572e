//! The receive handler: passes active messages from UCX's callbacks to the caller's [`Sink`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::{mem, slice};

use allhands_transport::{HEADER, Header, Rts, Sink};
use allhands_ucx_sys::{UCP_AM_RECV_ATTR_FLAG_RNDV, UCS_OK, ucp_am_recv_param_t, ucs_status_t};

use crate::shared::Shared;

/// The active-message id of messages.
pub(crate) const MESSAGE: u32 = 0;

/// The signature of `ucp_am_recv_callback_t`.
pub(crate) type Handler = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const ucp_am_recv_param_t,
) -> ucs_status_t;

/// The header of each active message: the sender's id, then the caller's header.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct AmHeader {
    source: [u8; 8],
    pub(crate) header: Header,
}

impl AmHeader {
    pub(crate) const SIZE: usize = 8 + HEADER;

    #[inline]
    pub(crate) fn new(source: u64, header: &Header) -> Self {
        Self { source: source.to_le_bytes(), header: *header }
    }

    /// # Safety
    ///
    /// `length` bytes can be read at `bytes`.
    #[inline]
    pub(crate) unsafe fn read(bytes: *const c_void, length: usize) -> Option<Self> {
        // SAFETY: the header is that many bytes, of any value and alignment.
        (length == Self::SIZE).then(|| unsafe { bytes.cast::<Self>().read() })
    }

    pub(crate) fn source(&self) -> u64 {
        u64::from_le_bytes(self.source)
    }
}

/// Something that arrived while no sink could take it. UCX may run callbacks inside any call.
enum Deferred {
    Message(AmHeader, Vec<u8>),
    Rts(AmHeader, Rts),
}

#[derive(Default)]
pub(crate) struct ReceiveHandler {
    /// Set during [`ReceiveHandler::deliver`].
    sink: Cell<Option<NonNull<dyn Sink>>>,
    /// Whether `deferred` or `panic` may have something in it.
    pending: Cell<bool>,
    deferred: RefCell<VecDeque<Deferred>>,
    panic: Cell<Option<Box<dyn Any + Send>>>,
}

impl ReceiveHandler {
    /// Runs `progress`, passing what arrives to `sink`. A panic of the sink resumes once UCX has returned, and
    /// what arrived after it is kept for the next call.
    #[inline]
    pub(crate) fn deliver(&self, sink: &mut dyn Sink, progress: impl FnOnce() -> bool) -> bool {
        struct ClearSink<'a>(&'a ReceiveHandler);
        impl Drop for ClearSink<'_> {
            fn drop(&mut self) {
                self.0.sink.set(None);
            }
        }

        let had_deferred = self.pending.get() && self.deliver_deferred(sink);
        // SAFETY: only the lifetime changes, and `ClearSink` removes the pointer before the borrow ends.
        self.sink
            .set(Some(unsafe { mem::transmute::<NonNull<dyn Sink + '_>, NonNull<dyn Sink>>(sink.into()) }));
        let _clear = ClearSink(self);
        let moved = progress();
        if self.pending.get()
            && let Some(panic) = self.panic.take()
        {
            panic::resume_unwind(panic);
        }
        moved || had_deferred
    }

    #[cold]
    fn deliver_deferred(&self, sink: &mut dyn Sink) -> bool {
        let next = || self.deferred.borrow_mut().pop_front();
        while let Some(deferred) = next() {
            match deferred {
                Deferred::Message(am_header, payload) => {
                    sink.message(am_header.source(), &am_header.header, &payload)
                }
                Deferred::Rts(am_header, rts) => sink.rendezvous(am_header.source(), &am_header.header, rts),
            }
        }
        self.pending.replace(false)
    }

    /// Whether the next progress has something to deliver, which no descriptor will signal.
    pub(crate) fn has_deferred(&self) -> bool {
        self.pending.get()
    }

    pub(crate) fn rts(&self, am_header: AmHeader, rts: Rts) {
        match self.sink.take() {
            Some(sink) => self.call(sink, |sink| sink.rendezvous(am_header.source(), &am_header.header, rts)),
            None => self.defer(Deferred::Rts(am_header, rts)),
        }
    }

    #[inline]
    fn message(&self, am_header: AmHeader, payload: &[u8]) {
        match self.sink.take() {
            Some(sink) => {
                self.call(sink, |sink| sink.message(am_header.source(), &am_header.header, payload))
            }
            None => self.defer(Deferred::Message(am_header, payload.into())),
        }
    }

    /// Uses the sink that was taken from `self.sink`, and puts it back unless it panics.
    #[inline]
    fn call(&self, mut sink: NonNull<dyn Sink>, with: impl FnOnce(&mut dyn Sink)) {
        // SAFETY: `deliver` is running and has lent the sink, and taking it out made this its only user.
        match panic::catch_unwind(AssertUnwindSafe(|| with(unsafe { sink.as_mut() }))) {
            Ok(()) => self.sink.set(Some(sink)),
            Err(panic) => {
                self.panic.set(Some(panic));
                self.pending.set(true);
            }
        }
    }

    #[cold]
    fn defer(&self, deferred: Deferred) {
        self.deferred.borrow_mut().push_back(deferred);
        self.pending.set(true);
    }
}

/// The [`Handler`] of [`MESSAGE`] on the worker of one [`Lane`](allhands_transport::Lane).
pub(crate) unsafe extern "C" fn on_message<const LANE: usize>(
    shared: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the worker's `Shared`. UCX lends the header and the parameters for this call, and
    // `length` bytes at `data` unless it is a rendezvous.
    unsafe {
        if (*param).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0
            && let Some(am_header) = AmHeader::read(header, header_length)
        {
            let payload = if length == 0 { &[] } else { slice::from_raw_parts(data.cast::<u8>(), length) };
            let shared = &*shared.cast::<Shared>();
            shared.connections.note_incoming(am_header.source(), LANE);
            shared.handler.message(am_header, payload);
        }
    }
    UCS_OK
}
