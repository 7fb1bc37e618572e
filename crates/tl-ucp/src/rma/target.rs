//! Memory that is registered with the adapter, and the keys that describe it to peers.

use std::rc::Rc;
use std::{ptr, slice};

use allhands_ucx_sys::*;
use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::log;
use crate::worker::{Worker, to_result};

/// What a peer needs to reach a region.
pub(super) struct Key<'a> {
    /// The region's address in its owner's process, and its length.
    pub start: u64,
    pub len: u64,
    pub worker: &'a [u8],
    pub rkey: &'a [u8],
}

impl<'a> Key<'a> {
    fn encode(&self) -> Vec<u8> {
        let words = [self.start, self.len, self.worker.len() as u64].map(u64::to_le_bytes);
        [words.as_flattened(), self.worker, self.rkey].concat()
    }

    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (words, rest) = bytes.split_at_checked(3 * size_of::<u64>())?;
        let [start, len, worker_len] = <[_; 3]>::try_from(words.as_chunks().0).ok()?.map(u64::from_le_bytes);
        let (worker, rkey) = rest.split_at_checked(worker_len as usize)?;
        Some(Self { start, len, worker, rkey })
    }
}

struct Registration {
    worker: Rc<Worker>,
    handle: ucp_mem_h,
    key: Vec<u8>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the handle is this context's, and is not used again.
        unsafe { self.worker.ucx.ucp_mem_unmap(self.worker.context.raw, self.handle) };
    }
}

pub(super) struct Target {
    registrations: HashMap<u64, Registration>,
    pub worker: Rc<Worker>,
    address: Vec<u8>,
}

impl Target {
    pub fn new(worker: Rc<Worker>) -> Result<Self, String> {
        let address = worker.address().map_err(|error| error.to_string())?;
        Ok(Self { registrations: HashMap::new(), worker, address })
    }

    /// # Safety
    /// As for [`super::Rma::expose`].
    pub unsafe fn expose(&mut self, region: u64, memory: *mut [u8]) -> Result<&[u8], String> {
        let vacant = match self.registrations.entry(region) {
            Entry::Occupied(known) => return Ok(&known.into_mut().key),
            Entry::Vacant(vacant) => vacant,
        };
        let (ucx, context) = (self.worker.ucx, self.worker.context.raw);
        let fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        let params = ucp_mem_map_params_t {
            field_mask: fields.into(),
            address: memory.cast(),
            length: memory.len(),
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let check = |status| to_result(ucx, status);
        let (mut handle, mut packed, mut packed_len) = (ptr::null_mut(), ptr::null_mut(), 0);
        log::take();
        // SAFETY: the caller keeps the memory until the registration is dropped.
        check(unsafe { ucx.ucp_mem_map(context, &params, &mut handle) })?;
        let mut registration = Registration { worker: self.worker.clone(), handle, key: Vec::new() };
        // SAFETY: the handle is this context's. On success UCX lends `packed_len` bytes until they are released.
        unsafe {
            check(ucx.ucp_rkey_pack(context, handle, &mut packed, &mut packed_len))?;
            let (start, len) = (memory.addr() as u64, memory.len() as u64);
            let rkey = slice::from_raw_parts(packed.cast(), packed_len);
            registration.key = Key { start, len, worker: &self.address, rkey }.encode();
            ucx.ucp_rkey_buffer_release(packed);
        }
        Ok(&vacant.insert(registration).key)
    }

    pub fn withdraw(&mut self, region: u64) {
        self.registrations.remove(&region);
    }
}
