//! The datatypes and the operations.

macro_rules! named_enum {
    ($(#[$about:meta])* $enum:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        pub enum $enum { $($(#[$doc])* $variant,)* }

        impl $enum {
            /// Every value, in the order of their numbers.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// The name in messages and on command lines.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The inverse of `as u8`.
            #[inline]
            pub const fn from_u8(number: u8) -> Option<Self> {
                if (number as usize) < Self::ALL.len() { Some(Self::ALL[number as usize]) } else { None }
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

named_enum! {
    /// What a buffer holds.
    Datatype {
        /// `i8`.
        I8 = "i8",
        /// `i16`.
        I16 = "i16",
        /// `i32`.
        I32 = "i32",
        /// `i64`.
        I64 = "i64",
        /// `i128`.
        I128 = "i128",
        /// `u8`.
        U8 = "u8",
        /// `u16`.
        U16 = "u16",
        /// `u32`.
        U32 = "u32",
        /// `u64`.
        U64 = "u64",
        /// `u128`.
        U128 = "u128",
        /// IEEE 754 binary16.
        F16 = "f16",
        /// bfloat16: the upper half of an `f32`.
        Bf16 = "bf16",
        /// `f32`.
        F32 = "f32",
        /// `f64`.
        F64 = "f64",
        /// Two `f32`: real, then imaginary.
        ComplexF32 = "complex_f32",
        /// Two `f64`: real, then imaginary.
        ComplexF64 = "complex_f64",
        /// The x87 `long double`, padded to 16 bytes. It has kernels on x86-64 only.
        F80 = "f80",
        /// Two [`F80`](Self::F80): real, then imaginary.
        ComplexF80 = "complex_f80",
        /// [`Located<i32, u32>`].
        LocatedI32 = "located_i32",
        /// [`Located<u32, u32>`].
        LocatedU32 = "located_u32",
        /// [`Located<f32, u32>`].
        LocatedF32 = "located_f32",
        /// [`Located<i64, u64>`].
        LocatedI64 = "located_i64",
        /// [`Located<u64, u64>`].
        LocatedU64 = "located_u64",
        /// [`Located<f64, u64>`].
        LocatedF64 = "located_f64",
    }
}

impl Datatype {
    /// The bytes in one element: always a power of two.
    #[inline]
    pub const fn size(self) -> usize {
        use Datatype::*;
        match self {
            I8 | U8 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | ComplexF32 | LocatedI32 | LocatedU32 | LocatedF32 => 8,
            I128 | U128 | ComplexF64 | F80 | LocatedI64 | LocatedU64 | LocatedF64 => 16,
            ComplexF80 => 32,
        }
    }

    /// Whether this is a 16-bit float, which can accumulate in `f32`.
    #[inline]
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }
}

named_enum! {
    /// How two elements become one.
    Op {
        /// For all numbers.
        Sum = "sum",
        /// For all numbers.
        Product = "product",
        /// For integers and real floats.
        Min = "min",
        /// For integers and real floats.
        Max = "max",
        /// The sum divided by the team's size, for all numbers.
        Avg = "avg",
        /// For integers.
        LogicalAnd = "logical_and",
        /// For integers.
        LogicalOr = "logical_or",
        /// For integers.
        LogicalXor = "logical_xor",
        /// For integers.
        BitAnd = "bit_and",
        /// For integers.
        BitOr = "bit_or",
        /// For integers.
        BitXor = "bit_xor",
        /// The [`Located`] pair with the least value.
        MinLoc = "minloc",
        /// The [`Located`] pair with the greatest value.
        MaxLoc = "maxloc",
    }
}

/// A value and where it was found. The index is as wide as the value, so there is no padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Located<V, I> {
    /// What is compared.
    pub value: V,
    /// What breaks ties: the lower one wins.
    pub index: I,
}
