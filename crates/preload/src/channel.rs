//! Allgathers through the MPI, with which ranks set up contexts and teams.
//!
//! They are non-blocking, so they cannot match a blocking collective of a rank that lacks this library.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allhands_core::Oob;

use crate::communicator::Place;
use crate::mpi::{Handle, Mpi, Status, invoke};

const LONG_WAIT: Duration = Duration::from_secs(30);

/// A running `MPI_Iallgather`. MPI cannot cancel one, so dropping it early leaks its buffers.
struct Allgather {
    request: Handle,
    own: Vec<u8>,
    all: Vec<u8>,
}

/// The ranks of an intracommunicator, which all make the same calls on this.
#[derive(Clone, Copy)]
pub struct Members {
    pub mpi: &'static Mpi,
    pub comm: Handle,
    pub place: Place,
}

impl Members {
    fn start(&self, data: &[u8]) -> Status<Allgather> {
        // Each buffer has a spare byte, because the address of an empty vector equals Open MPI's `MPI_IN_PLACE`.
        let (own, all) = ([data, &[0]].concat(), vec![0; data.len() * self.place.size + 1]);
        let mut gather = Allgather { request: Handle::default(), own, all };
        let (own, all, request) = (gather.own.as_ptr(), gather.all.as_mut_ptr(), &raw mut gather.request);
        let (count, byte, comm) = (data.len(), self.mpi.byte.word(), self.comm.word());
        // SAFETY: the buffers are long enough, and are neither touched nor freed until the request completes.
        unsafe { invoke!(self.mpi.functions.Iallgather, own, count, byte, all, count, byte, comm, request) }?;
        Ok(gather)
    }

    /// The result, once. The allgather must not be polled after that, or after an error.
    fn poll(&self, gather: &mut Allgather) -> Status<Option<Vec<u8>>> {
        // SAFETY: the request is ours and still running, and `gather` holds its buffers.
        if !unsafe { self.mpi.test(&mut gather.request) }? {
            return Ok(None);
        }
        gather.own = Vec::new();
        gather.all.pop();
        Ok(Some(std::mem::take(&mut gather.all)))
    }

    /// Every rank's data. It waits as long as it takes, since MPI allows a rank to come arbitrarily late.
    pub fn allgather(&self, data: &[u8]) -> Status<Vec<u8>> {
        let (mut gather, mut since) = (self.start(data)?, Some(Instant::now()));
        loop {
            if let Some(all) = self.poll(&mut gather)? {
                return Ok(all);
            }
            if since.take_if(|since| since.elapsed() > LONG_WAIT).is_some() {
                allhands_frontend::print(&format!(
                    "rank {} of {} has waited {LONG_WAIT:?} for the other ranks of a new communicator. Either they \
                     are late, or some lack the library in LD_PRELOAD; if those are of another job, set \
                     ALLHANDS_OTHER_WORLDS=off",
                    self.place.rank, self.place.size
                ));
            }
            std::thread::yield_now();
        }
    }

    /// The lowest rank that has not succeeded, if any.
    pub fn vote(&self, has_succeeded: bool) -> Status<Option<usize>> {
        Ok(self.allgather(&[has_succeeded.into()])?.iter().position(|&vote| vote == 0))
    }

    /// Creates something over an out-of-band channel, on all ranks or on none. An error has the cause only on
    /// the lowest rank that failed.
    ///
    /// A rank can fail by itself between any two allgathers. So the ranks vote on success before each allgather
    /// and after the last. A rank that has failed casts only its final vote, which matches the others' next one.
    pub fn create<T>(&self, body: impl FnOnce(Channel) -> Result<T, String>) -> Result<T, Option<String>> {
        let voting = Arc::new(AtomicBool::new(true));
        let result = body(Channel { members: *self, running: None, voting: Arc::clone(&voting) });
        if !voting.swap(false, Relaxed) {
            return Err(None);
        }
        match self.vote(result.is_ok()) {
            Ok(None) => result.map_err(Some),
            Ok(Some(lowest)) => Err(result.err().filter(|_| lowest == self.place.rank)),
            Err(code) => Err(Some(failed(code).to_string())),
        }
    }
}

impl Drop for Allgather {
    fn drop(&mut self) {
        std::mem::forget((std::mem::take(&mut self.own), std::mem::take(&mut self.all)));
    }
}

/// The core's out-of-band channel. The core calls it only while a context or a team is created or closed,
/// which happens on a thread that has called MPI.
pub struct Channel {
    members: Members,
    running: Option<Allgather>,
    /// Cleared when a vote has failed, and when the creation is over.
    voting: Arc<AtomicBool>,
}

impl Oob for Channel {
    fn rank(&self) -> usize {
        self.members.place.rank
    }

    fn size(&self) -> usize {
        self.members.place.size
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        if self.voting.load(Relaxed) && self.members.vote(true) != Ok(None) {
            self.voting.store(false, Relaxed);
            return Err(io::Error::other("another rank has failed"));
        }
        self.running = Some(self.members.start(data).map_err(failed)?);
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut gather = self.running.take().ok_or_else(|| io::Error::other("no allgather is under way"))?;
        let all = self.members.poll(&mut gather).map_err(failed)?;
        self.running = all.is_none().then_some(gather);
        Ok(all)
    }
}

fn failed(code: std::ffi::c_int) -> io::Error {
    io::Error::other(format!("MPI_Iallgather failed with error code {code}"))
}
