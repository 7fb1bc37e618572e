//! Connections between processes that were started apart.

use std::sync::Arc;

use allhands_core as core;
use pyo3::prelude::*;

use crate::context::Context;
use crate::error::raise;
use crate::handle::Handle;
use crate::request::Request;
use crate::team::Team;

/// A port at which other contexts connect.
#[pyclass(frozen, module = "allhands._native")]
pub struct Listener {
    handle: Handle<core::Listener>,
    #[pyo3(get)]
    host: String,
    #[pyo3(get)]
    port: u16,
}

impl Listener {
    pub fn core(&self) -> PyResult<Arc<core::Listener>> {
        self.handle.get()
    }
}

#[pymethods]
impl Listener {
    #[new]
    fn new(py: Python<'_>, context: &Context, address: &str, token: &str) -> PyResult<Self> {
        let listener = py.detach(|| context.core()?.listen(address, token).map_err(raise))?;
        let bound = listener.address();
        Ok(Self {
            handle: Handle::new("listener", listener),
            host: bound.ip().to_string(),
            port: bound.port(),
        })
    }

    fn accept(&self, py: Python<'_>) -> PyResult<Request> {
        let listener = self.core()?;
        Ok(Request::spawn(py, async move { listener.accept().await.map(Team::new) }))
    }

    /// Ends the accepts that wait, which hold the listener too.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.core().map(|listener| listener.close()).ok());
        self.handle.close(py);
    }
}

#[pyfunction]
pub fn connect(py: Python<'_>, context: &Context, address: String, token: String) -> PyResult<Request> {
    let context = context.core()?;
    Ok(Request::spawn(py, async move { context.connect(&address, &token).await.map(Team::new) }))
}
