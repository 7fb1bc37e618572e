//! The `op` of a reduction: a kernel by name, or a function in Python.

use std::cell::Cell;
use std::{panic, ptr, slice};

use allhands_core::{Combine, Datatype, Op, Reduction};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::buffer::Buffer;
use crate::datatype::Element;
use crate::error::invalid;

thread_local! {
    /// Set while the engine runs a function in Python, during which any object may be collected.
    pub static IS_COMBINING: Cell<bool> = const { Cell::new(false) };
}

/// An `allhands.Custom`.
pub struct Custom {
    combine: Py<PyAny>,
    element: usize,
    commutative: bool,
}

/// The reduction for these elements, with the function that it points to if it is not built in.
#[inline]
pub fn reduction(op: &Bound<'_, PyAny>, element: Element) -> PyResult<(Reduction, Option<Box<Custom>>)> {
    let Ok(name) = op.cast::<PyString>() else {
        let custom = Box::new(Custom::new(op).map_err(|_| unknown(op))?);
        return Ok((Reduction::User(&raw const *custom), Some(custom)));
    };
    let name = name.to_str()?;
    let op = Op::ALL.into_iter().find(|op| op.name() == name).ok_or_else(|| unknown(op))?;
    let builtin = match (element, op) {
        (Element::Number(datatype), _) => Reduction::Builtin(datatype, op),
        // As in NumPy, the result is a truth value too.
        (Element::Bool, Op::Sum | Op::Max) => Reduction::Builtin(Datatype::U8, Op::LogicalOr),
        (Element::Bool, Op::Product | Op::Min) => Reduction::Builtin(Datatype::U8, Op::LogicalAnd),
        (Element::Bool, Op::Avg) => {
            return Err(invalid("truth values have no average; convert them to numbers"));
        }
        (Element::Bool, _) => Reduction::Builtin(Datatype::U8, op),
        (Element::Opaque, _) => {
            return Err(invalid(
                "its dtype is not a number in this machine's byte order; convert it, name the type with `dtype`, or \
                 pass an allhands.Custom as `op`",
            ));
        }
    };
    Ok((builtin, None))
}

#[cold]
fn unknown(op: &Bound<'_, PyAny>) -> PyErr {
    invalid(format!(
        "there is no op {op:?}; use an allhands.Custom or one of {}",
        Op::ALL.map(Op::name).join(", ")
    ))
}

impl Custom {
    fn new(op: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = op.py();
        Ok(Self {
            combine: op.getattr(intern!(py, "_combine"))?.unbind(),
            element: op.getattr(intern!(py, "_itemsize"))?.extract()?,
            commutative: op.getattr(intern!(py, "_commutative"))?.is_truthy()?,
        })
    }

    /// The function gets copies, since it could keep what it is given.
    ///
    /// # Safety
    /// As for [`Combine::combine`].
    unsafe fn call(
        &self,
        py: Python<'_>,
        into: *mut u8,
        operands: [*const u8; 2],
        len: usize,
    ) -> PyResult<()> {
        // SAFETY: both operands hold `len` bytes.
        let [left, right] = operands.map(|it| PyBytes::new(py, unsafe { slice::from_raw_parts(it, len) }));
        let result = Buffer::new("result", &self.combine.bind(py).call1((left, right))?, false)?;
        if result.len != len {
            return Err(invalid(format!("a custom op returned {} bytes for operands of {len}", result.len)));
        }
        // SAFETY: both hold `len` bytes.
        unsafe { ptr::copy(result.start, into, len) };
        Ok(())
    }
}

impl Combine for Custom {
    fn element(&self) -> usize {
        self.element
    }

    fn is_commutative(&self) -> bool {
        self.commutative
    }

    unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        let call = |py: Python<'_>| {
            // SAFETY: both operands and `into` hold `bytes` bytes, and `into` is written only after they are copied.
            let result = unsafe { self.call(py, into, [left, right], bytes) };
            result.map_err(|error| error.write_unraisable(py, Some(self.combine.bind(py)))).ok()
        };
        let was_combining = IS_COMBINING.replace(true);
        let has_failed = bytes > 0 && Python::try_attach(call).flatten().is_none();
        IS_COMBINING.set(was_combining);
        if has_failed {
            // The engine fails the operation on any unwinding, and this kind prints nothing.
            panic::resume_unwind(Box::new(()));
        }
    }
}
