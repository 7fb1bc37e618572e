//! Mapping another process's device memory.

use std::ffi::{c_uint, c_void};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use crate::device::Device;
use crate::driver::{Address, Error, IpcHandle, Result, output};

const ATTRIBUTE_BUFFER_ID: c_uint = 7;
const LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
/// How many handles and how many mappings are kept, since each takes tens or hundreds of microseconds to get.
const KEPT: usize = 64;

static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
/// The most recently used comes last.
static HANDLES: Mutex<Vec<(u64, IpcHandle)>> = Mutex::new(Vec::new());
static MAPPINGS: Mutex<Vec<Arc<Mapping>>> = Mutex::new(Vec::new());

/// A place in device memory, as other processes of the host can map it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Export {
    handle: IpcHandle,
    /// A random number that names the owner.
    pub process: u64,
    /// The owner's context.
    context: u64,
    /// The allocation's number in its process. Unlike its address, that is never reused.
    pub id: u64,
    start: Address,
    len: u64,
    offset: u64,
}

/// An allocation that a context has mapped.
pub struct Mapping {
    device: &'static Device,
    of: Export,
    start: Address,
}

impl Mapping {
    /// Where an exported place of this allocation is here.
    pub fn address_of(&self, export: &Export) -> *mut u8 {
        (self.start + export.offset) as _
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.of.process != *PROCESS {
            // SAFETY: the address is from `cuIpcOpenMemHandle`, and no work that uses it is left.
            let _ = self.device.enter(|driver| unsafe { driver.cuIpcCloseMemHandle(self.start) });
        }
    }
}

/// A time that all processes of a host can compare. It is never zero.
pub fn monotonic_nanoseconds() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    (now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64).max(1)
}

/// Moves a cache's entry to its end, or adds one there.
fn most_recent<T: Clone>(
    cache: &mut Vec<T>,
    is_wanted: impl Fn(&T) -> bool,
    make: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let entry = cache.iter().position(is_wanted).map_or_else(make, |position| Ok(cache.remove(position)))?;
    cache.drain(..cache.len().saturating_sub(KEPT - 1));
    cache.push(entry.clone());
    Ok(entry)
}

impl Device {
    /// Names its GPU alike in all processes.
    pub fn gpu(&self) -> Result<[u8; 16]> {
        // SAFETY: the pointers are to variables of the right types.
        self.enter(|driver| unsafe {
            let device = output(|device| driver.cuCtxGetDevice(device))?;
            output(|uuid| driver.cuDeviceGetUuid(uuid, device))
        })
    }

    /// Describes `len` bytes of this context's memory. Managed memory and that of pools have no handle.
    pub fn export(&self, address: *const u8, len: usize) -> Result<Export> {
        let (address, mut start, mut size, mut id) = (address as Address, 0, 0, 0u64);
        // SAFETY: the pointers are to variables of the right types.
        let handle = self.enter(|driver| unsafe {
            let mut value: *mut c_void = (&raw mut id).cast();
            driver.cuPointerGetAttributes(1, &mut { ATTRIBUTE_BUFFER_ID }, &mut value, address)?;
            driver.cuMemGetAddressRange_v2(&mut start, &mut size, address)?;
            let get = || output(|handle| driver.cuIpcGetMemHandle(handle, start)).map(|handle| (id, handle));
            most_recent(&mut HANDLES.lock(), |(known, _)| *known == id, get)
        })?;
        let (offset, size, context) = (address - start, size as u64, std::ptr::from_ref(self).addr() as u64);
        if len as u64 > size - offset {
            return Err(Error::new("cuMemGetAddressRange", "an allocation that is shorter than the buffer"));
        }
        Ok(Export { handle: handle.1, process: *PROCESS, context, id, start, len: size, offset })
    }

    /// Maps an allocation in this context, for as long as the result is kept.
    pub fn import(&'static self, export: &Export) -> Result<Arc<Mapping>> {
        const CALL: &str = "cuIpcOpenMemHandle";
        if export.process == *PROCESS {
            let is_ours = export.context == std::ptr::from_ref(self).addr() as u64;
            let own = is_ours.then(|| Arc::new(Mapping { device: self, of: *export, start: export.start }));
            return own.ok_or_else(|| Error::new(CALL, "memory of another context in this process"));
        }
        let mut mappings = MAPPINGS.lock();
        // The owner has freed whatever it had at these addresses before, and the driver maps nothing twice.
        mappings.retain(|it| {
            let overlaps = it.of.start < export.start + export.len && export.start < it.of.start + it.of.len;
            it.of.process != export.process || it.of.id == export.id || !overlaps
        });
        let is_wanted = |it: &Arc<Mapping>| {
            std::ptr::eq(it.device, self) && (it.of.process, it.of.id) == (export.process, export.id)
        };
        most_recent(&mut mappings, is_wanted, || {
            let start = self.enter(|driver| {
                // SAFETY: the pointer is to a variable, and the driver checks the handle.
                output(|start| unsafe {
                    driver.cuIpcOpenMemHandle_v2(start, export.handle, LAZY_ENABLE_PEER_ACCESS)
                })
            })?;
            Ok(Arc::new(Mapping { device: self, of: *export, start }))
        })
    }
}
