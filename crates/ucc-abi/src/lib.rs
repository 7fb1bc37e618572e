//! The UCC C API on allhands, built as libucc.so.
