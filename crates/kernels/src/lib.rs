//! Internal to allhands: datatypes and reduction kernels.
