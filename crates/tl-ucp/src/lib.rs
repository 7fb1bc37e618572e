//! Internal to allhands: the transport over UCX.
