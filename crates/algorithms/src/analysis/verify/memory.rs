//! One rank's buffers, holding symbolic data.

use std::collections::BTreeMap;

use super::Fault::Unwritten;
use super::values::{Data, Piece};
use super::{Finding, ensure};
use crate::{Buffer, Span};

/// For each buffer, the pieces that have been written, by offset. They never overlap.
#[derive(Default)]
pub struct Memory([BTreeMap<usize, Piece>; 3]);

impl Memory {
    pub fn read(&self, span: Span) -> Result<Data, Finding> {
        let (mut data, mut end) = (Data::new(), span.end());
        for (&offset, piece) in self.0[span.buffer as usize].range(..end).rev() {
            if end == span.offset || offset + piece.len < end {
                break;
            }
            let start = offset.max(span.offset);
            data.push(piece.part(start - offset, end - start));
            end = start;
        }
        ensure(end == span.offset, Unwritten, || format!("byte {} of {span:?} holds nothing", end - 1))?;
        data.reverse();
        Ok(data)
    }

    pub fn write(&mut self, span: Span, data: &[Piece]) {
        let pieces = &mut self.0[span.buffer as usize];
        // Clear the span from its end, keeping what sticks out on either side.
        while let Some((&offset, &piece)) = pieces.range(..span.end()).next_back()
            && (Span { offset, len: piece.len, ..span }).overlaps(span)
        {
            if let Some(after) = (offset + piece.len).checked_sub(span.end()).filter(|&after| after > 0) {
                pieces.insert(span.end(), piece.part(piece.len - after, after));
            }
            if offset < span.offset {
                pieces.insert(offset, piece.part(0, span.offset - offset));
            } else {
                pieces.remove(&offset);
            }
        }
        let mut offset = span.offset;
        for &piece in data.iter().filter(|piece| piece.len > 0) {
            pieces.insert(offset, piece);
            offset += piece.len;
        }
    }

    pub fn forget_scratch(&mut self) {
        self.0[Buffer::Scratch as usize].clear();
    }
}
