//! The control queues: control messages need no credit, and wait here until the transport has room.

use allhands_transport::{Lane, Sent};

use super::{Channel, PeerId};
use crate::fabric::Fabric;
use crate::wire::{Control, Header, Key};

impl Channel {
    /// Whether [`flush`](Self::flush) has anything to do, or there are events for the engine.
    #[inline(always)]
    pub fn has_control(&self) -> bool {
        self.inbox.len() | self.writing.len() | self.strays.len() | self.declined.len() | self.lost.len() != 0
    }

    /// Queues a control message, unless an equal one is queued: a stopped peer must not make the queue grow.
    #[cold]
    pub fn send_control(&mut self, to: PeerId, control: Control) {
        let peer = &mut self.peers[to as usize];
        if peer.is_silent() || !control.is_flow_control() && !peer.queued.insert(control.clone()) {
            return;
        }
        if peer.controls.is_empty() {
            self.writing.push(to);
        }
        if control.ends_data() && std::mem::take(&mut peer.unfenced) {
            peer.controls.extend([true, false].map(|service| Control::Fence { service }));
        }
        peer.controls.push_back(control);
    }

    /// Sends the queued control messages that there is room for, and returns whether there were any.
    pub fn flush(&mut self, fabric: &mut Fabric) -> bool {
        self.declined.drain(..).for_each(|(route, rts)| fabric.decline(route, rts));
        let mut sent = false;
        self.writing.retain(|&to| {
            let peer = &mut self.peers[to as usize];
            let awaits_answer =
                |it: &Control| matches!(it, Control::Probe { .. } | Control::Agreement { .. });
            if !peer.is_silent() && peer.controls.iter().any(awaits_answer) {
                fabric.watch(peer.route);
            }
            while let Some(control) = peer.controls.front() {
                let (header, payload) = control.encode();
                let lane = if control.follows_data() { Lane::Data } else { Lane::Service };
                if !peer.is_silent() {
                    peer.contacted = true;
                    if fabric.send_control(peer.route, lane, &header, payload) == Sent::Busy {
                        return true;
                    }
                }
                if !control.is_flow_control() {
                    peer.queued.remove(control);
                }
                peer.controls.pop_front();
                sent = true;
            }
            false
        });
        sent
    }

    /// Takes in a control message. Flow control acts at once, and returns the key of a message that may now move.
    #[cold]
    pub fn receive_control(&mut self, from: PeerId, header: &Header, payload: &[u8]) -> Option<Key> {
        let peer = &mut self.peers[from as usize];
        match Control::decode(header, payload)? {
            Control::Credit(bytes) => peer.credit = peer.credit.saturating_add_unsigned(bytes),
            Control::CreditRequest(key) => {
                self.keep_credit_request(from, header);
                return Some(key);
            }
            Control::CreditGrant(key) => {
                *self.requested.get_mut(&(from, key))? = true;
                return Some(key);
            }
            Control::Fence { service } => {
                let (open, held) = &mut peer.fenced;
                *open = open.saturating_add(if service { -1 } else { 1 });
                if *open <= 0 {
                    self.inbox.extend(held.drain(..).map(|control| (from, control)));
                }
            }
            control if peer.fenced.0 > 0 && control.ends_data() => peer.fenced.1.push(control),
            control => self.inbox.push_back((from, control)),
        }
        None
    }

    /// Takes the credit at the head of a local peer's queue, and returns whether there was any. Anything else
    /// there is left for the engine to dispatch.
    #[cold]
    pub(super) fn take_credit(&mut self, fabric: &mut Fabric, from: PeerId) -> bool {
        let Some(link) = self[from].route.local().filter(|&link| fabric.has_sent(link)) else { return false };
        let Some((header, _)) = fabric.peek(link) else { return false };
        let Some(bytes) = Control::credit(&Header::read(header)) else {
            self.obstruct(from);
            return false;
        };
        self[from].credit = self[from].credit.saturating_add_unsigned(bytes);
        fabric.pop(link);
        true
    }
}
