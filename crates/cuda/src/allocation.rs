//! Device memory of our own.

use crate::device::Device;
use crate::driver::{Address, Result, output};

/// Memory from `cuMemAlloc`, which is freed when this is dropped.
pub struct Allocation {
    device: &'static Device,
    address: Address,
}

impl Allocation {
    /// Allocates `len` bytes, with unspecified contents.
    pub fn new(device: &'static Device, len: usize) -> Result<Self> {
        // SAFETY: the pointer is to a variable.
        let address =
            device.enter(|it| output(|address| unsafe { it.cuMemAlloc_v2(address, len.max(1)) }))?;
        Ok(Self { device, address })
    }

    /// Its first byte, which the host must not touch.
    pub fn start(&self) -> *mut u8 {
        self.address as _
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address is from `cuMemAlloc`, and is freed once. If this fails, the context has gone, and its
        // memory with it.
        let _ = self.device.enter(|driver| unsafe { driver.cuMemFree_v2(self.address) });
    }
}
