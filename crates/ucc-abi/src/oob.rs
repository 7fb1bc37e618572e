//! The client's out-of-band allgather, as a channel for the core.

use std::ffi::c_void;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use allhands_core::Oob;
use allhands_core::wait::poll_once;

use crate::abi::*;
use crate::failure::{Result, invalid};

/// Runs a future that waits for the client's allgather, without ever sleeping. Such an allgather may
/// advance only inside `req_test`: Open MPI's is a ring that takes at least one test for each rank.
pub fn poll_to_end<F: Future>(future: F) -> F::Output {
    /// On a busy machine one yield can last a whole time slice.
    const POLLS_PER_YIELD: usize = 16;
    let mut future = pin!(future);
    loop {
        for _ in 0..POLLS_PER_YIELD {
            if let Poll::Ready(output) = poll_once(future.as_mut()) {
                return output;
            }
        }
        std::thread::yield_now();
    }
}

/// Reasons to refuse calls. One that holds on any rank counts on all, since all must refuse alike.
#[derive(Default)]
pub struct Restrictions(AtomicU8);

impl Restrictions {
    /// A GPU runtime other than CUDA is loaded, so memory of unknown type may be a device's.
    pub const DEVICES: u8 = 1;
    /// The client may offer a call on some ranks only, because of its datatypes.
    pub const MIXED_DATATYPES: u8 = 2;

    pub fn bits(&self) -> u8 {
        self.0.load(Relaxed)
    }

    pub fn add(&self, bits: u8) {
        self.0.fetch_or(bits, Relaxed);
    }
}

/// Every allgather carries one byte more, with that rank's restrictions. So all ranks learn them
/// without a round of their own.
pub struct Channel {
    allgather: OobAllgather,
    test: OobRequestCall,
    free: OobRequestCall,
    info: *mut c_void,
    rank: usize,
    size: usize,
    restrictions: Arc<Restrictions>,
    running: Option<Allgather>,
}

struct Allgather {
    request: *mut c_void,
    mine: Vec<u8>,
    all: Vec<u8>,
}

// SAFETY: the core calls a channel only inside the client's own calls into the library.
unsafe impl Send for Channel {}

impl Channel {
    /// `restrictions` start as this rank's, and become those of all ranks with the first allgather.
    pub fn new(oob: OobColl, restrictions: Arc<Restrictions>) -> Result<Self> {
        let (Some(allgather), Some(test), Some(free)) = (oob.allgather, oob.req_test, oob.req_free) else {
            invalid!("the OOB lacks one of allgather, req_test and req_free");
        };
        let (rank, size) = (oob.oob_ep as usize, oob.n_oob_eps as usize);
        if rank >= size {
            invalid!("the OOB's oob_ep is {rank}, which is not below its n_oob_eps of {size}");
        }
        Ok(Self { allgather, test, free, info: oob.coll_info, rank, size, restrictions, running: None })
    }
}

fn check(status: Status, callback: &str) -> io::Result<()> {
    if status < 0 {
        return Err(io::Error::other(format!("the application's OOB {callback} returned status {status}")));
    }
    Ok(())
}

impl Oob for Channel {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        let mut mine = [data, &[self.restrictions.bits()]].concat();
        let (mut all, mut request) = (mine.repeat(self.size), std::ptr::null_mut());
        // Clients do not expect to be asked when they are alone.
        if self.size > 1 {
            // SAFETY: the buffers have the right lengths, and live until the request has ended.
            let status = unsafe {
                (self.allgather)(mine.as_mut_ptr(), all.as_mut_ptr(), mine.len(), self.info, &mut request)
            };
            check(status, "allgather")?;
        }
        self.running = Some(Allgather { request, mine, all });
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        let status = match &self.running {
            // SAFETY: the request is the client's, and has not ended.
            Some(allgather) if self.size > 1 => unsafe { (self.test)(allgather.request) },
            _ => OK,
        };
        let Some(allgather) = self.running.take_if(|_| status <= OK) else { return Ok(None) };
        if self.size > 1 {
            // SAFETY: the request has ended, and is freed once.
            unsafe { (self.free)(allgather.request) };
        }
        check(status, "req_test")?;
        let mut data = Vec::with_capacity(allgather.all.len());
        for (&restrictions, theirs) in
            allgather.all.chunks(allgather.mine.len()).filter_map(<[u8]>::split_last)
        {
            self.restrictions.add(restrictions);
            data.extend_from_slice(theirs);
        }
        Ok(Some(data))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // The client cannot cancel an allgather, and may still use its buffers.
        std::mem::forget(self.running.take());
    }
}
