//! What must hold of the control-message parsers for any bytes. Property tests and the fuzzer both check it.

use crate::fault::consensus::Message;
use crate::wire::{Control, Header, RawHeader};

/// Takes a team's size, a header and a payload from `bytes`. Returns whether they are a control message.
///
/// # Panics
/// If a parser does, or takes bytes for a message that does not survive being written and read again.
pub fn check_control(bytes: &[u8]) -> bool {
    let Some((&size, rest)) = bytes.split_first() else { return false };
    let Some((header, payload)): Option<(&RawHeader, _)> = rest.split_first_chunk() else { return false };
    if let Some(message) = Message::decode(payload, size.into()) {
        assert_eq!(message.encode(), payload);
    }
    let Some(control) = Control::decode(&Header::read(header), payload) else { return false };
    let (header, payload) = control.encode();
    assert!(!Header::read(&header).is_data());
    match (Control::decode(&Header::read(&header), payload), &control) {
        // A long text is cut short.
        (Some(Control::Revoke { team, failure }), Control::Revoke { team: before, failure: whole }) => {
            assert_eq!(
                (team, failure.kind, failure.rank, failure.exit),
                (*before, whole.kind, whole.rank, whole.exit)
            );
            assert!(whole.text.starts_with(failure.text.trim_end_matches(char::REPLACEMENT_CHARACTER)));
        }
        (again, _) => assert_eq!(again.as_ref(), Some(&control)),
    }
    true
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};

    use super::*;
    use crate::call::Call;
    use crate::error::{Failure, FailureKind, PeerExit};
    use crate::fault::consensus::{Decision, RankSet};
    use crate::wire::{CallState, Key};

    const SIZE: u8 = 21;

    fn agreement() -> impl Strategy<Value = Message> {
        let ranks = || any::<u32>().prop_map(|mask| RankSet::of(SIZE.into(), |rank| mask >> rank & 1 != 0));
        let decision = || (ranks(), any::<u64>()).prop_map(|(members, flags)| Decision { members, flags });
        let plain = {
            use Message::*;
            vec![Hello, Wait, Pass, Prepare, Accepted, Refuse, Absent]
        };
        prop_oneof![
            select(plain),
            decision().prop_map(Message::Accept),
            decision().prop_map(Message::Decided),
            (any::<u64>(), ranks(), proptest::option::of((0..u32::from(SIZE), decision())))
                .prop_map(|(flags, lost, accepted)| Message::Promise { flags, lost, accepted }),
        ]
    }

    fn control() -> impl Strategy<Value = Control> {
        let key = || any::<[u8; 16]>().prop_map(bytemuck::cast::<_, Key>);
        let call = || any::<[u8; size_of::<Call>()]>().prop_map(bytemuck::cast::<_, Call>);
        let state = select(CallState::ALL.to_vec());
        let text = vec(any::<char>(), 0..200).prop_map(String::from_iter);
        prop_oneof![
            (0..1usize << 31).prop_map(Control::Credit),
            key().prop_map(Control::CreditRequest),
            key().prop_map(Control::CreditGrant),
            (key(), proptest::option::of(call()), any::<bool>())
                .prop_map(|(key, call, certain)| Control::Probe { key, call, certain }),
            (key(), state, proptest::option::of(call())).prop_map(|(key, state, latest)| Control::Status {
                key,
                state,
                latest
            }),
            (any::<(u64, u32)>(), select(FailureKind::ALL.to_vec()), text, select(PeerExit::ALL.to_vec()))
                .prop_map(|((team, rank), kind, text, exit)| Control::Revoke {
                    team,
                    failure: Failure { kind, rank, text, exit }
                }),
            any::<bool>().prop_map(|abrupt| Control::Fin { abrupt }),
            any::<bool>().prop_map(|service| Control::Fence { service }),
            any::<u32>().prop_map(Control::Inquiry),
            any::<(u32, Vec<u8>)>().prop_map(|(number, payload)| Control::Report { number, payload }),
            select(vec![Control::FinAck, Control::Reject]),
            (key(), agreement())
                .prop_map(|(key, message)| Control::Agreement { key, payload: message.encode() }),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn control_messages_are_read_as_they_were_written(control in control()) {
            let (header, payload) = control.encode();
            prop_assert_eq!(Control::decode(&Header::read(&header), payload), Some(control.clone()));
            // Errors show whatever call a peer names.
            if let Control::Probe { call: Some(call), .. } = control {
                prop_assert!(!call.to_string().is_empty());
            }
        }

        #[test]
        fn agreements_are_read_as_they_were_written(message in agreement()) {
            let bytes = message.encode();
            prop_assert_eq!(Message::decode(&bytes, SIZE.into()), Some(message));
            prop_assert_eq!(Message::decode(&[&bytes[..], &[0]].concat(), SIZE.into()), None);
        }

        #[test]
        fn damaged_messages_are_refused_or_harmless(
            control in control(), damage in vec(any::<(Index, u8)>(), 0..4), cut in any::<Index>()
        ) {
            let (header, payload) = control.encode();
            let mut bytes = [&[SIZE], &header[..], payload].concat();
            prop_assert!(check_control(&bytes));
            damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            check_control(&bytes);
            check_control(&bytes[..cut.index(bytes.len())]);
        }
    }
}
