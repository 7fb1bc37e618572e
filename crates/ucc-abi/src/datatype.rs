//! UCC's datatypes and operations, predefined and generic.

use std::ffi::{c_uint, c_void};
use std::sync::Arc;

use allhands_core::{Combine, Datatype, Op};

use crate::abi::*;
use crate::failure::{Result, entry, invalid, required, unsupported};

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

/// The number of a predefined datatype. Any other handle gives a larger one.
#[inline(always)]
pub fn number(handle: u64) -> usize {
    handle.rotate_right(DATATYPE_SHIFT as u32) as usize
}

/// The bytes in an element.
#[inline(always)]
pub unsafe fn size(handle: u64) -> Result<usize> {
    match SIZES.get(number(handle)) {
        Some(&size) => Ok(size),
        // SAFETY: the caller passes a live datatype.
        None => unsafe { Generic::from_handle(handle) }.map(|generic| generic.size),
    }
}

#[inline(always)]
pub fn op(number: c_uint) -> Result<Op> {
    match OPS.get(number as usize) {
        Some(&op) => Ok(op),
        None => invalid!("{number} is not a reduction operation"),
    }
}

/// A datatype of the user's. Its handle is the address of an `Arc`'s contents, plus one.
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
    fn address(handle: u64) -> Option<*const Self> {
        let address = (handle & !DATATYPE_CLASS_MASK) as usize;
        (handle & DATATYPE_CLASS_MASK == DATATYPE_GENERIC && address != 0).then_some(address as *const Self)
    }

    /// Takes a share in a contiguous datatype, so that the user may destroy it while it is in use.
    #[cold]
    pub unsafe fn from_handle(handle: u64) -> Result<Arc<Self>> {
        let Some(address) = Self::address(handle) else { invalid!("{handle:#x} is not a datatype") };
        // SAFETY: the caller passes a live datatype, which `Arc::into_raw` made.
        let generic = unsafe {
            Arc::increment_strong_count(address);
            Arc::from_raw(address)
        };
        if generic.size == 0 {
            unsupported!("a generic datatype must be contiguous");
        }
        Ok(generic)
    }

    pub fn can_reduce(&self) -> bool {
        self.reduce.is_some()
    }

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
        struct Line(#[expect(dead_code, reason = "it is reached through pointers")] [u8; 64]);

        let alignment = align_of::<Line>().min(1 << self.size.trailing_zeros());
        // SAFETY: the caller's three buffers hold `bytes` each, and so does each half of the copy.
        unsafe {
            if (into.addr() | left.addr() | right.addr()).is_multiple_of(alignment)
                && into.cast_const() != right
            {
                return self.call(into, left, right, bytes);
            }
            let lines = bytes.div_ceil(size_of::<Line>());
            let mut copy = vec![Line([0; 64]); 2 * lines];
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
unsafe extern "C" fn ucc_dt_create_generic(
    ops: *const GenericOps,
    _context: *mut c_void,
    out: *mut u64,
) -> Status {
    entry("ucc_dt_create_generic", |_| {
        required(ops, "table of operations")?;
        required(out, "place for the datatype")?;
        // SAFETY: both pointers are valid, and only fields that the flags announce are read.
        unsafe {
            let flags = if (*ops).mask & GENERIC_DT_OPS_FIELD_FLAGS != 0 { (*ops).flags } else { 0 };
            let size = (flags & GENERIC_DT_OPS_FLAG_CONTIG != 0).then(|| (*ops).contig_size);
            let reduce = (flags & GENERIC_DT_OPS_FLAG_REDUCE != 0).then(|| (*ops).reduce);
            if size == Some(0) || reduce.is_some_and(|reduce| reduce.cb.is_none()) {
                invalid!("the CONTIG flag needs a contig_size above 0, and the REDUCE flag a callback");
            }
            let generic = Arc::new(Generic { size: size.unwrap_or(0), reduce });
            out.write(Arc::into_raw(generic) as u64 | DATATYPE_GENERIC);
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_dt_destroy(handle: u64) {
    if let Some(address) = Generic::address(handle) {
        // SAFETY: the caller gives up the share that creation gave it.
        drop(unsafe { Arc::from_raw(address) });
    }
}
