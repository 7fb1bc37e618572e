//! A request's life: init, post, its end, and finalize. This is the hot path.

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use allhands_core::{Collective, Reduction, Team as CoreTeam};

use crate::abi::*;
use crate::client::Client;
use crate::context::Context;
use crate::decode::{self, Call, Seat};
use crate::failure::{Failure, Result, borrow, entry, invalid, required, unsupported};
use crate::team::{Member, Team};
use crate::{members, report};

/// The status of a request that is in its pool.
const FINALIZED: Status = ERR_NOT_FOUND;

/// The fields that take a call out of its team's order.
const APART: u64 = COLL_ARGS_FIELD_TAG | COLL_ARGS_FIELD_ACTIVE_SET;

#[repr(C)]
pub struct Request {
    /// Clients read this word directly.
    status: AtomicI32,
    callback: Callback,
    /// It lives for as long as any of its requests is out.
    team: *const Team,
    /// The team that runs the call: the core of `team`, or else `derived`.
    core: *const CoreTeam,
    derived: Option<Arc<CoreTeam>>,
    /// Whether `derived` is the team of a tag or an active set, which fails by itself.
    is_tagged: bool,
    pub next_spare: *mut Request,
    call: Call,
}

impl Request {
    #[cold]
    pub fn allocate() -> *mut Self {
        Box::into_raw(Box::new(Self {
            status: AtomicI32::new(FINALIZED),
            callback: Callback { cb: None, data: std::ptr::null_mut() },
            team: std::ptr::null(),
            core: std::ptr::null(),
            derived: None,
            is_tagged: false,
            next_spare: std::ptr::null_mut(),
            call: Call::new(),
        }))
    }

    /// Puts it at the head of a pool's list.
    #[inline(always)]
    pub fn retire(&mut self, next_spare: *mut Self) {
        (self.status, self.next_spare) = (FINALIZED.into(), next_spare);
    }

    /// Notes the team that runs it, and the callback.
    #[inline(always)]
    unsafe fn begin(&mut self, args: *const CollArgs, team: *const Team, member: &Member) {
        (self.team, self.core, self.callback.cb) = (team, Arc::as_ptr(&member.core), None);
        // SAFETY: the caller passes valid arguments, which are read by their mask.
        unsafe {
            if (*args).mask & COLL_ARGS_FIELD_CB != 0 {
                self.callback = (*args).cb;
            }
        }
    }

    /// Fills in the call. All that can be refused is refused here, before any buffer is touched.
    #[inline(always)]
    unsafe fn prepare(&mut self, args: *const CollArgs, collective: Collective, member: &Member) -> Result {
        // SAFETY: the caller passes valid arguments, which are read by their mask and collective.
        // `core` points to the member's team or to `derived`.
        unsafe {
            let root = if collective.is_rooted() { (*args).root as usize } else { 0 };
            if (*args).mask & APART != 0 {
                return self.prepare_apart(args, collective, root, member);
            }
            let is_persistent =
                (*args).mask & COLL_ARGS_FIELD_FLAGS != 0 && (*args).flags & COLL_ARGS_FLAG_PERSISTENT != 0;
            let decoded = self.decode_in_order(args, collective, root, member);
            if (is_persistent || member.matches_at_init) && takes_a_place(&decoded, member.seat.client) {
                (self.core, self.is_tagged) = (std::ptr::null(), false);
                self.core = Arc::as_ptr(self.derived.insert(member.derived.for_request(&member.core)?));
            }
            decoded
        }
    }

    #[inline(always)]
    unsafe fn decode_in_order(
        &mut self,
        args: *const CollArgs,
        collective: Collective,
        root: usize,
        member: &Member,
    ) -> Result {
        if root >= member.seat.size {
            return stray_root(root, &member.seat);
        }
        // SAFETY: as in `prepare`.
        unsafe {
            self.call.decode(args, collective, root, &member.seat)?;
            let operation = self.call.operation();
            if member.is_tuned || collective.is_vector() || matches!(operation.reduction, Reduction::User(_))
            {
                self.check()?;
            }
        }
        Ok(())
    }

    /// Prepares a call that takes no place in its team's order.
    #[cold]
    unsafe fn prepare_apart(
        &mut self,
        args: *const CollArgs,
        collective: Collective,
        root: usize,
        member: &Member,
    ) -> Result {
        (self.core, self.is_tagged) = (std::ptr::null(), true);
        // SAFETY: as in `prepare`.
        unsafe {
            let given = |field| (*args).mask & field != 0;
            let set = given(COLL_ARGS_FIELD_ACTIVE_SET).then(|| (*args).active_set);
            let core = self.derived.insert(member.derived.for_tag(
                &member.core,
                set,
                given(COLL_ARGS_FIELD_TAG).then(|| (*args).tag),
            )?);
            let seat = Seat { rank: core.rank(), size: core.size(), ..member.seat };
            self.core = Arc::as_ptr(core);
            let place = match set.filter(|_| collective.is_rooted()) {
                Some(set) => {
                    members::strided(set.start, set.stride, set.size).iter().position(|&it| it == root)
                }
                None => Some(root).filter(|&root| root < seat.size),
            };
            let Some(place) = place else {
                invalid!("the root is {root}, which is not a rank that takes part")
            };
            self.call.decode(args, collective, place, &seat)?;
            self.check()
        }
    }

    /// Asks the core whether it would refuse the call.
    #[inline(never)]
    unsafe fn check(&self) -> Result {
        // SAFETY: `core` is set, and the call holds its reduction.
        unsafe { (*self.core).check(self.call.operation())? };
        Ok(())
    }
}

/// Whether a call that was prepared with this outcome takes a place in its team's order.
///
/// A refused call does, so that ranks which run it get an error and do not pair it with this rank's next
/// one. But all ranks of an MPI fall back alike, and some of them may do so without asking this library.
fn takes_a_place(outcome: &Result, client: Client) -> bool {
    outcome.is_ok() || client.with_fallback().is_none()
}

#[cold]
fn stray_root(root: usize, seat: &Seat) -> Result {
    if seat.client == Client::OpenShmem {
        unsupported!("OpenSHMEM named the root by its number in the world, not in the team");
    }
    invalid!("the root is {root}, but the team's ranks are 0 to {}", seat.size - 1)
}

/// Gives up a request that could not be prepared.
#[cold]
#[inline(never)]
unsafe fn refuse(request: *mut Request, collective: Collective, failure: Failure) -> Result<Status> {
    // SAFETY: `begin` has set the team, and the core is a live one or null.
    let context = unsafe {
        let context = Arc::clone(&(*(*request).team).context);
        if let Some(core) = (*request).core.as_ref().filter(|_| context.client.with_fallback().is_none()) {
            core.refuse(collective, failure.cause());
        }
        release(request);
        context
    };
    refusal(&context, collective, failure)
}

#[cold]
fn refusal(context: &Context, collective: Collective, failure: Failure) -> Result<Status> {
    let explained =
        Failure::new(failure.status(), format_args!("{}: {}", collective.name(), failure.cause()));
    if failure.status() != ERR_NOT_SUPPORTED {
        return Err(explained);
    }
    // A client asks whether a call is supported in the normal course of things.
    context.log.info(format_args!("refused {}", explained.cause()));
    if context.reports {
        report::refused(collective, failure.cause());
    }
    Ok(ERR_NOT_SUPPORTED)
}

#[inline(always)]
unsafe fn release(request: *mut Request) {
    // SAFETY: the request is out and not running, so its team lives and nobody else uses it.
    unsafe {
        let team = (*request).team;
        (*request).derived = None;
        if (*team).pool.give_back(&mut *request) {
            free(team);
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn free(team: *const Team) {
    // SAFETY: the client has destroyed the team, and its last request is back.
    drop(unsafe { Box::from_raw(team.cast_mut()) });
}

/// Publishes a posted request's end and runs its callback.
#[inline(always)]
pub unsafe fn end(request: *const Request, result: allhands_core::Result<()>) {
    // SAFETY: the request is live until its status is final. From then on another thread or the
    // callback may finalize it, so it is not touched again.
    unsafe {
        let status = result.map_or_else(|error| failed(request, error), |()| OK);
        let callback = (*request).callback;
        (*request).status.store(status, Release);
        if let Some(function) = callback.cb {
            function(callback.data, status);
        }
    }
}

#[cold]
#[inline(never)]
unsafe fn failed(request: *const Request, error: allhands_core::Error) -> Status {
    // SAFETY: the request is out, so its team lives.
    unsafe { spread(request, error).report("ucc_context_progress", (&*(*request).team).context.client) }
}

/// Has a call's failure fail its whole team, requests that match by init included.
#[cold]
unsafe fn spread(request: *const Request, error: allhands_core::Error) -> Failure {
    // SAFETY: the request is out, so its team lives.
    let (request, team) = unsafe { (&*request, &*(*request).team) };
    if let Some(member) = team.member.get().filter(|_| request.derived.is_none() || !request.is_tagged) {
        member.derived.fail(&member.core, &error);
    }
    error.into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_init(
    args: *const CollArgs,
    out: *mut *mut Request,
    handle: *const Team,
) -> Status {
    // SAFETY: the arguments are the caller's.
    unsafe { init_quickly(args, out, handle).unwrap_or_else(|| init(args, out, handle)) }
}

/// Cannot panic. If it gives up, it has changed nothing but a spare request.
#[inline(always)]
unsafe fn init_quickly(args: *const CollArgs, out: *mut *mut Request, handle: *const Team) -> Option<Status> {
    // SAFETY: as in `init`.
    unsafe {
        let team =
            handle.as_ref().filter(|_| !args.is_null() && !out.is_null() && (*args).mask & APART == 0)?;
        let member = team.member.get()?;
        let reducible = member.quick.as_ref()?;
        out.write(team.pool.take_quickly(|request| {
            request.call.decode_quickly(args, &member.seat, reducible)?;
            request.begin(args, handle, member);
            request.status = OPERATION_INITIALIZED.into();
            Some(())
        })?);
    }
    Some(OK)
}

#[inline(never)]
unsafe extern "C" fn init(args: *const CollArgs, out: *mut *mut Request, handle: *const Team) -> Status {
    entry("ucc_collective_init", |client| {
        required(args, "argument structure")?;
        required(out, "place for the request")?;
        // SAFETY: the caller passes a live team and valid arguments. The pool's request is ours alone.
        unsafe {
            let team = borrow(handle, "team")?;
            *client = team.context.client;
            let collective = decode::collective(args)?;
            if team.spans_jobs {
                let cause = format_args!("the communicator has members of another job");
                return refusal(&team.context, collective, Failure::new(ERR_NOT_SUPPORTED, cause));
            }
            let member = team.member()?;
            let request = team.pool.take();
            (*request).begin(args, handle, member);
            if let Err(failure) = (*request).prepare(args, collective, member) {
                return refuse(request, collective, failure);
            }
            (*request).status.store(OPERATION_INITIALIZED, Relaxed);
            out.write(request);
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucc_collective_post(request: *const Request) -> Status {
    entry("ucc_collective_post", |client| {
        // SAFETY: the caller passes a live request, and lends its buffers until it has ended. Once
        // it is posted, another thread's progress may end it, so it is not touched again.
        unsafe {
            if matches!(borrow(request, "request")?.status.load(Acquire), INPROGRESS | FINALIZED) {
                invalid!("the request is still running, or was finalized");
            }
            let (team, operation) = (&*(*request).team, (*request).call.operation());
            *client = team.context.client;
            if team.context.reports {
                report::served(operation.collective);
            }
            (*request).status.store(INPROGRESS, Relaxed);
            match (*(*request).core).post(
                operation,
                request.expose_provenance(),
                (*request).callback.cb.is_none(),
            ) {
                Ok(true) => end(request, Ok(())),
                Ok(false) => {}
                Err(error) => {
                    let failure = spread(request, error);
                    (*request).status.store(failure.status(), Release);
                    return Err(failure);
                }
            }
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_init_and_post(
    args: *const CollArgs,
    out: *mut *mut Request,
    team: *const Team,
) -> Status {
    // SAFETY: the arguments are the caller's. After a failure it has no request to finalize.
    unsafe {
        let status = ucc_collective_init(args, out, team);
        if status != OK {
            return status;
        }
        let request = out.read();
        let status = ucc_collective_post(request);
        if status != OK {
            ucc_collective_finalize(request);
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_collective_finalize(request: *mut Request) -> Status {
    // SAFETY: the caller gives up a live request. One that is not running is ours alone.
    unsafe {
        if !request.is_null()
            && matches!((*request).status.load(Acquire), OK | OPERATION_INITIALIZED)
            && (*request).derived.is_none()
            && (*(*request).team).pool.give_back_quickly(&mut *request).is_some()
        {
            return OK;
        }
        finalize(request)
    }
}

#[inline(never)]
unsafe extern "C" fn finalize(request: *mut Request) -> Status {
    entry("ucc_collective_finalize", |_| {
        // SAFETY: the caller gives up a live request.
        unsafe {
            if matches!(borrow(request, "request")?.status.load(Acquire), INPROGRESS | FINALIZED) {
                invalid!("the request is still running, or was finalized already");
            }
            release(request);
        }
        Ok(OK)
    })
}
