//! Turns a call into a plan, and remembers the last few.

use std::mem::take;
use std::rc::Rc;
use std::sync::Arc;

use allhands_algorithms::{
    self as algorithms, Algorithm, Choice, Collective, Extent, Extents, Order, Schedule, Shape,
};
use allhands_kernels::{Kernel, Op};

use super::peers::{PeerId, Peers};
use super::sprint::Sprint;
use super::teams::TeamState;
use crate::call::Call;
use crate::settings::Values;
use crate::workers::Workers;
use crate::{Error, Operation, Reduction, Result};

/// How many plans a team keeps.
const PLANS: usize = 64;
/// The output size from which a rank's share of the cache is taken to be too small.
const STREAM_FROM: usize = 8 << 20;
/// Segments that suit one core's cache leave too little to share among threads.
const THREADED_SEGMENT: usize = 2 << 20;
/// See [`Compiled::lead`].
const LEAD: usize = 2 * allhands_tl_shm::CHUNK;
/// The segment number of the barrier that checking mode puts first.
const CHECK_SEGMENT: usize = 0xffff;

/// All that repeated calls have in common.
pub(super) struct Compiled {
    pub call: Call,
    pub signature: u32,
    pub schedule: Schedule,
    pub sprint: Sprint,
    pub kernel: Option<Kernel>,
    pub workers: Option<Arc<Workers>>,
    pub members: Rc<[PeerId]>,
    /// Pieces of messages are multiples of this.
    pub grain: usize,
    /// Whether it talks to another host.
    pub remote: bool,
    /// Whether its output is too large for the cache, so that final results are best written past it.
    pub streams: bool,
    /// How many bytes a send may be ahead of its round's receive. Two ranks that mirror each other then
    /// pass the same few chunks back and forth, which stay in their caches.
    pub lead: usize,
    /// Whether ranks outnumber cores, so that a sender and its receiver seldom run at once.
    pub crowded: bool,
    choice: Choice,
    extents: [Vec<Extent>; 2],
}

impl Compiled {
    /// For plain messages to and from one peer, which is its rank 0.
    pub fn bare(peer: PeerId) -> Self {
        Self {
            sprint: Sprint::default(),
            streams: false,
            workers: None,
            lead: usize::MAX,
            crowded: false,
            call: Call::default(),
            signature: 0,
            schedule: Schedule::default(),
            kernel: None,
            members: Rc::new([peer]),
            grain: 1,
            remote: false,
            choice: Choice { algorithm: algorithms::Algorithm::Flat, radix: 0, segment: 0, depth: 1 },
            extents: Default::default(),
        }
    }

    pub fn is_setup(&self) -> bool {
        self.call.has(Call::SETUP)
    }

    #[inline(always)]
    fn serves(&self, call: Call, operation: &Operation) -> bool {
        let Extents { input, output } = operation.extents;
        self.call.words() == call.words()
            && (!operation.collective.is_vector() || self.extents[0] == input && self.extents[1] == output)
    }
}

#[derive(Default)]
pub(super) struct Cache {
    plans: Vec<Rc<Compiled>>,
    /// For each collective, the plan that it last used.
    recent: [u8; Collective::ALL.len()],
    next_victim: usize,
}

impl std::ops::Index<usize> for Cache {
    type Output = Rc<Compiled>;

    #[inline(always)]
    fn index(&self, index: usize) -> &Rc<Compiled> {
        &self.plans[index]
    }
}

impl TeamState {
    /// Where in the cache the plan for a call is, or why the call is refused.
    #[inline(always)]
    pub(super) fn plan(
        &mut self,
        call: Call,
        operation: &Operation,
        settings: &Values,
        peers: &Peers,
    ) -> Result<usize> {
        let recent = self.cache.recent[operation.collective as usize] as usize;
        match self.cache.plans.get(recent) {
            Some(plan) if plan.serves(call, operation) => Ok(recent),
            _ => self.find_plan(call, operation, settings, peers),
        }
    }

    /// The algorithm that a call would use, or why it would be refused.
    pub fn choice(
        &mut self,
        call: Call,
        operation: &Operation,
        settings: &Values,
        peers: &Peers,
    ) -> Result<Choice> {
        self.plan(call, operation, settings, peers).map(|plan| self.cache[plan].choice)
    }

    /// The algorithm of the latest call, while its plan is kept.
    pub fn latest_choice(&self) -> Option<Choice> {
        let call = self.latest()?;
        self.cache.plans.iter().find(|plan| plan.call == call).map(|plan| plan.choice)
    }

    #[inline(never)]
    fn find_plan(
        &mut self,
        call: Call,
        operation: &Operation,
        settings: &Values,
        peers: &Peers,
    ) -> Result<usize> {
        let index = match self.cache.plans.iter().position(|plan| plan.serves(call, operation)) {
            Some(index) => index,
            None => self.compile(call, operation, settings, peers)?,
        };
        self.cache.recent[operation.collective as usize] = index as u8;
        Ok(index)
    }

    fn compile(
        &mut self,
        call: Call,
        operation: &Operation,
        settings: &Values,
        peers: &Peers,
    ) -> Result<usize> {
        let refusal = |cause: &dyn std::fmt::Display| {
            format!("{} was refused: {cause}", self.subject(operation.collective.name(), None))
        };
        let (shape, kernel) =
            self.shape(call, operation, settings).map_err(|cause| Error::invalid(refusal(&cause)))?;
        // The user's rules must not be able to switch off what the library itself needs.
        let no_rules = algorithms::Tuning::default();
        let tuning = if call.has(Call::SETUP | Call::ONESIDED) { &no_rules } else { &self.roster.tuning };
        let select = |shape, tuning| {
            algorithms::select(shape, &self.topology, tuning)
                .map_err(|cause| Error::unsupported(refusal(&cause)))
        };
        let mut choice = select(&shape, tuning)?;
        let threaded = settings.threads > 1 && kernel.is_some() && !self.topology.is_crowded();
        if threaded && choice.algorithm == Algorithm::FlatSra && choice.segment > 0 && !shape.widen {
            choice.segment = choice.segment.max(THREADED_SEGMENT);
        }
        let barrier = Shape {
            collective: Collective::Barrier,
            root: 0,
            bytes: 0,
            element: 1,
            in_place: false,
            order: Order::Any,
            widen: false,
            average: false,
        };
        let check = if settings.check { Some(select(&barrier, &no_rules)?) } else { None };
        settings.log.info(format_args!("{} runs {choice}", Subject(self, call)));

        // A v-collective's counts may change at every call, so its plan replaces its predecessor's.
        let cache = &mut self.cache;
        let twins = cache.plans.iter().enumerate().filter(|(_, plan)| plan.call.agreed() == call.agreed());
        let victim =
            if operation.collective.is_vector() { twins.map(|(index, _)| index).nth(3) } else { None };
        let index = victim.unwrap_or_else(|| match cache.plans.len() {
            PLANS => {
                cache.next_victim = (cache.next_victim + 1) % PLANS;
                cache.next_victim
            }
            len => len,
        });
        let old = cache.plans.get_mut(index).and_then(Rc::get_mut);
        let reuse =
            |old: &mut Compiled| (take(&mut old.schedule), take(&mut old.sprint), take(&mut old.extents));
        let (mut schedule, mut sprint, mut extents) = old.map(reuse).unwrap_or_default();

        algorithms::build(&shape, operation.extents, &self.topology, self.rank, choice, &mut schedule);
        if let Some(choice) = check {
            // Nobody leaves a barrier before hearing from all, in messages that carry the call's signature.
            let mut gate = Schedule::default();
            algorithms::build(&barrier, Extents::default(), &self.topology, self.rank, choice, &mut gate);
            schedule.stages.splice(
                0..0,
                gate.stages.into_iter().map(|it| algorithms::Stage { first: CHECK_SEGMENT, ..it }),
            );
            schedule.depth = 1;
        }
        schedule.depth = schedule.depth.max(1);
        sprint.compile(&schedule, kernel.is_some(), self.topology.is_crowded(), &self.members, peers);
        operation.extents.input.clone_into(&mut extents[0]);
        operation.extents.output.clone_into(&mut extents[1]);
        let mirrored = self.members.len() == 2
            && self.topology.hosts() == 1
            && matches!(choice.algorithm, Algorithm::Flat | Algorithm::FlatSra)
            && !(self.topology.is_crowded() || shape.collective.is_vector());
        let compiled = Compiled {
            call,
            signature: call.signature(),
            schedule,
            sprint,
            kernel,
            workers: settings.workers.clone().filter(|_| threaded),
            members: Rc::clone(&self.members),
            grain: shape.element as usize * if shape.widen { 2 } else { 1 },
            remote: self.topology.hosts() > 1,
            streams: operation.output_bytes(self.members.len()) >= STREAM_FROM,
            crowded: self.topology.is_crowded(),
            lead: if mirrored { LEAD } else { usize::MAX },
            choice: if call.has(Call::ONESIDED) { Choice::ONESIDED } else { choice },
            extents,
        };
        match cache.plans.get_mut(index) {
            None => cache.plans.push(Rc::new(compiled)),
            Some(plan) => match Rc::get_mut(plan) {
                Some(unused) => *unused = compiled,
                None => *plan = Rc::new(compiled),
            },
        }
        Ok(index)
    }

    fn shape(
        &self,
        call: Call,
        operation: &Operation,
        settings: &Values,
    ) -> Result<(Shape, Option<Kernel>), String> {
        let mut shape = Shape {
            collective: operation.collective,
            root: call.root,
            bytes: operation.bytes,
            element: 1,
            in_place: operation.in_place || operation.collective == Collective::Bcast,
            order: Order::Any,
            widen: false,
            average: false,
        };
        let mut kernel = None;
        match operation.reduction {
            Reduction::None => {}
            Reduction::User(_) => {
                shape.element = call.element;
                shape.order = if call.has(Call::COMMUTATIVE) { Order::Any } else { Order::Ranks };
            }
            Reduction::Builtin(_, Op::Avg)
                if matches!(shape.collective, Collective::Scan | Collective::Exscan) =>
            {
                return Err("a scan has no average; take the sum and divide".into());
            }
            Reduction::Builtin(datatype, op) => {
                shape.element = datatype.size() as u32;
                shape.widen = datatype.is_half()
                    && settings.wide_halves
                    && matches!(op, Op::Sum | Op::Product | Op::Avg);
                shape.average = op == Op::Avg;
                let meaningless = || format!("{} has no meaning for {}", op.name(), datatype.name());
                kernel = Some(Kernel::new(datatype, op, shape.widen).ok_or_else(meaningless)?);
            }
        }
        if self.roster.reproducible && shape.collective.is_reduction() {
            shape.order = Order::Canonical;
        }
        operation.validate(self.rank as usize, self.members.len(), shape.element as usize)?;
        Ok((shape, kernel))
    }
}

/// Describes a call only if the line is printed.
struct Subject<'a>(&'a TeamState, Call);

impl std::fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.subject(self.1, None))
    }
}
