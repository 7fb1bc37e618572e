//! How a function of MPI is defined here, and how the definition that it hides is called.
//!
//! Each has two names. `PMPI_X` is needed because Fortran bindings and profilers call that. But the MPI calls
//! it too, on communicators that it may free unseen, so a call from inside the MPI goes straight back there.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::Word;
use crate::loader::{self, Address, Library};
use crate::mpi::Mpi;

/// The start and the length of the MPI library's mapping, for the entries to compare return addresses with.
pub static MPI_SPAN: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

pub fn note_span(library: &Library) {
    MPI_SPAN[0].store(library.span.start, Relaxed);
    MPI_SPAN[1].store(library.span.len(), Relaxed);
}

/// One of MPI's functions, by its name without `MPI_`.
pub struct Symbol {
    name: &'static str,
    real: OnceLock<Option<Address>>,
    outer: OnceLock<Option<Address>>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, real: OnceLock::new(), outer: OnceLock::new() }
    }

    /// The MPI's own `PMPI_X`.
    #[inline]
    pub fn real(&self) -> Option<Address> {
        *self.real.get_or_init(|| {
            let name = format!("PMPI_{}", self.name);
            Mpi::get().map_or_else(|| loader::anywhere(&name), |mpi| mpi.library.own(&name))
        })
    }

    /// The `MPI_X` that must see the call first: that of an unknown MPI, or of a profiler that was loaded
    /// after this library, whose own call of `PMPI_X` then comes back here.
    #[inline(always)]
    pub fn outer(&self) -> Option<Address> {
        *self.outer.get_or_init(|| self.find_outer())
    }

    #[cold]
    fn find_outer(&self) -> Option<Address> {
        let name = format!("MPI_{}", self.name);
        match Mpi::get() {
            Some(mpi) => loader::next(&name).filter(|next| !mpi.library.span.contains(&next.get())),
            None => loader::anywhere(&name),
        }
    }

    /// Hands a call to the MPI.
    ///
    /// # Safety
    /// These are the function's arguments.
    #[inline]
    pub unsafe fn pass_on<const N: usize>(&self, arguments: [Word; N]) -> c_int {
        match self.real() {
            // SAFETY: the caller passes the function's arguments.
            Some(function) => unsafe { call(function, arguments) },
            None => self.missing(),
        }
    }

    #[cold]
    fn missing(&self) -> c_int {
        allhands_frontend::print(&format!("MPI_{} was called, but no MPI in this process has it", self.name));
        1
    }
}

/// The most arguments that any function takes which is called through [`call`].
const MOST_ARGUMENTS: usize = 12;

/// Calls a C function that returns an `int`. A C++ error handler may throw through it.
///
/// # Safety
/// The function takes these arguments, all integers or pointers, and its own conditions hold.
#[inline(always)]
pub unsafe fn call<const N: usize>(function: Address, arguments: [Word; N]) -> c_int {
    macro_rules! with {
        ($($index:literal)*) => {{
            type Function = unsafe extern "C-unwind" fn($(with!(@word $index)),*) -> c_int;
            let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
            // SAFETY: the function takes `N` integers or pointers and returns an `int`. On x86-64 and AArch64 the
            // caller pops the arguments, so those beyond `N` do no harm.
            unsafe { std::mem::transmute::<Address, Function>(function)($(at($index)),*) }
        }};
        (@word $index:literal) => { Word };
    }
    const { assert!(N <= MOST_ARGUMENTS) };
    if N <= 6 { with!(0 1 2 3 4 5) } else { with!(0 1 2 3 4 5 6 7 8 9 10 11) }
}

/// Defines `MPI_X` and `PMPI_X`. In the body, the name in brackets is the function's [`Symbol`].
macro_rules! define {
    ($name:ident [$symbol:ident] ($($argument:ident),*) => $body:expr) => {
        const _: () = {
            use std::ffi::c_int;

            use $crate::Word;

            static $symbol: $crate::symbol::Symbol = $crate::symbol::Symbol::new(stringify!($name));

            unsafe extern "C-unwind" fn from_program($($argument: Word),*) -> c_int {
                // SAFETY: the program passes the arguments that the MPI standard gives this function.
                unsafe { $body }
            }

            unsafe extern "C-unwind" fn from_mpi($($argument: Word),*) -> c_int {
                // SAFETY: the arguments go to the function that they were meant for.
                unsafe { $symbol.pass_on([$($argument),*]) }
            }

            #[unsafe(export_name = concat!("MPI_", stringify!($name)))]
            unsafe extern "C-unwind" fn public($($argument: Word),*) -> c_int {
                // SAFETY: either function takes these arguments.
                unsafe {
                    match $symbol.outer() {
                        Some(outer) => $crate::symbol::call(outer, [$($argument),*]),
                        None => from_program($($argument),*),
                    }
                }
            }

            // It changes only scratch registers that hold no argument, and jumps on with the stack as it was.
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("PMPI_", stringify!($name)))]
            unsafe extern "C-unwind" fn profiling() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    "mov r11, [rsp]",
                    "sub r11, [rip + {span}]",
                    "cmp r11, [rip + {span} + 8]",
                    "jb {from_mpi}",
                    "jmp {from_program}",
                    span = sym $crate::symbol::MPI_SPAN,
                    from_mpi = sym from_mpi,
                    from_program = sym from_program,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    "adrp x16, {span}",
                    "add x16, x16, :lo12:{span}",
                    "ldp x16, x17, [x16]",
                    "sub x16, x30, x16",
                    "cmp x16, x17",
                    "b.hs 2f",
                    "b {from_mpi}",
                    "2: b {from_program}",
                    span = sym $crate::symbol::MPI_SPAN,
                    from_mpi = sym from_mpi,
                    from_program = sym from_program,
                );
            }
        };
    };
}

pub(crate) use define;
