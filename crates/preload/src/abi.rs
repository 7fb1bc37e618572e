//! The constants in which the three binary interfaces of MPI differ.

use std::ffi::c_int;
use std::ops::RangeInclusive;

use crate::Word;
use crate::loader::Library;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// MPICH, Intel MPI and their relatives. Handles are `int`s.
    Mpich,
    /// Handles are the addresses of exported objects.
    OpenMpi,
    /// That of MPI 5.0. Handles are pointers, and the predefined ones are small numbers.
    Standard,
}

/// A predefined handle: MPICH's value, the standard's, and Open MPI's object without its `ompi_mpi_`.
#[derive(Clone, Copy)]
pub struct Predefined(pub u32, pub u16, pub &'static str);

pub const COMM_NULL: Predefined = Predefined(0x0400_0000, 0x100, "comm_null");
pub const COMM_WORLD: Predefined = Predefined(0x4400_0000, 0x101, "comm_world");
pub const COMM_SELF: Predefined = Predefined(0x4400_0001, 0x102, "comm_self");
pub const DATATYPE_NULL: Predefined = Predefined(0x0c00_0000, 0x200, "datatype_null");
pub const BYTE: Predefined = Predefined(0x4c00_010d, 0x247, "byte");
pub const PACKED: Predefined = Predefined(0x4c00_010f, 0x207, "packed");
pub const BOR: Predefined = Predefined(0x5800_0008, 0x29, "op_bor");
pub const ERRORS_RETURN: Predefined = Predefined(0x5400_0001, 0x143, "errors_return");
pub const STANDARD_FILE_NULL: Word = 0x118;

/// `MPI_UNDEFINED`, the same in all.
pub const UNDEFINED: c_int = -32766;

pub struct Abi {
    pub family: Family,
    /// The bits of an argument that belong to a handle.
    pub handle_mask: Word,
    pub in_place: Word,
    pub status_ignore: Word,
    /// `MPI_ROOT`.
    pub root: c_int,
    pub combiners: Combiners,
    pub errors: ErrorClasses,
}

/// Values of `MPI_COMBINER_*`.
pub struct Combiners {
    pub named: c_int,
    /// Those of `MPI_Type_create_f90_*`, whose types count as predefined.
    pub f90: RangeInclusive<c_int>,
    /// Dup, contiguous, vector, hvector and resized: they repeat one type at a constant stride.
    pub strided: [c_int; 5],
}

/// Values of `MPI_ERR_*`.
pub struct ErrorClasses {
    pub arg: c_int,
    pub truncate: c_int,
    pub other: c_int,
    pub no_mem: c_int,
    /// `MPIX_ERR_PROC_FAILED` and `MPIX_ERR_REVOKED`, which only an MPI with `MPIX_Comm_revoke` knows.
    pub proc_failed: c_int,
    pub revoked: c_int,
}

impl Abi {
    /// The interface of this library, if it is one of the three.
    pub fn of(library: &Library) -> Option<Self> {
        let family = Family::of(library)?;
        let (in_place, status_ignore, root) =
            if family == Family::Mpich { (Word::MAX, 1, -3) } else { (1, 0, -4) };
        let (named, f90, strided) = match family {
            Family::Mpich => (1, 15..=17, [2, 3, 4, 6, 18]),
            Family::OpenMpi => (0, 14..=16, [1, 2, 3, 5, 17]),
            Family::Standard => (101, 113..=115, [102, 103, 104, 105, 116]),
        };
        let [arg, truncate, other, no_mem] =
            if family == Family::Mpich { [12, 14, 15, 34] } else { [13, 15, 16, 39] };
        let [proc_failed, revoked] = match (family, library.own("PMPIX_Comm_revoke")) {
            (Family::Mpich, Some(_)) => [101, 103],
            (Family::OpenMpi, Some(_)) => [75, 77],
            _ => [other, other],
        };
        Some(Self {
            family,
            handle_mask: if family == Family::Mpich { u32::MAX as Word } else { Word::MAX },
            in_place,
            status_ignore,
            root,
            combiners: Combiners { named, f90, strided },
            errors: ErrorClasses { arg, truncate, other, no_mem, proc_failed, revoked },
        })
    }
}

impl Family {
    fn of(library: &Library) -> Option<Self> {
        let (mut major, mut minor): (c_int, c_int) = (0, 0);
        // The native libraries export this too, and answer -1.
        if let Some(function) = library.own("PMPI_Abi_get_version") {
            // SAFETY: the function takes two places for an `int`, and may be called before `MPI_Init`.
            unsafe { crate::symbol::call(function, [(&raw mut major) as Word, (&raw mut minor) as Word]) };
        }
        match major {
            1 => Some(Self::Standard),
            2.. => None,
            _ if library.own("ompi_mpi_comm_self").is_some() => Some(Self::OpenMpi),
            _ => library.own("MPIR_Dup_fn").map(|_| Self::Mpich),
        }
    }
}

impl Predefined {
    /// `None` if Open MPI was built without it.
    pub fn value(self, family: Family, library: &Library) -> Option<Word> {
        match family {
            Family::Mpich => Some(self.0 as Word),
            Family::Standard => Some(self.1.into()),
            Family::OpenMpi => library.object(&format!("ompi_mpi_{}", self.2)).map(Into::into),
        }
    }
}
