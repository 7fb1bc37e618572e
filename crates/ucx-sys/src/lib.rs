//! Internal to allhands: UCX bindings, loaded at run time.
