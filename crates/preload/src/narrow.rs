//! Passes a large-count call to an MPI that has only the forms with `int`.
//!
//! Programs such as mpi4py call `MPI_X_c` if any library defines it, and this one always does.

use std::ffi::c_int;

use crate::Word;
use crate::mpi::{Handle, Mpi};
use crate::symbol::Symbol;

/// What an argument is, if its width depends on the form.
#[derive(Clone, Copy)]
pub enum Kind {
    Count,
    /// Counts or displacements, one for each rank of the remote group if there is one.
    Array,
    /// One for each rank of the local group.
    LocalArray,
    /// Significant only if the send buffer, the first argument, is not `MPI_IN_PLACE`.
    SendArray,
    /// Significant only at the root, which is the last argument but one.
    RootArray,
    Other,
}

/// Calls `large` if the MPI has it, and otherwise `small`. The communicator is the last argument.
///
/// # Safety
/// These are the arguments of `large`, and `kinds` describes them.
#[inline(never)]
pub unsafe fn pass_on<const N: usize>(
    large: &Symbol,
    small: &Symbol,
    kinds: [Kind; N],
    mut arguments: [Word; N],
) -> c_int {
    // SAFETY: either function gets its own arguments, and `arrays` outlives the call.
    unsafe {
        let Some(mpi) = Mpi::get().filter(|_| large.real().is_none()) else {
            return large.pass_on(arguments);
        };
        let (comm, mut arrays) = (mpi.handle(arguments[N - 1]), Vec::new());
        match narrow(mpi, comm, &kinds, &mut arguments, &mut arrays) {
            Some(()) => small.pass_on(arguments),
            None => {
                allhands_frontend::print(
                    "a count or displacement does not fit in an int, which this MPI needs",
                );
                mpi.raise(comm, mpi.abi.errors.arg)
            }
        }
    }
}

/// Replaces each array by a narrow copy in `arrays`. `None` if a value does not fit.
unsafe fn narrow(
    mpi: &Mpi,
    comm: Handle,
    kinds: &[Kind],
    arguments: &mut [Word],
    arrays: &mut Vec<Vec<c_int>>,
) -> Option<()> {
    if comm == mpi.comm_null {
        return Some(());
    }
    let (is_inter, local) = (mpi.is_inter(comm).unwrap_or(false), mpi.size(comm).unwrap_or(0));
    let (remote, as_root) = match is_inter {
        true => (mpi.remote_size(comm).unwrap_or(0), mpi.abi.root),
        false => (local, mpi.rank(comm).unwrap_or(0) as c_int),
    };
    let (is_in_place, is_root) =
        (arguments[0] == mpi.abi.in_place, arguments[arguments.len() - 2] as c_int == as_root);
    for (kind, argument) in kinds.iter().zip(arguments) {
        let length = match kind {
            Kind::Count => c_int::try_from(*argument as isize).ok().map(|_| 0)?,
            Kind::LocalArray => local,
            Kind::Array => remote,
            Kind::SendArray if !is_in_place => remote,
            Kind::RootArray if is_root => remote,
            _ => 0,
        };
        if length > 0 && *argument != 0 {
            // SAFETY: the array is significant here, so it has that many entries of 64 bits.
            let wide = unsafe { std::slice::from_raw_parts(*argument as *const i64, length) };
            let array = wide.iter().map(|&entry| entry.try_into().ok()).collect::<Option<Vec<c_int>>>()?;
            *argument = array.as_ptr() as Word;
            arrays.push(array);
        }
    }
    Some(())
}
