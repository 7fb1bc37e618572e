//! A single-producer, single-consumer queue in which each cell has its own flag, called its stamp.
//!
//! The reader polls the next cell's stamp, so an inline message costs one cache-line transfer. The writer
//! reads the reader's position only when the queue seems full. Zeroed memory is an empty queue.

use std::sync::atomic::Ordering::{Acquire, Release};

use allhands_transport::Header;

use crate::sync::{AtomicU32, UnsafeCell};

/// Bytes of payload in a cell. The first 32 share the stamp's cache line.
pub(crate) const INLINE: usize = 96;
/// As many cells as leave an inbox within one page.
pub(crate) const CELLS: usize = 30;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Contents {
    pub header: Header,
    pub payload: [[u8; 32]; INLINE / 32],
}

/// Two cache lines, because processors fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Cell {
    /// The low bits of the message's count, above a byte that says what the payload is.
    stamp: AtomicU32,
    contents: UnsafeCell<Contents>,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Queue {
    cells: [Cell; CELLS],
    /// How many messages the reader is done with.
    consumed: AtomicU32,
}

/// A place in the queue.
#[derive(Clone, Copy, Default)]
struct Cursor {
    count: u32,
    cell: usize,
}

impl Cursor {
    fn stamp(self) -> u32 {
        self.count.wrapping_add(1) << 8
    }

    fn advance(&mut self) {
        self.count = self.count.wrapping_add(1);
        self.cell = if self.cell == CELLS - 1 { 0 } else { self.cell + 1 };
    }
}

/// The writer's private state.
#[derive(Default)]
pub(crate) struct Writer {
    next: Cursor,
    consumed: u32,
}

impl Writer {
    #[inline]
    pub fn has_room(&mut self, queue: &Queue) -> bool {
        let fits = |writer: &Self| (writer.next.count.wrapping_sub(writer.consumed) as usize) < CELLS;
        fits(self) || {
            self.refresh(queue);
            fits(self)
        }
    }

    /// Learns how far the reader has come.
    pub fn refresh(&mut self, queue: &Queue) {
        self.consumed = queue.consumed.load(Acquire);
    }

    /// The number that the next message gets.
    pub fn count(&self) -> u32 {
        self.next.count
    }

    /// Whether the reader was done with message `number` at the last refresh.
    pub fn is_consumed(&self, number: u32) -> bool {
        self.consumed.wrapping_sub(number) as i32 > 0
    }

    /// Publishes a message.
    ///
    /// # Safety
    /// This is the queue's only writer, and `has_room` has returned true since the last push.
    #[inline]
    pub unsafe fn push(&mut self, queue: &Queue, kind: u8, fill: impl FnOnce(&mut Contents)) {
        let cell = &queue.cells[self.next.cell];
        // SAFETY: the reader released this cell before the position that `has_room` acquired, and does not
        // look at it again until the stamp below.
        cell.contents.with_mut(|contents| fill(unsafe { &mut *contents }));
        cell.stamp.store(self.next.stamp() | u32::from(kind), Release);
        self.next.advance();
    }
}

/// The reader's private state.
#[derive(Default)]
pub(crate) struct Reader {
    next: Cursor,
}

impl Reader {
    /// The oldest message and its kind.
    ///
    /// # Safety
    /// This is the queue's only reader.
    #[inline]
    pub unsafe fn peek<'a>(&'a self, queue: &'a Queue) -> Option<(u8, &'a Contents)> {
        let cell = &queue.cells[self.next.cell];
        let stamp = cell.stamp.load(Acquire);
        // SAFETY: the stamp publishes the contents, and the writer leaves them alone until `pop`, which
        // cannot be called while the reference borrows `self`.
        (stamp & !0xff == self.next.stamp()).then(|| (stamp as u8, cell.contents.with(|at| unsafe { &*at })))
    }

    /// Makes the queue look empty for good, by expecting a stamp that the writer is never near.
    pub fn close(&mut self) {
        self.next.count = self.next.count.wrapping_add(1 << 23);
    }

    /// Gives the cell that `peek` returned back to the writer.
    #[inline]
    pub fn pop(&mut self, queue: &Queue) {
        self.next.advance();
        queue.consumed.store(self.next.count, Release);
    }
}
