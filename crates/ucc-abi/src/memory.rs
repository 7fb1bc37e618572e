//! Mapped segments.

use std::ffi::c_uint;

use crate::abi::*;
use crate::context::Context;
use crate::failure::{Result, entry, invalid, required, unsupported};
use crate::handle::{Handle, Out, Structure};

/// A handle to mapped memory. Transfers need no registration, so it has only to be recognisable.
/// It is flat, since clients copy it between ranks.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Mapping {
    mark: [u8; 8],
    /// The address of this handle if the library allocated it, and 0 in a client's imported copy.
    allocated_at: usize,
}

const MARK: [u8; 8] = *b"allhands";

/// Null, or the client's variable for a memory handle. Except in an export, it holds a handle or a copy of one.
#[repr(transparent)]
struct MappingVariable(*mut *mut Mapping);

impl MappingVariable {
    fn get(&self) -> Result<*mut Mapping> {
        required(self.0, "place of the memory handle")?;
        // SAFETY: the variable is initialised, and a handle that is not null has a whole mapping.
        unsafe {
            required(*self.0, "memory handle")?;
            if (**self.0).mark != MARK {
                invalid!("this is not a memory handle that allhands exported");
            }
            Ok(*self.0)
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucc_mem_map(
    context: Handle<Context>,
    mode: c_uint,
    params: Structure<MemMapParams>,
    size: Out<usize>,
    variable: MappingVariable,
) -> Status {
    entry("ucc_mem_map", |_| {
        context.get("context")?;
        required(variable.0, "place for the memory handle")?;
        match mode {
            MEM_MAP_MODE_EXPORT => {
                params.fields("list of segments")?;
                size.place("place for the handle's size")?.write(size_of::<Mapping>());
                let mapping = Box::leak(Box::new(Mapping { mark: MARK, allocated_at: 0 }));
                mapping.allocated_at = (&raw const *mapping).addr();
                // SAFETY: the variable is not null, and is the client's place for the handle.
                unsafe { variable.0.write(mapping) };
            }
            // SAFETY: the client passes its own copy of a handle, which may be changed.
            MEM_MAP_MODE_IMPORT => unsafe { (*variable.get()?).allocated_at = 0 },
            _ => unsupported!("allhands offloads nothing: the mode must be EXPORT or IMPORT"),
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_mem_unmap(variable: MappingVariable) -> Status {
    entry("ucc_mem_unmap", |_| {
        let mapping = variable.get()?;
        // SAFETY: the client gives up the handle. Only one that `ucc_mem_map` has boxed holds its own address.
        unsafe {
            if (*mapping).allocated_at == mapping.addr() {
                drop(Box::from_raw(variable.0.replace(std::ptr::null_mut())));
            }
        }
        Ok(OK)
    })
}
