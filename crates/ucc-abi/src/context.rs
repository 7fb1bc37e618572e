//! The context handle, and progress.

use std::collections::BTreeSet;
use std::ffi::c_uint;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use allhands_core::log::Level;
use allhands_frontend::devices;
use allhands_frontend::report::{self, Otherwise};
use parking_lot::Mutex;

use crate::abi::*;
use crate::client::Client;
use crate::config::Config;
use crate::failure::{QUIET, entry};
use crate::handle::{Handle, Out, Owned, Structure};
use crate::library::Library;
use crate::oob::{Channel, Restrictions, poll_to_end};
use crate::{open_mpi, request};

/// No work buffer is used, but OpenSHMEM allocates this many longs and cannot allocate none.
const WORK_BUFFER_SIZE: u64 = 5;

/// Each team has a clone, so that a team which outlives its context only gives errors.
#[derive(Clone)]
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
extern "C" fn ucc_context_create(
    library: Handle<Library>,
    params: Structure<ContextParams>,
    config: Handle<Config>,
    out: Out<Box<Context>>,
) -> Status {
    entry("ucc_context_create", |client| {
        let (params, out) = (params.fields("parameter structure")?, out.place("place for the context")?);
        let (library, oob) = (library.get("library")?, params.oob());
        *client = library.config.client;
        let translated = config.optional().unwrap_or(&library.config).translate()?;
        let log = translated.settings.log();
        QUIET.store(translated.quiet, Relaxed);
        if oob.is_none_or(|oob| oob.oob_ep == 0) {
            warn_once(log, translated.warnings);
        }

        let restrictions = Arc::new(Restrictions::default());
        if devices::are_possible().map_err(allhands_core::Error::settings)? {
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
            reports: report::begin(core.rank(), Otherwise::Refused),
            log,
            kind: params.r#type().unwrap_or(CONTEXT_EXCLUSIVE),
            core,
        };
        out.write(Box::new(context));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_progress(context: Handle<Context>) -> Status {
    entry("ucc_context_progress", |client| {
        let context = context.get("context")?;
        *client = context.client;
        request::progress(context);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_get_attr(context: Handle<Context>, attr: Structure<ContextAttr>) -> Status {
    entry("ucc_context_get_attr", |_| {
        let (attr, context) = (attr.fields("attribute structure")?, context.get("context")?);
        attr.r#type(|| context.kind);
        attr.sync_type(|| NO_SYNC_COLLECTIVES);
        attr.ctx_addr(|| context.core.address().as_ptr());
        attr.ctx_addr_len(|| context.core.address().len());
        attr.global_work_buffer_size(|| WORK_BUFFER_SIZE);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucc_context_destroy(handle: Owned<Context>) -> Status {
    entry("ucc_context_destroy", |client| {
        // The handle stays valid until the end, since the client's OOB may call progress with it.
        let context = handle.get("context")?;
        *client = context.client;
        if context.reports {
            report::sent(&context.core.statistics());
        }
        poll_to_end(context.core.close())?;
        Ok(OK)
    })
}
