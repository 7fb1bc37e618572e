//! What can go wrong.

/// The result of anything in this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message names the call, the cause and what to do.
///
/// After [`InvalidArgument`](Self::InvalidArgument) and [`Unsupported`](Self::Unsupported) no buffer was
/// touched. After any other failure of an operation its output is unspecified, it may have succeeded on
/// other ranks, and its team is revoked: later operations on that team fail at once. A message between two
/// ranks spares the team if its peer has only left, or if a receive's deadline passes with nothing matched.
/// On a farm, the loss of a rank spares all messages between the others.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each `message` is the error's text")]
pub enum Error {
    /// The arguments do not make a valid call.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidArgument { message: String },
    /// The call is valid, but these settings rule it out.
    #[error("{message}")]
    #[non_exhaustive]
    Unsupported { message: String },
    /// A setting is unknown, malformed, or differs between ranks that must agree on it.
    #[error("{message}")]
    #[non_exhaustive]
    Settings { message: String },
    /// The ranks could not meet.
    #[error("{message}")]
    #[non_exhaustive]
    Bootstrap { message: String },
    /// There is no way to reach a peer, or the system lacks a resource.
    #[error("{message}")]
    #[non_exhaustive]
    Transport { message: String },
    /// A rank that the operation depends on died, was cut off, or left.
    #[error("{message}")]
    #[non_exhaustive]
    PeerFailed {
        /// That rank, in the operation's team.
        rank: usize,
        message: String,
    },
    /// Ranks made different calls.
    #[error("{message}")]
    #[non_exhaustive]
    Mismatch { message: String },
    /// A deadline passed, on this rank or another.
    #[error("{message}")]
    #[non_exhaustive]
    Timeout { message: String },
    /// A rank revoked the team.
    #[error("{message}")]
    #[non_exhaustive]
    Revoked { message: String },
    /// A message was too long for its buffer, or not a whole number of elements. The team is not revoked.
    #[error("{message}")]
    #[non_exhaustive]
    Truncated {
        /// The message's length in bytes.
        sent: usize,
        /// The buffer's length in bytes.
        room: usize,
        message: String,
    },
    /// The other ranks have gone on without this one, or may have: it was not heard in time, or reaches no
    /// majority of them.
    #[error("{message}")]
    #[non_exhaustive]
    Excluded { message: String },
    /// The context is closed, or belongs to the process that this one was forked from.
    #[error("{message}")]
    #[non_exhaustive]
    Closed { message: String },
}

/// Shows the message, since this is what `main` and `unwrap` print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

macro_rules! constructors {
    ($($name:ident: $variant:ident),*) => {
        impl Error {$(
            #[doc(hidden)]
            #[cold]
            pub fn $name(message: impl Into<String>) -> Self {
                Self::$variant { message: message.into() }
            }
        )*}
    };
}
constructors!(
    invalid: InvalidArgument, unsupported: Unsupported, settings: Settings, bootstrap: Bootstrap,
    transport: Transport, closed: Closed
);

impl Error {
    #[cold]
    pub(crate) fn after_close(subject: &str) -> Self {
        Self::closed(format!("{subject} came after its context was closed; close it last"))
    }
}

/// Why a team was revoked. It travels to all members, so its text is true from any rank's view.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Failure {
    pub kind: FailureKind,
    /// The team rank that failed, or else the one that noticed.
    pub rank: u32,
    pub text: String,
    pub exit: PeerExit,
}

/// How the rank that a [`FailureKind::Peer`] names has stopped taking part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PeerExit {
    /// In neither of the ways below, or the failure is of another kind.
    Other,
    /// It has only closed its context or dropped the team. Its sends run to their end.
    Orderly,
    /// It is unwinding, so its close will be no orderly end.
    Panic,
}

impl PeerExit {
    pub const ALL: [Self; 3] = [Self::Other, Self::Orderly, Self::Panic];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FailureKind {
    Peer,
    Mismatch,
    Timeout,
    Revoked,
    Transport,
    /// Only the rank concerned holds this. To the others it is a failed peer.
    Excluded,
}

impl FailureKind {
    /// Those that are sent to other ranks.
    pub const ALL: [Self; 5] = [Self::Peer, Self::Mismatch, Self::Timeout, Self::Revoked, Self::Transport];

    pub fn of(self, rank: u32, text: String) -> Failure {
        Failure { kind: self, rank, text, exit: PeerExit::Other }
    }
}

impl Failure {
    /// `what` completes the sentence "rank 3 ...".
    pub fn of_peer(rank: u32, exit: PeerExit, what: &str) -> Self {
        Self { kind: FailureKind::Peer, rank, text: format!("rank {rank} {what}"), exit }
    }

    pub fn dropped_by(rank: u32) -> Self {
        Self::of_peer(rank, PeerExit::Orderly, "dropped the team without making this call")
    }

    pub fn panic_of(rank: u32) -> Self {
        Self::of_peer(rank, PeerExit::Panic, "panicked")
    }

    pub fn revoked_by(rank: u32, reason: &str) -> Self {
        FailureKind::Revoked.of(rank, format!("rank {rank} revoked the team: {reason}"))
    }

    pub fn of_closure(rank: u32) -> Self {
        FailureKind::Peer.of(rank, format!("the reduction's closure panicked on rank {rank}"))
    }

    pub fn of_device(rank: u32, cause: &str) -> Self {
        FailureKind::Transport.of(rank, format!("on rank {rank}, {cause}"))
    }

    /// The failure as other ranks are told it.
    pub fn for_others(&self) -> Self {
        let kind = if self.kind == FailureKind::Excluded { FailureKind::Peer } else { self.kind };
        Self { kind, ..self.clone() }
    }

    /// The error that `subject`, a description of a call, ends with.
    pub fn error(&self, subject: &str) -> Error {
        let text = |remedy: &str| format!("{subject} failed: {}. {remedy}", self.text);
        match self.kind {
            FailureKind::Peer => Error::PeerFailed {
                rank: self.rank as usize,
                message: text("See that rank's output for the cause; shrink the team to go on without it"),
            },
            FailureKind::Mismatch => Error::Mismatch {
                message: text("All ranks of a team must make the same calls in the same order"),
            },
            FailureKind::Timeout => {
                Error::Timeout { message: text("Allow more time, or find what delays those ranks") }
            }
            FailureKind::Revoked => Error::Revoked { message: text("Shrink the team to get one that works") },
            FailureKind::Excluded => {
                Error::Excluded { message: text("This rank cannot rejoin the team; let it exit") }
            }
            FailureKind::Transport => {
                Error::Transport { message: text("`allhands info` shows what works here") }
            }
        }
    }
}

/// The most ranks that one message lists.
pub(crate) const MAX_LISTED: usize = 8;

/// Joins the first few parts, and counts the others.
pub(crate) fn listed(parts: impl ExactSizeIterator<Item = String>) -> String {
    let more = (parts.len() > MAX_LISTED).then(|| format!("{} more", parts.len() - MAX_LISTED));
    parts.take(MAX_LISTED).chain(more).collect::<Vec<_>>().join(", ")
}
