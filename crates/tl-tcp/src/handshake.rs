//! The records with which a connection starts. This module does no I/O.
//!
//! | Record | From | Shows |
//! |---|---|---|
//! | Hello | the dialler | that it knows the listener's secret, or has overheard somebody who does |
//! | Welcome | the listener | that it knows the secret, by covering the dialler's nonce |
//! | Confirm | the dialler | the same, by covering the listener's nonce |
//! | Select | the end with the lower id | that this connection is the pair's, and frames follow |
//!
//! Two contexts may dial each other at once, and at several addresses. The one with the lower id selects the first
//! connection that has been proved, whoever dialled it. The secret is never sent.

use bytemuck::{Pod, Zeroable};
use hmac_sha256::HMAC;

pub(crate) type Secret = [u8; 16];
pub(crate) type Nonce = [u8; 16];

const MAGIC: [u8; 8] = *b"ah-tcp\x01\x01";

/// The length of every record. No more than this is read from an unauthenticated connection.
pub(crate) const RECORD: usize = size_of::<Record>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    magic: [u8; 8],
    step: u32,
    /// The sender's peer timeout, in seconds.
    timeout: u32,
    from: u64,
    to: u64,
    nonce: Nonce,
    proof: [u8; 32],
}

impl Record {
    /// What the proof covers: the other fields, and the receiver's nonce if the sender has had it.
    fn transcript(&self, receiver: &Nonce) -> Vec<u8> {
        [&bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, proof)], receiver].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Hello,
    Welcome,
    Confirm,
    Select,
}

/// Why a handshake cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// The record is not the next one of this handshake, or its proof is wrong.
    Invalid = 100,
    /// The listener is not the context that was dialled. It may have been given the port of one that has ended.
    WrongContext,
    /// The listener has no descriptor left for the connection.
    NoDescriptors,
}

impl Refusal {
    /// What a listener sends instead of a Welcome. Like a refused connection, it proves nothing.
    pub fn record(self) -> [u8; RECORD] {
        bytemuck::cast(Record { magic: MAGIC, step: self as u32, ..Record::zeroed() })
    }
}

pub(crate) struct Handshake {
    own: u64,
    /// The other end's id. A listener learns it from the Hello.
    pub peer: u64,
    /// The shorter of the two ends' peer timeouts, in seconds.
    pub timeout: u32,
    secret: Secret,
    nonce: Nonce,
    their_nonce: Nonce,
    expected: Step,
}

impl Handshake {
    /// `dialled` is the listener's id on the dialler's side, and `secret` is the listener's on both.
    pub fn new(own: u64, dialled: Option<u64>, secret: Secret, nonce: Nonce, timeout: u32) -> Self {
        let expected = if dialled.is_some() { Step::Welcome } else { Step::Hello };
        Self { own, peer: dialled.unwrap_or(0), timeout, secret, nonce, their_nonce: [0; 16], expected }
    }

    /// Whether this end selects the connection.
    pub fn selects(&self) -> bool {
        self.own < self.peer
    }

    pub fn write(&self, step: Step) -> [u8; RECORD] {
        let Self { own: from, peer: to, timeout, nonce, .. } = *self;
        let record = Record { magic: MAGIC, step: step as u32, timeout, from, to, nonce, proof: [0; 32] };
        bytemuck::cast(Record {
            proof: HMAC::mac(record.transcript(&self.their_nonce), self.secret),
            ..record
        })
    }

    /// Checks the next record, and returns which it was.
    pub fn read(&mut self, bytes: &[u8; RECORD]) -> Result<Step, Refusal> {
        let (record, step) = (bytemuck::cast::<_, Record>(*bytes), self.expected);
        if step == Step::Welcome
            && let Some(refusal) =
                [Refusal::WrongContext, Refusal::NoDescriptors].into_iter().find(|it| it.record() == *bytes)
        {
            return Err(refusal);
        }
        if record.magic != MAGIC || record.step != step as u32 || record.from == self.own {
            return Err(Refusal::Invalid);
        }
        if step == Step::Hello && record.to != self.own {
            return Err(Refusal::WrongContext);
        }
        let (covered, from) =
            if step == Step::Hello { ([0; 16], record.from) } else { (self.nonce, self.peer) };
        if (record.from, record.to) != (from, self.own)
            || !HMAC::verify(record.transcript(&covered), self.secret, &record.proof)
        {
            return Err(Refusal::Invalid);
        }
        (self.peer, self.their_nonce, self.timeout) = (from, record.nonce, self.timeout.min(record.timeout));
        self.expected = if step == Step::Hello { Step::Confirm } else { Step::Select };
        Ok(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listener(nonce: u8) -> Handshake {
        Handshake::new(2, None, [7; 16], [nonce; 16], 30)
    }

    #[test]
    fn a_recorded_handshake_cannot_be_played_again() {
        let (mut dialler, mut first, mut second) =
            (Handshake::new(1, Some(2), [7; 16], [1; 16], 5), listener(2), listener(3));
        let hello = dialler.write(Step::Hello);
        assert_eq!((first.read(&hello), second.read(&hello)), (Ok(Step::Hello), Ok(Step::Hello)));
        assert_eq!(dialler.read(&first.write(Step::Welcome)), Ok(Step::Welcome));
        let confirm = dialler.write(Step::Confirm);
        assert_eq!((first.read(&confirm), second.read(&confirm)), (Ok(Step::Confirm), Err(Refusal::Invalid)));
        assert_eq!((dialler.selects(), first.selects(), first.peer, first.timeout), (true, false, 1, 5));
    }

    #[test]
    fn the_wrong_secret_and_the_wrong_context_are_refused() {
        let hello = |to, secret| Handshake::new(1, Some(to), [secret; 16], [1; 16], 5).write(Step::Hello);
        assert_eq!(listener(2).read(&hello(2, 8)), Err(Refusal::Invalid));
        assert_eq!(listener(2).read(&hello(3, 7)), Err(Refusal::WrongContext));
    }
}
