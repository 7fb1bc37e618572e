//! Control messages: flow control, the stall protocol, revocation, agreement and closing.

use super::{Header, Key, RawHeader};
use crate::call::Call;
use crate::error::{Failure, FailureKind, PeerExit};

/// The longest text of a failure on the wire.
const MAX_TEXT: usize = 2000;

const CREDIT: u8 = 1;
const CREDIT_REQUEST: u8 = 2;
const CREDIT_GRANT: u8 = 3;
const PROBE: u8 = 4;
const STATUS: u8 = 5;
const REVOKE: u8 = 6;
const FIN: u8 = 7;
const FIN_ACK: u8 = 8;
const AGREEMENT: u8 = 9;
const REJECT: u8 = 10;
const FENCE: u8 = 11;
const INQUIRY: u8 = 24;
const REPORT: u8 = 25;

/// A rank's state in a call, or in a team if the probe named no call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CallState {
    NoTeam,
    NotPosted,
    Running,
    Finished,
    /// It is closing, and will send no more for this call or team.
    Closing,
    /// The same because it has dropped the team.
    Dropped,
}

impl CallState {
    pub const ALL: [Self; 6] =
        [Self::NoTeam, Self::NotPosted, Self::Running, Self::Finished, Self::Closing, Self::Dropped];
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Control {
    /// The receiver has consumed this much, so the sender may send as much again.
    Credit(usize),
    /// The sender is out of credit for this message.
    CreditRequest(Key),
    /// The receive for this very message is posted, so it needs no credit.
    CreditGrant(Key),
    /// An operation has stalled on the receiver. A collective names its call, with the sender's rank as the key's
    /// tag, and is `certain` of a mismatch if it has met a message of another call.
    Probe { key: Key, call: Option<Call>, certain: bool },
    /// The answer to a probe that found no failure, with the latest call on the team.
    Status { key: Key, state: CallState, latest: Option<Call> },
    /// The team has failed.
    Revoke { team: u64, failure: Failure },
    /// The sender closes, and has sent all its data. It is `abrupt` if it will not come to the closing barrier.
    Fin { abrupt: bool },
    /// All up to the FIN has arrived.
    FinAck,
    /// The sender could not reach the receiver, and has given up on it for good.
    Reject,
    /// A message of the team's agreement `key.seq`, from its rank `key.tag`.
    Agreement { key: Key, payload: Vec<u8> },
    /// The sender wants to know what the receiver is doing, for its inquiry of this number.
    Inquiry(u32),
    /// The answer: an encoded [`Report`](crate::status::Report).
    Report { number: u32, payload: Vec<u8> },
    /// One of a pair, of which the other takes the other lane. A message that [ends data](Self::ends_data) and
    /// follows the data lane's fence waits for the service lane's, and so for the set-up data ahead of that.
    Fence { service: bool },
}

impl Control {
    /// Whether it must stay in order with the data.
    pub fn follows_data(&self) -> bool {
        !matches!(
            self,
            Self::Probe { .. } | Self::Revoke { .. } | Self::Agreement { .. } | Self::Fence { service: true }
        )
    }

    /// Whether its receiver may conclude that data which has not come never will.
    pub fn ends_data(&self) -> bool {
        matches!(self, Self::Status { .. } | Self::Fin { .. })
    }

    pub fn is_flow_control(&self) -> bool {
        matches!(self, Self::Credit(_) | Self::CreditRequest(_) | Self::CreditGrant(_))
    }

    /// The bytes that a header credits, if it is that of a [`Credit`](Self::Credit).
    #[inline(always)]
    pub fn credit(header: &Header) -> Option<usize> {
        (header.kind() == CREDIT).then(|| header.value())
    }

    pub fn encode(&self) -> (RawHeader, &[u8]) {
        let none = Key::default();
        let (kind, key, value, payload): (u8, Key, usize, &[u8]) = match self {
            Self::Credit(bytes) => (CREDIT, none, *bytes, &[]),
            Self::CreditRequest(key) => (CREDIT_REQUEST, *key, 0, &[]),
            Self::CreditGrant(key) => (CREDIT_GRANT, *key, 0, &[]),
            Self::Probe { key, call, certain } => {
                (PROBE, *key, usize::from(*certain), bytemuck::cast_slice(call.as_slice()))
            }
            Self::Status { key, state, latest } => {
                (STATUS, *key, *state as usize, bytemuck::cast_slice(latest.as_slice()))
            }
            Self::Revoke { team, failure: Failure { kind, rank, text, exit } } => {
                let key = Key { team: *team, seq: *exit as u32, tag: *rank };
                (REVOKE, key, *kind as usize, &text.as_bytes()[..text.len().min(MAX_TEXT)])
            }
            Self::Fin { abrupt } => (FIN, none, usize::from(*abrupt), &[]),
            Self::FinAck => (FIN_ACK, none, 0, &[]),
            Self::Reject => (REJECT, none, 0, &[]),
            Self::Agreement { key, payload } => (AGREEMENT, *key, 0, payload),
            Self::Inquiry(number) => (INQUIRY, Key { seq: *number, ..none }, 0, &[]),
            Self::Report { number, payload } => (REPORT, Key { seq: *number, ..none }, 0, payload),
            Self::Fence { service } => (FENCE, none, usize::from(*service), &[]),
        };
        (Header::encode(kind, key, value, 0), payload)
    }

    /// `None` for anything that `encode` does not write.
    pub fn decode(header: &Header, payload: &[u8]) -> Option<Self> {
        let (key, value) = (header.key, header.value());
        let call = || bytemuck::try_pod_read_unaligned::<Call>(payload).ok();
        Some(match header.kind() {
            CREDIT => Self::Credit(value),
            CREDIT_REQUEST => Self::CreditRequest(key),
            CREDIT_GRANT => Self::CreditGrant(key),
            PROBE => Self::Probe { key, call: call(), certain: value != 0 },
            STATUS => Self::Status { key, state: *CallState::ALL.get(value)?, latest: call() },
            REVOKE => {
                let text = String::from_utf8_lossy(payload).into_owned();
                let (kind, exit) = (*FailureKind::ALL.get(value)?, *PeerExit::ALL.get(key.seq as usize)?);
                Self::Revoke { team: key.team, failure: Failure { kind, rank: key.tag, text, exit } }
            }
            FIN => Self::Fin { abrupt: value != 0 },
            FIN_ACK => Self::FinAck,
            REJECT => Self::Reject,
            AGREEMENT => Self::Agreement { key, payload: payload.to_vec() },
            INQUIRY => Self::Inquiry(key.seq),
            REPORT => Self::Report { number: key.seq, payload: payload.to_vec() },
            FENCE => Self::Fence { service: value != 0 },
            _ => return None,
        })
    }
}
