//! The job's secret, and the proofs by which both ends show that they hold it without sending it.

use std::io;

use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};

use super::wire::{Nonce, Proof, Slot};

/// The empty token is no secret: it stands for having none.
#[derive(Clone, Default)]
pub struct Token(pub String);

/// What both ends know once a rank has said hello.
pub struct Handshake {
    pub server_nonce: Nonce,
    pub rank_nonce: Nonce,
    pub slot: Slot,
}

#[derive(Clone, Copy)]
pub enum Prover {
    Rank,
    Server,
}

pub fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    // A request this short is never filled in part.
    rustix::io::retry_on_intr(|| getrandom(&mut nonce, GetRandomFlags::empty()))?;
    Ok(nonce)
}

impl Token {
    pub fn fresh() -> io::Result<Token> {
        Ok(Token(format!("{:032x}", u128::from_le_bytes(nonce()?))))
    }

    pub fn is_secret(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn prove(&self, prover: Prover, handshake: &Handshake) -> Proof {
        HMAC::mac(handshake.transcript(prover), &self.0)
    }

    pub(super) fn accepts(&self, prover: Prover, handshake: &Handshake, proof: &Proof) -> bool {
        HMAC::verify(handshake.transcript(prover), &self.0, proof)
    }
}

impl Handshake {
    fn transcript(&self, prover: Prover) -> Vec<u8> {
        [&[prover as u8][..], &self.server_nonce, &self.rank_nonce, &self.slot.to_bytes()].concat()
    }
}
