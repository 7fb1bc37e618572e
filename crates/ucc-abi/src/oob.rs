//! The client's out-of-band allgather, as a channel for the core.

use std::ffi::c_void;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use allhands_core::Oob;

use crate::abi::*;
use crate::failure::{Result, invalid};

/// Every allgather carries one byte more, which tells whether that rank has a GPU runtime. So all
/// ranks learn that without a round of their own.
pub struct Channel {
    allgather: OobAllgather,
    test: OobRequestCall,
    free: OobRequestCall,
    info: *mut c_void,
    rank: usize,
    size: usize,
    has_devices: Arc<AtomicBool>,
    running: Option<Round>,
}

struct Round {
    request: *mut c_void,
    mine: Vec<u8>,
    all: Vec<u8>,
}

// SAFETY: the core calls a channel only inside the client's own calls into the library.
unsafe impl Send for Channel {}

impl Channel {
    /// `has_devices` starts as this rank's fact, and becomes that of any rank with the first allgather.
    pub fn new(oob: OobColl, has_devices: Arc<AtomicBool>) -> Result<Self> {
        let (Some(allgather), Some(test), Some(free)) = (oob.allgather, oob.req_test, oob.req_free) else {
            invalid!("the OOB lacks one of allgather, req_test and req_free");
        };
        let (rank, size) = (oob.oob_ep as usize, oob.n_oob_eps as usize);
        if rank >= size {
            invalid!("the OOB's oob_ep is {rank}, which is not below its n_oob_eps of {size}");
        }
        Ok(Self { allgather, test, free, info: oob.coll_info, rank, size, has_devices, running: None })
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
        let mut mine = [data, &[self.has_devices.load(Relaxed).into()]].concat();
        let (mut all, mut request) = (mine.repeat(self.size), std::ptr::null_mut());
        // Clients do not expect to be asked when they are alone.
        if self.size > 1 {
            // SAFETY: the buffers have the right lengths, and live until the request has ended.
            let status = unsafe {
                (self.allgather)(mine.as_mut_ptr(), all.as_mut_ptr(), mine.len(), self.info, &mut request)
            };
            check(status, "allgather")?;
        }
        self.running = Some(Round { request, mine, all });
        Ok(())
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        let status = match &self.running {
            // SAFETY: the request is the client's, and has not ended.
            Some(round) if self.size > 1 => unsafe { (self.test)(round.request) },
            _ => OK,
        };
        let Some(round) = self.running.take_if(|_| status <= OK) else { return Ok(None) };
        if self.size > 1 {
            // SAFETY: the request has ended, and is freed once.
            unsafe { (self.free)(round.request) };
        }
        check(status, "req_test")?;
        let mut data = Vec::with_capacity(round.all.len());
        for (has_devices, theirs) in round.all.chunks(round.mine.len()).filter_map(<[u8]>::split_last) {
            self.has_devices.fetch_or(*has_devices != 0, Relaxed);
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
