//! The process's contexts, and the teams that are made in them.
//!
//! `MPI_Init` creates a context of all ranks of `MPI_COMM_WORLD`. A communicator with other members, and any
//! in a program that has only sessions, uses a second context, whose addresses are exchanged over it.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, Once, OnceLock};

use allhands_core::{Context, Setting, Settings, Team, parse_switch};
use allhands_frontend::report::{self, Otherwise};
use allhands_frontend::variables::switch;
use allhands_frontend::{devices, digest, errors, print};

use crate::Reason;
use crate::channel::Members;
use crate::communicator::Place;
use crate::mpi::{Handle, Mpi, Status, invoke};
use crate::progress::Progress;

const FAILED: Reason = "allhands could not start";
const SEVERAL_WORLDS: Reason =
    "it includes another MPI_COMM_WORLD; if all have the preload, set ALLHANDS_OTHER_WORLDS=on";

const DEFER: &str = "ALLHANDS_DEFER";
const OTHER_WORLDS: &str = "ALLHANDS_OTHER_WORLDS";

/// The flags that each rank sends to the others in `MPI_Init`.
const HAS_DEVICES: u8 = 1;
const NEVER_DEFERS: u8 = 2;

static WORLD: OnceLock<World> = OnceLock::new();
static FINALIZED: AtomicBool = AtomicBool::new(false);
static SECOND_CONTEXT: OnceLock<Result<Context, String>> = OnceLock::new();

/// What a process has between `MPI_Init` and `MPI_Finalize`.
pub struct World {
    /// A private duplicate of `MPI_COMM_SELF`, on which the MPI returns its errors.
    pub self_comm: Handle,
    /// The same of `MPI_COMM_WORLD`, for the context's out-of-band channel.
    world_comm: Handle,
    context: Result<Context, Reason>,
    never_defers: bool,
    /// Whether the MPI reports an error if the send buffer is the receive buffer, in calls that move data.
    pub refuses_aliased_moves: bool,
    /// The same in reductions.
    pub refuses_aliased_reductions: bool,
}

/// Whether `MPI_Finalize` has closed the contexts. All ranks pass that point together.
#[inline(always)]
pub fn is_finalized() -> bool {
    FINALIZED.load(Relaxed)
}

/// Whether a communicator may leave its first calls to the MPI.
pub fn may_defer() -> bool {
    static WITHOUT_WORLD: LazyLock<bool> = LazyLock::new(wants_every_call);
    !World::get().map_or_else(|| *WITHOUT_WORLD, |world| world.never_defers)
}

/// Whether this process has a setting that only works if allhands serves all calls.
fn wants_every_call() -> bool {
    let needs_all = |setting: &Setting| match setting.name.as_str() {
        "ALLHANDS_REPRODUCIBLE" | "ALLHANDS_CHECK" => parse_switch(setting.value.trim()) == Ok(true),
        "ALLHANDS_TRACE" => !setting.value.is_empty(),
        _ => false,
    };
    switch(DEFER) == Ok(Some(false)) || Settings::from_env_lenient().0.list().iter().any(needs_all)
}

/// The settings of a new context. A mistake in one of this library's own variables is an error too.
fn settings() -> Result<Settings, String> {
    switch(DEFER)?;
    switch(OTHER_WORLDS)?;
    Settings::from_env().map_err(|error| error.to_string())
}

impl World {
    #[inline]
    pub fn get() -> Option<&'static Self> {
        WORLD.get().filter(|_| !is_finalized())
    }

    /// Creates the world's context. All ranks call it, after the MPI's own initialisation.
    pub fn open(mpi: &'static Mpi) -> Status {
        if WORLD.get().is_some() {
            return Ok(());
        }
        let place = Place { rank: mpi.rank(mpi.comm_world)?, size: mpi.size(mpi.comm_world)? };
        report::begin(place.rank, Otherwise::PassedOn);
        let has_devices = devices::are_possible();
        let own =
            u8::from(has_devices == Ok(true)) * HAS_DEVICES + u8::from(wants_every_call()) * NEVER_DEFERS;
        let flags = Members { mpi, comm: mpi.comm_world, place }.allgather(&[own])?;
        let any = |flag| flags.iter().any(|flags| flags & flag != 0);

        let (self_comm, world_comm) =
            (mpi.private_duplicate(mpi.comm_self)?, mpi.private_duplicate(mpi.comm_world)?);
        let create = |channel| {
            has_devices?;
            Progress::new(mpi)
                .block_on(Context::new(settings()?, Box::new(channel)))
                .map_err(|it| it.to_string())
        };
        let context = match place.size {
            1 => Err(FAILED),
            _ if any(HAS_DEVICES) => Err(devices::REASON),
            _ => Members { mpi, comm: world_comm, place }.create(create).map_err(give_up),
        };
        let [refuses_aliased_moves, refuses_aliased_reductions] = probe_aliasing(mpi, self_comm);
        let never_defers = any(NEVER_DEFERS);
        WORLD.get_or_init(|| Self {
            self_comm,
            world_comm,
            context,
            never_defers,
            refuses_aliased_moves,
            refuses_aliased_reductions,
        });
        mpi.at_finalize(finalize)
    }
}

/// Prints why the calls go to the MPI, once in a process and only if this rank knows the cause.
fn give_up(cause: Option<String>) -> Reason {
    static PRINTED: Once = Once::new();
    if let Some(cause) = cause {
        PRINTED
            .call_once(|| print(&format!("the MPI runs the collectives itself, because of this: {cause}")));
    }
    FAILED
}

/// Whether the MPI refuses a gather, and a reduce, from a buffer to itself. That depends on how it was built.
fn probe_aliasing(mpi: &Mpi, self_comm: Handle) -> [bool; 2] {
    let (mut value, byte, comm) = (0u8, mpi.byte.word(), self_comm.word());
    let buffer = &raw mut value;
    // SAFETY: at worst one byte is copied onto itself.
    unsafe {
        [
            invoke!(mpi.functions.Gather, buffer, 1, byte, buffer, 1, byte, 0, comm).is_err(),
            invoke!(mpi.functions.Reduce, buffer, buffer, 1, byte, mpi.bor.word(), 0, comm).is_err(),
        ]
    }
}

extern "C" fn finalize() -> c_int {
    let (Some(mpi), Some(world)) = (Mpi::get(), World::get()) else { return 0 };
    FINALIZED.store(true, Relaxed);
    for context in second_context().into_iter().chain(&world.context) {
        close(context, |closing| Progress::new(mpi).block_on(closing));
    }
    [world.self_comm, world.world_comm].into_iter().for_each(|comm| mpi.free(mpi.functions.Comm_free, comm));
    0
}

type Closing<'a> = std::pin::Pin<&'a mut dyn Future<Output = allhands_core::Result<()>>>;

fn close(context: &Context, run: impl FnOnce(Closing) -> allhands_core::Result<()>) {
    report::sent(&context.statistics());
    match run(std::pin::pin!(context.close())) {
        // A forked child runs its parent's exit handlers.
        Ok(()) | Err(allhands_core::Error::Closed { .. }) => {}
        Err(error) => print(&errors::message(&error)),
    }
}

fn second_context() -> Option<&'static Context> {
    SECOND_CONTEXT.get()?.as_ref().ok()
}

/// A program that has only sessions has no `MPI_Finalize`. This context closes without calling MPI.
extern "C" fn close_at_exit() {
    if let Some(context) = second_context().filter(|_| WORLD.get().is_none()) {
        FINALIZED.store(true, Relaxed);
        close(context, |closing| allhands_core::wait::block_on(closing));
    }
}

fn create_second_context() -> Result<Context, String> {
    if devices::are_possible()? {
        return Err(devices::REASON.into());
    }
    let context = Context::without_oob(settings()?).map_err(|error| error.to_string())?;
    // SAFETY: the library is never unloaded, so the function stays valid.
    unsafe { libc::atexit(close_at_exit) };
    Ok(context)
}

/// The team of a communicator, or why it has none. All its ranks call this, and get the same answer.
///
/// If it returns an error code, that has been raised on the communicator.
///
/// If they already share an `id` for the communicator, and all are in one world, they do not communicate.
pub fn team(members: Members, id: Option<u64>) -> Status<Result<Team, Reason>> {
    let Members { mpi, comm, .. } = members;
    if let Some(world) = World::get() {
        let in_world = |all| mpi.with_group(comm, |group| mpi.translate(group, all));
        if let Some(ranks) = mpi.with_group(mpi.comm_world, in_world) {
            let all = match &world.context {
                Ok(context) => context.world(),
                Err(reason) => return Ok(Err(reason)),
            };
            if comm == mpi.comm_world {
                return Ok(Ok(all));
            }
            let id = id.map_or_else(|| agree_on_id(members), Ok)?;
            return all.subset(&ranks, id).map(Ok).map_err(|error| {
                print(&error.to_string());
                mpi.raise(comm, mpi.abi.errors.other)
            });
        }
        // There is no way to ask a process whether it has this library, since one that lacks it never answers.
        match switch(OTHER_WORLDS) {
            Ok(Some(true)) => {}
            Ok(_) => return Ok(Err(SEVERAL_WORLDS)),
            Err(mistake) => return Ok(Err(give_up(Some(mistake)))),
        }
    }
    let join = |mut channel| {
        let context = SECOND_CONTEXT.get_or_init(create_second_context).as_ref()?;
        Progress::new(mpi).block_on(context.team_from_oob(&mut channel)).map_err(|error| error.to_string())
    };
    Ok(members.create(join).map_err(give_up))
}

/// A number that no other communicator of the same ranks has, in whatever order threads create them.
fn agree_on_id(members: Members) -> Status<u64> {
    static COUNTER: AtomicU64 = AtomicU64::new(0);
    let counters = members.allgather(&COUNTER.fetch_add(1, Relaxed).to_le_bytes())?;
    Ok(digest(counters.into_iter().map(u64::from)))
}
