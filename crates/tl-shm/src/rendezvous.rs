//! The rendezvous protocol: one copy of a large message, by cross-memory attach or from a shared buffer.

use allhands_transport::{Header, Link, PeerState, Progress, ReadError, Rts};
use bytemuck::{Pod, Zeroable};

use crate::cma;
use crate::handshake::{CopyState, OPEN_SENDS, SendState};
use crate::in_place::RTS;
use crate::racy::racy_copy;
use crate::transport::Transport;

/// A link's private state in this protocol.
pub(crate) struct Rendezvous {
    /// Whether we can read the peer's memory by cross-memory attach.
    readable: bool,
    /// A bit for each of our rendezvous sends that is open.
    open: u8,
    serial: u64,
    /// Whether a receive is using the link's one cooperative copy.
    cooperating: bool,
}

impl Rendezvous {
    pub fn new(readable: bool) -> Self {
        Self { readable, open: 0, serial: 0, cooperating: false }
    }

    /// Whether another send may be opened.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.open != u8::MAX >> (8 - OPEN_SENDS)
    }
}

/// What an RTS (request to send) carries: where a message lies in its sender.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Descriptor {
    /// In the sender's address space, or in `segment`.
    address: u64,
    len: u64,
    serial: u64,
    /// The segment of the shared buffer that holds the bytes, or -1.
    segment: i32,
    /// Which of the inbox's rendezvous states is this one's.
    index: u16,
    cooperative: u16,
}

impl Descriptor {
    /// The message's length.
    pub fn size(&self) -> usize {
        self.len as usize
    }

    /// Whether the bytes lie in a shared buffer, so that reading them takes no system call.
    fn is_shared(&self) -> bool {
        self.segment >= 0
    }

    /// Whether the sender is idle, and will take part in a cooperative copy.
    pub fn is_cooperative(&self) -> bool {
        self.cooperative != 0
    }
}

impl From<Descriptor> for Rts {
    #[inline(always)]
    fn from(descriptor: Descriptor) -> Self {
        Self { len: descriptor.size(), descriptor: bytemuck::cast(descriptor) }
    }
}

impl From<Rts> for Descriptor {
    fn from(rts: Rts) -> Self {
        Self { len: rts.len as u64, ..bytemuck::cast(rts.descriptor) }
    }
}

impl Transport {
    /// Whether we can read the peer's memory by cross-memory attach.
    pub fn can_read(&self, link: Link) -> bool {
        self.link(link).rendezvous.readable
    }

    /// Sends an RTS for bytes that `wants_rendezvous` has accepted. `None` if the peer has no room now.
    ///
    /// The bytes must stay as they are until the rendezvous has ended or is withdrawn.
    pub(crate) fn send_rts(
        &mut self,
        to: Link,
        header: &Header,
        bytes: *const [u8],
        cooperative: bool,
    ) -> Option<Descriptor> {
        let shared = self.buffers.locate(bytes);
        let (segment, address) = shared.unwrap_or((-1, bytes.cast::<u8>().expose_provenance()));
        let (id, link) = self.link_mut(to);
        let rts = Descriptor {
            address: address as u64,
            len: bytes.len() as u64,
            serial: link.rendezvous.serial + 1,
            segment,
            index: link.rendezvous.open.trailing_ones() as u16,
            cooperative: (cooperative && link.rendezvous.readable && shared.is_none()).into(),
        };
        let (outbox, writer) = link.room(id)?;
        outbox.rendezvous[rts.index as usize].open(rts.serial);
        // SAFETY: the slot is ours alone, and there is room.
        unsafe {
            writer.push(&outbox.queue, RTS, |cell| {
                cell.payload[0] = bytemuck::cast(rts);
                cell.header = *header;
            });
        }
        link.rendezvous.serial = rts.serial;
        link.rendezvous.open |= 1 << rts.index;
        self.wake(to);
        Some(rts)
    }

    /// Advances a rendezvous send, and writes our part of a cooperative copy if the receiver has asked for it.
    pub(crate) fn advance_send(&mut self, to: Link, rts: Descriptor) -> Progress {
        let link = self.link(to);
        let Some(outbox) = link.outbox() else { return Progress::Waiting };
        let thread = || rustix::thread::gettid().as_raw_nonzero().get() as usize;
        let write = |offset: usize| {
            let len = rts.size().saturating_sub(offset);
            let local = libc::iovec { iov_base: (rts.address as usize + offset) as *mut _, iov_len: len };
            let remote = outbox.cooperative.target.as_ptr().cast();
            // SAFETY: the kernel only reads our memory, and checks that it is mapped. It writes where the
            // peer, which is alive and so still has this process id, asks it to.
            self.state_of(to) != PeerState::Dead
                && unsafe { libc::process_vm_writev(link.address.pid, &local, 1, remote, 1, 0) }
                    == len as isize
        };
        if rts.is_cooperative() && outbox.cooperative.accept(rts.serial, thread, write) {
            self.wake(to);
        }
        let progress = match outbox.rendezvous[rts.index as usize].send_state() {
            SendState::Open => return Progress::Waiting,
            SendState::Taken => Progress::Done,
            SendState::Refused => Progress::UseEager,
        };
        self.link_mut(to).1.rendezvous.open &= !(1 << rts.index);
        progress
    }

    /// Cancels a rendezvous send. The receiver will not use what it reads from now on.
    pub(crate) fn withdraw(&mut self, to: Link, rts: Descriptor) {
        let link = self.link_mut(to).1;
        link.outbox().inspect(|outbox| outbox.rendezvous[rts.index as usize].withdraw());
        link.rendezvous.open &= !(1 << rts.index);
    }

    /// Copies the message's bytes from `offset` on, and then checks that the rendezvous is still open. After an
    /// error, `into` holds nothing of use.
    ///
    /// # Safety
    /// `into` is valid for writing.
    pub(crate) unsafe fn copy_from(
        &mut self,
        from: Link,
        rts: &Descriptor,
        offset: usize,
        into: *mut [u8],
    ) -> Result<(), ReadError> {
        assert!(offset + into.len() <= rts.size());
        let read = if rts.is_shared() {
            self.confirm(from, rts)?;
            // SAFETY: the bytes lie in a segment that stays attached during this call, and `into` is
            // writable. The sender writes to them only after it has withdrawn them.
            let copy = |bytes: *const u8| unsafe { racy_copy(bytes.add(offset), into.cast(), into.len()) };
            self.peer_buffers.locate(from, rts.segment, rts.address as usize, rts.size()).map(copy)
        } else {
            // SAFETY: `into` is writable.
            unsafe {
                cma::read(self.link(from).address.pid, rts.address + offset as u64, into.cast(), into.len())
            }
        };
        self.confirm(from, rts)?;
        // A process that is being killed loses its memory before the kernel releases its liveness lock.
        read.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => ReadError::Withdrawn,
            _ => ReadError::Denied(error),
        })
    }

    /// The local address of an open message in a shared buffer.
    pub(crate) fn locate_shared(&mut self, from: Link, rts: &Descriptor) -> Option<*const u8> {
        (rts.is_shared() && self.confirm(from, rts).is_ok()).then_some(())?;
        self.peer_buffers.locate(from, rts.segment, rts.address as usize, rts.size()).ok()
    }

    /// Checks that the rendezvous is still open.
    fn confirm(&self, from: Link, rts: &Descriptor) -> Result<(), ReadError> {
        let gone = matches!(self.state_of(from), PeerState::Dead | PeerState::Closed);
        let is_open = !gone && self.inbox(from).rendezvous[rts.index as usize].is_open(rts.serial);
        if is_open { Ok(()) } else { Err(ReadError::Withdrawn) }
    }

    /// Ends a rendezvous: all of the message was read, or else the sender is to send it eagerly.
    pub(crate) fn answer(&self, from: Link, rts: &Descriptor, taken: bool) {
        self.inbox(from).rendezvous[rts.index as usize].answer(rts.serial, taken);
        self.wake(from);
    }

    /// Starts a cooperative copy, in which the sender writes the message's last bytes to `into`. False if the link's
    /// one cooperative copy is in use.
    ///
    /// # Safety
    /// `into` stays valid for writing until [`Self::finish_cooperative_copy`] returns anything but
    /// [`CopyState::Writing`], or [`Self::cancel_cooperative_copy`] returns true.
    pub(crate) unsafe fn request_cooperative_copy(
        &mut self,
        from: Link,
        rts: &Descriptor,
        into: *mut [u8],
    ) -> bool {
        let (offset, address) = (rts.size() - into.len(), into.cast::<u8>().expose_provenance());
        let requested = !self.link(from).rendezvous.cooperating
            && self.inbox(from).cooperative.request(rts.serial, offset, address, into.len());
        if requested {
            self.link_mut(from).1.rendezvous.cooperating = true;
            self.wake(from);
        }
        requested
    }

    /// Ends a cooperative copy, unless the sender is writing.
    pub(crate) fn finish_cooperative_copy(&mut self, from: Link, rts: &Descriptor) -> CopyState {
        let state = self.inbox(from).cooperative.finish(rts.serial);
        self.link_mut(from).1.rendezvous.cooperating = state == CopyState::Writing;
        state
    }

    /// Cancels a cooperative copy. True once the sender can no longer write; until then, call it again.
    pub(crate) fn cancel_cooperative_copy(&mut self, from: Link, rts: &Descriptor) -> bool {
        let writer = self.inbox(from).cooperative.cancel(rts.serial);
        let link = self.link_mut(from).1;
        link.rendezvous.cooperating = writer.is_some_and(|thread| cma::may_run(link.address.pid, thread));
        !link.rendezvous.cooperating
    }
}
