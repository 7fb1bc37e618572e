//! An untyped point-to-point operation, and the ways to run one on a team.

use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Duration;

use allhands_algorithms::{Collective, Extents};

use crate::onesided::{Region, Remote, Update};
use crate::{Request, Result, Team};

/// Where a message came from, and its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The sender's rank.
    pub source: usize,
    /// The tag.
    pub tag: u64,
    /// The length in bytes.
    pub bytes: usize,
}

/// Memory that is sized once a message's length is known.
pub trait Grow {
    /// Returns room for this many bytes of whole elements, if there is that much memory. It must not call the library.
    fn grow(&mut self, bytes: usize) -> Option<*mut u8>;
}

impl<T: bytemuck::Zeroable + Copy> Grow for Vec<T> {
    fn grow(&mut self, bytes: usize) -> Option<*mut u8> {
        match bytes.checked_div(size_of::<T>()) {
            None => return (bytes == 0).then(|| self.as_mut_ptr().cast()),
            Some(len) if len <= self.capacity() => self.resize(len, T::zeroed()),
            Some(len) => *self = bytemuck::allocation::try_zeroed_vec(len).ok()?,
        }
        Some(self.as_mut_ptr().cast())
    }
}

/// Where a received message goes.
#[derive(Clone, Copy, Debug)]
pub enum Landing {
    /// Nowhere: this is a probe, and the message stays.
    Probe,
    /// To the start of this buffer.
    Buffer(*mut [u8]),
    /// To memory that is made to fit.
    Growing(*mut dyn Grow),
}

/// A tagged message to send.
#[derive(Clone, Copy, Debug)]
pub struct Outgoing {
    /// The receiver's rank.
    pub to: usize,
    /// The tag.
    pub tag: u64,
    /// The bytes.
    pub data: *const [u8],
}

/// A tagged message to wait for.
#[derive(Clone, Copy, Debug)]
pub struct Incoming {
    /// The sender's rank, unless any will do.
    pub from: Option<usize>,
    /// The tag, unless any will do.
    pub tag: Option<u64>,
    /// Where it goes.
    pub into: Landing,
    /// Its length must be a multiple of this.
    pub element: usize,
    /// Filled in on success. It may be null, unless this is a probe.
    pub status: *mut Status,
}

/// An operation between two ranks, or one made of such. Offsets and lengths are in bytes.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Transfer<'a> {
    /// Ends when the bytes are no longer needed.
    Send(Outgoing),
    /// Ends when a message has been received or probed.
    Receive(Incoming),
    /// Both at once.
    SendReceive(Outgoing, Incoming),
    /// A message for the handler `id` of rank `to`. Ends like a send.
    Active { to: usize, id: u32, header: *const [u8], payload: *const [u8] },
    /// Ends when the bytes are at the target or, if `implicit`, when they are no longer needed.
    Put { remote: &'a Remote, offset: usize, data: *const [u8], implicit: bool },
    /// Ends when the bytes are here.
    Get { remote: &'a Remote, offset: usize, into: *mut [u8] },
    /// Copies to `at` in a region of this rank's. Ends when it has been asked for; a flush completes it.
    Fetch { remote: &'a Remote, offset: usize, len: usize, into: &'a Region, at: usize },
    /// Updates one element, and writes what it was to `previous`, extended with zeroes.
    Atomic { remote: &'a Remote, offset: usize, update: Update, previous: *mut u64 },
    /// Completes all remote access so far, to one rank or all.
    Flush(Option<usize>),
    /// An alltoall or alltoallv into a window, which has a region for each rank.
    Exchange { collective: Collective, window: &'a [Remote], input: *const u8, extents: Extents<'a> },
}

/// What errors and logs say of a transfer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    name: &'static str,
    rank: Option<(&'static str, usize)>,
    number: Option<(&'static str, u64)>,
}

impl Summary {
    pub fn named(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank.map(|(role, rank)| format!("{role} rank {rank}"));
        let number = self.number.map(|(meaning, number)| format!("{meaning} {number}"));
        write!(f, "{}({})", self.name, rank.into_iter().chain(number).collect::<Vec<_>>().join(", "))
    }
}

impl Transfer<'_> {
    #[inline(always)]
    pub(crate) fn summary(&self) -> Summary {
        let access = |role, remote: &Remote, offset: usize| {
            (Some((role, remote.rank())), Some(("byte", offset as u64)))
        };
        let sent = |it: Outgoing| (Some(("to", it.to)), Some(("tag", it.tag)));
        let (name, (rank, number)) = match *self {
            Self::Send(outgoing) => ("send", sent(outgoing)),
            Self::SendReceive(outgoing, _) => ("sendrecv", sent(outgoing)),
            Self::Receive(Incoming { from, tag, into, .. }) => (
                if matches!(into, Landing::Probe) { "probe" } else { "recv" },
                (from.map(|rank| ("from", rank)), tag.map(|tag| ("tag", tag))),
            ),
            Self::Active { to, id, .. } => ("send_active", (Some(("to", to)), Some(("id", id.into())))),
            Self::Put { remote, offset, .. } => ("put", access("to", remote, offset)),
            Self::Get { remote, offset, .. } | Self::Fetch { remote, offset, .. } => {
                ("get", access("from", remote, offset))
            }
            Self::Atomic { remote, offset, .. } => ("atomic", access("at", remote, offset)),
            Self::Flush(rank) => ("flush", (rank.map(|rank| ("to", rank)), None)),
            Self::Exchange { collective, .. } => (collective.name(), (None, None)),
        };
        Summary { name, rank, number }
    }
}

impl Team {
    /// Runs a transfer to its end.
    ///
    /// # Safety
    /// As for [`start_transfer`](Self::start_transfer).
    #[inline(always)]
    pub unsafe fn transfer(&self, transfer: &Transfer, timeout: Option<Duration>) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        if unsafe { self.access_directly(transfer) } {
            return Ok(());
        }
        self.shared.guarded(self.shared.enter()?, #[inline(always)] |mut engine| {
            // SAFETY: as above.
            if matches!(transfer, Transfer::Receive(incoming) if unsafe { engine.receive_at_once(self.slot, incoming) })
            {
                return Ok(());
            }
            while engine.must_wait_for_room(self.slot, transfer)? {
                let moved = engine.sweep();
                drop(engine);
                if !moved {
                    std::thread::sleep(Duration::from_micros(100));
                }
                engine = self.shared.reenter()?;
            }
            // SAFETY: as above.
            match unsafe { engine.start_transfer(self.slot, transfer, timeout, true) }? {
                None => Ok(()),
                Some(ticket) => self.shared.wait(engine, ticket),
            }
        })
    }

    /// Starts a transfer, which advances even while the caller is away.
    ///
    /// # Safety
    /// Until it has ended, all that its raw pointers name stays valid for any thread, nothing else writes to
    /// it, and nothing else reads what the transfer writes. A receive's memory stays so until its request
    /// has given its result, or has been detached or dropped.
    #[inline]
    pub unsafe fn start_transfer(&self, transfer: &Transfer, timeout: Option<Duration>) -> Result<Request> {
        // SAFETY: the caller vouches for the buffers.
        if unsafe { self.access_directly(transfer) } {
            return Ok(Request::new(&self.shared, None));
        }
        let ticket = self.shared.guarded(self.shared.enter()?, |mut engine| {
            // SAFETY: as above.
            unsafe { engine.start_transfer(self.slot, transfer, timeout, false) }
        })?;
        if ticket.is_some() {
            self.shared.leave_running();
        }
        Ok(Request::new(&self.shared, ticket))
    }

    /// Does remote access with loads and stores, if it can. All else, errors too, is left to the engine.
    #[inline(always)]
    unsafe fn access_directly(&self, transfer: &Transfer) -> bool {
        // SAFETY: the caller vouches for the buffers.
        !self.shared.is_inherited() && unsafe { crate::onesided::access_directly(self.id, transfer) }
    }

    /// Finds what would make a start fail, without counting as a call.
    pub fn check_transfer(&self, transfer: &Transfer) -> Result<()> {
        self.shared.enter()?.check_transfer(self.slot, transfer)
    }

    /// The oldest message that a receive would take now, if there is one.
    pub fn try_probe(&self, from: Option<usize>, tag: Option<u64>) -> Result<Option<Status>> {
        self.shared.enter()?.try_probe(self.slot, from, tag)
    }

    /// Orders this rank's earlier puts before its later remote access to the same rank.
    pub fn fence(&self) -> Result<()> {
        fence(SeqCst);
        // Letters keep their order. Only a load or store could overtake one.
        let overtakable = self.shared.enter()?.overtakable(self.slot)?;
        // SAFETY: a flush has no buffers.
        overtakable
            .into_iter()
            .try_for_each(|rank| unsafe { self.transfer(&Transfer::Flush(Some(rank)), None) })
    }
}
