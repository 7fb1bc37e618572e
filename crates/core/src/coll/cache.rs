//! Turns a call into a checked schedule, and keeps those of a team's recent and prepared calls.

use std::cell::OnceCell;
use std::mem::take;
use std::rc::Rc;
use std::sync::Arc;

use allhands_algorithms::{
    self as algorithms, Algorithm, Choice, Collective, Extent, Extents, Order, Plan, Schedule, Shape, Stage,
};
use allhands_kernels::{Kernel, Op};

use super::checked::{Checked, Limits};
use super::executor::Pool;
use super::inline::InlinePlan;
use super::task::PackedPlan;
use crate::base::Base;
use crate::call::{Call, Phase};
use crate::channel::PeerId;
use crate::digest::digest_words;
use crate::log::Level;
use crate::operation::Arguments;
use crate::settings::Values;
use crate::teams::{Team, TeamSlot};
use crate::{Error, Map, Operation, Reduction, Result};

/// How many plans a team keeps, beside the prepared ones.
const PLANS: usize = 64;
/// The output size from which a rank's share of the cache is taken to be too small.
const STREAM_FROM: usize = 8 << 20;
/// Segments that suit one core's cache leave too little to share among threads.
const THREADED_SEGMENT: usize = 2 << 20;
/// See [`Compiled::lead`].
const LEAD: usize = 64 << 10;
/// The segment number of the barrier that checking mode puts first.
const CHECK_SEGMENT: usize = 0xffff;
/// How far apart the segment numbers of a call's phases start.
const SEGMENTS_PER_PHASE: usize = 0x4000;

/// All that repeated calls have in common.
pub(super) struct Compiled {
    pub call: Call,
    pub signature: u32,
    pub schedule: Checked,
    pub inline: InlinePlan,
    pub kernel: Option<Kernel>,
    pub pool: Option<Arc<dyn Pool>>,
    pub members: Rc<[PeerId]>,
    /// Pieces of messages are multiples of this.
    pub grain: u32,
    /// Whether its output is too large for the cache, so that final results are best written past it.
    pub streams: bool,
    /// How many bytes a send may be ahead of its round's receive. Two ranks that exchange equal amounts then
    /// reuse the same few shared buffers, which stay in their caches.
    pub lead: usize,
    /// Whether ranks outnumber cores, so that a sender and its receiver seldom run at once.
    pub oversubscribed: bool,
    pub choice: Choice,
    /// Its forms for staging, by which of the input and the output are on a device.
    pub packed_plans: [OnceCell<Rc<PackedPlan>>; 4],
    extents: [Vec<Extent>; 2],
}

impl Compiled {
    /// The same call on host copies of its buffers, which are small enough for the cache.
    pub fn with_schedule(&self, schedule: Checked) -> Self {
        Self {
            schedule,
            inline: InlinePlan::default(),
            pool: self.pool.clone(),
            members: Rc::clone(&self.members),
            streams: false,
            packed_plans: Default::default(),
            extents: Default::default(),
            ..*self
        }
    }

    #[inline(always)]
    fn serves(&self, call: Call, operation: &Operation) -> bool {
        let Extents { input, output } = operation.extents;
        self.call.words() == call.words()
            && (!operation.collective.is_vector() || self.extents[0] == input && self.extents[1] == output)
    }
}

/// Names a prepared call's plan in its team's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PlanKey(u64);

impl PlanKey {
    /// For a plan that no algorithm has written, with a number that no other such plan has.
    pub fn numbered(number: u64) -> Self {
        Self(digest_words("numbered plan", [number]))
    }

    fn of(call: Call, Extents { input, output }: Extents) -> Self {
        let extents = input.iter().chain(output).flat_map(|it| [it.offset as u64, it.len as u64]);
        Self(digest_words("plan", <[u64; 3]>::from(call.words()).into_iter().chain(extents)))
    }
}

#[derive(Default)]
pub(super) struct Cache {
    plans: Vec<Rc<Compiled>>,
    /// For each collective, the plan that it last used.
    recent: [u8; Collective::ALL.len()],
    next_victim: usize,
    /// The plans of prepared operations, with how many there are of each.
    prepared: Map<PlanKey, (Rc<Compiled>, usize)>,
}

/// What building a plan takes beside the call.
pub(super) struct Planner<'a> {
    pub base: &'a mut Base,
    pub slot: TeamSlot,
    pub pool: &'a Option<Arc<dyn Pool>>,
    /// Counts the plans that are built.
    pub built: &'a mut u64,
}

impl Cache {
    /// The plan for a call, or why the call is refused.
    #[inline(always)]
    pub fn plan<'a>(
        &mut self,
        call: Call,
        arguments: &Arguments,
        planner: impl FnOnce() -> Planner<'a>,
    ) -> Result<&Rc<Compiled>> {
        let mut index = self.recent[arguments.operation.collective as usize] as usize;
        if !self.plans.get(index).is_some_and(|plan| plan.serves(call, arguments.operation)) {
            index = self.find(call, arguments, planner())?;
        }
        Ok(&self.plans[index])
    }

    /// Keeps a call's plan until it is [released](Self::release) as often.
    pub fn prepare(&mut self, call: Call, arguments: &Arguments, planner: Planner) -> Result<PlanKey> {
        let (plan, key) = (
            Rc::clone(self.plan(call, arguments, || planner)?),
            PlanKey::of(call, arguments.operation.extents),
        );
        self.keep(key, plan);
        Ok(key)
    }

    pub fn keep(&mut self, key: PlanKey, plan: Rc<Compiled>) {
        self.prepared.entry(key).or_insert((plan, 0)).1 += 1;
    }

    pub fn prepared(&self, key: PlanKey) -> Option<Rc<Compiled>> {
        self.prepared.get(&key).map(|(plan, _)| Rc::clone(plan))
    }

    pub fn release(&mut self, key: PlanKey) {
        if let Some((_, count)) = self.prepared.get_mut(&key) {
            *count -= 1;
            if *count == 0 {
                self.prepared.remove(&key);
            }
        }
    }

    /// The algorithm of a call, while its plan is kept.
    pub fn choice(&self, call: Call) -> Option<Choice> {
        self.plans.iter().find(|plan| plan.call == call).map(|plan| plan.choice)
    }

    #[inline(never)]
    fn find(&mut self, call: Call, arguments: &Arguments, planner: Planner) -> Result<usize> {
        let operation = arguments.operation;
        let index = match self.plans.iter().position(|plan| plan.serves(call, operation)) {
            Some(index) => index,
            None => self.insert(call, arguments, planner)?,
        };
        self.recent[operation.collective as usize] = index as u8;
        Ok(index)
    }

    fn insert(&mut self, call: Call, arguments: &Arguments, planner: Planner) -> Result<usize> {
        let operation = arguments.operation;
        // A v-collective's counts may change at every call, so its plan replaces an earlier one's.
        let mut similar =
            (0..self.plans.len()).filter(|&index| self.plans[index].call.agreed() == call.agreed());
        let index = operation.collective.is_vector().then(|| similar.nth(3)).flatten().unwrap_or_else(|| {
            self.next_victim =
                if self.plans.len() == PLANS { (self.next_victim + 1) % PLANS } else { self.plans.len() };
            self.next_victim
        });
        let prepared =
            (!self.prepared.is_empty()).then(|| self.prepared.get(&PlanKey::of(call, operation.extents)));
        let plan = match prepared.flatten().filter(|(plan, _)| plan.serves(call, operation)) {
            Some((plan, _)) => Rc::clone(plan),
            None => match self.plans.get_mut(index).and_then(Rc::get_mut) {
                Some(unused) => {
                    *unused = planner.compile(call, arguments, Some(unused))?;
                    return Ok(index);
                }
                None => Rc::new(planner.compile(call, arguments, None)?),
            },
        };
        match self.plans.get_mut(index) {
            Some(old) => *old = plan,
            None => self.plans.push(plan),
        }
        Ok(index)
    }
}

impl Planner<'_> {
    /// Builds a plan. It reuses the allocations of `old`, which then matches no call.
    fn compile(self, call: Call, arguments: &Arguments, old: Option<&mut Compiled>) -> Result<Compiled> {
        let (team, settings, operation) =
            (&self.base.teams[self.slot], &self.base.settings, arguments.operation);
        let topology = &team.topology;
        let refusal = |cause: &dyn std::fmt::Display| {
            format!("{} was refused: {cause}", team.subject(operation.collective.name(), None))
        };
        let (shape, kernel) =
            shape(team, call, operation, settings).map_err(|cause| Error::invalid(refusal(&cause)))?;
        // The user's rules must not be able to switch off what the library itself needs.
        let no_rules = algorithms::Tuning::default();
        let is_own = call.has(Call::SETUP | Call::ONESIDED) || call.phase() == Phase::Lengths as u8;
        let tuning = if is_own { &no_rules } else { &team.group.tuning };
        let mut choice = algorithms::select(&shape, topology, tuning)
            .map_err(|cause| Error::unsupported(refusal(&cause)))?;
        let threaded = settings.threads > 1 && kernel.is_some() && !topology.is_oversubscribed();
        if threaded && choice.algorithm == Algorithm::FlatSra && choice.segment > 0 && !shape.widen {
            choice.segment = choice.segment.max(THREADED_SEGMENT);
        }

        let reuse = |old: &mut Compiled| {
            old.call = Call::refused(operation.collective);
            (take(&mut old.schedule).into_inner(), take(&mut old.inline), take(&mut old.extents))
        };
        let (mut schedule, mut inline, mut extents) = old.map(reuse).unwrap_or_default();
        algorithms::build(&shape, operation.extents, topology, team.rank, choice, &mut schedule);
        self.complete(call, &mut schedule);
        let grain = shape.element * if shape.widen { 2 } else { 1 };
        let limits = Limits {
            input: arguments.input.len(),
            output: arguments.output.len(),
            ranks: team.members.len(),
            element: if shape.collective.is_reduction() { grain as usize } else { 0 },
            has_kernel: kernel.is_some(),
        };
        let schedule = Checked::new(schedule, limits).map_err(|cause| {
            Error::unsupported(refusal(&format_args!("the plan of {choice} {cause}. That is a bug in allhands; choose another algorithm with ALLHANDS_TUNE")))
        })?;
        inline.compile(&schedule, kernel.is_some(), team, &self.base.channel);
        operation.extents.input.clone_into(&mut extents[0]);
        operation.extents.output.clone_into(&mut extents[1]);
        let mirrored = team.members.len() == 2
            && topology.hosts() == 1
            && matches!(choice.algorithm, Algorithm::Flat | Algorithm::FlatSra)
            && !(topology.is_oversubscribed() || shape.collective.is_vector());
        let compiled = Compiled {
            call,
            signature: call.signature(),
            schedule,
            inline,
            kernel,
            pool: self.pool.clone().filter(|_| threaded),
            members: Rc::clone(&team.members),
            grain,
            streams: operation.output_bytes(team.members.len()) >= STREAM_FROM,
            oversubscribed: topology.is_oversubscribed(),
            lead: if mirrored { LEAD } else { usize::MAX },
            choice: call.window_choice().unwrap_or(choice),
            packed_plans: Default::default(),
            extents,
        };
        *self.built += 1;
        self.base
            .log(Level::Info, |base| format!("{} runs {choice}", base.teams[self.slot].subject(call, None)));
        Ok(compiled)
    }

    /// Compiles a plan that no algorithm has written and that reduces nothing, for buffers of these lengths.
    pub fn adopt(self, call: Call, plan: Plan, [input, output]: [usize; 2]) -> Result<Rc<Compiled>> {
        let team = &self.base.teams[self.slot];
        let stage = (!plan.steps.is_empty()).then_some(Stage { plan, first: 0, segments: 1, stride: 0 });
        *self.built += u64::from(stage.is_some());
        let mut schedule = Schedule { stages: stage.into_iter().collect(), depth: 1 };
        self.complete(call, &mut schedule);
        let limits = Limits { input, output, ranks: team.members.len(), element: 0, has_kernel: false };
        let schedule = Checked::new(schedule, limits).map_err(|cause| {
            Error::unsupported(format!(
                "the plan of {} {cause}. That is a bug in allhands",
                team.subject(call, None)
            ))
        })?;
        Ok(Rc::new(Compiled {
            call,
            signature: call.signature(),
            schedule,
            inline: InlinePlan::default(),
            kernel: None,
            pool: None,
            members: Rc::clone(&team.members),
            grain: 1,
            streams: false,
            oversubscribed: team.topology.is_oversubscribed(),
            lead: usize::MAX,
            choice: Choice { algorithm: Algorithm::Flat, radix: 0, segment: 0, depth: 1 },
            packed_plans: Default::default(),
            extents: Default::default(),
        }))
    }

    /// Gives a step's segments the numbers of its phase, and in checking mode puts a barrier ahead of a call.
    fn complete(&self, call: Call, schedule: &mut Schedule) {
        let (team, phase) = (&self.base.teams[self.slot], usize::from(call.phase()));
        schedule.stages.iter_mut().for_each(|stage| stage.first += phase * SEGMENTS_PER_PHASE);
        schedule.depth = schedule.depth.max(1);
        if !self.base.settings.check || phase > 0 {
            return;
        }
        // Nobody leaves a barrier before hearing from all, in messages that carry the call's signature.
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
        let choice = algorithms::select(&barrier, &team.topology, &algorithms::Tuning::default())
            .expect("only rules leave a call without an algorithm");
        let mut first = Schedule::default();
        algorithms::build(&barrier, Extents::default(), &team.topology, team.rank, choice, &mut first);
        schedule.stages.splice(0..0, first.stages.into_iter().map(|it| Stage { first: CHECK_SEGMENT, ..it }));
        schedule.depth = 1;
    }
}

/// Checks a call's arguments, and describes it to the algorithms.
pub(crate) fn shape(
    team: &Team,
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
            shape.widen =
                datatype.is_half() && settings.wide_halves && matches!(op, Op::Sum | Op::Product | Op::Avg);
            shape.average = op == Op::Avg;
            let meaningless = || format!("{} has no meaning for {}", op.name(), datatype.name());
            kernel = Some(Kernel::new(datatype, op, shape.widen).ok_or_else(meaningless)?);
        }
    }
    if team.group.reproducible && shape.collective.is_reduction() {
        shape.order = Order::Canonical;
    }
    operation.validate(team.rank as usize, team.members.len(), shape.element as usize)?;
    Ok((shape, kernel))
}
