//! The large tier: one copy, by the kernel, between two processes' own buffers.

use std::{fs, io, ptr};

use bytemuck::{Pod, Zeroable};

use crate::offer::{Help, OFFERS, Outcome};
use crate::presence::Standing;
use crate::queue::Header;
use crate::racy::racy_copy;
use crate::transport::{Address, LinkId, OFFERED, Transport};

/// The smallest message that is read in place from a shared buffer, for which its sender has to wait.
const IN_PLACE_FROM: usize = 8 << 10;

/// A link's state in this tier.
pub(crate) struct Crossing {
    /// Whether we can reach the peer's memory.
    reachable: bool,
    /// A bit for each of our offers that is open.
    open: u8,
    serial: u64,
    /// Whether a receive has the link's one invitation.
    inviting: bool,
}

impl Crossing {
    pub fn new(reachable: bool) -> Self {
        Self { reachable, open: 0, serial: 0, inviting: false }
    }
}

/// The receiver's view of offered bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Offer {
    /// In the sender's address space, or in `segment`.
    address: u64,
    len: u64,
    serial: u64,
    /// The shared buffer that holds the bytes, or -1.
    segment: i32,
    slot: u16,
    helpful: u16,
}

impl Offer {
    /// How many bytes are offered.
    pub fn size(&self) -> usize {
        self.len as usize
    }

    /// Whether the bytes can be read in place, with [`Transport::view`].
    pub fn is_shared(&self) -> bool {
        self.segment >= 0
    }

    /// Whether the sender has time to write a part itself.
    pub fn is_helpful(&self) -> bool {
        self.helpful != 0
    }
}

/// The sender's view of offered bytes.
#[derive(Clone, Copy, Debug)]
pub struct Loan(Offer);

/// Why offered bytes could not be read.
#[derive(Debug)]
pub enum ReadError {
    /// The sender has withdrawn them, or is gone.
    Withdrawn,
    /// The kernel refused.
    Denied(io::Error),
}

/// Lets this user's other processes use cross-memory attach on this one under Yama, as Open MPI and UCX do.
///
/// The setting replaces the last one and cannot be read back. Naming only our launcher would therefore take away
/// a permission that an MPI or UCX in this process relies on.
pub(crate) fn allow_peers() {
    // This fails on a kernel without Yama, which needs no permission. `probe` finds out what is allowed.
    let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
}

/// Whether we may read the peer's memory, and its process id means the same to us.
pub(crate) fn probe(peer: &Address) -> bool {
    let mut id = 0u64;
    // SAFETY: `id` is eight writable bytes.
    unsafe { read(peer.pid, peer.probe, ptr::from_mut(&mut id).cast(), 8) }.is_ok() && id == peer.id
}

/// # Safety
/// `into` is valid for writing `len` bytes.
unsafe fn read(pid: i32, from: u64, into: *mut u8, len: usize) -> io::Result<()> {
    let local = libc::iovec { iov_base: into.cast(), iov_len: len };
    let remote = libc::iovec { iov_base: from as *mut _, iov_len: len };
    // SAFETY: the caller vouches for the local range, and the kernel checks the remote one.
    match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
        -1 => Err(io::Error::last_os_error()),
        copied if copied as usize == len => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

/// Whether the thread may be inside a system call: it exists, and is neither stopped nor dead.
fn may_run(pid: i32, thread: usize) -> bool {
    match fs::read_to_string(format!("/proc/{pid}/task/{thread}/stat")) {
        Ok(status) => !status.rsplit(") ").next().is_some_and(|rest| rest.starts_with(['T', 't', 'Z', 'X'])),
        Err(_) => rustix::process::Pid::from_raw(pid)
            .is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok()),
    }
}

impl Transport {
    /// Whether we can read the peer's memory.
    pub fn can_read(&self, link: LinkId) -> bool {
        self.link(link).crossing.reachable
    }

    /// Whether these bytes are better offered than sent, and can be, given room in the peer's queue.
    #[inline]
    pub fn can_offer(&mut self, to: LinkId, bytes: *const [u8], single_copy_from: usize) -> bool {
        let shared = bytes.len() >= IN_PLACE_FROM && self.buffers.locate(bytes).is_some();
        let (id, link) = self.link_mut(to);
        let copyable = bytes.len() >= single_copy_from && link.reads_us(id);
        (shared || copyable) && link.crossing.open != u8::MAX >> (8 - OFFERS)
    }

    /// Offers bytes for which [`can_offer`](Self::can_offer) holds. `None` if the peer has no room now.
    ///
    /// The bytes must stay as they are until the loan has ended or is withdrawn.
    pub fn offer(&mut self, to: LinkId, header: &Header, bytes: *const [u8], helpful: bool) -> Option<Loan> {
        let shared = self.buffers.locate(bytes);
        let (segment, address) = shared.unwrap_or((-1, bytes.cast::<u8>().expose_provenance()));
        let (id, link) = self.link_mut(to);
        let offer = Offer {
            address: address as u64,
            len: bytes.len() as u64,
            serial: link.crossing.serial + 1,
            segment,
            slot: link.crossing.open.trailing_ones() as u16,
            helpful: (helpful && link.crossing.reachable && shared.is_none()).into(),
        };
        let (outbox, writer) = link.room(id)?;
        outbox.offers[offer.slot as usize].open(offer.serial);
        // SAFETY: the seat is ours alone, and there is room.
        unsafe {
            writer.push(&outbox.queue, OFFERED, |cell| {
                cell.payload[0] = bytemuck::cast(offer);
                cell.header = *header;
            });
        }
        link.crossing.serial = offer.serial;
        link.crossing.open |= 1 << offer.slot;
        self.alert(to);
        Some(Loan(offer))
    }

    /// Writes a part if the receiver asks for that, and says how the loan stands. Any outcome but
    /// [`Outcome::Open`] ends it.
    pub fn tend(&mut self, to: LinkId, Loan(offer): Loan) -> Outcome {
        let link = self.link(to);
        let outbox = link.outbox().expect("a loan went through the outbox");
        let thread = || rustix::thread::gettid().as_raw_nonzero().get() as usize;
        let write = |offset: usize| {
            let len = offer.size().saturating_sub(offset);
            let local = libc::iovec { iov_base: (offer.address as usize + offset) as *mut _, iov_len: len };
            let remote = outbox.invitation.place.as_ptr().cast();
            // SAFETY: the kernel only reads our memory, and checks that it is mapped. It writes where the
            // peer, which is alive and so still has this process id, asks it to.
            self.standing(to) != Standing::Dead
                && unsafe { libc::process_vm_writev(link.address.pid, &local, 1, remote, 1, 0) }
                    == len as isize
        };
        if offer.is_helpful() && outbox.invitation.accept(offer.serial, thread, write) {
            self.alert(to);
        }
        let outcome = outbox.offers[offer.slot as usize].outcome();
        if outcome != Outcome::Open {
            self.link_mut(to).1.crossing.open &= !(1 << offer.slot);
        }
        outcome
    }

    /// Ends a loan early. The receiver will not use what it reads from now on.
    pub fn withdraw(&mut self, to: LinkId, Loan(offer): Loan) {
        let link = self.link_mut(to).1;
        link.outbox().expect("a loan went through the outbox").offers[offer.slot as usize].withdraw();
        link.crossing.open &= !(1 << offer.slot);
    }

    /// Copies offered bytes from `offset` on, and then checks that the offer still stands. After an error,
    /// `into` holds nothing of use.
    ///
    /// # Safety
    /// `into` is valid for writing.
    pub unsafe fn read(
        &self,
        from: LinkId,
        offer: &Offer,
        offset: usize,
        into: *mut [u8],
    ) -> Result<(), ReadError> {
        assert!(offset + into.len() <= offer.size());
        let read = if offer.is_shared() {
            self.confirm(from, offer)?;
            let mut buffers = self.peer_buffers.borrow_mut();
            // SAFETY: the offered bytes lie in a segment that stays attached during this call, and `into` is
            // writable. The sender writes to them only after it has withdrawn the offer.
            let copy = |bytes: *const u8| unsafe { racy_copy(bytes.add(offset), into.cast(), into.len()) };
            buffers.view(from, offer.segment, offer.address as usize, offer.size()).map(copy)
        } else {
            // SAFETY: `into` is writable.
            unsafe {
                read(self.link(from).address.pid, offer.address + offset as u64, into.cast(), into.len())
            }
        };
        self.confirm(from, offer)?;
        // A process that is being killed loses its memory before its beacon goes out.
        read.map_err(|error| match error.raw_os_error() {
            Some(libc::ESRCH) => ReadError::Withdrawn,
            _ => ReadError::Denied(error),
        })
    }

    /// Where the bytes of a shared offer lie, until the next call that takes `&mut self`. They count only
    /// once [`confirm`](Self::confirm) has passed after they were read.
    pub fn view(&mut self, from: LinkId, offer: &Offer) -> Result<*const u8, ReadError> {
        self.confirm(from, offer)?;
        let view =
            self.peer_buffers.get_mut().view(from, offer.segment, offer.address as usize, offer.size());
        view.or_else(|error| self.confirm(from, offer).and(Err(ReadError::Denied(error))))
    }

    /// Checks that the offer still stands.
    pub fn confirm(&self, from: LinkId, offer: &Offer) -> Result<(), ReadError> {
        let gone = matches!(self.standing(from), Standing::Dead | Standing::Left);
        let stands = !gone && self.inbox(from).offers[offer.slot as usize].stands(offer.serial);
        if stands { Ok(()) } else { Err(ReadError::Withdrawn) }
    }

    /// Ends an offer: all of it was read, or else the sender is to send it through the queue.
    pub fn answer(&self, from: LinkId, offer: &Offer, taken: bool) {
        self.inbox(from).offers[offer.slot as usize].answer(offer.serial, taken);
        self.alert(from);
    }

    /// Invites the sender to write the last bytes of its offer to `into`. False if it cannot be asked now.
    ///
    /// # Safety
    /// `into` stays valid for writing until [`settle`](Self::settle) returns anything but [`Help::Writing`],
    /// or [`cancel`](Self::cancel) returns true.
    pub unsafe fn invite(&mut self, from: LinkId, offer: &Offer, into: *mut [u8]) -> bool {
        let (offset, address) = (offer.size() - into.len(), into.cast::<u8>().expose_provenance());
        let invited = !self.link(from).crossing.inviting
            && self.inbox(from).invitation.extend(offer.serial, offset, address, into.len());
        if invited {
            self.link_mut(from).1.crossing.inviting = true;
            self.alert(from);
        }
        invited
    }

    /// Ends an invitation, unless the sender is writing.
    pub fn settle(&mut self, from: LinkId, offer: &Offer) -> Help {
        let help = self.inbox(from).invitation.settle(offer.serial);
        self.link_mut(from).1.crossing.inviting = help == Help::Writing;
        help
    }

    /// Cancels an invitation. True once the sender can no longer write; until then, call it again.
    pub fn cancel(&mut self, from: LinkId, offer: &Offer) -> bool {
        let writer = self.inbox(from).invitation.cancel(offer.serial);
        let link = self.link_mut(from).1;
        link.crossing.inviting = writer.is_some_and(|thread| may_run(link.address.pid, thread));
        !link.crossing.inviting
    }
}
