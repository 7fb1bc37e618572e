//! A list of buffers that a collective treats as one.

use allhands_core::Pieces;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::buffer::Buffer;
use crate::error::invalid;

/// The buffers of a list, and their places for the engine, which unpacks the result.
pub struct Fused {
    _buffers: Vec<Buffer>,
    places: Vec<*mut [u8]>,
    packed: *const [u8],
}

impl Fused {
    /// Copies the list's elements to one new buffer. `name` is what errors call the list.
    #[cold]
    pub fn pack(name: &str, list: &Bound<'_, PyList>, writable: bool) -> PyResult<(Buffer, Box<Self>)> {
        let export = |(index, entry)| Buffer::new(&format!("{name}[{index}]"), &entry, writable);
        let buffers: Vec<_> = list.iter().enumerate().map(export).collect::<PyResult<_>>()?;
        let kind = |buffer: &Buffer| (buffer.element, buffer.item);
        let first = buffers.first().map(kind).ok_or_else(|| invalid(format!("`{name}` is an empty list")))?;
        if let Some(index) = buffers.iter().position(|it| kind(it) != first) {
            let (ours, theirs) = (first.0.name(), buffers[index].element.name());
            return Err(invalid(format!(
                "`{name}[0]` is {ours} and `{name}[{index}]` is {theirs}; give them the same dtype"
            )));
        }
        let mut packed = Buffer::joined(list.py(), &buffers)?;
        (packed.element, packed.item) = first;
        let places = buffers.iter().map(Buffer::bytes).collect();
        let fused = Box::new(Self { _buffers: buffers, places, packed: packed.bytes() });
        Ok((packed, fused))
    }

    /// They are valid while both this and the packed buffer live.
    pub fn pieces(&self) -> Pieces {
        Pieces { packed: self.packed, buffers: &self.places[..] }
    }
}
