//! Who calls the library, and the precautions that the MPI libraries need.
//!
//! Open MPI, its OpenSHMEM and MPICH decide on each rank whether to offer a call, and rerun a refused or
//! failed call on that rank alone. Open MPI also ignores the status of a non-blocking collective.

use allhands_core::{Collective, Error, Operation};
use allhands_frontend::variables;

use crate::failure::{Result, unsupported};
use crate::shared_object::SharedObject;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Client {
    OpenMpi,
    OpenShmem,
    Mpich,
    #[default]
    Other,
}

impl Client {
    /// Open MPI gives a prefix for its variables. MPICH gives none, and its derivatives rename its
    /// library, so it is known by the call coming from the library that implements MPI.
    pub fn identify(prefix: Option<&str>) -> Self {
        match prefix {
            Some("OMPI") => Self::OpenMpi,
            Some("OSHMEM") => Self::OpenShmem,
            None if SharedObject::caller().is_some_and(|caller| caller.defines(c"PMPI_Init")) => Self::Mpich,
            _ => Self::Other,
        }
    }

    pub fn is_mpi(self) -> bool {
        matches!(self, Self::OpenMpi | Self::Mpich)
    }

    /// Its name, if it answers an error by running the call itself, without telling the other ranks.
    pub fn with_fallback(self) -> Option<&'static str> {
        match self {
            Self::OpenMpi | Self::OpenShmem => Some("Open MPI"),
            Self::Mpich => Some("MPICH"),
            Self::Other => None,
        }
    }

    /// How a legal program of this client can make the ranks' calls differ, and what to do about it.
    pub fn mismatch_advice(self) -> Option<&'static str> {
        macro_rules! advice {
            ($mpi:literal, $switch:literal) => {
                concat!(
                    "If the program does make the same calls on all ranks, an earlier or this call probably had a \
                     derived datatype on some ranks and a predefined one on others: ",
                    $mpi,
                    " then runs it itself on the former, and hands it to allhands on the latter. Pass the same \
                     kind of datatype on all ranks, or leave that collective to ",
                    $mpi,
                    ", as in ",
                    $switch
                )
            };
        }
        match self {
            Self::OpenMpi => Some(advice!("Open MPI", "--mca coll_ucc_cts ^bcast")),
            Self::Mpich => Some(advice!("MPICH", "UCC_TL_UCP_TUNE=bcast:0")),
            Self::OpenShmem | Self::Other => None,
        }
    }

    /// Whether ranks with a derived datatype may run a call in the MPI, while the others pass it to this library.
    pub fn mixes_datatypes(self) -> Result<bool> {
        let is_uniform = variables::is_second_of("ALLHANDS_MPI_DATATYPES", ["mixed", "uniform"]);
        Ok(!is_uniform.map_err(Error::settings)? && self.is_mpi())
    }
}

/// Refuses the calls that UCC refuses too, or skips because they are empty. Under UCC they work even if only some
/// ranks pass them on, and they would not if we ran them. A reduction has the same datatype on all ranks, so all
/// pass it on or none does.
#[inline(always)]
pub fn refuse_if_ranks_may_disagree(operation: &Operation) -> Result {
    use Collective::*;
    let calls = match operation.collective {
        Scatter => "a scatter",
        Alltoall | Alltoallv if operation.in_place => "an in-place alltoall",
        Allgather | Alltoall | Bcast | Gather if operation.bytes == 0 => "an empty call",
        _ => return Ok(()),
    };
    unsupported!(
        "{calls} is left to MPI, as UCC leaves it; if no call has a derived datatype on some ranks only, \
         set ALLHANDS_MPI_DATATYPES=uniform"
    )
}
