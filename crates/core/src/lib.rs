//! Internal to allhands: contexts, teams and the progress engine.
