//! Kernels from PTX text, which the driver compiles.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use crate::device::{Copies, Device, Direction};
use crate::driver::{Address, Driver, Error, Handle, Result, output};

const THREADS_PER_BLOCK: usize = 256;
/// The most blocks in a grid's second dimension.
const MOST_ROWS: usize = 65_535;

/// A kernel whose parameters are a count, a stride and then addresses, all of 64 bits. Its threads form rows: each
/// does one of the `count` elements that begin `stride` bytes after those of the row before.
#[derive(Clone, Copy)]
pub struct Function(Handle);

/// Work for a GPU.
pub enum Job {
    /// Copies bytes.
    Copy {
        /// The destination.
        into: *mut u8,
        /// The source.
        from: *const u8,
        /// How many.
        len: usize,
    },
    /// Launches a kernel.
    Launch {
        /// It was loaded in the context that runs it.
        function: Function,
        /// The elements in a row.
        count: usize,
        /// How many rows there are.
        rows: usize,
        /// The bytes from one row to the next.
        stride: usize,
        /// Where the first row of each buffer begins.
        buffers: Vec<*mut u8>,
    },
}

impl Device {
    /// Compiles a module, which stays loaded for good, and returns its kernel of this name.
    pub fn load(&self, ptx: &str, name: &CStr) -> Result<Function> {
        let ptx = CString::new(ptx).map_err(|error| Error::new("cuModuleLoadData", error))?;
        // SAFETY: both are strings, and the other pointers are to variables.
        self.enter(|driver| unsafe {
            let module = output(|module| driver.cuModuleLoadData(module, ptx.as_ptr().cast()))?;
            output(|function| driver.cuModuleGetFunction(function, module, name.as_ptr())).map(Function)
        })
    }

    /// Queues jobs, which run in order.
    ///
    /// # Safety
    /// Their memory is valid in this context, as for [`copy`](Self::copy). Each kernel gets the buffers that it takes.
    pub unsafe fn run(&'static self, jobs: &[Job]) -> Result<Copies> {
        self.submit(Direction::ToDevice, |driver, stream| {
            jobs.iter().try_for_each(|job| match *job {
                // SAFETY: the caller keeps both ranges valid in this context, and otherwise unused, until the copy has
                // ended.
                Job::Copy { into, from, len } => unsafe {
                    driver.cuMemcpyAsync(into as Address, from as Address, len, stream)
                },
                Job::Launch { function, count, rows, stride, ref buffers } => {
                    (0..rows).step_by(MOST_ROWS).try_for_each(|first| {
                        let addresses = buffers.iter().map(|it| it.addr() + first * stride);
                        let arguments = [count, stride].into_iter().chain(addresses);
                        // SAFETY: the context is current and has loaded the kernel. The caller passes the buffers that
                        // it takes, and keeps all their rows valid and otherwise unused until it ends.
                        unsafe {
                            function.launch(driver, stream, count, MOST_ROWS.min(rows - first), arguments)
                        }
                    })
                }
            })
        })
    }
}

impl Function {
    /// Queues the kernel with `count` threads in each of `rows` rows.
    ///
    /// # Safety
    /// The kernel and the stream belong to the current context. The arguments are those that the kernel takes, and the
    /// memory that they describe stays valid until it has ended.
    unsafe fn launch(
        self,
        driver: &Driver,
        stream: Handle,
        count: usize,
        rows: usize,
        arguments: impl Iterator<Item = usize>,
    ) -> Result {
        let mut values: Vec<u64> = arguments.map(|it| it as u64).collect();
        let mut parameters: Vec<*mut c_void> = values.iter_mut().map(|it| ptr::from_mut(it).cast()).collect();
        let [x, y, threads] = [count.div_ceil(THREADS_PER_BLOCK), rows, THREADS_PER_BLOCK]
            .map(|it| it.try_into().unwrap_or(u32::MAX));
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the handles and the arguments are valid, and the driver copies the arguments before it returns.
        unsafe { driver.cuLaunchKernel(self.0, x, y, 1, threads, 1, 1, 0, stream, parameters, extra) }
    }
}
