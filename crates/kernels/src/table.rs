//! Which function serves which datatype and operation, worked out at compile time.

use std::sync::LazyLock;

use crate::element::*;
use crate::halves::{Bf16, F16, Rounded};
use crate::isa::{Baseline, Isa};
use crate::loops::{self, combine_singly};
use crate::{Datatype, Located, Op};
#[cfg(target_arch = "x86_64")]
use crate::{isa::x86, x87::F80};

type Combine = unsafe fn(*mut u8, *const u8, *const u8, usize);
type Average = unsafe fn(*mut u8, usize, u32);
type Convert = unsafe fn(*mut u8, *const u8, usize);

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub combine: Combine,
    pub average: Average,
    pub widen: Convert,
    pub narrow: Convert,
    /// The size of what `combine` works on.
    pub element_size: usize,
    /// Whether `widen` and `narrow` do more than copy.
    pub is_half: bool,
}

type Row = [Option<Entry>; Op::ALL.len()];

/// All kernels of one instruction set. Only those that the processor has are ever handed out.
pub struct Table {
    pub name: &'static str,
    plain: [Row; Datatype::ALL.len()],
    wide_f16: Row,
    wide_bf16: Row,
}

impl Table {
    /// The tables that this processor can run, best first.
    pub fn supported() -> impl Iterator<Item = &'static Table> {
        [
            #[cfg(target_arch = "x86_64")]
            x86::has_avx512().then_some(const { &Table::of::<x86::Avx512>() }),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx2().then_some(const { &Table::of::<x86::Avx2>() }),
            Some(const { &Table::of::<Baseline>() }),
        ]
        .into_iter()
        .flatten()
    }

    #[inline]
    pub fn best() -> &'static Table {
        static BEST: LazyLock<&Table> =
            LazyLock::new(|| Table::supported().next().expect("the baseline is always supported"));
        *BEST
    }

    #[inline]
    pub fn find(&self, datatype: Datatype, op: Op, wide: bool) -> Option<&Entry> {
        let row = match (wide, datatype) {
            (false, _) => &self.plain[datatype as usize],
            (true, Datatype::F16) => &self.wide_f16,
            (true, Datatype::Bf16) => &self.wide_bf16,
            (true, _) => return None,
        };
        row[op as usize].as_ref()
    }

    const fn of<I: Isa>() -> Table {
        let mut plain = [[None; Op::ALL.len()]; Datatype::ALL.len()];
        let mut i = 0;
        while i < plain.len() {
            plain[i] = row::<I>(Datatype::ALL[i], Datatype::ALL[i]);
            i += 1;
        }
        let wide_f16 = row::<I>(Datatype::F16, Datatype::F32);
        let wide_bf16 = row::<I>(Datatype::Bf16, Datatype::F32);
        Table { name: I::NAME, plain, wide_f16, wide_bf16 }
    }
}

/// The kernels for data that is `stored` as one type and `computed` as another.
const fn row<I: Isa>(stored: Datatype, computed: Datatype) -> Row {
    let (widen, narrow): (Convert, Convert) = match stored {
        Datatype::F16 => (I::widen_f16, I::narrow_f16),
        Datatype::Bf16 => (I::widen::<Bf16>, I::narrow::<Bf16>),
        _ => (loops::copy, loops::copy),
    };
    let (average, element_size) = (average::<I>(computed), computed.size());
    let mut row = [None; Op::ALL.len()];
    let mut i = 0;
    while i < row.len() {
        if let Some(combine) = combine::<I>(computed, Op::ALL[i]) {
            row[i] = Some(Entry { combine, average, widen, narrow, element_size, is_half: stored.is_half() });
        }
        i += 1;
    }
    row
}

const fn combine<I: Isa>(datatype: Datatype, op: Op) -> Option<Combine> {
    macro_rules! integer {
        ($($loop:ident)::+, $bits:ty, ordered as $ordered:ty) => {
            match op {
                Op::Sum | Op::Avg => $($loop)::+::<$bits, Sum>,
                Op::Product => $($loop)::+::<$bits, Product>,
                Op::Min => $($loop)::+::<$ordered, Min>,
                Op::Max => $($loop)::+::<$ordered, Max>,
                Op::LogicalAnd => $($loop)::+::<$bits, LogicalAnd>,
                Op::LogicalOr => $($loop)::+::<$bits, LogicalOr>,
                Op::LogicalXor => $($loop)::+::<$bits, LogicalXor>,
                Op::BitAnd => I::combine::<u8, BitAnd>,
                Op::BitOr => I::combine::<u8, BitOr>,
                Op::BitXor => I::combine::<u8, BitXor>,
                Op::MinLoc | Op::MaxLoc => return None,
            }
        };
    }
    macro_rules! real {
        ($operator:ident => $function:expr) => {
            match op {
                Op::Sum | Op::Avg => {
                    type $operator = Sum;
                    $function
                }
                Op::Product => {
                    type $operator = Product;
                    $function
                }
                Op::Min => {
                    type $operator = Min;
                    $function
                }
                Op::Max => {
                    type $operator = Max;
                    $function
                }
                _ => return None,
            }
        };
    }
    macro_rules! complex {
        ($($loop:ident)::+, $part:ty) => {
            match op {
                Op::Sum | Op::Avg => $($loop)::+::<$part, Sum>,
                Op::Product => $($loop)::+::<[$part; 2], Product>,
                _ => return None,
            }
        };
    }
    macro_rules! located {
        ($value:ty, $index:ty) => {
            match op {
                Op::MinLoc => combine_singly::<Located<$value, $index>, MinLoc>,
                Op::MaxLoc => combine_singly::<Located<$value, $index>, MaxLoc>,
                _ => return None,
            }
        };
    }
    let function: Combine = match datatype {
        Datatype::I8 => integer!(I::combine, u8, ordered as i8),
        Datatype::I16 => integer!(I::combine, u16, ordered as i16),
        Datatype::I32 => integer!(I::combine, u32, ordered as i32),
        Datatype::I64 => integer!(I::combine, u64, ordered as i64),
        Datatype::I128 => integer!(combine_singly, u128, ordered as i128),
        Datatype::U8 => integer!(I::combine, u8, ordered as u8),
        Datatype::U16 => integer!(I::combine, u16, ordered as u16),
        Datatype::U32 => integer!(I::combine, u32, ordered as u32),
        Datatype::U64 => integer!(I::combine, u64, ordered as u64),
        Datatype::U128 => integer!(combine_singly, u128, ordered as u128),
        Datatype::F16 => real!(O => I::combine_f16::<O>),
        Datatype::Bf16 => real!(O => I::combine::<Bf16, Rounded<O>>),
        Datatype::F32 => real!(O => I::combine::<f32, O>),
        Datatype::F64 => real!(O => I::combine::<f64, O>),
        Datatype::ComplexF32 => complex!(I::combine, f32),
        Datatype::ComplexF64 => complex!(I::combine, f64),
        #[cfg(target_arch = "x86_64")]
        Datatype::F80 => real!(O => combine_singly::<F80, O>),
        #[cfg(target_arch = "x86_64")]
        Datatype::ComplexF80 => complex!(combine_singly, F80),
        #[cfg(not(target_arch = "x86_64"))]
        Datatype::F80 | Datatype::ComplexF80 => return None,
        Datatype::LocatedI32 => located!(i32, u32),
        Datatype::LocatedU32 => located!(u32, u32),
        Datatype::LocatedF32 => located!(f32, u32),
        Datatype::LocatedI64 => located!(i64, u64),
        Datatype::LocatedU64 => located!(u64, u64),
        Datatype::LocatedF64 => located!(f64, u64),
    };
    Some(function)
}

const fn average<I: Isa>(datatype: Datatype) -> Average {
    match datatype {
        Datatype::I8 => loops::average::<i8>,
        Datatype::I16 => loops::average::<i16>,
        Datatype::I32 => loops::average::<i32>,
        Datatype::I64 => loops::average::<i64>,
        Datatype::I128 => loops::average::<i128>,
        Datatype::U8 => loops::average::<u8>,
        Datatype::U16 => loops::average::<u16>,
        Datatype::U32 => loops::average::<u32>,
        Datatype::U64 => loops::average::<u64>,
        Datatype::U128 => loops::average::<u128>,
        Datatype::F16 => I::average::<F16>,
        Datatype::Bf16 => I::average::<Bf16>,
        Datatype::F32 | Datatype::ComplexF32 => I::average::<f32>,
        Datatype::F64 | Datatype::ComplexF64 => I::average::<f64>,
        #[cfg(target_arch = "x86_64")]
        Datatype::F80 | Datatype::ComplexF80 => loops::average::<F80>,
        _ => |_, _, _| {},
    }
}
