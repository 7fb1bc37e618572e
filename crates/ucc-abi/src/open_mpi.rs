//! Asks Open MPI what its team parameters leave out about a communicator.
//!
//! Open MPI creates a team before the communicator is valid for MPI's own functions, so this calls the
//! internal ones that its library exports.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use allhands_frontend::digest;
use allhands_frontend::linker::Loaded;

use crate::abi::EpMapCb;
use crate::shared_object::SharedObject;

/// A communicator or a group of Open MPI's.
type Object = *mut c_void;

/// The object that holds this code, if it is Open MPI's library or its UCC component.
fn library_of(code: *const c_void) -> Option<SharedObject> {
    SharedObject::containing(code).filter(|object| {
        object.file_name().starts_with(b"libmpi.so") || object.file_name().starts_with(b"mca_coll_ucc")
    })
}

/// Whether this code is Open MPI's.
pub fn owns(code: *const c_void) -> bool {
    library_of(code).is_some()
}

/// The communicator for which Open MPI is creating a team.
pub struct Communicator {
    library: Loaded,
    handle: Object,
}

/// Looks up a function of the library by its name and signature, or returns `None` from the caller.
macro_rules! function {
    ($library:expr, $name:literal, fn $($signature:tt)*) => {
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn $($signature)*>($library.symbol($name)?.as_ptr())
    };
}

impl Communicator {
    /// # Safety
    /// The client has passed this map to the running call, and the result does not outlive that call.
    /// If the callback is Open MPI's, its `cb_ctx` is then a live communicator.
    pub unsafe fn of(map: EpMapCb) -> Option<Self> {
        Some(Self { library: library_of(map.cb? as *const c_void)?.open()?, handle: map.cb_ctx })
    }

    /// A digest of its context id, which is the same on all members.
    ///
    /// The `id` that Open MPI 5 passes is a local index, which differs between the members of a
    /// communicator that was made from a group.
    pub fn context_id(&self) -> Option<u64> {
        // SAFETY: the communicator is live. The function has this signature, and its string is valid
        // until this thread calls Open MPI again.
        let name = unsafe {
            let print = function!(self.library, c"ompi_comm_print_cid", fn(Object) -> *const c_char);
            CStr::from_ptr(print(self.handle))
        };
        Some(digest(name.to_bytes().iter().map(|&byte| byte.into())))
    }

    /// Whether its members are these ranks of `MPI_COMM_WORLD`, or `None` if Open MPI cannot say.
    ///
    /// Open MPI's map gives each member's rank in that member's own job. So a parent's rank 0 and a
    /// spawned rank 1 look like two ranks of one job, to both of them.
    ///
    /// # Safety
    /// `ranks` has an entry for each member, and each is below the world's size.
    pub unsafe fn consists_of(&self, ranks: &[usize]) -> Option<bool> {
        /// Translating ranks takes the product of the two groups' sizes, so one group is kept this small.
        const BATCH: usize = 64;
        type Ranks = *const c_int;
        let world = self.library.variable(c"ompi_mpi_comm_world")?.as_ptr();
        // SAFETY: the functions have these signatures. The communicator is live, and so is the world
        // once MPI is initialised. The arrays have `count` valid ranks, and each group is freed once.
        unsafe {
            let initialized = function!(self.library, c"PMPI_Initialized", fn(&mut c_int) -> c_int);
            let group_of = function!(self.library, c"ompi_comm_group", fn(Object, &mut Object) -> c_int);
            let include =
                function!(self.library, c"ompi_group_incl", fn(Object, c_int, Ranks, &mut Object) -> c_int);
            let translate = function!(
                self.library,
                c"ompi_group_translate_ranks",
                fn(Object, c_int, Ranks, Object, *mut c_int) -> c_int
            );
            let free = function!(self.library, c"ompi_group_free", fn(&mut Object) -> c_int);

            let (mut has_world, mut members, mut job) = (0, null_mut(), null_mut());
            initialized(&mut has_world);
            (has_world != 0).then_some(())?;
            group_of(self.handle, &mut members);
            group_of(world, &mut job);
            let same = ranks.chunks(BATCH).zip((0..).step_by(BATCH)).all(|(batch, first)| {
                let (count, mut group, mut found) = (batch.len() as c_int, null_mut(), [0; BATCH]);
                let in_job: Vec<_> = batch.iter().map(|&rank| rank as c_int).collect();
                let in_communicator: Vec<_> = (first..first + count).collect();
                if include(job, count, in_job.as_ptr(), &mut group) != 0 {
                    return false;
                }
                translate(members, count, in_communicator.as_ptr(), group, found.as_mut_ptr());
                free(&mut group);
                (0..count).zip(found).all(|(expected, found)| expected == found)
            });
            free(&mut members);
            free(&mut job);
            Some(same)
        }
    }
}
