//! Memory that a transport, an RDMA adapter or a local peer accesses while no call of the fabric is running: buffers
//! that are lent for a transfer, messages that are read in place, and regions. All the fabric's unsafe code is here.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use allhands_tl_shm::{SharedRegion, racy_copy};
use allhands_transport::{Header, Hints, InPlace, Link, Rts, Sent, Transfer, Transport};

use super::{CLOSED, Fabric, Local, Network, Route, local, network, routed, ucp};
use crate::buffer::{RawBuf, RawBufMut};
use crate::wire::{Update, UpdateKind};

/// The local side of an RDMA access.
pub(crate) enum Buffer {
    From(RawBuf<'static>),
    Into(RawBufMut),
    IntoRegion(RacyBuf),
}

/// A message in its sender's shared buffer, which the sender may overwrite at any moment.
pub(crate) struct Mapped<'a> {
    start: *const u8,
    len: usize,
    fabric: PhantomData<&'a mut Fabric>,
}

impl Mapped<'_> {
    /// The address of a range, which stays mapped as long as `self` lives.
    pub fn part(&self, offset: usize, len: usize) -> *const u8 {
        assert!(len <= self.len.saturating_sub(offset), "a range reaches past its message");
        self.start.wrapping_add(offset)
    }
}

/// A region in shared memory, with its length.
pub(crate) struct Mapping {
    region: SharedRegion,
    len: usize,
}

impl Mapping {
    #[inline(always)]
    pub fn region(&self) -> &SharedRegion {
        &self.region
    }

    /// The caller keeps the mapping as long as it uses these. A forked child has no mapping, and must not call this.
    #[inline(always)]
    pub fn bytes(&self) -> RacyBuf {
        RacyBuf { start: self.region.bytes(), len: self.len }
    }
}

impl Fabric {
    /// Sends a piece over the network, or returns `None` if that cannot be done now. If there is a transfer, the
    /// caller ends it before it ends the operation that the bytes belong to.
    #[inline]
    pub fn send_borrowed(
        &mut self,
        link: Link,
        header: &Header,
        piece: RawBuf<'static>,
    ) -> Option<Option<Transfer>> {
        // SAFETY: the bytes stay readable and unchanged until their operation has ended.
        let (sent, transfer) = unsafe {
            network!(self, it => it.try_send_borrowed(link, header, piece.as_slice()), (Sent::Failed, None))
        };
        self.count_network_message(sent == Sent::Done);
        (sent == Sent::Done).then_some(transfer)
    }

    /// The caller ends the transfer before it ends the operation that the bytes belong to.
    pub fn send_rendezvous(
        &mut self,
        route: Route,
        header: &Header,
        bytes: RawBuf<'static>,
        hints: Hints,
    ) -> Option<Transfer> {
        // SAFETY: the bytes stay readable and unchanged until their operation has ended.
        let transfer = unsafe {
            routed!(self, route, it, link => it.send_rendezvous(link, header, bytes.as_ptr(), hints), None)
        };
        self.statistics.ucp_messages += u64::from(transfer.is_some() && route.is_network());
        transfer
    }

    /// The caller ends the transfer before it ends the operation that the buffer belongs to.
    pub fn receive_rendezvous(&mut self, route: Route, rts: Rts, into: RawBufMut) -> Option<Transfer> {
        let into = into.slice(0, rts.len).as_ptr();
        // SAFETY: the buffer holds the message, and stays writable until its operation has ended.
        unsafe { routed!(self, route, it, link => Some(it.receive_rendezvous(link, rts, into)), None) }
    }

    pub fn map(&mut self, link: Link, rts: &Rts) -> Option<Mapped<'_>> {
        let start = local!(self, it => it.map(link, rts), None)?;
        Some(Mapped { start, len: rts.len, fabric: PhantomData })
    }

    /// `None` if this rank has no such access. The caller withdraws the region before its memory is freed.
    pub fn expose(&mut self, region: u64, memory: RacyBuf) -> Option<Result<&[u8], String>> {
        let rma = self.rma.as_mut().filter(|_| !memory.as_raw().is_empty())?;
        // SAFETY: the memory tolerates access at any time, and stays valid until it is withdrawn.
        Some(unsafe { rma.expose(region, memory.as_raw()) })
    }

    /// The caller keeps the buffer until [`test_access`](Self::test_access) has given an outcome.
    pub fn start_access(
        &mut self,
        (link, region, key): (Link, u64, &[u8]),
        offset: usize,
        buffer: Buffer,
    ) -> Result<Transfer, String> {
        let local = match buffer {
            Buffer::From(bytes) => ucp::Local::From(bytes.as_ptr()),
            Buffer::Into(buffer) => ucp::Local::Into(buffer.as_const().as_ptr().cast_mut()),
            Buffer::IntoRegion(place) => ucp::Local::Into(place.as_raw()),
        };
        // SAFETY: the buffer stays valid until the access has ended.
        unsafe {
            self.rma.as_mut().ok_or(CLOSED)?.start(ucp::RemoteKey { link, region, bytes: key }, offset, local)
        }
    }

    /// A region that local peers reach by loads and stores, if one can be had.
    pub fn allocate_region(&mut self, len: usize) -> Option<Mapping> {
        self.shm()?.allocate_region(len).ok().map(|region| Mapping { region, len })
    }

    /// Maps such a region, if it still exists.
    pub fn attach_region(&mut self, location: (i32, usize), len: usize, generation: u64) -> Option<Mapping> {
        self.shm()?.attach_region(location, len, generation).map(|region| Mapping { region, len })
    }
}

/// Bytes of a region, which others may be writing at the same time. Nothing makes a reference to them.
#[derive(Clone, Copy)]
pub(crate) struct RacyBuf {
    start: *mut u8,
    len: usize,
}

// SAFETY: all access through this type is atomic or a racy copy.
unsafe impl Send for RacyBuf {}
// SAFETY: as above.
unsafe impl Sync for RacyBuf {}

/// The bytes must stay valid as long as the region exists.
impl From<RawBufMut> for RacyBuf {
    fn from(bytes: RawBufMut) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len() }
    }
}

impl RacyBuf {
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    pub fn as_raw(self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    /// Zeroed, aligned memory that is never freed.
    #[cfg(test)]
    pub fn leaked(len: usize) -> Self {
        Self { start: vec![0u64; len.div_ceil(8)].leak().as_mut_ptr().cast(), len }
    }

    /// `None` unless the range lies within the buffer.
    #[inline(always)]
    pub fn slice(self, offset: usize, len: usize) -> Option<Self> {
        offset
            .checked_add(len)
            .filter(|&end| end <= self.len)
            .map(|_| Self { start: self.start.wrapping_add(offset), len })
    }

    /// Copies all the bytes to the start of `into`.
    #[inline(always)]
    pub fn read(self, into: RawBufMut) {
        // SAFETY: this buffer is valid and tolerates races, and the checked range of `into` is writable.
        unsafe { racy_copy(self.start, into.slice(0, self.len).as_ptr(), self.len) };
    }

    #[inline(always)]
    pub fn read_into_slice(self, into: &mut [u8]) {
        // SAFETY: as above.
        unsafe { racy_copy(self.start, into[..self.len].as_mut_ptr(), self.len) };
    }

    /// Fills the buffer from the start of `from`.
    #[inline(always)]
    pub fn write(self, from: RawBuf) {
        // SAFETY: this buffer is valid and tolerates races, and the checked range of `from` is readable.
        unsafe { racy_copy(from.slice(0, self.len).as_ptr().cast(), self.start, self.len) };
    }

    #[inline(always)]
    pub fn copy_from(self, from: Self) {
        // SAFETY: both are valid for the shorter length, and tolerate races.
        unsafe { racy_copy(from.start, self.start, self.len.min(from.len)) };
    }

    /// Applies an update, and returns the previous value. `None` unless the buffer is an aligned word.
    #[inline(always)]
    pub fn update(self, update: Update) -> Option<u64> {
        let place = self.start;
        macro_rules! on {
            ($atomic:ty) => {{
                // SAFETY: the word is aligned and valid, and all other access to it is atomic or a racy copy.
                let (word, operand) = (unsafe { <$atomic>::from_ptr(place.cast()) }, update.operand as _);
                match update.kind {
                    UpdateKind::Load => word.load(SeqCst),
                    UpdateKind::Swap => word.swap(operand, SeqCst),
                    UpdateKind::CompareExchange => word
                        .compare_exchange(update.expected as _, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|it| it),
                    UpdateKind::Add => word.fetch_add(operand, SeqCst),
                    UpdateKind::And => word.fetch_and(operand, SeqCst),
                    UpdateKind::Or => word.fetch_or(operand, SeqCst),
                    UpdateKind::Xor => word.fetch_xor(operand, SeqCst),
                }
            }};
        }
        match self.len {
            4 if place.cast::<u32>().is_aligned() => Some(on!(AtomicU32).into()),
            8 if place.cast::<u64>().is_aligned() => Some(on!(AtomicU64)),
            _ => None,
        }
    }
}
