//! The out-of-band allgather as an `MPI_Iallgather`.

use std::ffi::c_int;
use std::thread::{self, ThreadId};
use std::{fmt, io, mem, process};

use allhands::Oob;
use mpi::traits::{AsRaw, Communicator};
use mpi::{Threading, ffi};

/// The channel for the ranks of an MPI communicator.
///
/// It works on a duplicate of the communicator, so it never disturbs the application's messages. It can be
/// used until MPI is finalised, from the thread that made it, or from any with [`Threading::Multiple`];
/// other uses are errors. MPI decides what happens when a rank dies: most end the whole job.
///
/// ```no_run
/// let universe = mpi::initialize().unwrap();
/// let channel = allhands_mpi::MpiOob::new(&universe.world());
/// let context = allhands::Context::builder().oob(channel).build()?;
/// context.world().barrier()?;
/// context.close()?;
/// # Ok::<(), allhands::Error>(())
/// ```
pub struct MpiOob {
    /// `None` for an intercommunicator.
    duplicate: Option<ffi::MPI_Comm>,
    rank: usize,
    size: usize,
    pending: Option<Pending>,
    /// The only thread that may call MPI, unless all may.
    thread: Option<ThreadId>,
    process: u32,
}

struct Pending {
    request: ffi::MPI_Request,
    /// MPI holds pointers into both until the request completes. Each has a spare byte, because the address
    /// of an empty vector is Open MPI's `MPI_IN_PLACE`.
    own: Vec<u8>,
    all: Vec<u8>,
}

// SAFETY: MPI's handles are valid in the whole process, and `usable` keeps calls to the threads that MPI allows.
unsafe impl Send for MpiOob {}

impl MpiOob {
    /// Makes a channel between the ranks of `communicator`. All of them must call this, and it waits for them.
    pub fn new(communicator: &impl Communicator) -> MpiOob {
        let duplicate = (!communicator.test_inter()).then(|| {
            // rsmpi's wrapper would free the duplicate even after MPI is finalised.
            let duplicate = mem::ManuallyDrop::new(communicator.duplicate()).as_raw();
            // SAFETY: the duplicate is a live communicator, and the handler is a predefined one.
            unsafe { ffi::MPI_Comm_set_errhandler(duplicate, ffi::RSMPI_ERRORS_RETURN) };
            duplicate
        });
        let any_thread = mpi::environment::threading_support() == Threading::Multiple;
        MpiOob {
            duplicate,
            rank: communicator.rank() as usize,
            size: communicator.size() as usize,
            pending: None,
            thread: (!any_thread).then(|| thread::current().id()),
            process: process::id(),
        }
    }

    /// The duplicate, if MPI may be called here and now.
    fn usable(&self) -> io::Result<ffi::MPI_Comm> {
        let mut finalized = 0;
        // SAFETY: any thread may ask this at any time.
        unsafe { ffi::MPI_Finalized(&mut finalized) };
        if finalized != 0 {
            Err(misuse("MPI has been finalised; close the context before dropping rsmpi's Universe"))
        } else if self.process != process::id() {
            Err(misuse("a forked child cannot use its parent's channel"))
        } else if self.thread.is_some_and(|allowed| allowed != thread::current().id()) {
            Err(misuse(
                "MPI allows no calls from this thread; create and close the context on the thread that made \
                 the MpiOob, or initialise MPI with Threading::Multiple",
            ))
        } else {
            self.duplicate.ok_or_else(|| misuse("an intercommunicator cannot be a channel; merge it first"))
        }
    }
}

impl Oob for MpiOob {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        let communicator = self.usable()?;
        if self.pending.is_some() {
            return Err(misuse("an allgather is still under way on this channel; poll it to its end first"));
        }
        let count = c_int::try_from(data.len()).map_err(|_| misuse("MPI carries under 2 GiB a rank"))?;
        // SAFETY: the constants are MPI's own, and the buffers hold `count` and `size * count` bytes. They stay
        // in `pending`, untouched, until the request completes, and are leaked if it never does.
        check("MPI_Iallgather", unsafe {
            let Pending { request, own, all } = self.pending.insert(Pending {
                request: ffi::RSMPI_REQUEST_NULL,
                own: [data, &[0]].concat(),
                all: vec![0; self.size * data.len() + 1],
            });
            let (own, all, byte) = (own.as_ptr().cast(), all.as_mut_ptr().cast(), ffi::RSMPI_UINT8_T);
            ffi::MPI_Iallgather(own, count, byte, all, count, byte, communicator, request)
        })
        .inspect_err(|_| mem::forget(self.pending.take()))
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.usable()?;
        let Some(pending) = &mut self.pending else {
            return Err(misuse("no allgather is under way on this channel; start one before polling"));
        };
        let mut done = 0;
        // SAFETY: the request is live, and `usable` has allowed the call.
        check("MPI_Test", unsafe {
            ffi::MPI_Test(&mut pending.request, &mut done, ffi::RSMPI_STATUS_IGNORE)
        })
        .inspect_err(|_| mem::forget(self.pending.take()))?;
        Ok(self.pending.take_if(|_| done != 0).map(|Pending { all, .. }| all[..all.len() - 1].to_vec()))
    }
}

impl Drop for MpiOob {
    fn drop(&mut self) {
        if self.pending.is_some() {
            // MPI cannot cancel a collective, and may still write to its buffers.
            mem::forget(self.pending.take());
        } else if let Ok(mut duplicate) = self.usable() {
            // SAFETY: the duplicate is ours, is idle, and is not used again.
            unsafe { ffi::MPI_Comm_free(&mut duplicate) };
        }
    }
}

impl fmt::Debug for MpiOob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MpiOob(rank {} of {})", self.rank, self.size)
    }
}

fn misuse(message: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

fn check(call: &str, status: c_int) -> io::Result<()> {
    if status == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut length) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: `text` has the room that MPI asks for.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut length) };
    Err(io::Error::other(format!("{call} failed: {}", String::from_utf8_lossy(&text[..length as usize]))))
}
