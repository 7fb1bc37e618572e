//! What must hold of the parsers for any input. The fuzzer and the property tests both call this.

use std::io::{self, Read};

use allhands_transport::{HEADER, Header, Rts, Sink};

use crate::address::Identity;
use crate::handshake::{Handshake, RECORD, Step};
use crate::reader::{Buffers, MAX_PAYLOAD, PREFIX, Reader, prefix};

/// Panics if a parser mishandles these bytes.
pub fn check(bytes: &[u8]) {
    let _ = Identity::new(1, [0; 16]).decode(bytes, &[], [].iter());
    handshake(bytes);
    if let Some((&[step, choices], stream)) = bytes.split_first_chunk() {
        frames(stream, usize::from(step).pow(2) + 1, choices);
    }
}

/// A handshake whose records have `damage` added to them gets as far as the first damaged one.
fn handshake(damage: &[u8]) {
    let end = |own, dialled| Handshake::new(own, dialled, [7; 16], [own as u8; 16], 30);
    let (mut ends, mut damage) = ([end(1, Some(2)), end(2, None)], damage.chunks(RECORD));
    for (from, step) in [(0, Step::Hello), (1, Step::Welcome), (0, Step::Confirm), (0, Step::Select)] {
        let (mut record, damage) = (ends[from].write(step), damage.next().unwrap_or_default());
        record.iter_mut().zip(damage).for_each(|(byte, damage)| *byte ^= damage);
        let outcome = ends[1 - from].read(&record);
        if damage.iter().any(|&byte| byte != 0) {
            return assert!(outcome.is_err());
        }
        assert_eq!(outcome, Ok(step));
    }
}

/// Gives out at most `step` bytes at a time.
struct Trickle<'a> {
    bytes: &'a [u8],
    step: usize,
}

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [io::IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, parts: &mut [io::IoSliceMut]) -> io::Result<usize> {
        let count = (&self.bytes[..self.step.min(self.bytes.len())]).read_vectored(parts)?;
        self.bytes = &self.bytes[count..];
        Ok(count)
    }
}

/// Writes the frames again. The bits of `choices` say in turn whether a receive is posted by the time it is asked for.
struct Echo {
    written: Vec<u8>,
    destination: Option<Vec<u8>>,
    choices: u8,
}

impl Sink for Echo {
    fn message(&mut self, _: u64, header: &Header, payload: &[u8]) {
        assert!(self.destination.is_none());
        self.written.extend(prefix(header, payload.len()).iter().chain(payload));
    }

    fn destination(&mut self, _: u64, _: &Header, len: usize) -> Option<&mut [u8]> {
        self.choices = self.choices.rotate_left(1);
        if self.choices & 1 == 1 {
            self.destination.get_or_insert_with(|| vec![0; len]);
        }
        self.destination.as_deref_mut()
    }

    fn delivered(&mut self, source: u64, header: &Header, len: usize) {
        let payload = self.destination.take().expect("only a payload that had a destination is delivered so");
        self.message(source, header, &payload[..len]);
    }

    fn rendezvous(&mut self, _: u64, _: &Header, _: Rts) {
        unreachable!();
    }

    fn failed(&mut self, _: u32, _: &str) {
        unreachable!();
    }
}

/// However a stream is cut up, it yields exactly its frames up to the first that is too long or incomplete.
fn frames(stream: &[u8], step: usize, choices: u8) {
    let (mut reader, mut buffers) = (Reader::new(1), Buffers::default());
    let (mut trickle, mut echo) =
        (Trickle { bytes: stream, step }, Echo { written: Vec::new(), destination: None, choices });
    while reader.read(&mut trickle, &mut buffers, &mut echo).is_ok() {}
    let rest = stream.strip_prefix(&echo.written[..]).expect("the frames are the stream's");
    if let Some(len) = rest.get(HEADER..).and_then(<[u8]>::first_chunk) {
        let len = u32::from_le_bytes(*len) as usize;
        assert!(len > MAX_PAYLOAD || PREFIX + len > rest.len(), "a whole frame was left");
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn frames_survive_any_cutting(
            lengths in vec(prop_oneof![0..70_usize, 16_000..17_000_usize, Just(40_000)], 0..6),
            tail in vec(any::<u8>(), 0..80),
            step in prop_oneof![1..100_usize, 10_000..60_000_usize],
            choices: u8,
        ) {
            let frame = |len| prefix(&[len as u8; HEADER], len).into_iter().chain((0..len).map(|at| (at % 251) as u8));
            frames(&lengths.into_iter().flat_map(frame).chain(tail).collect::<Vec<_>>(), step, choices);
        }

        #[test]
        fn any_bytes_are_handled(bytes in vec(any::<u8>(), 0..400)) {
            check(&bytes);
        }
    }

    #[test]
    fn every_bit_of_a_handshake_counts() {
        handshake(&[]);
        for bit in 0..4 * RECORD * 8 {
            let mut damage = [0; 4 * RECORD];
            damage[bit / 8] = 1 << (bit % 8);
            handshake(&damage);
        }
    }
}
