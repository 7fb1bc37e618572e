//! The transport between real processes, on the UCX that the environment selects.

mod closing;
mod failures;
mod interleavings;
mod messages;
mod networks;
mod offers;
mod process;
mod setup;
mod support;
