//! What has been accepted for a peer, but not yet by its socket.

use std::ptr::NonNull;

use rustix::io::{Errno, Result};

use crate::reader::PREFIX;
use crate::socket::Socket;

/// Up to this length, joining a payload to its prefix costs less than passing the kernel two parts.
const JOINED: usize = 1024;

#[derive(Default)]
pub(crate) struct Writer {
    queued: Vec<u8>,
    /// How much of `queued` has been written.
    written: usize,
    /// The end of a payload that follows `queued`, in the sender's own buffer.
    borrowed: Option<NonNull<[u8]>>,
}

// SAFETY: the borrowed bytes are only read, and their lender keeps them valid whichever thread does that.
unsafe impl Send for Writer {}

impl Writer {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.borrowed.is_none()
    }

    #[inline]
    pub fn is_borrowing(&self) -> bool {
        self.borrowed.is_some()
    }

    pub fn queued(&self) -> usize {
        self.queued.len() - self.written
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.queued.extend_from_slice(bytes);
    }

    /// # Safety
    /// The bytes stay readable and unchanged while [`is_borrowing`](Self::is_borrowing) holds.
    pub unsafe fn borrow(&mut self, bytes: &[u8]) {
        self.borrowed = (!bytes.is_empty()).then(|| bytes.into());
    }

    /// Copies what is borrowed. The frame has begun, so it has to be finished.
    pub fn release(&mut self) {
        if let Some(bytes) = self.borrowed.take() {
            // SAFETY: `borrow`'s caller keeps them readable until now.
            self.push(unsafe { bytes.as_ref() });
        }
    }

    /// Writes what the socket takes, and returns whether it took anything.
    pub fn flush(&mut self, socket: &Socket) -> Result<bool> {
        // SAFETY: `borrow`'s caller keeps them readable.
        let borrowed = self.borrowed.map_or(&[][..], |bytes| unsafe { bytes.as_ref() });
        let count = taken(socket.send_both(&self.queued[self.written..], borrowed))?;
        let rest = &borrowed[count.saturating_sub(self.queued())..];
        self.written += count;
        if self.written >= self.queued.len() {
            self.written = 0;
            self.queued.clear();
            self.queued.shrink_to(4 * JOINED);
        }
        self.borrowed = (!rest.is_empty()).then(|| rest.into());
        Ok(count > 0)
    }
}

/// Writes as much of a frame as the socket takes, and returns how much that was.
#[inline]
pub(crate) fn write(socket: &Socket, prefix: &[u8; PREFIX], payload: &[u8]) -> Result<usize> {
    if payload.len() > JOINED {
        return taken(socket.send_both(prefix, payload));
    }
    let mut frame = [0; PREFIX + JOINED];
    frame[..PREFIX].copy_from_slice(prefix);
    frame[PREFIX..][..payload.len()].copy_from_slice(payload);
    taken(socket.send(&frame[..PREFIX + payload.len()]))
}

#[inline]
fn taken(outcome: Result<usize>) -> Result<usize> {
    if outcome == Err(Errno::AGAIN) { Ok(0) } else { outcome }
}
