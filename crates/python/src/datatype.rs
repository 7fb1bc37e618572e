//! What a buffer's elements are, from each of the ways in which Python says it.

use allhands_core::Datatype::{self, *};
use pyo3::prelude::*;

use crate::error::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Number(Datatype),
    /// A byte that is 0 or 1.
    Bool,
    /// Plain data that no kernel knows: text, dates, records, or numbers in the other byte order.
    Opaque,
}

impl Element {
    pub fn name(self) -> &'static str {
        match self {
            Self::Number(datatype) => datatype.name(),
            Self::Bool => "bool",
            Self::Opaque => "of no known type",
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
        Some(Self::of_name(&format!("located_{value}")))
    }

    /// From the type code of DLPack, for items of `size` bytes.
    pub fn of_dlpack(code: u8, size: usize) -> Self {
        let candidates: &[Datatype] = match code {
            0 => &[I8, I16, I32, I64, I128],
            1 => &[U8, U16, U32, U64, U128],
            2 => &[F16, F32, F64],
            4 => &[Bf16],
            5 => &[ComplexF32, ComplexF64],
            6 if size == 1 => return Self::Bool,
            _ => &[],
        };
        sized(candidates, size).map_or(Self::Opaque, Self::Number)
    }

    /// From our name, such as `f32`, or that of NumPy and PyTorch, such as `float32`.
    pub fn of_name(name: &str) -> Self {
        let long = [("uint", "u"), ("int", "i"), ("float", "f"), ("bfloat", "bf")];
        let short = match name {
            "bool" => return Self::Bool,
            "complex64" => "complex_f32".into(),
            "complex128" => "complex_f64".into(),
            _ => long
                .iter()
                .find_map(|(long, short)| Some(format!("{short}{}", name.strip_prefix(long)?)))
                .unwrap_or_else(|| name.into()),
        };
        Datatype::ALL.into_iter().find(|it| it.name() == short).map_or(Self::Opaque, Self::Number)
    }
}

/// The datatype that a `dtype` argument names.
pub fn named(name: &str) -> PyResult<Datatype> {
    match Element::of_name(name) {
        Element::Number(datatype) => Ok(datatype),
        _ => Err(invalid(format!(
            "there is no dtype {name:?}; use one of {}",
            Datatype::ALL.map(Datatype::name).join(", ")
        ))),
    }
}

#[inline]
fn sized(candidates: &[Datatype], size: usize) -> Option<Datatype> {
    candidates.iter().copied().find(|datatype| datatype.size() == size)
}
