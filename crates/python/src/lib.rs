//! `allhands._native`: the thin layer under the Python package, whose modules give it names and documentation.
//!
//! **No thread enters the engine while it is attached to the interpreter.** The engine runs reductions that are
//! written in Python under its lock, and a wait must let other threads run. So every call into the core, and every
//! drop of one of its handles, happens inside [`pyo3::Python::detach`].

mod arguments;
mod buffer;
mod collective;
mod connect;
mod context;
mod cuda_array;
mod datatype;
mod dlpack;
mod error;
mod fused;
mod graph;
mod handle;
mod memory;
mod messages;
mod operation;
mod reduction;
mod remote;
mod request;
mod sparse;
mod team;

/// The native part of allhands.
#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::collective::{collective, try_collective};
    #[pymodule_export]
    use crate::connect::{Listener, connect};
    #[pymodule_export]
    use crate::context::{Channel, Context, respawn};
    #[pymodule_export]
    use crate::graph::{Graph, graph, grid_shape};
    #[pymodule_export]
    use crate::memory::Memory;
    #[pymodule_export]
    use crate::messages::{Handler, probe, recv, send, send_active, sendrecv, try_probe};
    #[pymodule_export]
    use crate::remote::{Region, Remote, exchange, flush, share};
    #[pymodule_export]
    use crate::request::{Notifier, Request};
    #[pymodule_export]
    use crate::{sparse::sparse_exchange, team::Team};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
