//! NOT PART OF THE API: UCC's private executor of local copies and reductions, which `ucc_perftest`
//! measures with `-c memcpy`, `-c reducedt` and `-c reducedt_strided`.
//!
//! A task runs inside its post. So executors and tasks have no state, and a handle is any pointer but null.

use std::ffi::c_uint;

use crate::abi::*;
use crate::datatype::{self, DatatypeHandle};
use crate::failure::{Result, entry, invalid, unsupported};
use crate::handle::{Handle, Out, Structure};

const TASK_REDUCE: u16 = 1 << 0;
const TASK_REDUCE_STRIDED: u16 = 1 << 1;
const TASK_COPY: u16 = 1 << 3;
const TASK_COPY_MULTI: u16 = 1 << 4;

/// Its last field, which callers may leave uninitialised, is not needed.
#[repr(C)]
struct Params {
    mask: u64,
    ee_type: c_uint,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct TaskArgs {
    task_type: u16,
    /// Callers set this only for reductions.
    flags: u16,
    task: Task,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Task {
    reduce: Reduce,
    strided: Strided,
    copy: CopyOne,
    copy_multi: CopyMulti,
}

/// What both kinds of reduction end with.
#[derive(Clone, Copy)]
#[repr(C)]
struct Elements {
    count: usize,
    /// A factor, which callers set only together with a flag.
    alpha: std::mem::MaybeUninit<f64>,
    datatype: DatatypeHandle,
    op: c_uint,
    /// The number of sources, apart from the first if they are strided.
    sources: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Reduce {
    dst: *mut u8,
    srcs: [*const u8; 9],
    elements: Elements,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Strided {
    dst: *mut u8,
    first: *const u8,
    second: *const u8,
    stride: usize,
    elements: Elements,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CopyOne {
    src: *const u8,
    dst: *mut u8,
    bytes: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct CopyMulti {
    srcs: [*const u8; 7],
    dsts: [*mut u8; 7],
    bytes: [usize; 7],
    count: usize,
}

impl Elements {
    /// # Safety
    /// `dst` and each source hold `count` elements. `dst` is the first source, or overlaps none.
    unsafe fn reduce(self, dst: *mut u8, mut sources: impl Iterator<Item = *const u8>) -> Result {
        let Some(datatype) = self.datatype.predefined() else {
            unsupported!("the executor reduces only predefined datatypes");
        };
        let kernel = datatype::kernel(datatype, datatype::op(self.op)?)?;
        let (Some(first), Some(second)) = (sources.next(), sources.next()) else {
            invalid!("a reduction needs at least two sources");
        };
        let bytes = self.count * datatype.size();
        // SAFETY: all buffers hold `bytes`, and `dst` either equals an input or does not overlap it.
        unsafe {
            kernel.combine(dst, first, second, bytes);
            sources.for_each(|source| kernel.combine(dst, dst, source, bytes));
        }
        Ok(())
    }
}

fn run(args: Structure<TaskArgs>) -> Result {
    let args = args.fields("argument structure")?.as_ptr();
    // SAFETY: the client initialises the fields of its type of task, and of each array the entries in use. Each
    // branch reads only those. The client's buffers are as long as these fields say.
    unsafe {
        let task = &raw const (*args).task;
        match (*args).task_type {
            TASK_COPY => (*task).copy.dst.copy_from((*task).copy.src, (*task).copy.bytes),
            TASK_COPY_MULTI if (*task).copy_multi.count <= 7 => {
                let copies = &raw const (*task).copy_multi;
                for i in 0..(*copies).count {
                    (*copies).dsts[i].copy_from((*copies).srcs[i], (*copies).bytes[i]);
                }
            }
            TASK_REDUCE | TASK_REDUCE_STRIDED if (*args).flags != 0 => {
                unsupported!("the executor takes neither a factor nor an external array of sources");
            }
            TASK_REDUCE if (*task).reduce.elements.sources <= 9 => {
                let elements = (*task).reduce.elements;
                let sources = (0..elements.sources.into()).map(|i: usize| (*task).reduce.srcs[i]);
                elements.reduce((*task).reduce.dst, sources)?;
            }
            TASK_REDUCE_STRIDED => {
                let Strided { dst, first, second, stride, elements } = (*task).strided;
                let others = (0..elements.sources.into()).map(|i: usize| second.add(i * stride));
                elements.reduce(dst, std::iter::once(first).chain(others))?;
            }
            TASK_COPY_MULTI | TASK_REDUCE => invalid!("a task has at most 7 copies, or 9 sources"),
            other => unsupported!("the executor has no task of type {other}"),
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_executor_init(params: Handle<Params>, out: Out<Box<()>>) -> Status {
    entry("ucc_ee_executor_init", |_| {
        if params.get("parameter structure")?.ee_type != EE_CPU_THREAD {
            unsupported!("allhands has executors for CPU threads only");
        }
        out.place("place for the executor")?.write(Box::new(()));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_ee_executor_task_post(
    _executor: Handle<()>,
    args: Structure<TaskArgs>,
    out: Out<Box<()>>,
) -> Status {
    entry("ucc_ee_executor_task_post", |_| {
        let out = out.place("place for the task")?;
        run(args)?;
        out.write(Box::new(()));
        Ok(OK)
    })
}

/// These have nothing to do. They ignore their arguments, which the C calling convention allows.
macro_rules! succeed {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            OK
        }
    )*};
}

succeed! {
    ucc_ee_executor_start ucc_ee_executor_stop ucc_ee_executor_finalize
    ucc_ee_executor_task_test ucc_ee_executor_task_finalize
}
