//! The MPI that the process has loaded, and the calls that this library makes to it.

use std::ffi::c_int;
use std::sync::OnceLock;

use crate::Word;
use crate::abi::{self, Abi, Family};
use crate::loader::{Address, Library};
use crate::predefined::Tables;
use crate::symbol::{self, call};

/// An MPI handle of any kind. The MPI checks it as it checks the program's own.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(Word);

/// An error code that the MPI returned.
pub type Status<T = ()> = Result<T, c_int>;

macro_rules! functions {
    ($($name:ident)*; optional: $($optional:ident = $symbol:literal)*) => {
        #[allow(non_snake_case, reason = "the names are MPI's")]
        pub struct Functions {
            $(pub $name: Address,)*
            $(pub $optional: Option<Address>,)*
        }

        impl Functions {
            fn find(library: &Library) -> Option<Self> {
                Some(Self {
                    $($name: library.own(concat!("PMPI_", stringify!($name)))?,)*
                    $($optional: library.own($symbol),)*
                })
            }
        }
    };
}

functions! {
    Comm_rank Comm_size Comm_remote_size Comm_test_inter Comm_group Comm_dup Comm_free
    Comm_set_errhandler Comm_call_errhandler
    Comm_create_keyval Comm_set_attr Comm_free_keyval Group_size Group_translate_ranks Group_free
    Iallgather Gather Reduce Sendrecv Test Grequest_start Grequest_complete Request_free Pack Unpack
    Type_size_x Type_get_extent_x Type_get_true_extent_x Type_get_envelope Type_get_contents
    Type_contiguous Type_create_struct Type_commit Type_free;
    optional:
    Type_get_envelope_c = "PMPI_Type_get_envelope_c"
    Type_get_contents_c = "PMPI_Type_get_contents_c"
    Comm_is_revoked = "PMPIX_Comm_is_revoked"
}

/// Calls one of [`Functions`], with each argument cast to a word, and gives a [`Status`]. It is unsafe.
macro_rules! invoke {
    ($function:expr $(, $argument:expr)*) => {
        match $crate::symbol::call($function, [$($argument as $crate::Word),*]) {
            0 => Ok(()),
            code => Err(code),
        }
    };
}

pub(crate) use invoke;

pub struct Mpi {
    pub library: Library,
    pub abi: Abi,
    pub functions: Functions,
    pub tables: Tables,
    pub comm_null: Handle,
    pub comm_world: Handle,
    pub comm_self: Handle,
    pub datatype_null: Handle,
    pub byte: Handle,
    pub packed: Handle,
    pub bor: Handle,
}

impl Handle {
    #[inline(always)]
    pub fn word(self) -> Word {
        self.0
    }
}

impl Mpi {
    /// The process's MPI, if it is one that this library knows.
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        static MPI: OnceLock<Option<Mpi>> = OnceLock::new();
        MPI.get_or_init(Self::find).as_ref()
    }

    #[cold]
    fn find() -> Option<Self> {
        let library = Library::defining("PMPI_Comm_rank").or_else(|| Library::defining("MPI_Comm_rank"))?;
        let path = library.path.to_string_lossy().into_owned();
        let mpi = Self::bind(library);
        match &mpi {
            Some(mpi) => symbol::note_span(&mpi.library),
            None => allhands_frontend::print(&format!(
                "{path} has neither the interface of Open MPI, nor of MPICH, nor of the MPI 5 standard, so all \
                 calls go to it unchanged"
            )),
        }
        mpi
    }

    fn bind(library: Library) -> Option<Self> {
        let abi = Abi::of(&library)?;
        let handle = |predefined: abi::Predefined| predefined.value(abi.family, &library).map(Handle);
        Some(Self {
            functions: Functions::find(&library)?,
            tables: Tables::new(handle),
            comm_null: handle(abi::COMM_NULL)?,
            comm_world: handle(abi::COMM_WORLD)?,
            comm_self: handle(abi::COMM_SELF)?,
            datatype_null: handle(abi::DATATYPE_NULL)?,
            byte: handle(abi::BYTE)?,
            packed: handle(abi::PACKED)?,
            bor: handle(abi::BOR)?,
            abi,
            library,
        })
    }

    /// The handle in an argument.
    ///
    /// # Safety
    /// The program has passed it to MPI, and it is used only as the kind of handle that it was passed as,
    /// while the program keeps the object.
    #[inline(always)]
    pub unsafe fn handle(&self, argument: Word) -> Handle {
        Handle(argument & self.abi.handle_mask)
    }

    /// An element of an array of handles.
    ///
    /// # Safety
    /// The array is long enough, and the element meets the conditions of [`handle`](Self::handle).
    #[inline]
    pub unsafe fn handle_at(&self, array: Word, index: usize) -> Handle {
        // SAFETY: the array has more than `index` elements of the ABI's width, and they are read at any alignment.
        Handle(unsafe {
            match self.abi.family {
                Family::Mpich => (array as *const u32).add(index).read_unaligned() as Word,
                _ => (array as *const Word).add(index).read_unaligned(),
            }
        })
    }

    /// Calls a function that takes a handle and a place for its answer.
    fn ask<T: Default>(&self, function: Address, handle: Handle) -> Status<T> {
        let mut answer = T::default();
        // SAFETY: the callers below name such a function, and a type that is no narrower than its answer.
        unsafe { invoke!(function, handle.0, &raw mut answer) }.map(|()| answer)
    }

    /// Calls a function that frees the object whose handle it gets the address of.
    pub fn free(&self, function: Address, mut handle: Handle) {
        // SAFETY: the callers name such a function, and give up an object of their own.
        unsafe { call(function, [(&raw mut handle) as Word]) };
    }

    pub fn rank(&self, comm: Handle) -> Status<usize> {
        self.ask::<u32>(self.functions.Comm_rank, comm).map(|rank| rank as usize)
    }

    pub fn size(&self, comm: Handle) -> Status<usize> {
        self.ask::<u32>(self.functions.Comm_size, comm).map(|size| size as usize)
    }

    pub fn remote_size(&self, comm: Handle) -> Status<usize> {
        self.ask::<u32>(self.functions.Comm_remote_size, comm).map(|size| size as usize)
    }

    pub fn is_inter(&self, comm: Handle) -> Status<bool> {
        self.ask::<c_int>(self.functions.Comm_test_inter, comm).map(|flag| flag != 0)
    }

    /// Whether a rank has called `MPIX_Comm_revoke`, as far as this one has heard.
    #[inline(always)]
    pub fn is_revoked(&self, comm: Handle) -> bool {
        self.functions
            .Comm_is_revoked
            .is_some_and(|function| self.ask::<c_int>(function, comm).unwrap_or(0) != 0)
    }

    /// The ranks in `target` of the members of `group`, in their order. `None` if some are not in it.
    pub fn translate(&self, group: Handle, target: Handle) -> Option<Vec<usize>> {
        let size = self.ask::<c_int>(self.functions.Group_size, group).ok()?;
        // Open MPI searches the target for each rank, and a duplicate has its parent's group.
        if group == target {
            return Some((0..size as usize).collect());
        }
        let ranks: Vec<c_int> = (0..size).collect();
        let mut found = vec![abi::UNDEFINED; ranks.len()];
        // SAFETY: both arrays have `size` entries.
        unsafe {
            invoke!(
                self.functions.Group_translate_ranks,
                group.0,
                size,
                ranks.as_ptr(),
                target.0,
                found.as_mut_ptr()
            )
        }
        .ok()?;
        found.into_iter().map(|rank| rank.try_into().ok()).collect()
    }

    /// Runs `body` with the communicator's group.
    pub fn with_group<T>(&self, comm: Handle, body: impl FnOnce(Handle) -> Option<T>) -> Option<T> {
        let group = self.ask(self.functions.Comm_group, comm).ok()?;
        let result = body(group);
        self.free(self.functions.Group_free, group);
        result
    }

    /// A duplicate on which errors are returned. All ranks of the communicator call this.
    pub fn private_duplicate(&self, comm: Handle) -> Status<Handle> {
        let (duplicate, handler) =
            (self.ask::<Handle>(self.functions.Comm_dup, comm)?, self.errors_return()?);
        // SAFETY: the function takes a communicator and an error handler.
        unsafe { invoke!(self.functions.Comm_set_errhandler, duplicate.0, handler.0) }.map(|()| duplicate)
    }

    /// `MPI_ERRORS_RETURN`. Implementations of the standard ABI disagree on its value, but in all of them it is
    /// at first the handler of `MPI_FILE_NULL`.
    fn errors_return(&self) -> Status<Handle> {
        match self.library.own("PMPI_File_get_errhandler") {
            Some(function) if self.abi.family == Family::Standard => {
                self.ask(function, Handle(abi::STANDARD_FILE_NULL))
            }
            _ => abi::ERRORS_RETURN
                .value(self.abi.family, &self.library)
                .map(Handle)
                .ok_or(self.abi.errors.other),
        }
    }

    /// Has `MPI_Finalize` call `callback` while MPI still works, after the callbacks that the program sets.
    pub fn at_finalize(&self, callback: extern "C" fn() -> c_int) -> Status {
        extern "C" fn copy_nothing(_: Word, _: Word, _: Word, _: Word, _: Word, copied: &mut c_int) -> c_int {
            *copied = 0;
            0
        }
        let (functions, mut key) = (&self.functions, 0 as c_int);
        // SAFETY: the delete callback may ignore its arguments, and the attribute keeps the key alive.
        unsafe {
            invoke!(
                functions.Comm_create_keyval,
                copy_nothing as *const (),
                callback as *const (),
                &raw mut key,
                0
            )?;
            invoke!(functions.Comm_set_attr, self.comm_self.0, key, 0)?;
            invoke!(functions.Comm_free_keyval, &raw mut key)
        }
    }

    /// Advances the MPI, and says whether the request has completed, which frees it.
    ///
    /// # Safety
    /// The request is this library's own and has not completed before, and its buffers are valid.
    pub unsafe fn test(&self, request: &mut Handle) -> Status<bool> {
        let mut done: c_int = 0;
        // SAFETY: the request is active and its buffers are valid. `done` is an `int`, and no status is written.
        unsafe {
            invoke!(self.functions.Test, std::ptr::from_mut(request), &raw mut done, self.abi.status_ignore)
        }
        .map(|()| done != 0)
    }

    /// Runs the communicator's error handler, which may end the job or throw, and returns the code.
    pub fn raise(&self, comm: Handle, code: c_int) -> c_int {
        // SAFETY: the function takes a communicator and an error code.
        unsafe { call(self.functions.Comm_call_errhandler, [comm.0, code as Word]) };
        code
    }
}
