//! Any bytes on a rendezvous connection are refused, or are exactly the messages that they parse as.

#![no_main]

#[allow(dead_code, reason = "the limits are for the parser's callers")]
#[path = "../../crates/oob/src/tcp/wire.rs"]
mod wire;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut reader, mut unread, mut written) = (wire::Reader::default(), bytes, Vec::new());
    while let Ok(Some(message)) = reader.next(&mut unread, wire::MAX_PIECE) {
        if let wire::Message::Hello { slot, .. } = message {
            assert!(slot.rank < slot.size && slot.size as usize <= wire::MAX_RANKS);
        }
        written.extend(message.to_frame());
        assert_eq!(written, bytes[..bytes.len() - unread.len()]);
    }
});
