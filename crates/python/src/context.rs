//! Creating and closing contexts.

use std::path::Path;
use std::sync::Arc;

use allhands_core::oob::{self, Rendezvous, Threads};
use allhands_core::{self as core, Oob, Settings};
use allhands_frontend::errors::ranks_not_found;
use allhands_frontend::statistics;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arguments::natural;
use crate::error::{invalid, raise};
use crate::handle::Handle;
use crate::memory::{Memory, keep_across_fork};
use crate::request::Request;
use crate::team::Team;

/// An out-of-band channel, until a context takes it.
#[pyclass(frozen, module = "allhands._native")]
pub struct Channel(Mutex<Option<Box<dyn Oob>>>);

impl Channel {
    fn new(channel: impl Oob) -> Self {
        Self(Mutex::new(Some(Box::new(channel))))
    }
}

#[pymethods]
impl Channel {
    #[staticmethod]
    fn rendezvous(
        address: &str,
        rank: &Bound<'_, PyAny>,
        size: &Bound<'_, PyAny>,
        token: &str,
    ) -> PyResult<Self> {
        let rendezvous = Rendezvous::new(address, natural("rank", rank)?, natural("size", size)?);
        Ok(Self::new(rendezvous.map_err(|cause| invalid(cause.to_string()))?.token(token)))
    }

    /// The channels of a job whose ranks are threads.
    #[staticmethod]
    fn threads(ranks: usize) -> Vec<Self> {
        Threads::group(ranks).into_iter().map(Self::new).collect()
    }
}

/// A rank's connection to the others.
#[pyclass(frozen, module = "allhands._native")]
pub struct Context(Handle<core::Context>);

impl Context {
    pub fn core(&self) -> PyResult<Arc<core::Context>> {
        self.0.get()
    }
}

#[pymethods]
impl Context {
    /// Meets the other ranks on the channel; or else through the launcher, or not at all.
    #[staticmethod]
    fn create(
        py: Python<'_>,
        overrides: Vec<(String, String)>,
        channel: Option<&Channel>,
        launcher: bool,
    ) -> PyResult<Request> {
        let mut settings = Settings::from_env().map_err(raise)?;
        for (name, value) in overrides {
            let set =
                if name == "file" { settings.load(Path::new(&value)) } else { settings.set(&name, &value) };
            set.map_err(raise)?;
        }
        let take =
            |channel: &Channel| channel.0.lock().take().ok_or_else(|| invalid("the channel has been used"));
        let mut channel = channel.map(take).transpose()?;
        Ok(Request::spawn(py, async move {
            if launcher {
                let found = oob::from_env(settings.bootstrap_timeout());
                channel = Some(found.map_err(ranks_not_found)?);
            }
            let context = match channel {
                Some(channel) => core::Context::new(settings, channel).await?,
                None => core::Context::without_oob(settings)?,
            };
            context.allow_background_close();
            Ok(Self(Handle::new("context", context)))
        }))
    }

    fn world(&self, py: Python<'_>) -> PyResult<Team> {
        self.0.with(py, |context| Ok(context.world())).map(Team::new)
    }

    fn address<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.core()?.address()))
    }

    fn settings(&self) -> PyResult<Vec<(String, String)>> {
        Ok(self.core()?.settings().list().into_iter().map(|setting| (setting.name, setting.value)).collect())
    }

    fn statistics(&self, py: Python<'_>) -> PyResult<Vec<(&'static str, u64)>> {
        self.0.with(py, |context| Ok(statistics::named(&context.statistics()).collect()))
    }

    fn team_from_addresses(&self, py: Python<'_>, addresses: Vec<Vec<u8>>) -> PyResult<Request> {
        let context = self.core()?;
        Ok(Request::spawn(py, async move { context.team_from_addresses(&addresses).await.map(Team::new) }))
    }

    fn join(&self, py: Python<'_>, address: String, token: String) -> PyResult<Request> {
        let context = self.core()?;
        Ok(Request::spawn(py, async move { context.join(&address, &token).await.map(Team::new) }))
    }

    fn allocate(&self, py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<Memory> {
        let len = natural("size", size)?;
        let memory = self.0.with(py, |context| context.allocate(len))?;
        keep_across_fork(memory.base().as_ptr(), len);
        // SAFETY: the allocation has `len` bytes, which stay in place until it is dropped.
        Ok(unsafe { Memory::new(memory.base().as_ptr(), len, memory) })
    }

    fn revoke(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.0.with_infallible(py, |context| context.revoke(reason))
    }

    /// Fails all teams as this rank's death would, with the cause "rank N `what`".
    fn abandon(&self, py: Python<'_>, what: &str) -> PyResult<()> {
        self.0.with_infallible(py, |context| context.abandon(what))
    }

    /// Closes, and leaves the wait for slow ranks to the exit of the process, which knows its status.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with_infallible(py, core::Context::release)
    }

    fn close(&self, py: Python<'_>) -> PyResult<Request> {
        let context = self.core()?;
        Ok(Request::spawn(py, async move { context.close().await.map(|()| None::<bool>) }))
    }
}

/// Under `allhands run --respawn`: the address, the token, and the rank that this process replaces.
#[pyfunction]
pub fn respawn() -> Option<(String, String, Option<usize>)> {
    oob::Respawn::from_env().map(|it| (it.address, it.token, it.replaces))
}
