//! Any bytes on a connection between ranks are refused, or are exactly the records and frames that they parse as.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| allhands_tl_tcp::fuzz::check(bytes));
