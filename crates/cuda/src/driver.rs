//! The driver's functions, as `cuda.h` declares them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::os::unix::Library;

/// A `CUcontext`, `CUstream`, `CUevent`, `CUmodule` or `CUfunction`.
pub(crate) type Handle = usize;
/// A `CUdeviceptr`. With unified addressing, a host pointer is one too.
pub(crate) type Address = u64;

/// A `CUipcMemHandle`, which is passed by value.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct IpcHandle([[u8; 32]; 2]);

pub(crate) const NOT_READY: c_int = 600;
/// What a function that this driver does not have is taken to return: `CUDA_ERROR_NOT_FOUND`.
const NOT_FOUND: c_int = 500;

/// The result of a call into the driver.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A call into the driver has failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed with {cause}")]
pub struct Error {
    call: &'static str,
    cause: String,
    pub(crate) code: c_int,
}

impl Error {
    pub(crate) fn new(call: &'static str, cause: impl ToString) -> Self {
        Self { call, cause: cause.to_string(), code: NOT_FOUND }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// Each function is `None` if the driver is too old to have it.
        #[allow(non_snake_case, reason = "the names are CUDA's")]
        pub(crate) struct Driver {
            cuGetErrorName: Option<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>,
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "the functions are CUDA's")]
        impl Driver {
            /// `None` if the library is no CUDA driver. One that is stays loaded for good.
            pub fn new(library: Library) -> Option<Self> {
                // SAFETY: a library of this name that has these symbols gives them these types.
                let driver = unsafe {
                    Self {
                        cuGetErrorName: library.get(b"cuGetErrorName").ok().map(|symbol| *symbol),
                        $($name: library.get(stringify!($name).as_bytes()).ok().map(|symbol| *symbol),)*
                    }
                };
                driver.cuPointerGetAttributes?;
                std::mem::forget(library);
                Some(driver)
            }

            $(pub unsafe fn $name(&self, $($argument: $type),*) -> Result {
                let function = self.$name.ok_or_else(|| Error::new(stringify!($name), "a driver that lacks it"))?;
                // SAFETY: the caller passes what CUDA documents for this function.
                match unsafe { function($($argument),*) } {
                    0 => Ok(()),
                    code => Err(self.error(stringify!($name), code)),
                }
            })*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetUuid(uuid: *mut [u8; 16], device: c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxGetDevice(device: *mut c_int);
    cuCtxGetId(context: Handle, id: *mut u64);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    cuPointerGetAttributes(count: c_uint, attributes: *mut c_uint, values: *mut *mut c_void, address: Address);
    cuStreamCreateWithPriority(stream: *mut Handle, flags: c_uint, priority: c_int);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitValue32_v2(stream: Handle, word: Address, value: u32, flags: c_uint);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);
    cuMemAlloc_v2(address: *mut Address, len: usize);
    cuMemFree_v2(address: Address);
    cuMemcpyAsync(into: Address, from: Address, len: usize, stream: Handle);
    cuMemHostRegister_v2(start: *mut c_void, len: usize, flags: c_uint);
    cuMemHostGetDevicePointer_v2(address: *mut Address, host: *mut c_void, flags: c_uint);
    cuMemGetAddressRange_v2(start: *mut Address, len: *mut usize, address: Address);
    cuIpcGetMemHandle(handle: *mut IpcHandle, address: Address);
    cuIpcOpenMemHandle_v2(address: *mut Address, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: Address);
    cuModuleLoadData(module: *mut Handle, image: *const c_void);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: Handle, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
}

impl Driver {
    #[cold]
    fn error(&self, call: &'static str, code: c_int) -> Error {
        // Polling gets this all the time, and shows it to nobody.
        if code == NOT_READY {
            return Error { call, cause: String::new(), code };
        }
        let mut name = std::ptr::null();
        // SAFETY: the function writes null or a pointer to a constant string.
        let name = unsafe {
            self.cuGetErrorName.map(|function| function(code, &mut name));
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        Error { call, cause: format!("{} ({code})", name.to_string_lossy()), code }
    }
}

/// The value that a call writes through its first argument.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}
