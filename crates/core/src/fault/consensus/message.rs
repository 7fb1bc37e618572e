//! What ranks say to each other while they agree, and its form on the wire.

use allhands_algorithms::Rank;

const HELLO: u8 = 0;
const WAIT: u8 = 1;
const PREPARE: u8 = 2;
const PROMISE: u8 = 3;
const ACCEPT: u8 = 4;
const ACCEPTED: u8 = 5;
const DECIDED: u8 = 6;
const REFUSE: u8 = 7;
const ABSENT: u8 = 8;
const PASS: u8 = 9;

/// Some of a team's ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RankSet(Vec<u8>);

impl RankSet {
    /// The ranks below `size` for which `has` holds.
    pub fn of(size: usize, has: impl Fn(Rank) -> bool) -> Self {
        let mut bits = vec![0; size.div_ceil(8)];
        (0..size).filter(|&rank| has(rank as Rank)).for_each(|rank| bits[rank / 8] |= 1 << (rank % 8));
        Self(bits)
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.0.get(rank as usize / 8).is_some_and(|byte| byte >> (rank % 8) & 1 != 0)
    }

    pub fn iter(&self) -> impl Iterator<Item = Rank> {
        (0..self.0.len() as Rank * 8).filter(|&rank| self.contains(rank))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|byte| byte.count_ones() as usize).sum()
    }
}

/// What ranks agree on: who is still there, and the AND of their flags.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Decision {
    pub members: RankSet,
    pub flags: u64,
}

/// A ballot's number is its leader's rank, so messages need not carry it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// Asks the rank that the sender takes for the leader for its current request.
    Hello,
    /// The answer when there is nothing to ask yet.
    Wait,
    /// The answer of a rank that follows a higher one, and so will never lead.
    Pass,
    /// The sender leads now.
    Prepare,
    /// The sender follows no lower rank from now on. With the last proposal that it accepted, and whose it was.
    Promise {
        flags: u64,
        lost: RankSet,
        accepted: Option<(Rank, Decision)>,
    },
    Accept(Decision),
    Accepted,
    Decided(Decision),
    /// The sender lives, but has given up on the receiver or on the agreement.
    Refuse,
    /// The sender has dropped the team, and never took part.
    Absent,
}

impl Message {
    /// Whether the sender of these bytes waits for an answer. To tell, one need not know the team any more.
    pub fn is_request(bytes: &[u8]) -> bool {
        matches!(bytes.first(), Some(&(HELLO | PREPARE | ACCEPT)))
    }

    /// Whether these bytes tell an agreement's result.
    pub fn is_decision(bytes: &[u8]) -> bool {
        bytes.first() == Some(&DECIDED)
    }

    pub fn encode(&self) -> Vec<u8> {
        let decision = |it: &Decision| [&it.flags.to_le_bytes()[..], &it.members.0].concat();
        let (kind, body) = match self {
            Self::Hello => (HELLO, Vec::new()),
            Self::Wait => (WAIT, Vec::new()),
            Self::Pass => (PASS, Vec::new()),
            Self::Prepare => (PREPARE, Vec::new()),
            Self::Promise { flags, lost, accepted } => {
                let accepted =
                    accepted.as_ref().map(|(by, it)| [&by.to_le_bytes()[..], &decision(it)].concat());
                (PROMISE, [&flags.to_le_bytes()[..], &lost.0, &accepted.unwrap_or_default()].concat())
            }
            Self::Accept(it) => (ACCEPT, decision(it)),
            Self::Accepted => (ACCEPTED, Vec::new()),
            Self::Decided(it) => (DECIDED, decision(it)),
            Self::Refuse => (REFUSE, Vec::new()),
            Self::Absent => (ABSENT, Vec::new()),
        };
        [&[kind][..], &body].concat()
    }

    /// `None` for anything that `encode` does not write in a team of `size` ranks.
    pub fn decode(bytes: &[u8], size: usize) -> Option<Self> {
        let (&kind, body) = bytes.split_first()?;
        let mut reader = Reader { rest: body, size };
        let message = match kind {
            HELLO => Self::Hello,
            WAIT => Self::Wait,
            PASS => Self::Pass,
            PREPARE => Self::Prepare,
            PROMISE => {
                let (flags, lost) = (u64::from_le_bytes(reader.take()?), reader.ranks()?);
                let accepted =
                    if reader.rest.is_empty() { None } else { Some((reader.rank()?, reader.decision()?)) };
                Self::Promise { flags, lost, accepted }
            }
            ACCEPT => Self::Accept(reader.decision()?),
            ACCEPTED => Self::Accepted,
            DECIDED => Self::Decided(reader.decision()?),
            REFUSE => Self::Refuse,
            ABSENT => Self::Absent,
            _ => return None,
        };
        reader.rest.is_empty().then_some(message)
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    size: usize,
}

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }

    fn rank(&mut self) -> Option<Rank> {
        Some(Rank::from_le_bytes(self.take()?)).filter(|&rank| (rank as usize) < self.size)
    }

    fn ranks(&mut self) -> Option<RankSet> {
        let ranks = RankSet(self.rest.split_off(..self.size.div_ceil(8))?.to_vec());
        Some(ranks).filter(|ranks| ranks.iter().all(|rank| (rank as usize) < self.size))
    }

    fn decision(&mut self) -> Option<Decision> {
        Some(Decision { flags: u64::from_le_bytes(self.take()?), members: self.ranks()? })
    }
}
