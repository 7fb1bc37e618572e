//! A team, and the teams that are derived from it.

use std::sync::Arc;

use allhands_core::{self as core, Path};
use pyo3::prelude::*;

use crate::arguments::{duration, natural};
use crate::connect::Listener;
use crate::error::{InvalidArgument, raise};
use crate::handle::Handle;
use crate::request::Request;

/// An ordered set of ranks.
#[pyclass(frozen, module = "allhands._native")]
pub struct Team {
    pub handle: Handle<core::Team>,
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
}

impl Team {
    pub fn new(team: core::Team) -> Self {
        Self { rank: team.rank(), size: team.size(), handle: Handle::new("team", team) }
    }

    #[inline]
    pub fn core(&self) -> PyResult<Arc<core::Team>> {
        self.handle.get()
    }

    /// The exception for a collective with wrong arguments. `record` uses up the call's number, as the core's checks do.
    #[cold]
    pub fn refuse(
        &self,
        py: Python<'_>,
        error: PyErr,
        record: impl FnOnce(&core::Team, &str) -> core::Error + Send,
    ) -> PyErr {
        let cause = error.value(py).to_string();
        match self.handle.with(py, |team| Ok(record(team, &cause))) {
            Ok(refusal) if error.is_instance_of::<InvalidArgument>(py) => raise(refusal),
            Ok(_) => error,
            Err(closed) => closed,
        }
    }

    fn derive(
        &self,
        py: Python<'_>,
        derive: impl FnOnce(&core::Team) -> core::Result<core::Team> + Send,
    ) -> PyResult<Self> {
        self.handle.with(py, derive).map(Self::new)
    }
}

#[pymethods]
impl Team {
    fn subset(&self, py: Python<'_>, ranks: &Bound<'_, PyAny>) -> PyResult<Self> {
        let ranks = ranks.try_iter()?.take(self.size + 1).map(|rank| natural("rank", &rank?));
        let ranks: Vec<usize> = ranks.collect::<PyResult<_>>()?;
        self.derive(py, |team| team.subset(&ranks, 0))
    }

    fn local(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, core::Team::local)
    }

    fn tuned(&self, py: Python<'_>, rules: &str, reproducible: Option<bool>) -> PyResult<Self> {
        self.derive(py, |team| team.tuned(rules, reproducible))
    }

    fn farm(&self, py: Python<'_>) -> PyResult<Self> {
        self.derive(py, core::Team::farm)
    }

    fn grow(
        &self,
        py: Python<'_>,
        listener: Option<&Listener>,
        count: &Bound<'_, PyAny>,
        timeout: f64,
    ) -> PyResult<Request> {
        let (count, timeout) = (natural("count", count)?, duration(Some(timeout))?.unwrap_or_default());
        let (team, listener) = (self.core()?, listener.map(Listener::core).transpose()?);
        Ok(Request::spawn(
            py,
            async move { team.grow(listener.as_deref(), count, timeout).await.map(Self::new) },
        ))
    }

    fn split(&self, py: Python<'_>, colour: i64, key: i64) -> PyResult<Request> {
        let team = self.core()?;
        let split = async move {
            let part = team.split(Some(colour as u64), key).await?;
            Ok(Self::new(part.expect("a rank with a colour gets a team")))
        };
        Ok(Request::spawn(py, split))
    }

    fn shrink(&self, py: Python<'_>) -> PyResult<Request> {
        let team = self.core()?;
        Ok(Request::spawn(py, async move { team.shrink().await.map(Self::new) }))
    }

    fn agree(&self, py: Python<'_>, flag: bool) -> PyResult<Request> {
        let team = self.core()?;
        Ok(Request::spawn(py, async move { Ok(team.agree(flag.into()).await? != 0) }))
    }

    fn world_rank(&self, py: Python<'_>, rank: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
        let rank = natural("rank", rank)?;
        self.handle.with(py, |team| Ok(team.context_rank(rank)))
    }

    fn set_timeout(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = duration(timeout)?;
        self.handle.with_infallible(py, |team| team.set_timeout(timeout))
    }

    fn revoke(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.handle.with_infallible(py, |team| team.revoke(reason))
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.with(py, core::Team::check_health)
    }

    fn progress(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle.with(py, core::Team::progress)
    }

    fn fence(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.with(py, core::Team::fence)
    }

    fn last_algorithm(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.handle.with(py, |team| Ok(team.latest_algorithm().map(|choice| choice.to_string())))
    }

    fn transport(&self, py: Python<'_>, rank: &Bound<'_, PyAny>) -> PyResult<&'static str> {
        let rank = natural("rank", rank)?;
        Ok(match self.handle.with(py, |team| team.path(rank))? {
            Path::Myself => "self",
            Path::Shm { .. } => "shm",
            Path::Tcp { .. } => "tcp",
            Path::Ucp { .. } => "ucx",
        })
    }

    fn failed(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.handle.with(py, |team| Ok(team.failed()))
    }

    fn close(&self, py: Python<'_>) {
        self.handle.close(py);
    }
}
