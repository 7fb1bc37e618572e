//! A call in 24 bytes: what plans are cached by, what ranks compare, and what errors show.

use std::fmt;

use allhands_algorithms::{Choice, Collective};
use allhands_kernels::{Datatype, Op};
use bytemuck::{Pod, Zeroable};

use crate::digest::digest;
use crate::operation::{Arguments, Operation, Reduction};

/// The collective calls that are not one [`Collective`] with lengths that all ranks know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the typed API has an operation of each name")]
pub enum Irregular {
    BcastVec = 1,
    GatherVec,
    AllgatherVec,
    AlltoallVec,
    SparseExchange,
    NeighbourExchange,
    Graph,
}

impl Irregular {
    const ALL: [(Self, &str); 7] = [
        (Self::BcastVec, "bcast_vec"),
        (Self::GatherVec, "gather_vec"),
        (Self::AllgatherVec, "allgather_vec"),
        (Self::AlltoallVec, "alltoall_vec"),
        (Self::SparseExchange, "sparse_exchange"),
        (Self::NeighbourExchange, "neighbour_exchange"),
        (Self::Graph, "graph"),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize - 1].1
    }
}

/// Keeps apart the keys of the messages that two ranks exchange in different steps of one call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Lengths = 1,
    MoreLengths,
    Data,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Call {
    pub bytes: u64,
    pub root: u32,
    /// The element size of a user's operation, or of an irregular call.
    pub element: u32,
    /// A digest of the rules that the team was given on top of the context's.
    pub tuning: u32,
    collective: u8,
    /// In a step of an irregular call, the [`Phase`].
    datatype: u8,
    /// In an irregular call, its kind.
    op: u8,
    flags: u8,
}

impl Call {
    pub const IN_PLACE: u8 = 1;
    pub const BUILTIN: u8 = 2;
    pub const USER: u8 = 4;
    pub const COMMUTATIVE: u8 = 8;
    /// It was refused for its arguments, and only used up its number.
    pub const REFUSED: u8 = 16;
    /// The library made it, to set up a team.
    pub const SETUP: u8 = 32;
    /// It is the first stage of a collective on windows: an alltoall for an alltoall, and an allgather for an allreduce.
    pub const ONESIDED: u8 = 128;
    /// It is an agreement, which has no plan.
    const RECOVERY: u8 = 64;

    #[inline(always)]
    pub fn new(Arguments { operation, user, .. }: &Arguments, tuning: u32, flags: u8) -> Self {
        let (datatype, op, element, kind) = match (operation.reduction, user) {
            (Reduction::Builtin(datatype, op), _) => (datatype as u8, op as u8, 0, Self::BUILTIN),
            (_, Some(user)) => {
                let commutative = if user.is_commutative() { Self::COMMUTATIVE } else { 0 };
                (0, 0, user.element().try_into().unwrap_or(u32::MAX), Self::USER | commutative)
            }
            _ => (0, 0, 0, 0),
        };
        Self {
            bytes: operation.bytes as u64,
            root: operation.root.try_into().unwrap_or(u32::MAX),
            element,
            tuning,
            collective: operation.collective as u8,
            datatype,
            op,
            flags: flags | kind | u8::from(operation.in_place),
        }
    }

    pub fn refused(collective: Collective) -> Self {
        Self { collective: collective as u8, flags: Self::REFUSED, ..Self::default() }
    }

    /// The `root` of a neighbour exchange is the number of its graph.
    pub fn irregular(kind: Irregular, root: usize, element: usize, tuning: u32) -> Self {
        let element = element.try_into().unwrap_or(u32::MAX);
        Self { root: root as u32, element, tuning, op: kind as u8, ..Self::default() }
    }

    pub fn refused_irregular(kind: Irregular) -> Self {
        Self { flags: Self::REFUSED, ..Self::irregular(kind, 0, 0, 0) }
    }

    /// One step of an irregular call, which may be a collective. It has a plan of its own and the call's signature.
    pub fn step(self, phase: Phase, operation: Option<&Operation>) -> Self {
        let (bytes, collective) = operation.map_or((0, 0), |it| (it.bytes as u64, it.collective as u8));
        Self { bytes, collective, datatype: phase as u8, ..self }
    }

    /// The number of a step's [`Phase`], and zero for a whole call.
    pub fn phase(&self) -> u8 {
        self.kind().map_or(0, |_| self.datatype)
    }

    fn kind(&self) -> Option<Irregular> {
        let index = self.op.checked_sub(1).filter(|_| !self.has(Self::BUILTIN | Self::RECOVERY))?;
        Irregular::ALL.get(index as usize).map(|&(kind, _)| kind)
    }

    /// The call as three words, which compare faster than its fields.
    #[inline(always)]
    pub fn words(self) -> (u64, u64, u64) {
        let [bytes, first, second] = bytemuck::cast(self);
        (bytes, first, second)
    }

    pub fn recovery(shrinks: bool) -> Self {
        Self {
            collective: Collective::Barrier as u8,
            op: shrinks.into(),
            flags: Self::RECOVERY,
            ..Self::default()
        }
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn collective(&self) -> Option<Collective> {
        Collective::ALL.get(self.collective as usize).copied()
    }

    /// The algorithm of the collective on windows whose first stage this is.
    pub fn window_choice(&self) -> Option<Choice> {
        let is_allreduce = self.collective() == Some(Collective::Allgather);
        self.has(Self::ONESIDED).then_some(if is_allreduce {
            Choice::SLIDING_WINDOW
        } else {
            Choice::ONESIDED
        })
    }

    /// The part that all ranks must agree on.
    pub fn agreed(mut self) -> Self {
        if self.kind().is_some() {
            return Self { bytes: 0, collective: 0, datatype: 0, ..self };
        }
        if self.collective().is_some_and(Collective::is_vector) {
            self.bytes = 0;
        }
        if !matches!(self.collective(), Some(Collective::Alltoall | Collective::Alltoallv)) {
            self.flags &= !Self::IN_PLACE;
        }
        self
    }

    /// What each message of the call carries.
    pub fn signature(self) -> u32 {
        digest(&[bytemuck::bytes_of(&self.agreed())]) as u32
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(collective) = self.collective() else { return f.write_str("an unknown call") };
        let name = self.kind().map_or(collective.name(), Irregular::name);
        if self.has(Self::REFUSED) {
            return write!(f, "{name}(refused: see its own error)");
        }
        if let Some(kind) = self.kind() {
            let root = match kind {
                Irregular::Graph => return f.write_str("the creation of a graph"),
                Irregular::BcastVec | Irregular::GatherVec => format!(", root {}", self.root),
                Irregular::NeighbourExchange => format!(", graph {}", self.root),
                _ => String::new(),
            };
            let tuning = (self.tuning != 0).then(|| format!(", tuning {:08x}", self.tuning));
            return write!(f, "{name}({}-byte elements{root}{})", self.element, tuning.unwrap_or_default());
        }
        if self.has(Self::RECOVERY) {
            return f.write_str(if self.op == 0 { "agree()" } else { "shrink()" });
        }
        if self.has(Self::SETUP) {
            return f.write_str("the creation of a team");
        }
        if let Some(choice) = self.window_choice() {
            return write!(
                f,
                "{}(on a window)",
                if choice == Choice::ONESIDED { "alltoall" } else { "allreduce" }
            );
        }
        let builtin =
            Datatype::from_u8(self.datatype).zip(Op::from_u8(self.op)).filter(|_| self.has(Self::BUILTIN));
        let sized = !collective.is_vector()
            && !matches!(collective, Collective::Barrier | Collective::Fanin | Collective::Fanout);
        let parts = [
            match builtin {
                Some((datatype, _)) if sized => {
                    Some(format!("{} x {}", self.bytes / datatype.size() as u64, datatype.name()))
                }
                Some((datatype, _)) => Some(datatype.name().to_owned()),
                None => sized.then(|| format!("{} bytes", self.bytes)),
            },
            builtin.map(|(_, op)| op.name().to_owned()),
            self.has(Self::USER).then(|| {
                let kind = if self.has(Self::COMMUTATIVE) { "commutative" } else { "ordered" };
                format!("{kind} closure on {}-byte elements", self.element)
            }),
            collective.is_rooted().then(|| format!("root {}", self.root)),
            self.agreed().has(Self::IN_PLACE).then(|| "in place".to_owned()),
            (self.tuning != 0).then(|| format!("tuning {:08x}", self.tuning)),
        ];
        write!(f, "{name}({})", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
