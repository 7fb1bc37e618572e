//! The team handle and its creation.

use std::ffi::c_uint;
use std::future::ready;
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
use crate::decode::{TeamInfo, ValidOps};
use crate::derived::Derived;
use crate::failure::{Result, entry, invalid, unsupported};
use crate::handle::{Handle, Out, Owned, Structure};
use crate::members::Members;
use crate::oob::{Channel, Restrictions};
use crate::private::TEAM_SIZE_OFFSET;
use crate::request::{self, Pool};

/// Yields the team, or `None` on a rank that `ucc_team_create_from_parent` leaves out.
type Creation = Pin<Box<dyn Future<Output = allhands_core::Result<Option<CoreTeam>>>>>;

#[repr(C)]
pub struct Team {
    before_size: [u8; TEAM_SIZE_OFFSET],
    size: AtomicU32,
    pub context: Context,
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
    pub info: TeamInfo,
    /// Present if nothing about the team rules out the fast path of init.
    pub fast_path: Option<ValidOps>,
    pub is_tuned: bool,
    /// Whether calls match in the order of their init, not of their post.
    pub matches_by_init: bool,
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

    /// Begins a creation, and returns the team unless that fails at once.
    fn create(
        context: &Context,
        creation: Creation,
        restrictions: Arc<Restrictions>,
        options: Options,
        spans_jobs: bool,
    ) -> Result<Box<Self>> {
        let team = Box::new(Team {
            before_size: [0; _],
            size: AtomicU32::new(0),
            pool: Pool::new(context.is_threaded),
            context: context.clone(),
            member: OnceLock::new(),
            stage: Mutex::new(Stage::Creating(creation)),
            restrictions,
            options,
            spans_jobs,
        });
        team.advance()?;
        Ok(team)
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
            outcome.map(|core| core.into_iter().for_each(|core| self.set_member(core))).map_err(Into::into);
        *self.stage.lock() = Stage::Ended(outcome.as_ref().map_or_else(|failure| failure.status(), |()| OK));
        outcome.map(|()| OK)
    }

    fn set_member(&self, core: CoreTeam) {
        let Context { client, one_sided, .. } = self.context;
        let has_devices = self.restrictions.bits() & Restrictions::DEVICES != 0;
        let mixes_datatypes = self.restrictions.bits() & Restrictions::MIXED_DATATYPES != 0;
        self.size.store(core.size() as u32, Relaxed);
        let info = TeamInfo {
            rank: core.rank(),
            size: core.size(),
            client,
            has_devices,
            unknown_memory: allhands_frontend::devices::unknown_kind(),
            mixes_datatypes,
            one_sided,
        };
        let is_tuned = core.is_tuned();
        let matches_by_init =
            matches!(self.options.ordering, COLLECTIVE_POST_UNORDERED | COLLECTIVE_INIT_ORDERED);
        self.member.get_or_init(|| Member {
            info,
            fast_path: (!is_tuned && !matches_by_init && !has_devices).then(|| ValidOps::new(&info)),
            is_tuned,
            matches_by_init,
            core: Arc::new(core),
            derived: Derived::default(),
            eps: OnceLock::new(),
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_post(
    contexts: Handle<Handle<Context>>,
    count: u32,
    params: Structure<TeamParams>,
    out: Out<Box<Team>>,
) -> Status {
    entry("ucc_team_create_post", |client| {
        let (params, out) = (params.fields("parameter structure")?, out.place("place for the team")?);
        if count != 1 {
            unsupported!("a team has one context, not {count}");
        }
        let context = contexts.get("array of contexts")?.get("context")?;
        *client = context.client;
        let options = Options {
            ordering: params.ordering().unwrap_or(COLLECTIVE_POST_ORDERED),
            outstanding: params.outstanding_colls().unwrap_or(u64::MAX),
            ep: params.ep(),
            ep_range: params.ep_range().unwrap_or(COLLECTIVE_EP_RANGE_CONTIG),
        };
        let restrictions = Arc::new(Restrictions::default());
        restrictions.add(context.restrictions);

        let members = Members::read(params, context)?;
        let spans_jobs = matches!(members, Members::SeveralJobs);
        let creation: Creation = match (members, params.oob()) {
            // After a failed creation Open MPI stops polling this library, for all communicators. So this
            // one succeeds, with a team that refuses every call.
            (Members::SeveralJobs, _) => Box::pin(ready(Ok(None))),
            (Members::Listed { ranks, identity }, _) => {
                Box::pin(ready(Ok(Some(context.core.world().subset(&ranks, identity)?))))
            }
            (Members::Unlisted, Some(oob)) => {
                let (core, mut channel) =
                    (context.core.clone(), Channel::new(oob, Arc::clone(&restrictions))?);
                Box::pin(async move { core.team_from_oob(&mut channel).await.map(Some) })
            }
            (Members::Unlisted, None) => {
                invalid!("a team needs an OOB, or else an ep_map and a context that has an OOB")
            }
        };
        out.write(Team::create(context, creation, restrictions, options, spans_jobs)?);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_from_parent(
    my_ep: u64,
    included: u32,
    parent: Handle<Team>,
    out: Out<Box<Team>>,
) -> Status {
    entry("ucc_team_create_from_parent", |_| {
        let (out, parent) = (out.place("place for the team")?, parent.get("parent team")?);
        let core = Arc::clone(&parent.member()?.core);
        // Flipping the top bit keeps the order of unsigned numbers.
        let (colour, key) = ((included != 0).then_some(0), my_ep as i64 ^ i64::MIN);
        let creation = Box::pin(async move { core.split(colour, key).await });
        let options = Options { ep: None, ep_range: COLLECTIVE_EP_RANGE_CONTIG, ..parent.options };
        out.write(Team::create(&parent.context, creation, Arc::clone(&parent.restrictions), options, false)?);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_create_test(team: Handle<Team>) -> Status {
    entry("ucc_team_create_test", |client| {
        let team = team.get("team")?;
        *client = team.context.client;
        team.advance()
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_get_attr(team: Handle<Team>, attr: Structure<TeamAttr>) -> Status {
    entry("ucc_team_get_attr", |_| {
        let (attr, team) = (attr.fields("attribute structure")?, team.get("team")?);
        let (member, options) = (team.member()?, team.options);
        attr.ordering(|| options.ordering);
        attr.outstanding_colls(|| options.outstanding);
        attr.ep(|| options.ep.unwrap_or(member.info.rank as u64));
        attr.ep_range(|| options.ep_range);
        attr.sync_type(|| NO_SYNC_COLLECTIVES);
        attr.mem_params(|| MemMapParams { segments: std::ptr::null_mut(), n_segments: 0 });
        attr.size(|| member.info.size as u32);
        attr.eps(|| member.eps.get_or_init(|| (0..member.info.size as u64).collect()).as_ptr());
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_team_destroy(team: Owned<Team>) -> Status {
    entry("ucc_team_destroy", |_| request::destroy_team(team).map(|()| OK))
}
