//! The context handle, and progress.

use std::collections::BTreeSet;
use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use allhands_core::log::Level;
use parking_lot::Mutex;

use crate::abi::*;
use crate::client::Client;
use crate::config::Config;
use crate::failure::{QUIET, borrow, entry, required};
use crate::library::Library;
use crate::oob::{Channel, Restrictions, poll_to_end};
use crate::{memory, open_mpi, report, request};

/// No work buffer is used, but OpenSHMEM allocates this many longs and cannot allocate none.
const WORK_BUFFER_SIZE: u64 = 5;

/// Its handle is a share in an `Arc`, and so is each team's hold on it.
pub struct Context {
    pub core: allhands_core::Context,
    pub client: Client,
    /// Whether threads may call at the same time.
    pub is_threaded: bool,
    pub has_oob: bool,
    /// Whether the OOB is the code of Open MPI itself.
    pub is_inside_open_mpi: bool,
    /// The [`Restrictions`] of all ranks of the OOB.
    pub restrictions: u8,
    pub one_sided: bool,
    pub reports: bool,
    pub log: Level,
    kind: c_uint,
}

/// Prints each warning once in the life of the process.
fn warn_once(log: Level, warnings: Vec<String>) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    for warning in warnings {
        if PRINTED.lock().insert(warning.clone()) {
            log.warn(warning);
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_create(
    library: *const Library,
    params: *const ContextParams,
    config: *const Config,
    out: *mut *const Context,
) -> Status {
    entry("ucc_context_create", |client| {
        required(params, "parameter structure")?;
        required(out, "place for the context")?;
        // SAFETY: the caller passes live handles and valid parameters, which are read by their mask.
        let (library, config, oob, kind) = unsafe {
            let given = |field| (*params).mask & field != 0;
            let oob = given(CONTEXT_PARAM_FIELD_OOB).then(|| (*params).oob);
            let kind = if given(CONTEXT_PARAM_FIELD_TYPE) { (*params).r#type } else { CONTEXT_EXCLUSIVE };
            (borrow(library, "library")?, config.as_ref(), oob, kind)
        };
        *client = library.config.client;
        let translated = config.unwrap_or(&library.config).translate()?;
        let log = translated.settings.log();
        QUIET.store(translated.quiet, Relaxed);
        if oob.is_none_or(|oob| oob.oob_ep == 0) {
            warn_once(log, translated.warnings);
        }

        let restrictions = Arc::new(Restrictions::default());
        if memory::has_devices()? {
            restrictions.add(Restrictions::DEVICES);
        }
        if client.mixes_datatypes()? {
            restrictions.add(Restrictions::MIXED_DATATYPES);
        }
        let core = match oob {
            Some(oob) => {
                let channel = Box::new(Channel::new(oob, Arc::clone(&restrictions))?);
                poll_to_end(allhands_core::Context::new(translated.settings, channel))?
            }
            None => allhands_core::Context::without_oob(translated.settings)?,
        };
        let allgather = oob.and_then(|oob| oob.allgather);
        let context = Context {
            client: *client,
            is_threaded: library.thread_mode == THREAD_MULTIPLE,
            has_oob: oob.is_some(),
            is_inside_open_mpi: *client == Client::OpenMpi
                && allgather.is_some_and(|code| open_mpi::owns(code as *const _)),
            restrictions: restrictions.bits(),
            one_sided: translated.one_sided,
            reports: report::begin(core.rank()),
            log,
            kind,
            core,
        };
        // SAFETY: the caller passes a place for the handle.
        unsafe { out.write(Arc::into_raw(Arc::new(context))) };
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_progress(context: *const Context) -> Status {
    entry("ucc_context_progress", |client| {
        // SAFETY: the caller passes a live context.
        let context = unsafe { borrow(context, "context")? };
        *client = context.client;
        while let Some(finished) = context.core.progress() {
            // SAFETY: the token is a posted request, which cannot be finalized before it has ended.
            unsafe { request::end(std::ptr::with_exposed_provenance(finished.token), finished.result) };
            if !finished.more {
                break;
            }
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_get_attr(context: *const Context, attr: *mut ContextAttr) -> Status {
    entry("ucc_context_get_attr", |_| {
        required(attr, "attribute structure")?;
        // SAFETY: the caller passes a live context and a structure with a mask.
        unsafe {
            let (context, mask) = (borrow(context, "context")?, (*attr).mask);
            if mask & CONTEXT_ATTR_FIELD_TYPE != 0 {
                (*attr).r#type = context.kind;
            }
            if mask & CONTEXT_ATTR_FIELD_SYNC_TYPE != 0 {
                (*attr).sync_type = NO_SYNC_COLLECTIVES;
            }
            if mask & CONTEXT_ATTR_FIELD_CTX_ADDR != 0 {
                (*attr).ctx_addr = context.core.address().as_ptr();
            }
            if mask & (CONTEXT_ATTR_FIELD_CTX_ADDR | CONTEXT_ATTR_FIELD_CTX_ADDR_LEN) != 0 {
                (*attr).ctx_addr_len = context.core.address().len();
            }
            if mask & CONTEXT_ATTR_FIELD_WORK_BUFFER_SIZE != 0 {
                (*attr).global_work_buffer_size = WORK_BUFFER_SIZE;
            }
        }
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucc_context_destroy(context: *const Context) -> Status {
    entry("ucc_context_destroy", |client| {
        required(context, "context")?;
        // SAFETY: the caller gives up the share that `ucc_context_create` gave it.
        let context = unsafe { Arc::from_raw(context) };
        *client = context.client;
        if context.reports {
            report::sent(&context.core.statistics());
        }
        poll_to_end(context.core.close())?;
        Ok(OK)
    })
}
