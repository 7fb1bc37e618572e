//! The team handle and its creation.

use std::ffi::c_uint;
use std::pin::Pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use allhands_core::Team as CoreTeam;
use allhands_core::wait::poll_once;
use parking_lot::Mutex;

use crate::abi::*;
use crate::context::Context;
use crate::decode::{Reducible, Seat};
use crate::derived::Derived;
use crate::failure::{Result, borrow, entry, invalid, required, unsupported};
use crate::members;
use crate::oob::{Channel, Restrictions};
use crate::pool::Pool;
use crate::private::TEAM_SIZE_OFFSET;

/// Yields the team, or `None` on a rank that `ucc_team_create_from_parent` leaves out.
type Creation = Pin<Box<dyn Future<Output = allhands_core::Result<Option<CoreTeam>>>>>;

#[repr(C)]
pub struct Team {
    before_size: [u8; TEAM_SIZE_OFFSET],
    size: AtomicU32,
    pub context: Arc<Context>,
    pub pool: Pool,
    pub member: OnceLock<Member>,
    /// Whether it is an MPI communicator with members of another job. It then has no `member`.
    pub spans_jobs: bool,
    stage: Mutex<Stage>,
    restrictions: Arc<Restrictions>,
    options: Options,
}

enum Stage {
    Creating(Creation),
    /// A caller further up the stack, or another thread, is polling the creation.
    Polled,
    Ended(Status),
}

/// The parameters that are only handed back as attributes, and the ordering.
#[derive(Clone, Copy)]
struct Options {
    ordering: c_uint,
    outstanding: u64,
    ep: Option<u64>,
    ep_range: c_uint,
}

/// This rank's part in a team that is ready.
pub struct Member {
    pub core: Arc<CoreTeam>,
    pub seat: Seat,
    /// Present if nothing about the team rules out the quick decoder.
    pub quick: Option<Reducible>,
    pub is_tuned: bool,
    /// Whether calls match in the order of their init, not of their post.
    pub matches_at_init: bool,
    pub derived: Derived,
    eps: OnceLock<Vec<u64>>,
}

impl Team {
    #[inline(always)]
    pub fn member(&self) -> Result<&Member> {
        match self.member.get() {
            Some(member) => Ok(member),
            None => {
                invalid!("the team is not ready, its creation failed, or this rank is not included in it")
            }
        }
    }

    /// Begins a creation, and hands out the handle unless it fails at once.
    unsafe fn launch(
        context: Arc<Context>,
        creation: Creation,
        restrictions: Arc<Restrictions>,
        options: Options,
        spans_jobs: bool,
        out: *mut *mut Team,
    ) -> Result<Status> {
        let team = Box::new(Team {
            before_size: [0; _],
            size: AtomicU32::new(0),
            pool: Pool::new(context.is_threaded),
            context,
            member: OnceLock::new(),
            stage: Mutex::new(Stage::Creating(creation)),
            restrictions,
            options,
            spans_jobs,
        });
        team.advance()?;
        // SAFETY: the caller passes a place for the handle.
        unsafe { out.write(Box::into_raw(team)) };
        Ok(OK)
    }

    /// Holds no lock while it polls, since the client's OOB may call the library.
    fn advance(&self) -> Result<Status> {
        let mut stage = self.stage.lock();
        if let Stage::Ended(status) = *stage {
            return Ok(status);
        }
        let Stage::Creating(mut creation) = std::mem::replace(&mut *stage, Stage::Polled) else {
            return Ok(INPROGRESS);
        };
        drop(stage);
        let Poll::Ready(outcome) = poll_once(creation.as_mut()) else {
            *self.stage.lock() = Stage::Creating(creation);
            return Ok(INPROGRESS);
        };
        let outcome: Result =
            outcome.map(|core| core.into_iter().for_each(|core| self.seat(core))).map_err(Into::into);
        *self.stage.lock() = Stage::Ended(outcome.as_ref().map_or_else(|failure| failure.status(), |()| OK));
        outcome.map(|()| OK)
    }

    fn seat(&self, core: CoreTeam) {
        let Context { client, one_sided, .. } = *self.context;
        let has_devices = self.restrictions.bits() & Restrictions::DEVICES != 0;
        let mixes_datatypes = self.restrictions.bits() & Restrictions::MIXED_DATATYPES != 0;
        self.size.store(core.size() as u32, Relaxed);
        let seat =
            Seat { rank: core.rank(), size: core.size(), client, has_devices, mixes_datatypes, one_sided };
        let is_tuned = core.is_tuned();
        let matches_at_init =
            matches!(self.options.ordering, COLLECTIVE_POST_UNORDERED | COLLECTIVE_INIT_ORDERED);
        self.member.get_or_init(|| Member {
            seat,
            quick: (!is_tuned && !matches_at_init && !has_devices).then(|| Reducible::new(&seat)),
            is_tuned,
            matches_at_init,
            core: Arc::new(core),
            derived: Derived::default(),
            eps: OnceLock::new(),
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_create_post(
    contexts: *const *const Context,
    count: u32,
    params: *const TeamParams,
    out: *mut *mut Team,
) -> Status {
    entry("ucc_team_create_post", |client| {
        required(params, "parameter structure")?;
        required(out, "place for the team")?;
        if count != 1 {
            unsupported!("a team has one context, not {count}");
        }
        // SAFETY: the caller passes a live context, which is a share in an `Arc`, and valid
        // parameters, which are read by their mask.
        unsafe {
            let handle = *borrow(contexts, "array of contexts")?;
            required(handle, "context")?;
            Arc::increment_strong_count(handle);
            let context = Arc::from_raw(handle);
            let given = |field| (*params).mask & field != 0;
            let options = Options {
                ordering: if given(TEAM_PARAM_FIELD_ORDERING) {
                    (*params).ordering
                } else {
                    COLLECTIVE_POST_ORDERED
                },
                outstanding: if given(TEAM_PARAM_FIELD_OUTSTANDING_COLLS) {
                    (*params).outstanding_colls
                } else {
                    u64::MAX
                },
                ep: given(TEAM_PARAM_FIELD_EP).then(|| (*params).ep),
                ep_range: if given(TEAM_PARAM_FIELD_EP_RANGE) {
                    (*params).ep_range
                } else {
                    COLLECTIVE_EP_RANGE_CONTIG
                },
            };
            let restrictions = Arc::new(Restrictions::default());
            restrictions.add(context.restrictions);

            // After a failed creation Open MPI stops polling this library, for all communicators. So one
            // that spans jobs, whose map is wrong on every member, gets a team that refuses every call.
            let listed = members::listed(params, &context);
            let spans_jobs = context.client.is_mpi()
                && match &listed {
                    Ok(ranks) => {
                        ranks.as_ref().is_some_and(|ranks| members::spans_jobs(params, &context, ranks))
                    }
                    Err(_) => true,
                };
            *client = context.client;
            let creation: Creation = match if spans_jobs { None } else { listed? } {
                None if spans_jobs => Box::pin(std::future::ready(Ok(None))),
                Some(ranks) => {
                    let team = context.core.world().subset(&ranks, members::identity(params, &context))?;
                    Box::pin(std::future::ready(Ok(Some(team))))
                }
                None if given(TEAM_PARAM_FIELD_OOB) => {
                    let mut channel = Channel::new((*params).oob, Arc::clone(&restrictions))?;
                    let core = context.core.clone();
                    Box::pin(async move { core.team_from_oob(&mut channel).await.map(Some) })
                }
                None => invalid!("a team needs an OOB, or else an ep_map and a context that has an OOB"),
            };
            Team::launch(context, creation, restrictions, options, spans_jobs, out)
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_create_from_parent(
    my_ep: u64,
    included: u32,
    parent: *const Team,
    out: *mut *mut Team,
) -> Status {
    entry("ucc_team_create_from_parent", |_| {
        required(out, "place for the team")?;
        // SAFETY: the caller passes a live team.
        let parent = unsafe { borrow(parent, "parent team")? };
        let core = Arc::clone(&parent.member()?.core);
        // Flipping the top bit keeps the order of unsigned numbers.
        let (colour, key) = ((included != 0).then_some(0), my_ep as i64 ^ i64::MIN);
        let creation = Box::pin(async move { core.split(colour, key).await });
        let options = Options { ep: None, ep_range: COLLECTIVE_EP_RANGE_CONTIG, ..parent.options };
        // SAFETY: the caller passes a place for the handle.
        unsafe {
            Team::launch(
                Arc::clone(&parent.context),
                creation,
                Arc::clone(&parent.restrictions),
                options,
                false,
                out,
            )
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_create_test(team: *const Team) -> Status {
    entry("ucc_team_create_test", |client| {
        // SAFETY: the caller passes a live team.
        let team = unsafe { borrow(team, "team")? };
        *client = team.context.client;
        team.advance()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_get_attr(team: *const Team, attr: *mut TeamAttr) -> Status {
    entry("ucc_team_get_attr", |_| {
        required(attr, "attribute structure")?;
        // SAFETY: the caller passes a live team and a structure with a mask.
        unsafe {
            let (team, mask) = (borrow(team, "team")?, (*attr).mask);
            let (member, options) = (team.member()?, team.options);
            if mask & TEAM_ATTR_FIELD_POST_ORDERING != 0 {
                (*attr).ordering = options.ordering;
            }
            if mask & TEAM_ATTR_FIELD_OUTSTANDING_CALLS != 0 {
                (*attr).outstanding_colls = options.outstanding;
            }
            if mask & TEAM_ATTR_FIELD_EP != 0 {
                (*attr).ep = options.ep.unwrap_or(member.seat.rank as u64);
            }
            if mask & TEAM_ATTR_FIELD_EP_RANGE != 0 {
                (*attr).ep_range = options.ep_range;
            }
            if mask & TEAM_ATTR_FIELD_SYNC_TYPE != 0 {
                (*attr).sync_type = NO_SYNC_COLLECTIVES;
            }
            if mask & TEAM_ATTR_FIELD_MEM_PARAMS != 0 {
                (*attr).mem_params = MemMapParams { segments: std::ptr::null_mut(), n_segments: 0 };
            }
            if mask & TEAM_ATTR_FIELD_SIZE != 0 {
                (*attr).size = member.seat.size as u32;
            }
            if mask & TEAM_ATTR_FIELD_EPS != 0 {
                (*attr).eps = member.eps.get_or_init(|| (0..member.seat.size as u64).collect()).as_ptr();
            }
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_team_destroy(team: *mut Team) -> Status {
    entry("ucc_team_destroy", |_| {
        // SAFETY: the caller gives up a live team. If it still has requests, the last of them frees it.
        unsafe {
            if borrow(team, "team")?.pool.close() {
                drop(Box::from_raw(team));
            }
        }
        Ok(OK)
    })
}
