//! Point-to-point and one-sided operations as front ends give them, and where they enter the engine.

use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::Duration;

use allhands_algorithms::{Collective, Extents};

use super::lock::Locked;
use crate::buffer::{Grow, RawBuf, RawBufMut, RawCell, RawGrow};
use crate::requests::RequestId;
use crate::rma::{Access, AccessKind, AllreduceArgs, Remote};
use crate::staging::{MemoryKind, Staging};
use crate::transfer::{Destination, RecvArgs, SendArgs, Status, Summary, TransferArgs};
use crate::{Error, Reduction, Region, Request, Result, Team, Update};

/// How long a send that waits for room in its window sleeps between polls.
const ROOM_POLL: Duration = Duration::from_micros(100);

/// Where a received message goes.
#[derive(Clone, Copy, Debug)]
pub enum RecvBuffer {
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
    pub into: RecvBuffer,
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
    /// Ends when the bytes are no longer needed and a receive has matched the message.
    SynchronousSend(Outgoing),
    /// Ends when a message has been received or probed.
    Receive(Incoming),
    /// Both at once.
    SendReceive(Outgoing, Incoming),
    /// Neither, for a rank that has no neighbours. It fails only if the team has.
    Nothing,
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
    /// An allreduce of the first bytes of one window into another, or into the same.
    Allreduce { input: &'a [Remote], output: &'a [Remote], bytes: usize, reduction: Reduction },
}

impl Incoming {
    /// # Safety
    /// As for [`Transfer::arguments`].
    #[inline(always)]
    unsafe fn arguments(self) -> RecvArgs {
        // SAFETY: the caller has promised that the buffer and the status are valid.
        unsafe {
            let into = match self.into {
                RecvBuffer::Probe => Destination::Nowhere,
                RecvBuffer::Buffer(buffer) => Destination::Buffer(RawBufMut::new(buffer)),
                RecvBuffer::Growing(memory) => Destination::Growing(RawGrow::new(memory)),
            };
            RecvArgs {
                from: self.from,
                tag: self.tag,
                into,
                element: self.element,
                status: RawCell::new(self.status),
            }
        }
    }
}

impl<'a> Transfer<'a> {
    /// # Safety
    /// If the transfer is started, the promises of [`Team::start_transfer`] hold.
    #[inline(always)]
    unsafe fn arguments(&self) -> TransferArgs<'a> {
        let access = |remote, offset, kind| TransferArgs::Access(Access { remote, offset, kind });
        // SAFETY: the caller has promised that all that the pointers name is valid. An alltoall's input holds all its
        // extents.
        unsafe {
            let send = |Outgoing { to, tag, data }| SendArgs {
                to,
                tag,
                header: None,
                data: RawBuf::new(data),
                synchronous: false,
            };
            match *self {
                Self::Send(outgoing) => TransferArgs::Send(send(outgoing)),
                Self::SynchronousSend(outgoing) => {
                    TransferArgs::Send(SendArgs { synchronous: true, ..send(outgoing) })
                }
                Self::Nothing => TransferArgs::Nothing,
                Self::Receive(incoming) => TransferArgs::Receive(incoming.arguments()),
                Self::SendReceive(outgoing, incoming) => {
                    TransferArgs::SendReceive(send(outgoing), incoming.arguments())
                }
                Self::Active { to, id, header, payload } => TransferArgs::Send(SendArgs {
                    to,
                    tag: id.into(),
                    header: Some(RawBuf::new(header)),
                    data: RawBuf::new(payload),
                    synchronous: false,
                }),
                Self::Put { remote, offset, data, implicit } => {
                    access(remote, offset, AccessKind::Put { data: RawBuf::new(data), implicit })
                }
                Self::Get { remote, offset, into } => {
                    access(remote, offset, AccessKind::Get(RawBufMut::new(into)))
                }
                Self::Fetch { remote, offset, len, into, at } => {
                    access(remote, offset, AccessKind::Fetch { len, into: &into.exposed, at })
                }
                Self::Atomic { remote, offset, update, previous } => {
                    let previous =
                        RawBufMut::new(ptr::slice_from_raw_parts_mut(previous.cast(), size_of::<u64>()));
                    access(remote, offset, AccessKind::Atomic(update, previous))
                }
                Self::Flush(rank) => TransferArgs::Flush(rank),
                Self::Exchange { collective, window, input, extents } => {
                    let input = RawBuf::new(ptr::slice_from_raw_parts(
                        input,
                        crate::operation::end_of(extents.input),
                    ));
                    TransferArgs::Alltoall { collective, window, input, extents }
                }
                Self::Allreduce { input, output, bytes, reduction } => {
                    TransferArgs::Allreduce(AllreduceArgs {
                        input,
                        output,
                        bytes,
                        reduction,
                        user: reduction.user(),
                    })
                }
            }
        }
    }
}

impl Team {
    /// Runs a transfer to its end.
    ///
    /// # Safety
    /// As for [`start_transfer`](Self::start_transfer).
    #[inline(always)]
    pub unsafe fn transfer(&self, transfer: &Transfer, timeout: Option<Duration>) -> Result<()> {
        // SAFETY: the caller keeps the buffers valid, and others away from them, until this returns.
        self.run_transfer(&unsafe { transfer.arguments() }, timeout)
    }

    /// The first half of [`transfer`](Self::transfer), for a caller that waits at once but in its own way.
    ///
    /// # Safety
    /// As for [`start_transfer`](Self::start_transfer).
    #[inline]
    pub unsafe fn start_transfer_to_wait(
        &self,
        transfer: &Transfer,
        timeout: Option<Duration>,
    ) -> Result<Request> {
        // SAFETY: the caller keeps the buffers valid, and others away from them, until the request has ended.
        let transfer = unsafe { transfer.arguments() };
        let id = self.start_blocking_then(&transfer, timeout, |_, id| Ok(Some(id)))?;
        Ok(Request::new(&self.shared, id))
    }

    #[inline(always)]
    fn run_transfer(&self, transfer: &TransferArgs, timeout: Option<Duration>) -> Result<()> {
        self.start_blocking_then(transfer, timeout, |engine, id| self.shared.wait(engine, id))
    }

    /// Starts a transfer as a blocking call does. Unless it has ended already, passes the engine and its request on.
    #[inline(always)]
    fn start_blocking_then<'a, T: Default>(
        &'a self,
        transfer: &TransferArgs,
        timeout: Option<Duration>,
        then: impl FnOnce(Locked<'a>, RequestId) -> Result<T>,
    ) -> Result<T> {
        if self.access_directly(transfer) {
            return Ok(T::default());
        }
        self.shared.guarded(
            self.shared.enter()?,
            #[inline(always)]
            |mut engine| {
                while engine.must_wait_for_room(self.slot, transfer)? {
                    let moved = engine.sweep();
                    drop(engine);
                    if !moved {
                        std::thread::sleep(ROOM_POLL);
                    }
                    engine = self.shared.reenter()?;
                }
                engine
                    .start_transfer(self.slot, transfer, timeout, true)?
                    .map_or(Ok(T::default()), |id| then(engine, id))
            },
        )
    }

    /// Starts a transfer, which advances even while the caller is away.
    ///
    /// # Safety
    /// Until it has ended, all that its raw pointers name stays valid for any thread, nothing else writes to
    /// it, and nothing else reads what the transfer writes. A receive's memory stays so until its request
    /// has given its result, or has been detached or dropped. The region that a fetch fills lives until the end too.
    #[inline]
    pub unsafe fn start_transfer(&self, transfer: &Transfer, timeout: Option<Duration>) -> Result<Request> {
        // SAFETY: the caller keeps the buffers valid, and others away from them, until the request has ended.
        let transfer = unsafe { transfer.arguments() };
        if self.access_directly(&transfer) {
            return Ok(Request::new(&self.shared, None));
        }
        let id = self.shared.guarded(self.shared.enter()?, |mut engine| {
            engine.start_transfer(self.slot, &transfer, timeout, false)
        })?;
        if id.is_some() {
            self.shared.leave_running();
        }
        Ok(Request::new(&self.shared, id))
    }

    /// As [`start_transfer`](Self::start_transfer), for buffers of this kind. The input is what a message sends,
    /// without an active message's header, and the output is what it receives. Remote access takes only host memory.
    ///
    /// # Safety
    /// As for `start_transfer`.
    pub unsafe fn start_transfer_in(
        &self,
        memory: MemoryKind,
        transfer: &Transfer,
        timeout: Option<Duration>,
    ) -> Result<Request> {
        // SAFETY: the caller keeps the buffers valid, and others away from them, until the request has ended.
        let arguments = unsafe { transfer.arguments() };
        let subject = || format!("{} on rank {} of {}", arguments.summary(), self.rank(), self.size());
        let staging = match arguments.addresses() {
            Some(addresses) => Staging::new(memory, addresses)
                .map_err(|cause| Error::transport(format!("{} failed: {cause}", subject())))?,
            None if memory == MemoryKind::Host => None,
            None => {
                return Err(Error::invalid(format!("{} was refused: it takes only host memory", subject())));
            }
        };
        // SAFETY: as above, and the buffers are host memory.
        let Some(staging) = staging else { return unsafe { self.start_transfer(transfer, timeout) } };
        let id = self.shared.guarded(self.shared.enter()?, |mut engine| {
            engine.start_staged(self.slot, &arguments, timeout, Box::new(staging))
        })?;
        self.shared.leave_running();
        Ok(Request::new(&self.shared, Some(id)))
    }

    /// Starts a tagged message of no bytes.
    pub(super) fn start_empty_send(&self, to: usize, tag: u64) -> Result<Request> {
        // SAFETY: the only pointer names no bytes.
        unsafe { self.start_transfer(&Transfer::Send(Outgoing { to, tag, data: &[] as &[u8] }), None) }
    }

    /// Starts a get of no bytes.
    pub(super) fn start_empty_get(&self, remote: &Remote) -> Result<Request> {
        // SAFETY: the only pointer names no bytes.
        unsafe { self.start_transfer(&Transfer::Get { remote, offset: 0, into: &mut [] }, None) }
    }

    /// Does remote access with loads and stores, if it can. All else, errors too, is left to the engine.
    #[inline(always)]
    fn access_directly(&self, transfer: &TransferArgs) -> bool {
        matches!(transfer, TransferArgs::Access(access) if !self.shared.is_inherited() && access.do_directly(self.id).is_some())
    }

    /// Finds what would make a start fail, without counting as a call.
    ///
    /// # Safety
    /// The reduction of an allreduce is valid. No buffer is accessed.
    pub unsafe fn check_transfer(&self, transfer: &Transfer) -> Result<()> {
        // SAFETY: the reduction is valid, and the transfer is not started.
        self.shared.enter()?.subsystems().check_transfer(self.slot, &unsafe { transfer.arguments() })
    }

    /// The oldest message that a receive would take now, if there is one.
    pub fn try_probe(&self, from: Option<usize>, tag: Option<u64>) -> Result<Option<Status>> {
        let mut status = Status::default();
        // SAFETY: the probe ends or is withdrawn before the status is read.
        let probe = unsafe {
            Incoming { from, tag, into: RecvBuffer::Probe, element: 1, status: &raw mut status }.arguments()
        };
        let found =
            self.shared.guarded(self.shared.enter()?, |mut engine| engine.try_probe(self.slot, probe))?;
        Ok(found.then_some(status))
    }

    /// The error that a new operation would get at once: the team is revoked, or its context is closed.
    pub fn check_health(&self) -> Result<()> {
        self.shared.enter()?.update(|sub, _| sub.base.admit(self.slot, || Summary::named("check")))
    }

    /// Orders this rank's earlier puts before its later remote access to the same rank.
    pub fn fence(&self) -> Result<()> {
        fence(SeqCst);
        // Packets keep their order. Only loads, stores and the adapter's accesses do not.
        let overtakable = self.shared.enter()?.update(|sub, _| {
            sub.base
                .admit(self.slot, || Summary::named("fence"))
                .map(|()| sub.rma.overtakable(&sub.base, self.slot))
        })?;
        overtakable.into_iter().try_for_each(|rank| self.run_transfer(&TransferArgs::Flush(Some(rank)), None))
    }
}
