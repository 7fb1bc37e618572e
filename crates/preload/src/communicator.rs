//! What is known about each of the program's communicators.
//!
//! MPI's constructors are collective over the parent, so "the n-th communicator made from this parent" means
//! the same on all members. That gives a team its id with no communication. It also tells all members alike
//! when the program makes many communicators. Those get a team only after they have been used for a while.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, LazyLock, OnceLock};

use allhands_core::Team;
use allhands_frontend::digest;
use allhands_frontend::report::{self, Otherwise};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::channel::Members;
use crate::mpi::{Handle, Mpi, Status};
use crate::{Reason, world};

/// Communicators up to this generation are served from their first call.
const EARLY: u64 = 32;
/// How many small calls a later one leaves to the MPI. A team costs less than a tenth of their time.
const DEFERRED_CALLS: usize = 256;
/// A call counts once more for each so many bytes.
const BYTES_PER_CALL: usize = 1024;

pub const BAD_ARGUMENT: Reason = "a bad argument";
const DEFERRED: Reason = "the first calls on one of many communicators";

static WORLD: LazyLock<Communicator> =
    LazyLock::new(|| Communicator::new(Lineage { id: Some(0), generation: 0 }));
static OTHERS: LazyLock<Mutex<HashMap<Handle, Arc<Communicator>>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub size: usize,
}

/// How a communicator was made. All its members have the same.
#[derive(Clone, Copy, Default)]
pub struct Lineage {
    /// `None` unless it descends from `MPI_COMM_WORLD` through constructors that this library sees.
    id: Option<u64>,
    /// The parent's generation, plus n for its n-th child.
    generation: u64,
}

/// MPI forbids concurrent collectives on one communicator, so the counters need no read-modify-write.
pub struct Communicator {
    lineage: Lineage,
    children: AtomicUsize,
    /// The same for `MPI_Comm_create_group`, which only the new members call, by tag and members.
    children_by_group: Mutex<HashMap<u64, usize>>,
    place: OnceLock<Result<Place, Reason>>,
    /// How many more small calls go to the MPI.
    deferred: AtomicUsize,
    team: OnceLock<Result<Team, Reason>>,
    /// The thread that is inside `MPI_Comm_free` with it, or 0.
    freed_by: AtomicUsize,
    pub served_calls: AtomicU32,
    pub has_failed: AtomicBool,
}

fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

impl Communicator {
    fn new(lineage: Lineage) -> Self {
        let defers = lineage.generation > EARLY && world::may_defer();
        Self {
            lineage,
            children: AtomicUsize::new(0),
            children_by_group: Mutex::default(),
            place: OnceLock::new(),
            deferred: AtomicUsize::new(if defers { DEFERRED_CALLS } else { 0 }),
            team: OnceLock::new(),
            freed_by: AtomicUsize::new(0),
            served_calls: AtomicU32::new(0),
            has_failed: AtomicBool::new(false),
        }
    }

    /// The state of `comm`. `hold` keeps it alive, and no lock is held.
    #[inline(always)]
    pub fn of<'a>(mpi: &Mpi, comm: Handle, hold: &'a mut Option<Arc<Self>>) -> &'a Self {
        if comm == mpi.comm_world { &WORLD } else { hold.insert(Self::other(comm)) }
    }

    #[inline(never)]
    fn other(comm: Handle) -> Arc<Self> {
        let mut others = OTHERS.lock();
        // The MPI may hand out a handle again before the thread that has freed it is back here.
        let is_live =
            |it: &&Arc<Self>| matches!(it.freed_by.load(Relaxed), by if by == 0 || by == this_thread());
        if let Some(known) = others.get(&comm).filter(is_live) {
            return Arc::clone(known);
        }
        let new = Arc::new(Self::new(Lineage::default()));
        let old = others.insert(comm, Arc::clone(&new));
        drop(others);
        drop(old);
        new
    }

    /// The lineage of the next communicator that a call on all members makes from this one.
    pub fn next_child(&self) -> Lineage {
        let count = self.children.load(Relaxed) + 1;
        self.children.store(count, Relaxed);
        self.lineage.child(0, count)
    }

    /// The same for a call that only `ranks` make.
    pub fn next_child_of(&self, ranks: &[usize], tag: u32) -> Lineage {
        let key = digest(ranks.iter().map(|&rank| rank as u64).chain([tag.into()]));
        self.lineage
            .child(key, *self.children_by_group.lock().entry(key).and_modify(|it| *it += 1).or_insert(1))
    }

    /// Notes a new communicator.
    pub fn register(comm: Handle, lineage: Lineage) {
        let new = Arc::new(Self::new(lineage));
        let _old = OTHERS.lock().insert(comm, new);
    }

    /// Forgets `comm` if `free` returns 0. Attribute callbacks may still use it meanwhile.
    pub fn free(comm: Handle, free: impl FnOnce() -> std::ffi::c_int) -> std::ffi::c_int {
        let state = Self::other(comm);
        state.freed_by.store(this_thread(), Relaxed);
        let code = free();
        let mut others = OTHERS.lock();
        if code != 0 {
            state.freed_by.store(0, Relaxed);
        } else if others.get(&comm).is_some_and(|it| Arc::ptr_eq(it, &state)) {
            others.remove(&comm);
        }
        code
    }

    /// This rank's place, unless the communicator is of a kind that is never served.
    #[inline(always)]
    pub fn place(&self, mpi: &Mpi, comm: Handle) -> Result<Place, Reason> {
        *self.place.get_or_init(|| ask_place(mpi, comm))
    }

    /// The team for a call whose `bytes` are the same on all members. It is created after the deferred calls.
    #[inline(always)]
    pub fn team(&self, members: Members, bytes: usize) -> Status<Result<&Team, Reason>> {
        match self.team.get() {
            Some(team) => Ok(team.as_ref().map_err(|reason| *reason)),
            None => self.create_team(members, bytes),
        }
    }

    #[inline(never)]
    fn create_team(&self, members: Members, bytes: usize) -> Status<Result<&Team, Reason>> {
        if let Some(left) = self.deferred.load(Relaxed).checked_sub(1 + bytes / BYTES_PER_CALL) {
            self.deferred.store(left, Relaxed);
            return Ok(Err(DEFERRED));
        }
        let team = world::team(members, self.lineage.id)?;
        Ok(self.team.get_or_init(|| team).as_ref().map_err(|reason| *reason))
    }

    /// The team, if there is one yet.
    pub fn existing_team(&self) -> Option<&Team> {
        self.team.get()?.as_ref().ok()
    }
}

impl Lineage {
    fn child(self, key: u64, count: usize) -> Self {
        Self {
            id: self.id.map(|id| digest([id, key, count as u64])),
            generation: self.generation + count as u64,
        }
    }
}

fn ask_place(mpi: &Mpi, comm: Handle) -> Result<Place, Reason> {
    if comm == mpi.comm_null || comm.word() == 0 {
        return Err(BAD_ARGUMENT);
    }
    if mpi.is_inter(comm).map_err(|_| BAD_ARGUMENT)? {
        return Err("an intercommunicator");
    }
    let (Ok(rank), Ok(size)) = (mpi.rank(comm), mpi.size(comm)) else { return Err(BAD_ARGUMENT) };
    if size == 1 {
        return Err("a communicator of one rank");
    }
    // For a program that has only sessions. Otherwise `MPI_Init` has done this, with the rank in the world.
    report::begin(rank, Otherwise::PassedOn);
    Ok(Place { rank, size })
}
