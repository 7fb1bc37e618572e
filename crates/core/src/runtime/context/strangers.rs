//! What a context needs to form teams with contexts outside its world.
//!
//! A job on one host has no network transport, and a lone rank no shared memory either. Both are started when the
//! context first listens, connects, grows or joins.

use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Weak};

use super::address::{ContextAddress, write_network_address};
use super::create::start_network;
use super::listener::Queue;
use super::{Context, Open};
use crate::fabric::{Local, LocalAddress, Preference};
use crate::runtime::progress::ProgressThread;
use crate::settings::Values;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Strangers {
    address: Option<Arc<[u8]>>,
    /// They are closed with the context.
    pub listeners: Vec<Weak<Queue>>,
}

impl Context {
    /// An address by which any context can reach this one. `subject` names the call that needs it.
    pub(super) fn full_address(&self, subject: &str) -> Result<Arc<[u8]>> {
        self.0.shared.enter()?;
        let (mut open, mut strangers) = (self.0.open.lock(), self.0.strangers.lock());
        let open = open.as_mut().ok_or_else(|| Error::after_close(subject))?;
        if let Some(address) = &strangers.address {
            return Ok(Arc::clone(address));
        }
        let settings = &self.0.settings.values;
        let (mut address, _) = ContextAddress::read(&self.0.address, 0, settings)?;
        if self.0.has_oob && self.size() == 1 {
            address = ContextAddress::new(address.id, settings, open.start_local(address.id, settings)?);
        }
        address.find_link_speed(settings);
        let network = self.0.shared.enter()?.update(|sub, _| match sub.fabric.network_address() {
            Some((kind, network)) => {
                // The ranks of its world may have chosen another transport than this one prefers.
                address.set_network(Preference::naming(kind));
                write_network_address(Ok(network))
            }
            None => start_network(sub, address.network().choice(settings), None),
        });
        let address = [bytemuck::bytes_of(&address), &network].concat();
        Ok(Arc::clone(strangers.address.insert(address.into())))
    }

    pub(super) fn close_listeners(&self) {
        let listeners = std::mem::take(&mut self.0.strangers.lock().listeners);
        listeners.iter().filter_map(Weak::upgrade).for_each(|queue| queue.close());
    }
}

impl Open {
    /// Starts shared memory if it can be had. A new progress thread holds its liveness lock.
    fn start_local(&mut self, id: u64, settings: &Values) -> Result<Option<LocalAddress>> {
        let Ok(Some((local, address, liveness))) = Local::create(id, settings) else { return Ok(None) };
        self.progress_thread = None;
        self.shared.stopping.store(false, Release);
        self.shared.enter()?.update(|sub, _| sub.fabric.set_local(local));
        let (thread, held) = ProgressThread::start(&self.shared, Some(liveness)).map_err(|cause| {
            Error::transport(format!(
                "no progress thread could be started: {cause}. Raise the limit (ulimit -u)"
            ))
        })?;
        self.progress_thread = Some(thread);
        Ok(held.ok().map(|()| address))
    }
}
