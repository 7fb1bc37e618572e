//! Any bytes from a peer's engine are refused, or are a control message that survives being written again.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    allhands_core::fuzz::check_control(bytes);
});
