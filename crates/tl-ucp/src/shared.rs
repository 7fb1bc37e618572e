//! The state that a transport shares with its workers, its endpoints and UCX's callbacks.

use std::cell::{Cell, RefCell};

use hashbrown::HashSet;

use crate::receive_handler::ReceiveHandler;
use crate::rendezvous::PendingRts;
use crate::send_queue::Backlog;

#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) handler: ReceiveHandler,
    /// The keys of the peers whose endpoints have failed since the last progress.
    pub(crate) failed_keys: RefCell<Vec<u32>>,
    pub(crate) backlog: Backlog,
    pub(crate) pending_rts: PendingRts,
    pub(crate) connections: Connections,
    pub(crate) closes: CloseCounts,
}

/// Notices new connections, whose sockets need their options set.
///
/// UCX does not report a connection that it accepts, so one is inferred from the first message on it. A
/// connection is known by the sender's id and a number: the lane of a message, or the reply endpoint of an RTS.
#[derive(Default)]
pub(crate) struct Connections {
    any_new: Cell<bool>,
    latest: Cell<Option<(u64, usize)>>,
    incoming: RefCell<HashSet<(u64, usize)>>,
}

impl Connections {
    pub(crate) fn note_outgoing(&self) {
        self.any_new.set(true);
    }

    #[inline]
    pub(crate) fn note_incoming(&self, source: u64, number: usize) {
        let connection = (source, number);
        if self.latest.replace(Some(connection)) != Some(connection)
            && self.incoming.borrow_mut().insert(connection)
        {
            self.any_new.set(true);
        }
    }

    /// Whether there has been a new connection since the previous call.
    pub(crate) fn take_new(&self) -> bool {
        self.any_new.take()
    }

    /// Forgets all incoming connections once there are more than `peers` peers can have, so that those of removed
    /// peers do not accumulate. The ones in use are then taken for new once more, which is harmless.
    pub(crate) fn prune(&self, peers: usize) {
        const PER_PEER: usize = 16;
        let mut incoming = self.incoming.borrow_mut();
        if incoming.len() > PER_PEER * (peers + 4) {
            *incoming = HashSet::new();
        }
    }
}

/// Counts the closes of data and service endpoints where they happen, so that tests can see that they are batched.
#[derive(Default)]
pub(crate) struct CloseCounts {
    /// Set when the caller has asked for a forced close.
    pub(crate) forcing: Cell<bool>,
    /// Whether a worker has been progressed since the first close started.
    waited: Cell<bool>,
    pub(crate) started: Cell<usize>,
    pub(crate) started_before_first_wait: Cell<usize>,
    pub(crate) forced: Cell<usize>,
}

impl CloseCounts {
    pub(crate) fn count_start(&self) {
        self.started.update(|count| count + 1);
        self.started_before_first_wait.update(|count| count + usize::from(!self.waited.get()));
    }

    #[inline]
    pub(crate) fn note_progress(&self) {
        self.waited.set(self.started.get() > 0);
    }
}
