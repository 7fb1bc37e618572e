//! Internal to allhands: the transport between ranks of one host.
