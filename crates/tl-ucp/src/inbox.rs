//! What UCX's callbacks share with the transport, and the way from a callback to the caller's [`Sink`].

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::{mem, slice};

use allhands_ucx_sys::{UCP_AM_RECV_ATTR_FLAG_RNDV, UCS_OK, ucp_am_recv_param_t, ucs_status_t};

use crate::bulk::Arrivals;
use crate::outlet::Backlog;
use crate::{HEADER, Header, Offer, Sink};

/// The active-message id of messages.
pub(crate) const MESSAGE: u32 = 0;

pub(crate) type Handler = unsafe extern "C" fn(
    *mut c_void,
    *const c_void,
    usize,
    *mut c_void,
    usize,
    *const ucp_am_recv_param_t,
) -> ucs_status_t;

/// What travels as UCX's header: the sender's id, then the caller's header.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Envelope {
    source: [u8; 8],
    pub(crate) header: Header,
}

impl Envelope {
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
        // SAFETY: an envelope is that many bytes, of any value and alignment.
        (length == Self::SIZE).then(|| unsafe { bytes.cast::<Self>().read() })
    }

    pub(crate) fn source(&self) -> u64 {
        u64::from_le_bytes(self.source)
    }
}

/// Something that arrived while no sink could take it. UCX may run callbacks inside any call.
enum Held {
    Message(Envelope, Vec<u8>),
    Offer(Envelope, Offer),
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// Set during [`Inbox::deliver`].
    sink: Cell<Option<NonNull<dyn Sink>>>,
    /// Whether `held` or `panic` may have something in it.
    unusual: Cell<bool>,
    held: RefCell<VecDeque<Held>>,
    panic: Cell<Option<Box<dyn Any + Send>>>,
    /// The keys of the peers whose endpoints have failed, until the transport has seen to them.
    pub(crate) broken: RefCell<Vec<u64>>,
    pub(crate) backlog: Backlog,
    pub(crate) arrivals: Arrivals,
}

impl Inbox {
    /// Runs `progress`, passing what arrives to `sink`. A panic of the sink resumes once UCX has returned, and
    /// what arrived after it is kept for the next call.
    #[inline]
    pub(crate) fn deliver(&self, sink: &mut dyn Sink, progress: impl FnOnce() -> bool) -> bool {
        struct Withdraw<'a>(&'a Inbox);
        impl Drop for Withdraw<'_> {
            fn drop(&mut self) {
                self.0.sink.set(None);
            }
        }

        let had_held = self.unusual.get() && self.deliver_held(sink);
        // SAFETY: only the lifetime changes, and `Withdraw` removes the pointer before the borrow ends.
        self.sink
            .set(Some(unsafe { mem::transmute::<NonNull<dyn Sink + '_>, NonNull<dyn Sink>>(sink.into()) }));
        let _withdraw = Withdraw(self);
        let moved = progress();
        if self.unusual.get()
            && let Some(panic) = self.panic.take()
        {
            panic::resume_unwind(panic);
        }
        moved || had_held
    }

    #[cold]
    fn deliver_held(&self, sink: &mut dyn Sink) -> bool {
        let next = || self.held.borrow_mut().pop_front();
        while let Some(held) = next() {
            match held {
                Held::Message(envelope, payload) => {
                    sink.message(envelope.source(), &envelope.header, &payload)
                }
                Held::Offer(envelope, offer) => sink.offer(envelope.source(), &envelope.header, offer),
            }
        }
        self.unusual.replace(false)
    }

    /// Whether there is something for the next progress that no descriptor will signal.
    pub(crate) fn has_news(&self) -> bool {
        self.unusual.get() || !self.broken.borrow().is_empty()
    }

    pub(crate) fn offer(&self, envelope: Envelope, offer: Offer) {
        match self.sink.take() {
            Some(sink) => self.call(sink, |sink| sink.offer(envelope.source(), &envelope.header, offer)),
            None => self.hold(Held::Offer(envelope, offer)),
        }
    }

    #[inline]
    fn message(&self, envelope: Envelope, payload: &[u8]) {
        match self.sink.take() {
            Some(sink) => self.call(sink, |sink| sink.message(envelope.source(), &envelope.header, payload)),
            None => self.hold(Held::Message(envelope, payload.into())),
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
                self.unusual.set(true);
            }
        }
    }

    #[cold]
    fn hold(&self, held: Held) {
        self.held.borrow_mut().push_back(held);
        self.unusual.set(true);
    }
}

/// The [`Handler`] of [`MESSAGE`].
pub(crate) unsafe extern "C" fn on_message(
    inbox: *mut c_void,
    header: *const c_void,
    header_length: usize,
    data: *mut c_void,
    length: usize,
    param: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the argument is the worker's inbox. UCX lends the header and the parameters for this call, and
    // `length` bytes at `data` unless it is a rendezvous.
    unsafe {
        if (*param).recv_attr & u64::from(UCP_AM_RECV_ATTR_FLAG_RNDV) == 0
            && let Some(envelope) = Envelope::read(header, header_length)
        {
            let payload = if length == 0 { &[] } else { slice::from_raw_parts(data.cast::<u8>(), length) };
            (*inbox.cast::<Inbox>()).message(envelope, payload);
        }
    }
    UCS_OK
}
