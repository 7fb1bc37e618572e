//! Collective communication over shared memory and UCX.
