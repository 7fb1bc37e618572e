//! MPI's predefined datatypes and operations, and the reductions that they stand for.

use std::sync::OnceLock;

use allhands_core::kernels::Kernel;
use allhands_core::{Combine, Datatype, Op, Reduction};
use hashbrown::HashMap;

use crate::abi::{self, Predefined};
use crate::datatype::Layout;
use crate::mpi::Handle;
use crate::pairs;

/// The groups by which the MPI standard says which operations apply to a datatype.
#[derive(Clone, Copy)]
pub enum Class {
    /// C's integers.
    Signed,
    Unsigned,
    /// Fortran's integers, and MPI's own. They have no logical operations.
    Integer,
    Real,
    Complex,
    LongDouble,
    LongDoubleComplex,
    Bool,
    /// Fortran's.
    Logical,
    Byte,
    /// A value and an index, with the function that gives their `MINLOC` or `MAXLOC`.
    Pair(fn(Op) -> &'static dyn Combine),
    /// It has no reductions.
    Opaque,
}

/// Any other named datatype is moved like a derived one, and its reductions go to the MPI.
const DATATYPES: &[(Class, Predefined)] = &[
    (Class::Signed, Predefined(0x4c00_0405, 0x209, "int")),
    (Class::Signed, Predefined(0x4c00_0203, 0x208, "short")),
    (Class::Signed, Predefined(0x4c00_0807, 0x20a, "long")),
    (Class::Signed, Predefined(0x4c00_0809, 0x20b, "long_long_int")),
    (Class::Signed, Predefined(0x4c00_0118, 0x244, "signed_char")),
    (Class::Signed, Predefined(0x4c00_0137, 0x240, "int8_t")),
    (Class::Signed, Predefined(0x4c00_0238, 0x248, "int16_t")),
    (Class::Signed, Predefined(0x4c00_0439, 0x250, "int32_t")),
    (Class::Signed, Predefined(0x4c00_083a, 0x258, "int64_t")),
    (Class::Unsigned, Predefined(0x4c00_0406, 0x20d, "unsigned")),
    (Class::Unsigned, Predefined(0x4c00_0204, 0x20c, "unsigned_short")),
    (Class::Unsigned, Predefined(0x4c00_0808, 0x20e, "unsigned_long")),
    (Class::Unsigned, Predefined(0x4c00_0819, 0x20f, "unsigned_long_long")),
    (Class::Unsigned, Predefined(0x4c00_0102, 0x245, "unsigned_char")),
    (Class::Unsigned, Predefined(0x4c00_013b, 0x241, "uint8_t")),
    (Class::Unsigned, Predefined(0x4c00_023c, 0x249, "uint16_t")),
    (Class::Unsigned, Predefined(0x4c00_043d, 0x251, "uint32_t")),
    (Class::Unsigned, Predefined(0x4c00_083e, 0x259, "uint64_t")),
    (Class::Integer, Predefined(0x4c00_041b, 0x219, "integer")),
    (Class::Integer, Predefined(0x4c00_012d, 0x2c1, "integer1")),
    (Class::Integer, Predefined(0x4c00_022f, 0x2c9, "integer2")),
    (Class::Integer, Predefined(0x4c00_0430, 0x2d1, "integer4")),
    (Class::Integer, Predefined(0x4c00_0831, 0x2d9, "integer8")),
    (Class::Integer, Predefined(0x4c00_0843, 0x201, "aint")),
    (Class::Integer, Predefined(0x4c00_0844, 0x203, "offset")),
    (Class::Integer, Predefined(0x4c00_0845, 0x202, "count")),
    (Class::Real, Predefined(0x4c00_040a, 0x210, "float")),
    (Class::Real, Predefined(0x4c00_080b, 0x214, "double")),
    (Class::Real, Predefined(0x4c00_041c, 0x21a, "real")),
    (Class::Real, Predefined(0x4c00_081f, 0x21c, "dblprec")),
    (Class::Real, Predefined(0x4c00_0427, 0x2d2, "real4")),
    (Class::Real, Predefined(0x4c00_0829, 0x2da, "real8")),
    (Class::Complex, Predefined(0x4c00_0840, 0x212, "c_float_complex")),
    (Class::Complex, Predefined(0x4c00_1041, 0x216, "c_double_complex")),
    (Class::Complex, Predefined(0x4c00_0834, 0x213, "cxx_cplex")),
    (Class::Complex, Predefined(0x4c00_1035, 0x217, "cxx_dblcplex")),
    (Class::Complex, Predefined(0x4c00_081e, 0x21b, "cplex")),
    (Class::Complex, Predefined(0x4c00_1022, 0x21d, "dblcplex")),
    (Class::Complex, Predefined(0x4c00_0828, 0x2db, "complex8")),
    (Class::Complex, Predefined(0x4c00_102a, 0x2e3, "complex16")),
    (Class::LongDouble, Predefined(0x4c00_100c, 0x220, "long_double")),
    (Class::LongDoubleComplex, Predefined(0x4c00_2042, 0x224, "c_long_double_complex")),
    (Class::LongDoubleComplex, Predefined(0x4c00_2036, 0x225, "cxx_ldblcplex")),
    (Class::Bool, Predefined(0x4c00_013f, 0x238, "c_bool")),
    (Class::Bool, Predefined(0x4c00_0133, 0x239, "cxx_bool")),
    (Class::Logical, Predefined(0x4c00_041d, 0x218, "logical")),
    (Class::Logical, Predefined(0x4c00_0147, 0x2c0, "logical1")),
    (Class::Logical, Predefined(0x4c00_0248, 0x2c8, "logical2")),
    (Class::Logical, Predefined(0x4c00_0449, 0x2d0, "logical4")),
    (Class::Logical, Predefined(0x4c00_084a, 0x2d8, "logical8")),
    (Class::Pair(pairs::of::<f32, i32>), Predefined(0x8c00_0000, 0x228, "float_int")),
    (Class::Pair(pairs::of::<f64, i32>), Predefined(0x8c00_0001, 0x229, "double_int")),
    (Class::Pair(pairs::of::<i64, i32>), Predefined(0x8c00_0002, 0x22a, "long_int")),
    (Class::Pair(pairs::of::<i16, i32>), Predefined(0x8c00_0003, 0x22c, "short_int")),
    (Class::Pair(pairs::of::<pairs::LongDouble, i32>), Predefined(0x8c00_0004, 0x22d, "longdbl_int")),
    (Class::Pair(pairs::of::<i32, i32>), Predefined(0x4c00_0816, 0x22b, "2int")),
    (Class::Pair(pairs::of::<i32, i32>), Predefined(0x4c00_0820, 0x232, "2integer")),
    (Class::Pair(pairs::of::<f32, f32>), Predefined(0x4c00_0821, 0x230, "2real")),
    (Class::Pair(pairs::of::<f64, f64>), Predefined(0x4c00_1023, 0x231, "2dblprec")),
    (Class::Opaque, Predefined(0x4c00_0101, 0x243, "char")),
    (Class::Opaque, Predefined(0x4c00_011a, 0x21e, "character")),
    (Class::Opaque, abi::PACKED),
    (Class::Byte, abi::BYTE),
];

const OPERATIONS: &[(Op, Predefined)] = &[
    (Op::Sum, Predefined(0x5800_0003, 0x21, "op_sum")),
    (Op::Max, Predefined(0x5800_0001, 0x23, "op_max")),
    (Op::Min, Predefined(0x5800_0002, 0x22, "op_min")),
    (Op::Product, Predefined(0x5800_0004, 0x24, "op_prod")),
    (Op::LogicalAnd, Predefined(0x5800_0005, 0x30, "op_land")),
    (Op::LogicalOr, Predefined(0x5800_0007, 0x31, "op_lor")),
    (Op::LogicalXor, Predefined(0x5800_0009, 0x32, "op_lxor")),
    (Op::BitAnd, Predefined(0x5800_0006, 0x28, "op_band")),
    (Op::BitXor, Predefined(0x5800_000a, 0x2a, "op_bxor")),
    (Op::MinLoc, Predefined(0x5800_000b, 0x38, "op_minloc")),
    (Op::MaxLoc, Predefined(0x5800_000c, 0x39, "op_maxloc")),
    (Op::BitOr, abi::BOR),
];

pub struct Named {
    pub class: Class,
    /// The MPI is asked at first use, since it may lack the type.
    pub layout: OnceLock<Option<Layout>>,
}

/// The tables above, by this MPI's handles.
pub struct Tables {
    datatypes: HashMap<Handle, Named>,
    operations: Vec<(Handle, Op)>,
}

impl Tables {
    pub fn new(handle: impl Fn(Predefined) -> Option<Handle>) -> Self {
        let named = |&(class, it): &(Class, _)| Some((handle(it)?, Named { class, layout: OnceLock::new() }));
        Self {
            datatypes: DATATYPES.iter().filter_map(named).collect(),
            operations: OPERATIONS.iter().filter_map(|&(op, it)| Some((handle(it)?, op))).collect(),
        }
    }

    #[inline(always)]
    pub fn datatype(&self, handle: Handle) -> Option<&Named> {
        self.datatypes.get(&handle)
    }

    #[inline(always)]
    pub fn operation(&self, handle: Handle) -> Option<Op> {
        self.operations.iter().find(|(known, _)| *known == handle).map(|&(_, op)| op)
    }
}

impl Class {
    /// `op` on packed elements of `size` bytes, if the standard defines it and there is a kernel for it.
    #[inline(always)]
    pub fn reduction(self, size: usize, op: Op) -> Option<Reduction> {
        use Datatype::*;
        use Op::*;
        let sized = |datatypes: &[Datatype]| datatypes.iter().copied().find(|it| it.size() == size);
        let (signed, unsigned) = (|| sized(&[I32, I64, I8, I16]), || sized(&[U8, U32, U64, U16]));
        let (datatype, op) = match (self, op) {
            (Self::Pair(of), MinLoc | MaxLoc) => {
                return Some(of(op)).filter(|it| it.element() == size).map(|it| Reduction::User(it));
            }
            (Self::Integer, LogicalAnd | LogicalOr | LogicalXor) => return None,
            (Self::Signed | Self::Integer, _) => (signed(), op),
            (Self::Unsigned, _)
            | (Self::Bool, LogicalAnd | LogicalOr | LogicalXor)
            | (Self::Byte, BitAnd | BitOr | BitXor) => (unsigned(), op),
            // `.true.` is 1 or -1, depending on the compiler. Bitwise operations keep whichever it is.
            (Self::Logical, LogicalAnd) => (unsigned(), BitAnd),
            (Self::Logical, LogicalOr) => (unsigned(), BitOr),
            (Self::Logical, LogicalXor) => (unsigned(), BitXor),
            (Self::Real, _) => (sized(&[F64, F32]), op),
            (Self::Complex, _) => (sized(&[ComplexF64, ComplexF32]), op),
            (Self::LongDouble, _) => (sized(&[F80]), op),
            (Self::LongDoubleComplex, _) => (sized(&[ComplexF80]), op),
            _ => return None,
        };
        datatype.filter(|&it| Kernel::new(it, op, false).is_some()).map(|it| Reduction::Builtin(it, op))
    }
}
