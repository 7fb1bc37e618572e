//! A request, and a pointer type for each of its states.
//!
//! The client holds a [`RequestHandle`]. While the request is not running, a call turns that into an [`Idle`],
//! which may change it. A post turns that into a [`Running`], which can only end it.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allhands_core::{Error, MemoryKind, Operation, Team as CoreTeam};

use crate::abi::*;
use crate::client::Client;
use crate::context::Context;
use crate::decode::DecodedCall;
use crate::failure::{Failure, Result, invalid, null};
use crate::team::{Member, Team};

/// The status of a request that is free in its pool.
const FINALIZED: Status = ERR_NOT_FOUND;

const NO_CALLBACK: Callback = Callback { cb: None, data: std::ptr::null_mut() };

/// It belongs to one team's pool for life.
#[repr(C)]
pub struct Request {
    /// Clients read this word directly.
    status: AtomicI32,
    pub client: Client,
    pub reports: bool,
    /// Whether `derived` is the team of a tag or an active set, which fails by itself.
    pub is_tagged: bool,
    callback: Callback,
    /// The team is freed only after all its requests are back in its pool.
    pub(super) team: NonNull<Team>,
    parent: Arc<CoreTeam>,
    /// The team that runs the call, if that is not `parent`.
    pub derived: Option<Arc<CoreTeam>>,
    pub(super) next_free: Option<Idle>,
    pub call: DecodedCall,
}

impl Request {
    /// The team that runs the call.
    #[inline(always)]
    pub fn core(&self) -> &CoreTeam {
        self.derived.as_ref().unwrap_or(&self.parent)
    }

    #[inline(always)]
    pub(super) fn mark_finalized(&self) {
        self.status.store(FINALIZED, Relaxed);
    }

    /// Has the call's failure fail its whole team, requests that match by init included.
    #[cold]
    #[inline(never)]
    fn fail_team(&self, error: Error) -> Failure {
        // SAFETY: the request is not in its pool, so its team lives.
        let member = unsafe { self.team.as_ref() }.member.get();
        if let Some(member) = member.filter(|_| self.derived.is_none() || !self.is_tagged) {
            member.derived.fail(&member.core, &error);
        }
        error.into()
    }
}

/// Null, or a request that init has returned and whose team has not been freed. The client does not pass
/// one request to two calls at the same time.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct RequestHandle(Option<NonNull<Request>>);

impl RequestHandle {
    pub const NULL: Self = Self(None);

    pub fn required(self, what: &str) -> Result<Self> {
        self.0.map(|_| self).ok_or_else(|| null(what))
    }

    #[inline(always)]
    fn status(self) -> Option<Status> {
        // SAFETY: the request is live. Only its atomic word is borrowed, since another thread may be ending it.
        self.0.map(|request| unsafe { &(*request.as_ptr()).status }.load(Acquire))
    }

    #[inline(always)]
    pub(super) fn idle(self) -> Result<Idle> {
        if matches!(self.status(), Some(INPROGRESS | FINALIZED)) {
            invalid!("the request is still running, or was finalized");
        }
        self.0.map(Idle).ok_or_else(|| null("request"))
    }

    /// The request, if it has succeeded or was never posted.
    #[inline(always)]
    pub(super) fn idle_fast(self) -> Option<Idle> {
        self.0.filter(|_| matches!(self.status(), Some(OK | OPERATION_INITIALIZED))).map(Idle)
    }
}

/// A request that is not running, and so is used by this thread alone. Dropping this leaves it as it is.
pub struct Idle(NonNull<Request>);

impl Deref for Idle {
    type Target = Request;

    #[inline(always)]
    fn deref(&self) -> &Request {
        // SAFETY: the request is live, and nothing else uses it.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Idle {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Request {
        // SAFETY: the request is live, and nothing else uses it.
        unsafe { self.0.as_mut() }
    }
}

impl Idle {
    #[cold]
    pub fn allocate(team: &Team, member: &Member) -> Self {
        Self(NonNull::from(Box::leak(Box::new(Request {
            status: AtomicI32::new(FINALIZED),
            client: team.context.client,
            reports: team.context.reports,
            is_tagged: false,
            callback: NO_CALLBACK,
            team: team.into(),
            parent: Arc::clone(&member.core),
            derived: None,
            next_free: None,
            call: DecodedCall::new(),
        }))))
    }

    pub(super) fn into_box(self) -> Box<Request> {
        // SAFETY: `allocate` has boxed it, and nothing else uses it.
        unsafe { Box::from_raw(self.0.as_ptr()) }
    }

    /// Hands a request with a decoded call to the client.
    #[inline(always)]
    pub fn initialized(mut self, callback: Option<Callback>) -> RequestHandle {
        self.callback = callback.unwrap_or(NO_CALLBACK);
        self.status.store(OPERATION_INITIALIZED, Relaxed);
        RequestHandle(Some(self.0))
    }

    /// Once the core has the call, another thread's progress may end the request, so it is not touched again.
    /// `memory` replaces the call's kind for this post.
    #[inline(always)]
    pub fn post(self, memory: Option<MemoryKind>) -> Result {
        self.status.store(INPROGRESS, Relaxed);
        let (token, will_wait) = (self.0.as_ptr().expose_provenance(), self.callback.cb.is_none());
        let on_stream = memory.map(|memory| Operation { memory, ..*self.call.operation() });
        // SAFETY: the client leaves the buffers to the library until the request has ended. The request holds
        // the extents and the reduction, and cannot be changed or finalized while it is in progress.
        match unsafe {
            self.core().post(on_stream.as_ref().unwrap_or(self.call.operation()), token, will_wait)
        } {
            Ok(true) => Running(self.0).end(Ok(())),
            Ok(false) => {}
            Err(error) => {
                let failure = self.fail_team(error);
                self.status.store(failure.status(), Release);
                return Err(failure);
            }
        }
        Ok(())
    }
}

/// A posted request whose call the core has finished, and whose status is still `INPROGRESS`.
struct Running(NonNull<Request>);

impl Running {
    /// Publishes the status and runs the callback.
    #[inline(always)]
    fn end(self, result: allhands_core::Result<()>) {
        // SAFETY: the request is live until its status is final. From then on another thread or the callback
        // may finalize it, so it is not touched again. The client gave the callback for this data.
        unsafe {
            let request = self.0.as_ref();
            let report = |error| request.fail_team(error).report("ucc_context_progress", request.client);
            let (status, callback) = (result.map_or_else(report, |()| OK), request.callback);
            request.status.store(status, Release);
            if let Some(function) = callback.cb {
                function(callback.data, status);
            }
        }
    }
}

/// Advances the context's requests, and ends those that are done.
#[inline(always)]
pub fn progress(context: &Context) {
    while let Some(finished) = context.core.progress() {
        // Only `Idle::post` posts on this context, so the token is a request's address.
        if let Some(request) = NonNull::new(std::ptr::with_exposed_provenance_mut(finished.token)) {
            Running(request).end(finished.result);
        }
        if !finished.more {
            break;
        }
    }
}
