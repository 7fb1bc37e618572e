//! The rendezvous protocol: one copy of a large message, by cross-memory attach or from a shared buffer.

use allhands_transport::{Header, ReadError, Rts};
use bytemuck::{Pod, Zeroable};

use crate::cma;
use crate::handshake::{Help, OPEN_SENDS, Outcome};
use crate::link::LinkId;
use crate::liveness::Standing;
use crate::racy::racy_copy;
use crate::transport::{RTS, Transport};

/// The smallest message that is read in place from a shared buffer, for which its sender has to wait.
const IN_PLACE_FROM: usize = 8 << 10;

/// A link's private state in this protocol.
pub(crate) struct Rendezvous {
    /// Whether cross-memory attach works on the peer.
    reachable: bool,
    /// A bit for each of our rendezvous sends that is open.
    open: u8,
    serial: u64,
    /// Whether a receive is using the link's one cooperative copy.
    cooperating: bool,
}

impl Rendezvous {
    pub fn new(reachable: bool) -> Self {
        Self { reachable, open: 0, serial: 0, cooperating: false }
    }
}

/// An RTS (request to send): where a message lies in its sender.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Offer {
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

impl Offer {
    /// The message's length.
    pub fn size(&self) -> usize {
        self.len as usize
    }

    /// Whether the bytes lie in a shared buffer, so that reading them takes no system call.
    pub fn is_shared(&self) -> bool {
        self.segment >= 0
    }

    /// Whether the sender is idle, and will take part in a cooperative copy.
    pub fn is_helpful(&self) -> bool {
        self.cooperative != 0
    }
}

impl From<Offer> for Rts {
    #[inline(always)]
    fn from(offer: Offer) -> Self {
        Self { len: offer.size(), descriptor: bytemuck::cast(offer) }
    }
}

impl From<Rts> for Offer {
    fn from(rts: Rts) -> Self {
        Self { len: rts.len as u64, ..bytemuck::cast(rts.descriptor) }
    }
}

/// The sender's handle on an open rendezvous.
#[derive(Clone, Copy, Debug)]
pub struct Loan(Offer);

impl Transport {
    /// Whether we can read the peer's memory by cross-memory attach.
    pub fn can_read(&self, link: LinkId) -> bool {
        self.link(link).rendezvous.reachable
    }

    /// Whether these bytes should go by rendezvous, and can, given room in the peer's queue.
    #[inline]
    pub fn can_offer(&mut self, to: LinkId, bytes: *const [u8], single_copy_from: usize) -> bool {
        let shared = bytes.len() >= IN_PLACE_FROM && self.buffers.locate(bytes).is_some();
        let (id, link) = self.link_mut(to);
        let copyable = bytes.len() >= single_copy_from && link.reads_us(id);
        (shared || copyable) && link.rendezvous.open != u8::MAX >> (8 - OPEN_SENDS)
    }

    /// Sends an RTS for bytes that [`can_offer`](Self::can_offer) has accepted. `None` if the peer has no room now.
    ///
    /// The bytes must stay as they are until the rendezvous has ended or is withdrawn.
    pub fn offer(
        &mut self,
        to: LinkId,
        header: &Header,
        bytes: *const [u8],
        cooperative: bool,
    ) -> Option<Loan> {
        let shared = self.buffers.locate(bytes);
        let (segment, address) = shared.unwrap_or((-1, bytes.cast::<u8>().expose_provenance()));
        let (id, link) = self.link_mut(to);
        let rts = Offer {
            address: address as u64,
            len: bytes.len() as u64,
            serial: link.rendezvous.serial + 1,
            segment,
            index: link.rendezvous.open.trailing_ones() as u16,
            cooperative: (cooperative && link.rendezvous.reachable && shared.is_none()).into(),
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
        Some(Loan(rts))
    }

    /// Progresses a rendezvous send: writes our part of a cooperative copy if the receiver has asked for it, and
    /// returns the state. Any but [`Outcome::Open`] ends the send.
    pub fn tend(&mut self, to: LinkId, Loan(rts): Loan) -> Outcome {
        let link = self.link(to);
        let Some(outbox) = link.outbox() else { return Outcome::Open };
        let thread = || rustix::thread::gettid().as_raw_nonzero().get() as usize;
        let write = |offset: usize| {
            let len = rts.size().saturating_sub(offset);
            let local = libc::iovec { iov_base: (rts.address as usize + offset) as *mut _, iov_len: len };
            let remote = outbox.cooperative.target.as_ptr().cast();
            // SAFETY: the kernel only reads our memory, and checks that it is mapped. It writes where the
            // peer, which is alive and so still has this process id, asks it to.
            self.standing(to) != Standing::Dead
                && unsafe { libc::process_vm_writev(link.address.pid, &local, 1, remote, 1, 0) }
                    == len as isize
        };
        if rts.is_helpful() && outbox.cooperative.accept(rts.serial, thread, write) {
            self.wake(to);
        }
        let outcome = outbox.rendezvous[rts.index as usize].outcome();
        if outcome != Outcome::Open {
            self.link_mut(to).1.rendezvous.open &= !(1 << rts.index);
        }
        outcome
    }

    /// Cancels a rendezvous send. The receiver will not use what it reads from now on.
    pub fn withdraw(&mut self, to: LinkId, Loan(rts): Loan) {
        let link = self.link_mut(to).1;
        link.outbox().inspect(|outbox| outbox.rendezvous[rts.index as usize].withdraw());
        link.rendezvous.open &= !(1 << rts.index);
    }

    /// Copies the message's bytes from `offset` on, and then checks that the rendezvous is still open. After an
    /// error, `into` holds nothing of use.
    ///
    /// # Safety
    /// `into` is valid for writing.
    pub unsafe fn read(
        &self,
        from: LinkId,
        rts: &Offer,
        offset: usize,
        into: *mut [u8],
    ) -> Result<(), ReadError> {
        assert!(offset + into.len() <= rts.size());
        let read = if rts.is_shared() {
            self.confirm(from, rts)?;
            let mut buffers = self.peer_buffers.borrow_mut();
            // SAFETY: the bytes lie in a segment that stays attached during this call, and `into` is
            // writable. The sender writes to them only after it has withdrawn them.
            let copy = |bytes: *const u8| unsafe { racy_copy(bytes.add(offset), into.cast(), into.len()) };
            buffers.view(from, rts.segment, rts.address as usize, rts.size()).map(copy)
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

    /// The address of a message in a shared buffer, until the next call that takes `&mut self`. What is read there
    /// counts only if [`confirm`](Self::confirm) passes afterwards.
    pub fn view(&mut self, from: LinkId, rts: &Offer) -> Result<*const u8, ReadError> {
        self.confirm(from, rts)?;
        let view = self.peer_buffers.get_mut().view(from, rts.segment, rts.address as usize, rts.size());
        view.or_else(|error| self.confirm(from, rts).and(Err(ReadError::Denied(error))))
    }

    /// Checks that the rendezvous is still open.
    pub fn confirm(&self, from: LinkId, rts: &Offer) -> Result<(), ReadError> {
        let gone = matches!(self.standing(from), Standing::Dead | Standing::Left);
        let is_open = !gone && self.inbox(from).rendezvous[rts.index as usize].is_open(rts.serial);
        if is_open { Ok(()) } else { Err(ReadError::Withdrawn) }
    }

    /// Ends a rendezvous: all of the message was read, or else the sender is to send it eagerly.
    pub fn answer(&self, from: LinkId, rts: &Offer, taken: bool) {
        self.inbox(from).rendezvous[rts.index as usize].answer(rts.serial, taken);
        self.wake(from);
    }

    /// Starts a cooperative copy, in which the sender writes the message's last bytes to `into`. False if the link's
    /// one cooperative copy is in use.
    ///
    /// # Safety
    /// `into` stays valid for writing until [`settle`](Self::settle) returns anything but [`Help::Writing`],
    /// or [`cancel`](Self::cancel) returns true.
    pub unsafe fn invite(&mut self, from: LinkId, rts: &Offer, into: *mut [u8]) -> bool {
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
    pub fn settle(&mut self, from: LinkId, rts: &Offer) -> Help {
        let help = self.inbox(from).cooperative.finish(rts.serial);
        self.link_mut(from).1.rendezvous.cooperating = help == Help::Writing;
        help
    }

    /// Cancels a cooperative copy. True once the sender can no longer write; until then, call it again.
    pub fn cancel(&mut self, from: LinkId, rts: &Offer) -> bool {
        let writer = self.inbox(from).cooperative.cancel(rts.serial);
        let link = self.link_mut(from).1;
        link.rendezvous.cooperating = writer.is_some_and(|thread| cma::may_run(link.address.pid, thread));
        !link.rendezvous.cooperating
    }
}
