//! What the engine knows of each other context: the way to it, its early messages, and credit.
//!
//! A sender may have a window's worth of bytes that the receiver has not consumed. Beyond that it asks for
//! the one message that it is at, and the receiver grants it as soon as it waits for that message. So a slow
//! rank holds little, and since plans need no buffering, the window can never cause a deadlock.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use allhands_tl_shm::LinkId;
use hashbrown::HashMap;

use crate::wire::{Control, Header, Key};

/// What a message costs in credit beyond its payload: about the memory that it takes while it waits.
pub(super) const OVERHEAD: usize = 256;
/// How many buffers of early messages are kept for reuse.
const SPARE_BUFFERS: usize = 256;
/// Larger ones are not kept. No piece comes near this.
const LARGEST_SPARE: usize = 1 << 20;

/// An index into the table of peers. In a context with an out-of-band channel it is the rank.
pub(crate) type PeerId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// This context itself, or one whose address we do not have yet.
    None,
    Shm(LinkId),
    /// With its key in the endpoint store.
    Ucp(u64),
}

/// Why a peer sends no more data. All that it had sent has arrived.
#[derive(Clone, Debug)]
pub(crate) struct Gone {
    /// Completes the sentence "rank 3 ...".
    pub cause: String,
    /// It did not close.
    pub crashed: bool,
    /// It no longer answers, and will not come to the closing barrier.
    pub silent: bool,
}

pub(super) enum Parcel {
    Bytes(Vec<u8>),
    ShmOffer(allhands_tl_shm::Offer),
    UcpOffer(allhands_tl_ucp::Offer),
}

pub(crate) struct Peer {
    pub route: Route,
    pub gone: Option<Gone>,
    /// Whether anything has gone to it or come from it over UCP.
    pub contacted: bool,
    /// Whether it has confirmed our goodbye.
    pub farewell: bool,
    /// How many more bytes we may send unasked.
    pub credit: isize,
    /// Bytes that we have consumed and not yet credited.
    owed: usize,
    /// Messages that came before anybody waited for them, oldest first.
    pub(super) early: VecDeque<(Header, Parcel)>,
    /// Counts additions to `early`, so that a waiting receive does not search it again.
    pub(super) arrivals: u64,
    /// Messages that the peer has asked to send.
    pub(super) asks: Vec<Key>,
    /// Messages that we have asked to send, and whether each was granted.
    pub(super) asked: Vec<(Key, bool)>,
    /// Control messages that the transport has had no room for yet.
    pub(super) outbox: VecDeque<Control>,
    pub(super) obstructed: bool,
    /// Whether we have sent it data on the service lane since the last [`Control::Fence`].
    pub(super) unfenced: bool,
    /// How many of its fences have come on the data lane alone, and the messages that wait behind them.
    fenced: (i32, Vec<Control>),
}

pub(crate) struct Peers {
    table: Vec<Peer>,
    by_id: HashMap<u64, PeerId>,
    /// This context's own entry.
    pub myself: PeerId,
    /// Control messages to act on.
    pub(super) inbox: VecDeque<(PeerId, Control)>,
    /// The post's messages that code which waited for something else has set aside.
    pub(super) letters: VecDeque<(PeerId, Header, Vec<u8>)>,
    /// The peers whose outbox is not empty.
    pub(super) writing: Vec<PeerId>,
    /// Messages that belong to another call than ours.
    pub(super) strays: Vec<(PeerId, Key)>,
    spare: Vec<Vec<u8>>,
    /// Credit goes back in steps of this many bytes.
    credit_step: usize,
    pub(super) early_bytes: usize,
    pub(super) most_early_bytes: usize,
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.table[peer as usize]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut Peer {
        &mut self.table[peer as usize]
    }
}

impl Peers {
    pub(super) fn new(window: usize) -> Self {
        Self {
            table: Vec::new(),
            by_id: HashMap::new(),
            myself: PeerId::MAX,
            inbox: VecDeque::new(),
            letters: VecDeque::new(),
            writing: Vec::new(),
            strays: Vec::new(),
            spare: Vec::with_capacity(SPARE_BUFFERS),
            credit_step: window / 4,
            early_bytes: 0,
            most_early_bytes: 0,
        }
    }

    pub fn ids(&self) -> std::ops::Range<PeerId> {
        0..self.table.len() as PeerId
    }

    pub fn find(&self, id: u64) -> Option<PeerId> {
        self.by_id.get(&id).copied()
    }

    /// The peer with this context id, which is added if it is new.
    pub fn enter(&mut self, id: u64) -> PeerId {
        *self.by_id.entry(id).or_insert_with(|| {
            self.table.push(Peer {
                route: Route::None,
                gone: None,
                contacted: false,
                farewell: false,
                credit: 0,
                owed: 0,
                early: VecDeque::new(),
                arrivals: 0,
                asks: Vec::new(),
                asked: Vec::new(),
                outbox: VecDeque::new(),
                obstructed: false,
                unfenced: false,
                fenced: (0, Vec::new()),
            });
            self.table.len() as PeerId - 1
        })
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        !(self.inbox.is_empty()
            && self.writing.is_empty()
            && self.strays.is_empty()
            && self.letters.is_empty())
    }

    /// Queues a control message. There is always room.
    #[cold]
    pub fn post(&mut self, to: PeerId, control: Control) {
        let peer = &mut self.table[to as usize];
        // A peer that does not read, because it is stopped, must not make the queue grow.
        let repeated = !matches!(control, Control::Credit(_) | Control::Ask(_) | Control::Grant(_))
            && peer.outbox.contains(&control);
        if repeated || peer.gone.as_ref().is_some_and(|gone| gone.silent) {
            return;
        }
        if peer.outbox.is_empty() {
            self.writing.push(to);
        }
        if control.vouches_for_data() && std::mem::take(&mut peer.unfenced) {
            peer.outbox.extend([true, false].map(|service| Control::Fence { service }));
        }
        peer.outbox.push_back(control);
    }

    /// Notes that a piece of `len` bytes takes no room here any more.
    #[inline(always)]
    pub(super) fn consumed(&mut self, from: PeerId, len: usize) {
        self[from].owed += len + OVERHEAD;
        if self[from].owed >= self.credit_step {
            let owed = std::mem::take(&mut self[from].owed);
            match from == self.myself {
                true => self[from].credit += owed as isize,
                false => self.post(from, Control::Credit(owed)),
            }
        }
    }

    /// Keeps a copy of a piece that came early.
    pub(super) fn keep_bytes(&mut self, from: PeerId, header: Header, payload: &[u8]) {
        let bytes = self.hold(payload);
        self.keep(from, header, Parcel::Bytes(bytes));
    }

    /// A copy that counts as early bytes until it is recycled.
    pub(super) fn hold(&mut self, payload: &[u8]) -> Vec<u8> {
        self.early_bytes += payload.len();
        self.most_early_bytes = self.most_early_bytes.max(self.early_bytes);
        self.copy_of(payload)
    }

    pub(super) fn copy_of(&mut self, payload: &[u8]) -> Vec<u8> {
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.extend_from_slice(payload);
        bytes
    }

    pub(super) fn keep(&mut self, from: PeerId, header: Header, parcel: Parcel) {
        self[from].early.push_back((header, parcel));
        self[from].arrivals += 1;
    }

    /// Takes back the copy of an early piece.
    pub(super) fn recycle(&mut self, from: PeerId, bytes: Vec<u8>) {
        self.consumed(from, bytes.len());
        self.early_bytes -= bytes.len();
        self.spare_buffer(bytes);
    }

    pub(super) fn spare_buffer(&mut self, mut bytes: Vec<u8>) {
        if self.spare.len() < SPARE_BUFFERS && bytes.capacity() <= LARGEST_SPARE {
            bytes.clear();
            self.spare.push(bytes);
        }
    }

    /// Takes in a letter or a control message. Those of flow control act at once.
    #[cold]
    pub(super) fn hear(&mut self, from: PeerId, header: &Header, payload: &[u8]) {
        if header.is_letter() {
            let copy = self.copy_of(payload);
            return self.letters.push_back((from, *header, copy));
        }
        let peer = &mut self.table[from as usize];
        match Control::decode(header, payload) {
            Some(Control::Credit(bytes)) => peer.credit = peer.credit.saturating_add_unsigned(bytes),
            Some(Control::Ask(key)) => peer.asks.push(key),
            Some(Control::Grant(key)) => {
                peer.asked.iter_mut().filter(|it| it.0 == key).for_each(|it| it.1 = true)
            }
            Some(Control::Fence { service }) => {
                let (open, held) = &mut peer.fenced;
                *open = open.saturating_add(if service { -1 } else { 1 });
                if *open <= 0 {
                    self.inbox.extend(held.drain(..).map(|control| (from, control)));
                }
            }
            Some(control) if peer.fenced.0 > 0 && control.vouches_for_data() => peer.fenced.1.push(control),
            Some(control) => self.inbox.push_back((from, control)),
            None => {}
        }
    }

    /// Grants the message that we wait for, if its sender has asked.
    #[inline(always)]
    pub(super) fn grant(&mut self, from: PeerId, key: Key) {
        if let Some(position) = self[from].asks.iter().position(|asked| *asked == key) {
            self[from].asks.swap_remove(position);
            self.post(from, Control::Grant(key));
        }
    }
}
