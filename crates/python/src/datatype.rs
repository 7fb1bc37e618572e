//! What a buffer's elements are, from each of the ways in which Python says it.

use allhands_core::Datatype::{self, *};
use pyo3::intern;
use pyo3::prelude::*;

use crate::error::invalid;

/// The values of DLPack's `DLDataTypeCode`.
pub mod code {
    pub const INT: u8 = 0;
    pub const UINT: u8 = 1;
    pub const FLOAT: u8 = 2;
    pub const BFLOAT: u8 = 4;
    pub const COMPLEX: u8 = 5;
    pub const BOOL: u8 = 6;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Number(Datatype),
    /// A byte that is 0 or 1.
    Bool,
    /// Plain data that no kernel knows: text, dates, records, or numbers in the other byte order.
    Opaque,
}

impl Element {
    pub fn name(self) -> String {
        match self {
            Self::Number(datatype) => name(datatype),
            Self::Bool => "bool".into(),
            Self::Opaque => "of no known type".into(),
        }
    }

    /// From the `format` of the buffer protocol, for items of `size` bytes. `None` if they hold Python objects.
    #[inline]
    pub fn of_format(format: &[u8], size: usize) -> Option<Self> {
        let native = if cfg!(target_endian = "little") { b'<' } else { b'>' };
        let format = match format {
            [first, rest @ ..] if [b'@', b'=', b'^', native].contains(first) => rest,
            all => all,
        };
        let datatype = match format {
            b"?" => return Some(Self::Bool),
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => sized(&[I8, I16, I32, I64], size),
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => sized(&[U8, U16, U32, U64], size),
            b"e" | b"f" | b"d" => sized(&[F16, F32, F64], size),
            b"Zf" | b"Zd" | b"F" | b"D" => sized(&[ComplexF32, ComplexF64], size),
            b"g" if cfg!(target_arch = "x86_64") => Some(F80),
            b"Zg" if cfg!(target_arch = "x86_64") => Some(ComplexF80),
            record => return Self::of_record(record, size),
        };
        Some(datatype.map_or(Self::Opaque, Self::Number))
    }

    /// A record's format is like `T{d:value:q:index:}`. A value and an index of the same width make a pair.
    #[cold]
    fn of_record(format: &[u8], size: usize) -> Option<Self> {
        let fields = format.strip_prefix(b"T{").and_then(|rest| rest.strip_suffix(b":}")).unwrap_or(format);
        let codes: Vec<&[u8]> = fields.split(|&byte| byte == b':').step_by(2).collect();
        if codes.iter().any(|code| code.contains(&b'O')) {
            return None;
        }
        let half = |code: &[u8]| {
            let width = match code.last() {
                Some(b'i' | b'I' | b'f') => 4,
                Some(b'l' | b'L' | b'q' | b'Q' | b'd') => 8,
                _ => return None,
            };
            Self::of_format(code, width).filter(|_| 2 * width == size)
        };
        let pair = match codes[..] {
            [value, index] => half(value).zip(half(index)),
            _ => None,
        };
        let Some((Self::Number(value), Self::Number(I32 | U32 | I64 | U64))) = pair else {
            return Some(Self::Opaque);
        };
        let name = format!("located_{value}");
        Some(Datatype::ALL.into_iter().find(|it| it.name() == name).map_or(Self::Opaque, Self::Number))
    }

    /// From the type code of DLPack, for items of `size` bytes.
    pub fn of_dlpack(code: u8, size: usize) -> Self {
        let candidates: &[Datatype] = match code {
            code::INT => &[I8, I16, I32, I64, I128],
            code::UINT => &[U8, U16, U32, U64, U128],
            code::FLOAT => &[F16, F32, F64],
            code::BFLOAT => &[Bf16],
            code::COMPLEX => &[ComplexF32, ComplexF64],
            code::BOOL if size == 1 => return Self::Bool,
            _ => &[],
        };
        sized(candidates, size).map_or(Self::Opaque, Self::Number)
    }
}

/// The name that NumPy and PyTorch would give it. Our own, such as `i8`, mean other types to NumPy.
pub fn name(datatype: Datatype) -> String {
    let ours = datatype.name();
    let (kind, bits) = ours.split_at(ours.trim_end_matches(char::is_numeric).len());
    match (datatype, kind) {
        (ComplexF32 | ComplexF64, _) => format!("complex{}", 8 * datatype.size()),
        (_, "u") => format!("uint{bits}"),
        (_, "i") => format!("int{bits}"),
        (_, "f") => format!("float{bits}"),
        (_, "bf") => format!("bfloat{bits}"),
        _ => ours.into(),
    }
}

/// The datatype of a `dtype` argument: `"float32"`, `numpy.float32`, `numpy.dtype("f4")` or `torch.float32`.
pub fn named(dtype: &Bound<'_, PyAny>) -> PyResult<Datatype> {
    let text = dtype.getattr_opt(intern!(dtype.py(), "__name__"))?.as_ref().unwrap_or(dtype).str()?;
    let wanted = text.to_str()?.trim_start_matches("torch.");
    Datatype::ALL.into_iter().find(|&it| name(it) == wanted).ok_or_else(|| {
        invalid(format!("there is no dtype {wanted:?}; use one of {}", Datatype::ALL.map(name).join(", ")))
    })
}

#[inline]
fn sized(candidates: &[Datatype], size: usize) -> Option<Datatype> {
    candidates.iter().copied().find(|datatype| datatype.size() == size)
}
