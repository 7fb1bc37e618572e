//! Numbers, times and layouts, as Python gives them.

use std::time::Duration;

use allhands_core::Extent;
use allhands_frontend::errors::indivisible;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PyRangeMethods};

use crate::buffer::Buffer;
use crate::error::invalid;

/// Any Python object.
pub type Any<'py> = Bound<'py, PyAny>;

/// A rank, tag, index or count. `name` is what the error calls it.
#[inline]
pub fn natural<T: TryFrom<u64>>(name: &str, value: &Bound<'_, PyAny>) -> PyResult<T> {
    value.extract::<u64>().ok().and_then(|number| number.try_into().ok()).ok_or_else(|| {
        invalid(format!(
            "the {name} is {value:?}, but must be an integer from 0 to 2**{} - 1",
            8 * size_of::<T>()
        ))
    })
}

/// The same, where `None` means any.
#[inline]
pub fn wildcard<T: TryFrom<u64>>(name: &str, value: Option<&Bound<'_, PyAny>>) -> PyResult<Option<T>> {
    value.map(|value| natural(name, value)).transpose()
}

/// A time in seconds. More than a century, such as infinity, counts as a century.
#[inline]
pub fn duration(seconds: Option<f64>) -> PyResult<Option<Duration>> {
    const CENTURY: f64 = 3.2e9;
    let convert = |seconds: f64| match seconds >= 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(CENTURY))),
        false => Err(invalid(format!("the timeout is {seconds}, but must be None or 0 seconds or more"))),
    };
    seconds.map(convert).transpose()
}

/// The blocks of a buffer of `len` bytes, from counts or ranges of elements with one entry for each of `size` ranks.
pub fn extents(
    name: &str,
    layout: Option<&Bound<'_, PyAny>>,
    size: usize,
    (len, element): (usize, usize),
) -> PyResult<Vec<Extent>> {
    let wrong_length = || invalid(format!("{name} needs one count or range for each of the {size} ranks"));
    let entries = layout.and_then(|layout| layout.try_iter().ok()).ok_or_else(wrong_length)?;
    let (mut blocks, mut end, elements) = (Vec::with_capacity(size), 0, len / element);
    for entry in entries.take(size + 1) {
        let entry = entry?;
        let range = match entry.cast::<PyRange>() {
            Ok(range) => bounds(range),
            Err(_) => entry.extract::<usize>().ok().map(|count| (end, usize::saturating_add(end, count))),
        };
        let refusal = |why| invalid(format!("entry {} of {name} is {entry:?}, {why}", blocks.len()));
        let (start, stop) = range.filter(|(start, stop)| start <= stop).ok_or_else(|| {
            refusal("but must be a count or a range with step 1, and not negative".to_string())
        })?;
        if stop > elements && start < stop {
            return Err(refusal(format!("which ends at element {stop}, but the buffer has {elements}")));
        }
        blocks.push(Extent { offset: start.min(elements) * element, len: (stop - start) * element });
        end = stop;
    }
    if blocks.len() == size { Ok(blocks) } else { Err(wrong_length()) }
}

/// `None` unless the range has step 1 and can index memory.
pub fn bounds(range: &Bound<'_, PyRange>) -> Option<(usize, usize)> {
    let index = |bound: PyResult<isize>| bound.ok()?.try_into().ok();
    index(range.start()).zip(index(range.stop())).filter(|_| matches!(range.step(), Ok(1)))
}

/// The length of each of the `size` equal blocks of a buffer, in bytes.
#[inline]
pub fn block_of(buffer: &Buffer, size: usize) -> PyResult<usize> {
    match buffer.count() {
        count if count.is_multiple_of(size) => Ok(buffer.len / size),
        count => Err(invalid(indivisible(count, size))),
    }
}
