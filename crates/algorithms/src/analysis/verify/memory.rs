//! One rank's buffers, holding symbolic data.

use std::ops::Range;

use super::Fault::Unwritten;
use super::values::{Data, Piece};
use super::{Finding, ensure};
use crate::{Buffer, Span};

/// For each buffer, the pieces that have been written, sorted by their offsets. They never overlap.
#[derive(Default)]
pub struct Memory([Vec<(usize, Piece)>; 3]);

impl Memory {
    pub fn read(&self, span: Span) -> Result<Data, Finding> {
        let pieces = &self.0[span.buffer as usize][self.touching(span)];
        let (mut data, mut next) = (Data::with_capacity(pieces.len()), span.offset);
        for &(offset, piece) in pieces {
            if offset > next {
                break;
            }
            let end = span.end().min(offset + piece.len);
            data.push(piece.part(next - offset, end - next));
            next = end;
        }
        ensure(next == span.end(), Unwritten, || format!("byte {next} of {span:?} holds nothing"))?;
        Ok(data)
    }

    pub fn write(&mut self, span: Span, data: &[Piece]) {
        let touched = self.touching(span);
        let pieces = &mut self.0[span.buffer as usize];
        // What sticks out of the span on either side stays.
        let old = &pieces[touched.clone()];
        let before = old.first().filter(|(offset, _)| *offset < span.offset);
        let before = before.map(|&(offset, piece)| (offset, piece.part(0, span.offset - offset)));
        let after = old.last().filter(|(offset, piece)| offset + piece.len > span.end());
        let after = after.map(|&(offset, piece)| {
            (span.end(), piece.part(span.end() - offset, offset + piece.len - span.end()))
        });

        let mut end = span.offset;
        let new = data.iter().map(|&piece| {
            end += piece.len;
            (end - piece.len, piece)
        });
        if span.len > 0 {
            pieces.splice(touched, before.into_iter().chain(new).chain(after));
        }
    }

    pub fn forget_scratch(&mut self) {
        self.0[Buffer::Scratch as usize].clear();
    }

    /// The indices of the pieces that share a byte with the span.
    fn touching(&self, span: Span) -> Range<usize> {
        let pieces = &self.0[span.buffer as usize];
        let start = pieces.partition_point(|(offset, piece)| offset + piece.len <= span.offset);
        start
            ..start
                + pieces[start..]
                    .iter()
                    .take_while(|(offset, _)| span.len > 0 && *offset < span.end())
                    .count()
    }
}
