//! Writing frames to a peer, and queueing what its socket does not take.

use allhands_transport::{Header, Sent, Transfer};
use rustix::net::{self, Shutdown};

use crate::peer::{Peer, Token};
use crate::reader::{self, MAX_PAYLOAD, PREFIX};
use crate::{Tcp, writer};

/// How much is queued for a peer that is not connected yet.
const QUEUE_WHILE_DIALLING: usize = 64 << 10;

impl Tcp {
    /// Writes what is queued for a peer, and returns whether the socket took anything.
    pub(crate) fn flush(&mut self, index: usize) -> bool {
        let Peer { connection: Some(connection), writer, .. } = &mut self.peers[index] else { return false };
        let outcome = if writer.is_empty() { Ok(false) } else { writer.flush(&connection.socket) };
        if outcome.is_err() {
            (*writer, connection.is_shut) = (Default::default(), true);
        }
        self.after_write(index);
        outcome != Ok(false)
    }

    /// Arranges for the rest to be written, and for what was written to be watched.
    #[inline]
    pub(crate) fn after_write(&mut self, index: usize) {
        let Peer { connection: Some(connection), writer, .. } = &mut self.peers[index] else { return };
        if std::mem::take(&mut connection.needs_watch) {
            self.watched.push_back(index);
        }
        if connection.awaits_room == writer.is_empty() {
            connection.awaits_room = !writer.is_empty();
            self.poller.change(&connection.socket, Token::Peer(index), connection.events());
        }
        if self.is_closing && writer.is_empty() && !std::mem::replace(&mut connection.is_shut, true) {
            let _ = net::shutdown(&connection.socket, Shutdown::Write);
        }
    }

    /// Writes or queues a frame's prefix and writes what it can of the payload. Returns the rest of the payload,
    /// which the caller must give to the peer's writer before it calls `after_write`.
    #[inline]
    pub(crate) fn start_frame<'a>(
        &mut self,
        index: usize,
        header: &Header,
        payload: &'a [u8],
    ) -> Result<&'a [u8], Sent> {
        assert!(payload.len() <= MAX_PAYLOAD, "the engine keeps to max_payload");
        if self.peers[index].connection.is_none() && !self.is_closing {
            self.dial(index);
        }
        let Peer { connection, writer, failure: None, .. } = &mut self.peers[index] else {
            return Err(Sent::Failed);
        };
        let prefix = reader::prefix(header, payload.len());
        let written = match connection {
            _ if self.is_closing => return Err(Sent::Failed),
            Some(connection) if connection.is_shut => return Err(Sent::Failed),
            Some(connection) if writer.is_empty() => {
                let outcome = writer::write(&connection.socket, &prefix, payload);
                connection.is_shut = outcome.is_err();
                outcome.map_err(|_| Sent::Failed)?
            }
            None if !writer.is_borrowing() && writer.queued() < QUEUE_WHILE_DIALLING => 0,
            _ => return Err(Sent::Busy),
        };
        if written < PREFIX {
            writer.push(&prefix[written..]);
        }
        Ok(&payload[written.saturating_sub(PREFIX)..])
    }

    /// The peer whose writer has the payload of this transfer, unless it has written or copied all of it.
    pub(crate) fn borrower(&mut self, Transfer(transfer): Transfer) -> Option<&mut Peer> {
        let peer = self.peers.get_mut(transfer as u32 as usize)?;
        (peer.writer.is_borrowing() && peer.borrow_count == (transfer >> 32) as u32).then_some(peer)
    }
}
