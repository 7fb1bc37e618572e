//! The exports that init, post and finalize a request. This is the hot path.

mod pool;
mod state;

use allhands_core::{Collective, MemoryKind, Reduction, Team as CoreTeam};
use allhands_frontend::errors::no_such_root;
use allhands_frontend::report;

pub use self::pool::{Pool, destroy_team};
use self::state::{Idle, Request};
pub use self::state::{RequestHandle, progress};
use crate::abi::*;
use crate::client::Client;
use crate::context::Context;
use crate::decode::{self, Args, TeamInfo};
use crate::failure::{Failure, Result, entry, invalid, unsupported};
use crate::handle::{Handle, Out, Structure};
use crate::members;
use crate::team::{Member, Team};

/// The fields that take a call out of its team's order.
const TAG_OR_SET: u64 = COLL_ARGS_FIELD_TAG | COLL_ARGS_FIELD_ACTIVE_SET;

impl Request {
    /// Fills in the call, and chooses the team that runs it. All that can be refused is refused here,
    /// before any buffer is touched.
    #[inline(always)]
    fn prepare(&mut self, args: Args, collective: Collective, member: &Member) -> Result {
        if args.mask() & TAG_OR_SET != 0 {
            let team = member.derived.for_tag(&member.core, args.active_set(), args.tag())?;
            let outcome = self.decode_tagged(args, collective, &team, member);
            (self.derived, self.is_tagged) = (Some(team), true);
            return outcome.inspect_err(|failure| self.skip(collective, failure));
        }
        let outcome = self.decode(args, collective, member);
        let matches_by_init = member.matches_by_init || args.has_flag(COLL_ARGS_FLAG_PERSISTENT);
        if matches_by_init && (outcome.is_ok() || self.counts_refusals()) {
            (self.derived, self.is_tagged) = (Some(member.derived.for_request(&member.core)?), false);
        }
        outcome.inspect_err(|failure| self.skip(collective, failure))
    }

    #[inline(always)]
    fn decode(&mut self, args: Args, collective: Collective, member: &Member) -> Result {
        let root = decode::root(args, collective);
        if root >= member.info.size {
            return root_out_of_range(root, &member.info);
        }
        self.call.decode(args, collective, root, &member.info)?;
        let is_generic = matches!(self.call.operation().reduction, Reduction::User(_));
        if member.is_tuned || collective.is_vector() || is_generic {
            self.call.check(&member.core)?;
        }
        Ok(())
    }

    #[cold]
    fn decode_tagged(
        &mut self,
        args: Args,
        collective: Collective,
        team: &CoreTeam,
        member: &Member,
    ) -> Result {
        let info = TeamInfo { rank: team.rank(), size: team.size(), ..member.info };
        let root = decode::root(args, collective);
        let index = match args.active_set().filter(|_| collective.is_rooted()) {
            Some(set) => members::strided(set.start, set.stride, set.size).iter().position(|&it| it == root),
            None => Some(root).filter(|&root| root < info.size),
        };
        let Some(index) = index else { invalid!("the root is {root}, which is not a rank that takes part") };
        self.call.decode(args, collective, index, &info)?;
        self.call.check(team)
    }

    /// Whether a refused call uses up a sequence number, so that ranks which run it get an error and do not match
    /// it with this rank's next call. Under an MPI it must not, since some ranks may fall back to the MPI's own
    /// collective without calling this library.
    fn counts_refusals(&self) -> bool {
        self.client.with_fallback().is_none()
    }

    #[cold]
    fn skip(&self, collective: Collective, failure: &Failure) {
        if self.counts_refusals() {
            self.core().refuse(collective, failure.cause());
        }
    }
}

#[cold]
fn root_out_of_range(root: usize, info: &TeamInfo) -> Result {
    if info.client == Client::OpenShmem {
        unsupported!("OpenSHMEM named the root by its number in the world, not in the team");
    }
    invalid!("{}", no_such_root(root, info.size))
}

/// What init returns for a call that it could not prepare.
#[cold]
#[inline(never)]
fn refusal(context: &Context, collective: Collective, failure: Failure) -> Result<Status> {
    let explained =
        Failure::new(failure.status(), format_args!("{}: {}", collective.name(), failure.cause()));
    if failure.status() != ERR_NOT_SUPPORTED {
        return Err(explained);
    }
    // A client asks whether a call is supported in the normal course of things.
    context.log.info(format_args!("refused {}", explained.cause()));
    if context.reports {
        report::unserved(collective.name(), failure.cause(), None);
    }
    Ok(ERR_NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_init(
    args: Structure<CollArgs>,
    out: Out<RequestHandle>,
    team: Handle<Team>,
) -> Status {
    match init_fast(&args, &out, &team) {
        Some(()) => OK,
        None => init(args, out, team),
    }
}

/// Cannot panic. If it gives up, it has changed nothing but a free request.
#[inline(always)]
fn init_fast(args: &Structure<CollArgs>, out: &Out<RequestHandle>, team: &Handle<Team>) -> Option<()> {
    let team = team.optional()?;
    let member = team.member.get()?;
    let args = args.optional().filter(|args| args.mask() & TAG_OR_SET == 0)?;
    let out = out.optional()?;
    let valid_ops = member.fast_path.as_ref()?;
    let request = team.pool.take_fast(|request| request.call.decode_fast(args, &member.info, valid_ops))?;
    out.write(request.initialized(args.cb()));
    Some(())
}

/// It has the C calling convention so that the export can jump to it.
#[inline(never)]
extern "C" fn init(args: Structure<CollArgs>, out: Out<RequestHandle>, team: Handle<Team>) -> Status {
    entry("ucc_collective_init", |client| {
        let (args, out) = (args.fields("argument structure")?, out.place("place for the request")?);
        let team = team.get("team")?;
        *client = team.context.client;
        let collective = decode::collective(args)?;
        if team.spans_jobs {
            let cause = format_args!("the communicator has members of another job");
            return refusal(&team.context, collective, Failure::new(ERR_NOT_SUPPORTED, cause));
        }
        let member = team.member()?;
        let mut request = team.pool.take(|| Idle::allocate(team, member));
        if let Err(failure) = request.prepare(args, collective, member) {
            pool::release(request);
            return refusal(&team.context, collective, failure);
        }
        out.write(request.initialized(args.cb()));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_post(request: RequestHandle) -> Status {
    post(request, None)
}

/// As [`Idle::post`].
#[inline(always)]
pub fn post(request: RequestHandle, memory: Option<MemoryKind>) -> Status {
    entry("ucc_collective_post", |client| {
        let request = request.idle()?;
        *client = request.client;
        if request.reports {
            report::served(request.call.operation().collective.name(), None);
        }
        request.post(memory)?;
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_init_and_post(
    args: Structure<CollArgs>,
    out: Out<RequestHandle>,
    team: Handle<Team>,
) -> Status {
    let Some(place) = out.optional() else { return init(args, out, team) };
    let mut request = RequestHandle::NULL;
    let status = ucc_collective_init(args, Out::new(&mut request), team);
    if status != OK {
        return status;
    }
    // The callback may run inside the post, and look for its request here.
    place.write(request);
    let status = ucc_collective_post(request);
    if status != OK {
        ucc_collective_finalize(request);
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucc_collective_finalize(request: RequestHandle) -> Status {
    match request.idle_fast().and_then(pool::release_fast) {
        Some(()) => OK,
        None => finalize(request),
    }
}

/// It has the C calling convention so that the export can jump to it.
#[inline(never)]
extern "C" fn finalize(request: RequestHandle) -> Status {
    entry("ucc_collective_finalize", |_| {
        pool::release(request.idle()?);
        Ok(OK)
    })
}
