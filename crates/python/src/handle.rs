//! A handle of the core's inside a Python object.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::Closed;
use crate::reduction::IS_COMBINING;

/// Holds a value until it is closed or collected, and lets go of it while detached from the interpreter.
pub struct Handle<T: Send + Sync + 'static> {
    value: Mutex<Option<Arc<T>>>,
    name: &'static str,
}

impl<T: Send + Sync + 'static> Handle<T> {
    /// `name` is what errors call the value.
    pub fn new(name: &'static str, value: T) -> Self {
        Self { value: Mutex::new(Some(Arc::new(value))), name }
    }

    /// The value. Another thread may close the handle meanwhile, so drop it while detached.
    #[inline]
    pub fn get(&self) -> PyResult<Arc<T>> {
        self.value
            .lock()
            .clone()
            .ok_or_else(|| Closed::new_err(format!("this {} has been closed", self.name)))
    }

    /// Calls the core, detached.
    #[inline]
    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&T) -> allhands_core::Result<R> + Send,
    ) -> PyResult<R> {
        py.detach(|| call(&*self.get()?).map_err(crate::error::raise))
    }

    /// The same, for a call that cannot fail.
    pub fn with_infallible(&self, py: Python<'_>, call: impl FnOnce(&T) + Send) -> PyResult<()> {
        py.detach(|| self.get().map(|value| call(&value)))
    }

    pub fn close(&self, py: Python<'_>) {
        let value = self.value.lock().take();
        py.detach(|| drop(value));
    }
}

impl<T: Send + Sync + 'static> Drop for Handle<T> {
    fn drop(&mut self) {
        drop_detached(self.value.get_mut().take());
    }
}

/// Drops what a Python object owned, when that is collected.
pub fn drop_detached<T: Send + 'static>(value: Option<T>) {
    let Some(value) = value else { return };
    if IS_COMBINING.get() {
        // This thread holds an engine's lock, which the drop may need. Without a thread, the value is dropped here.
        _ = std::thread::Builder::new().spawn(|| drop(value));
    } else {
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
