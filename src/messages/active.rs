//! Active messages, and the other events that run a handler.

use std::fmt;

use allhands_core::{self as core, MemoryKind, Notice, Transfer};

use crate::cuda::require_host;
use crate::transfer::{Boxed, Describe, bytes, operation};
use crate::{Buffer, Element, Error, Result, Team};

/// What the handler of an active message is given. The bytes have no particular alignment.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ActiveMessage<'a> {
    /// The sender's rank.
    pub source: usize,
    /// The header.
    pub header: &'a [u8],
    /// The payload.
    pub payload: &'a [u8],
}

/// A rank of the team has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// That rank.
    pub rank: usize,
    /// True if it has died or been cut off, and false if it has closed its context.
    pub failed: bool,
}

/// Keeps a handler installed, and its team alive.
///
/// A context's handlers run one at a time: in [`Team::progress`], or else on a thread of their own. They may
/// call the library, but must not wait for what only another handler would do. A panic revokes the team.
///
/// Dropping this removes the handler, and waits for a call of it that is under way on another thread. Messages
/// that it has not been called for wait for the next handler with its id.
#[must_use = "the handler is removed when this is dropped"]
pub struct Handler {
    _installed: core::Handler,
    team: Team,
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").field("team", &self.team).finish_non_exhaustive()
    }
}

/// Sends an active message: a header and a payload, of any size, for the handler with an id on another rank.
///
/// It ends when the buffers are no longer needed, which for a long message may be when its handler is about to
/// run. Inside a handler it copies what cannot go at once, up to `ALLHANDS_WINDOW`. Beyond that it waits, and
/// fails once nothing has been received for 2 s.
#[must_use = "an operation does nothing until a team runs it"]
pub struct SendActive<H, P> {
    buffers: (H, P),
    to: usize,
    id: u32,
    slot: Boxed<()>,
}

impl<H: Buffer, P: Buffer> SendActive<H, P> {
    /// The rank may be this one.
    #[inline]
    pub fn new(header: H, payload: P, to: usize, id: u32) -> Self {
        Self { buffers: (header, payload), to, id, slot: None }
    }
}

impl<H: Buffer, P: Buffer> Describe for SendActive<H, P> {
    type Slot = ();

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        self.buffers.1.locate().1
    }

    #[inline(always)]
    fn describe<T>(&mut self, _: &Team, _: *mut (), then: impl FnOnce(&Transfer) -> Result<T>) -> Result<T> {
        require_host(self.buffers.0.locate().1, "an active message's header").map_err(Error::invalid)?;
        let (header, payload) = (bytes(&self.buffers.0), bytes(&self.buffers.1));
        then(&Transfer::Active { to: self.to, id: self.id, header, payload })
    }
}

operation!(SendActive<H: Buffer, P: Buffer> holds (H, P));

/// Handlers.
impl Team {
    /// Installs the handler of the team's active messages with this id. Those that came earlier have waited.
    ///
    /// Messages from one rank are handled in the order of sending.
    ///
    /// ```
    /// # allhands::threads(2, |world| {
    /// let (greeted, greetings) = std::sync::mpsc::channel();
    /// let _handler = world.on_message(1, move |message| greeted.send(message.payload.to_vec()).unwrap())?;
    /// world.send_active(b"header", b"hello", 1 - world.rank(), 1)?;
    /// assert_eq!(greetings.recv().unwrap(), b"hello");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn on_message(
        &self,
        id: u32,
        mut handler: impl FnMut(ActiveMessage<'_>) + Send + 'static,
    ) -> Result<Handler> {
        self.handle(Some(id), move |notice| {
            if let Notice::Message { source, header, payload } = notice {
                handler(ActiveMessage { source, header, payload });
            }
        })
    }

    /// Installs a handler that is told once of each rank that closes or fails, or has done so already.
    ///
    /// It connects to every rank of the team, since only then would it notice.
    pub fn on_departure(&self, mut handler: impl FnMut(Departure) + Send + 'static) -> Result<Handler> {
        self.handle(None, move |notice| {
            if let Notice::Departure { rank, crashed } = notice {
                handler(Departure { rank, failed: crashed });
            }
        })
    }

    fn handle(&self, id: Option<u32>, body: impl FnMut(Notice) + Send + 'static) -> Result<Handler> {
        Ok(Handler { _installed: self.inner.handle(id, body)?, team: self.clone() })
    }

    /// Sends an active message. See [`SendActive`].
    #[inline]
    pub fn send_active<T: Element>(&self, header: &[u8], payload: &[T], to: usize, id: u32) -> Result<()> {
        self.run(SendActive::new(header, payload, to, id)).map(drop)
    }

    /// Serves other ranks' messages and remote access, runs the handlers that are due, and returns how many ran.
    ///
    /// All that happens without this call too, on the library's threads; calling it in a loop only makes it happen
    /// sooner. It fails once the team is revoked.
    #[inline]
    pub fn progress(&self) -> Result<usize> {
        self.inner.progress()
    }
}
