//! Dialling, accepting, and carrying a handshake through to an established connection.

use std::io::{self, Read};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Tcp;
use crate::devices::MAX_ADDRESSES;
use crate::dial::{Dial, Outcome};
use crate::handshake::{Handshake, RECORD, Refusal, Secret, Step};
use crate::liveness::{LivenessProbe, keep_alive};
use crate::peer::{Connection, Token};
use crate::reader::{Reader, available};
use crate::socket::{Socket, explain};

/// The most accepted connections that have yet to say Hello. Beyond it the oldest is dropped; if that was a rank's, the
/// rank dials again.
const MAX_UNAUTHENTICATED: usize = 32;
/// How long they get to say it.
const HELLO_WITHIN: Duration = Duration::from_secs(5);
/// The most connections that one poll accepts from a listener.
const ACCEPTS: usize = 8;

/// A connection whose handshake has not finished.
pub(crate) struct Candidate {
    socket: Socket,
    handshake: Handshake,
    /// `None` until a Hello has said who dialled.
    peer: Option<usize>,
    /// Which of the peer's addresses was dialled, if this end did that.
    dialled: Option<usize>,
    is_connected: bool,
    /// The start of the next record, and how much of it has come.
    record: ([u8; RECORD], usize),
}

pub(crate) fn random() -> Result<Secret> {
    let mut bytes = Secret::default();
    // A request this short is never filled in part.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}

impl From<Errno> for Outcome {
    fn from(cause: Errno) -> Self {
        match cause {
            Errno::CONNREFUSED => Self::Refused,
            Errno::MFILE | Errno::NFILE => Self::Fatal(explain(cause)),
            _ => Self::Failed(explain(cause)),
        }
    }
}

impl From<io::Error> for Outcome {
    fn from(cause: io::Error) -> Self {
        if cause.kind() == io::ErrorKind::TimedOut { Self::TimedOut } else { Self::Failed(explain(cause)) }
    }
}

impl From<Refusal> for Outcome {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid => Self::Failed("something else answers there".into()),
            Refusal::WrongContext => Self::Refused,
            Refusal::NoDescriptors => {
                Self::Fatal("it has too many open files; raise its limit (ulimit -n)".into())
            }
        }
    }
}

impl Tcp {
    /// Starts to dial a peer, unless there is no need.
    pub(crate) fn dial(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if let (Some((_, target)), None, None, None) =
            (&peer.added, &peer.dial, &peer.connection, &peer.failure)
        {
            peer.dial = Some(Dial::new(target.addresses.len()));
            self.dialling.insert(index);
            self.advance_dial(index, Duration::ZERO);
        }
    }

    /// Gives up on a peer or tries its next address, after `elapsed` more time has passed.
    pub(crate) fn advance_dial(&mut self, index: usize, elapsed: Duration) {
        let peer = &mut self.peers[index];
        let (Some((_, target)), Some(dial)) = (&peer.added, &mut peer.dial) else { return };
        if !peer.candidates.iter().any(|&key| self.candidates[key].is_connected) {
            dial.wait(elapsed);
            if let Some((state, cause)) = dial.verdict(&target.addresses, self.timeout) {
                return self.fail(index, LivenessProbe::done(state), cause);
            }
        }
        let Some(choice) = dial.next(self.clock) else { return };
        let (address, identity) = (target.addresses[choice], target.identity);
        let dialled = Some((index, choice));
        match Socket::dial(address).and_then(|it| self.add_candidate(it, identity.secret, dialled)) {
            Ok(key) => self.advance_candidate(key),
            Err(cause) => self.attempt_ended(index, choice, cause.into()),
        }
    }

    fn attempt_ended(&mut self, index: usize, choice: usize, outcome: Outcome) {
        if let Some(dial) = &mut self.peers[index].dial {
            dial.ended(choice, outcome, self.clock, self.timeout);
            self.advance_dial(index, Duration::ZERO);
        }
    }

    /// `dialled` has the peer and the index of its address.
    fn add_candidate(
        &mut self,
        socket: Socket,
        secret: Secret,
        dialled: Option<(usize, usize)>,
    ) -> Result<usize> {
        let (seconds, (peer, dialled)) = (self.timeout.as_secs() as u32, dialled.unzip());
        let id = peer.map(|index| self.peers[index].id);
        let handshake = Handshake::new(self.identity.id, id, secret, random()?, seconds);
        sockopt::set_tcp_nodelay(&socket, true)?;
        keep_alive(&socket, seconds, seconds)?;
        // This would also end the connection of a stopped peer whose window is full, but handshake records never fill
        // it.
        sockopt::set_tcp_user_timeout(&socket, seconds * 1000)?;
        let (key, is_connected) = (self.candidates.vacant_key(), peer.is_none());
        let events = if is_connected { EventFlags::IN } else { EventFlags::OUT };
        self.poller.add(&socket, Token::Candidate(key), events)?;
        let record = ([0; RECORD], 0);
        self.candidates.insert(Candidate { socket, handshake, peer, dialled, is_connected, record });
        match peer {
            Some(index) => self.peers[index].candidates.push(key),
            None => self.unauthenticated.push_back((key, self.clock)),
        }
        Ok(key)
    }

    fn take_candidate(&mut self, key: usize) -> Candidate {
        let candidate = self.candidates.remove(key);
        match candidate.peer {
            Some(index) => self.peers[index].candidates.retain(|&other| other != key),
            None => {
                self.unauthenticated.retain(|&(other, _)| other != key);
                self.stats.strangers += 1;
            }
        }
        candidate
    }

    fn drop_candidate(&mut self, key: usize) {
        let candidate = self.take_candidate(key);
        self.poller.close(candidate.socket);
    }

    /// Ends all attempts to connect with a peer.
    pub(crate) fn stop_connecting(&mut self, index: usize) {
        self.peers[index].dial = None;
        self.dialling.remove(&index);
        while let Some(&key) = self.peers[index].candidates.last() {
            self.drop_candidate(key);
        }
    }

    /// Drops the accepted connections that have not said Hello in time, or `all` that have not said it.
    pub(crate) fn drop_unauthenticated(&mut self, all: bool) {
        while let Some(&(key, since)) = self.unauthenticated.front()
            && (all || self.clock - since > HELLO_WITHIN)
        {
            self.drop_candidate(key);
        }
    }

    pub(crate) fn accept(&mut self, listener: usize) {
        for round in 0..ACCEPTS {
            let Some(listener) = self.listeners.get(listener) else { return };
            match listener.socket.accept() {
                Ok(socket) => {
                    if let Ok(key) = self.add_candidate(socket, self.identity.secret, None) {
                        self.advance_candidate(key);
                    }
                    if self.unauthenticated.len() > MAX_UNAUTHENTICATED {
                        self.drop_candidate(self.unauthenticated[0].0);
                    }
                }
                // A lack of descriptors is reported even if nobody is waiting.
                Err(_) if round > 0 => return,
                Err(Errno::MFILE | Errno::NFILE) if !self.unauthenticated.is_empty() => {
                    return self.drop_unauthenticated(true);
                }
                // The dialler would wait for ever in the backlog, so the reserve descriptor is used to tell it why it
                // cannot connect.
                Err(Errno::MFILE | Errno::NFILE) => {
                    self.reserve = None;
                    let _ = listener.socket.accept().and_then(|it| it.send(&Refusal::NoDescriptors.record()));
                    self.reserve = Socket::like(listener.address).ok();
                    return;
                }
                Err(_) => return,
            }
        }
    }

    pub(crate) fn advance_candidate(&mut self, key: usize) {
        if self.candidates.contains(key)
            && let Err(outcome) = self.shake_hands(key)
        {
            let Candidate { peer, dialled, .. } = self.candidates[key];
            self.drop_candidate(key);
            if let (Some(index), Some(choice)) = (peer, dialled) {
                self.attempt_ended(index, choice, outcome);
            }
        }
    }

    /// Handles at most one record. A write that fails is ignored once connected, since the next read then fails too.
    fn shake_hands(&mut self, key: usize) -> std::result::Result<(), Outcome> {
        let Candidate { socket, handshake, is_connected, record: (record, have), .. } =
            &mut self.candidates[key];
        if !*is_connected {
            match socket.send(&handshake.write(Step::Hello)) {
                Err(Errno::AGAIN) => return Ok(()),
                Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => *is_connected = true,
                Err(cause) => return Err(cause.into()),
            }
            self.poller.change(socket, Token::Candidate(key), EventFlags::IN);
        }
        *have += available((&*socket).read(&mut record[*have..]))?.unwrap_or(0);
        if *have < RECORD {
            return Ok(());
        }
        *have = 0;
        let step = handshake.read(record).inspect_err(|&refusal| {
            if refusal == Refusal::WrongContext {
                let _ = socket.send(&refusal.record());
            }
        })?;
        keep_alive(socket, self.timeout.as_secs() as u32, handshake.timeout)?;
        match step {
            Step::Hello => return self.welcome(key),
            Step::Welcome => _ = socket.send(&handshake.write(Step::Confirm)),
            Step::Confirm | Step::Select => {}
        }
        if handshake.selects() {
            socket.send(&handshake.write(Step::Select))?;
        } else if step != Step::Select {
            return Ok(());
        }
        Ok(self.establish(key)?)
    }

    fn welcome(&mut self, key: usize) -> std::result::Result<(), Outcome> {
        let index = self.find_or_insert(self.candidates[key].handshake.peer);
        let (peer, candidate) = (&mut self.peers[index], &mut self.candidates[key]);
        self.unauthenticated.retain(|&(other, _)| other != key);
        candidate.peer = Some(index);
        peer.candidates.push(key);
        if peer.connection.is_some() || peer.candidates.len() > 2 * MAX_ADDRESSES {
            return Err(Refusal::Invalid.into());
        }
        candidate.socket.send(&candidate.handshake.write(Step::Welcome))?;
        Ok(())
    }

    fn establish(&mut self, key: usize) -> Result<()> {
        let Candidate { socket, peer: Some(index), .. } = &self.candidates[key] else {
            return Err(Errno::PROTO);
        };
        // A peer that has sent its frames and gone has no address any more, but those frames must be read.
        let (index, local) = (*index, socket.local_address()?);
        let remote = socket.peer_address().ok();
        sockopt::set_tcp_user_timeout(socket, 0)?;
        self.poller.change(socket, Token::Peer(index), EventFlags::IN);

        let socket = self.take_candidate(key).socket;
        self.stop_connecting(index);
        let peer = &mut self.peers[index];
        if peer.added.is_none() {
            (peer.failure, peer.cause, peer.has_hung_up) = (None, None, false);
        }
        let (local, remote) = (local.ip(), remote.map(|it| it.ip()));
        peer.connection = Some(Connection {
            socket,
            reader: Reader::new(peer.id),
            local,
            remote,
            // No partition can separate two ends on one network stack.
            needs_watch: remote != Some(local),
            silence: Default::default(),
            awaits_room: false,
            is_shut: false,
        });
        self.connected.push(index);
        self.stats.connections += 1;
        self.flush(index);
        Ok(())
    }
}
