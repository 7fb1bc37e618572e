//! UCC's datatypes and operations, predefined and generic.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use allhands_core::kernels::Kernel;
use allhands_core::{Combine, Datatype, Op};

use crate::abi::*;
use crate::failure::{Result, entry, invalid, unsupported};
use crate::handle::{Out, Structure};

/// In the order of UCC's numbers.
pub const PREDEFINED: [Datatype; 18] = {
    use Datatype::*;
    [
        I8, I16, I32, I64, I128, U8, U16, U32, U64, U128, F16, F32, F64, Bf16, F80, ComplexF32, ComplexF64,
        ComplexF80,
    ]
};

/// The sizes of [`PREDEFINED`].
pub const SIZES: [usize; PREDEFINED.len()] = {
    let mut sizes = [0; PREDEFINED.len()];
    let mut i = 0;
    while i < sizes.len() {
        sizes[i] = PREDEFINED[i].size();
        i += 1;
    }
    sizes
};

/// In the order of UCC's numbers.
pub const OPS: [Op; 13] = {
    use Op::*;
    [Sum, Product, Max, Min, LogicalAnd, LogicalOr, LogicalXor, BitAnd, BitOr, BitXor, MaxLoc, MinLoc, Avg]
};

/// A datatype as C passes it: a predefined one's number, or the address of a live [`Generic`] plus one.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct DatatypeHandle(u64);

impl DatatypeHandle {
    #[cfg(test)]
    pub fn of_number(number: u64) -> Self {
        Self(number << DATATYPE_SHIFT)
    }

    /// The number of a predefined datatype. Any other handle gives a larger one.
    #[inline(always)]
    pub fn number(self) -> usize {
        self.0.rotate_right(DATATYPE_SHIFT as u32) as usize
    }

    #[inline(always)]
    pub fn predefined(self) -> Option<Datatype> {
        PREDEFINED.get(self.number()).copied()
    }

    /// The bytes in an element.
    #[inline(always)]
    pub fn size(self) -> Result<usize> {
        match SIZES.get(self.number()) {
            Some(&size) => Ok(size),
            None => self.generic().map(|generic| generic.size),
        }
    }

    fn address(self) -> Option<*const Generic> {
        let address = (self.0 & !DATATYPE_CLASS_MASK) as usize;
        (self.0 & DATATYPE_CLASS_MASK == DATATYPE_GENERIC && address != 0)
            .then_some(address as *const Generic)
    }

    /// Takes a reference to a contiguous datatype, so that the user may destroy it while it is in use.
    #[cold]
    pub fn generic(self) -> Result<Arc<Generic>> {
        let Some(address) = self.address() else { invalid!("{:#x} is not a datatype", self.0) };
        // SAFETY: `Arc::into_raw` has made the address, and the client still holds that reference.
        let generic = unsafe {
            Arc::increment_strong_count(address);
            Arc::from_raw(address)
        };
        if generic.size == 0 {
            unsupported!("a generic datatype must be contiguous");
        }
        Ok(generic)
    }
}

#[inline(always)]
pub fn op(number: c_uint) -> Result<Op> {
    match OPS.get(number as usize) {
        Some(&op) => Ok(op),
        None => invalid!("{number} is not a reduction operation"),
    }
}

/// The kernel for `op` on a predefined datatype. It is refused if there is none.
#[inline(always)]
pub fn kernel(datatype: Datatype, op: Op) -> Result<Kernel> {
    let Some(kernel) = Kernel::new(datatype, op, false) else {
        unsupported!("{op} has no meaning for {datatype}");
    };
    Ok(kernel)
}

/// A datatype of the user's.
pub struct Generic {
    /// Zero unless it is contiguous.
    size: usize,
    reduce: Option<ReduceCallback>,
}

// SAFETY: it never changes, and the documentation says that its callback may run on any thread.
unsafe impl Send for Generic {}
// SAFETY: as above.
unsafe impl Sync for Generic {}

impl Generic {
    pub fn can_reduce(&self) -> bool {
        self.reduce.is_some()
    }

    /// # Safety
    /// The three buffers hold `bytes` each, and are aligned. `dst` is `src1` or overlaps neither source.
    unsafe fn call(&self, dst: *mut u8, src1: *const u8, src2: *const u8, bytes: usize) {
        let Some(ReduceCallback { cb: Some(reduce), cb_ctx }) = self.reduce else { return };
        let (count, dt) = (bytes / self.size, (&raw const *self).cast());
        let params =
            ReduceParams { mask: 0, src1, src2, dst, n_vectors: 1, count, stride: bytes, dt, cb_ctx };
        // SAFETY: the user gave this function for such parameters.
        let status = unsafe { reduce(&params) };
        if status != OK {
            // Unwinding is how a reduction fails its operation. This way runs no panic hook.
            std::panic::resume_unwind(Box::new(format!("the datatype's callback returned status {status}")));
        }
    }
}

impl Combine for Generic {
    fn element(&self) -> usize {
        self.size
    }

    fn is_commutative(&self) -> bool {
        true
    }

    /// C code may count on aligned elements, and on `dst` being either `src1` or apart from both.
    unsafe fn combine(&self, into: *mut u8, left: *const u8, right: *const u8, bytes: usize) {
        #[derive(Clone, Copy)]
        #[repr(align(64))]
        struct CacheLine(#[expect(dead_code, reason = "it is reached through pointers")] [u8; 64]);

        let alignment = align_of::<CacheLine>().min(1 << self.size.trailing_zeros());
        // SAFETY: the caller's three buffers hold `bytes` each, and so does each half of the copy.
        unsafe {
            if (into.addr() | left.addr() | right.addr()).is_multiple_of(alignment)
                && into.cast_const() != right
            {
                return self.call(into, left, right, bytes);
            }
            let lines = bytes.div_ceil(size_of::<CacheLine>());
            let mut copy = vec![CacheLine([0; 64]); 2 * lines];
            let first = copy.as_mut_ptr();
            let (first, second) = (first.cast::<u8>(), first.add(lines).cast::<u8>());
            first.copy_from_nonoverlapping(left, bytes);
            second.copy_from_nonoverlapping(right, bytes);
            self.call(first, first, second, bytes);
            into.copy_from_nonoverlapping(first, bytes);
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_dt_create_generic(
    ops: Structure<GenericOps>,
    _context: *mut c_void,
    out: Out<DatatypeHandle>,
) -> Status {
    entry("ucc_dt_create_generic", |_| {
        let (ops, out) = (ops.fields("table of operations")?, out.place("place for the datatype")?);
        let (size, reduce) = (ops.contig_size(), ops.reduce());
        if size == Some(0) || reduce.is_some_and(|reduce| reduce.cb.is_none()) {
            invalid!("the CONTIG flag needs a contig_size above 0, and the REDUCE flag a callback");
        }
        let generic = Arc::new(Generic { size: size.unwrap_or(0), reduce });
        out.write(DatatypeHandle(Arc::into_raw(generic) as u64 | DATATYPE_GENERIC));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_dt_destroy(handle: DatatypeHandle) {
    if let Some(address) = handle.address() {
        // SAFETY: the client gives up the reference that creation gave it, and does not use the handle again.
        drop(unsafe { Arc::from_raw(address) });
    }
}
