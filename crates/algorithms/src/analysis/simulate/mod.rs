//! Times all ranks' schedules under the LogGP model, event by event.
//!
//! Sends are buffered: one to another host ends when the link has taken it. Messages queue for their hosts'
//! links at both ends, and a rank's segments queue for its processor. The network itself never congests.

mod program;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use program::{Kind, Program, Transfer};
use rayon::prelude::*;

use super::TeamCall;
use crate::{Choice, Machine, Rank, Schedule, Step, Topology};

/// What a rank does in a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The most rounds in one segment that send or receive.
    pub rounds: usize,
    /// The number of segments.
    pub segments: usize,
    /// The messages that it sends, one for each receiver.
    pub messages: usize,
    /// The bytes in them.
    pub bytes: usize,
}

impl Traffic {
    /// Counts a schedule's.
    pub fn of(schedule: &Schedule) -> Self {
        let mut traffic = Self::default();
        for stage in &schedule.stages {
            let (plan, mut start) = (&stage.plan, 0);
            let talks =
                |step: &Step| matches!(step, Step::Send { .. } | Step::Recv { .. } | Step::Reduce { .. });
            let rounds =
                plan.rounds.iter().map(|&end| std::mem::replace(&mut start, end as usize)..end as usize);
            traffic.rounds = traffic
                .rounds
                .max(rounds.filter(|steps| plan.steps[steps.clone()].iter().any(talks)).count());
            traffic.segments += stage.segments;
            traffic.messages += stage.segments * plan.links.len();
            for step in &plan.steps {
                if let Step::Send { from, to } = step {
                    traffic.bytes =
                        traffic.bytes.saturating_add(stage.segments.saturating_mul(to.len() * from.len));
                }
            }
        }
        traffic
    }

    /// The larger of each figure.
    #[must_use]
    pub fn max(self, other: Self) -> Self {
        Self {
            rounds: self.rounds.max(other.rounds),
            segments: self.segments.max(other.segments),
            messages: self.messages.max(other.messages),
            bytes: self.bytes.max(other.bytes),
        }
    }
}

/// The outcome of a simulation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Simulation {
    /// Nanoseconds from the common start until the last rank has finished.
    pub time: f64,
    /// The largest figures of any rank.
    pub busiest: Traffic,
    /// All messages.
    pub messages: usize,
    /// All bytes that cross the network.
    pub network_bytes: usize,
}

/// Builds every rank's schedule and times them. It takes time in proportion to the messages.
pub fn simulate(call: &TeamCall, choice: Choice, machine: &Machine) -> Simulation {
    let topology = call.topology;
    let prepare = |schedule: &mut Schedule, rank| {
        call.rank(rank).build(topology, rank, choice, schedule);
        (Program::new(schedule, rank, topology, machine), Traffic::of(schedule))
    };
    let (programs, traffic): (Vec<_>, Vec<_>) =
        (0..topology.size()).into_par_iter().with_min_len(256).map_init(Schedule::default, prepare).unzip();
    let mut simulator = Simulator::new(&programs, topology, machine);
    simulator.run();
    Simulation {
        time: simulator.ranks.iter().map(|rank| rank.free_at).fold(0.0, f64::max),
        busiest: traffic.iter().copied().fold(Traffic::default(), Traffic::max),
        messages: traffic.iter().map(|traffic| traffic.messages).sum(),
        network_bytes: simulator.network_bytes,
    }
}

/// A sender, a segment number and an ordinal.
type MessageId = (Rank, usize, u16);

/// One end of a message: its arrival at this time, or the receive of this slot.
enum End {
    Arrived(f64),
    AwaitedBy(u32),
}

#[derive(Default)]
struct RankState {
    host: u32,
    /// When its processor has done all that it has begun.
    free_at: f64,
    /// The stage and the segment within it that start next.
    next: (usize, usize),
    /// The messages to it of which only one end is known so far.
    unmatched: HashMap<MessageId, End>,
}

/// A segment in progress.
#[derive(Clone, Copy, Default)]
struct Slot {
    rank: Rank,
    stage: usize,
    number: usize,
    round: usize,
    /// The round's receives and network sends whose times are not known yet.
    pending: u32,
    first_arrival: f64,
    last_arrival: f64,
    sent_at: f64,
}

/// A message between hosts.
#[derive(Clone, Copy)]
struct Packet {
    slot: u32,
    to: Rank,
    id: MessageId,
    bytes: usize,
}

/// Each holds the index of a packet or a slot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Depart(u32),
    Arrive(u32),
    EndRound(u32),
}

struct Simulator<'a> {
    programs: &'a [Program],
    topology: &'a Topology,
    machine: &'a Machine,
    ranks: Vec<RankState>,
    slots: Vec<Slot>,
    packets: Vec<Packet>,
    free_packets: Vec<u32>,
    /// For each host, when its outgoing and its incoming link are free.
    links: Vec<[f64; 2]>,
    /// By the bits of their times, which sort as the times do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    network_bytes: usize,
}

impl<'a> Simulator<'a> {
    fn new(programs: &'a [Program], topology: &'a Topology, machine: &'a Machine) -> Self {
        let state = |rank| RankState { host: topology.host_of(rank), ..RankState::default() };
        let slots = |(rank, program): (Rank, &Program)| vec![Slot { rank, ..Slot::default() }; program.depth];
        Self {
            programs,
            topology,
            machine,
            ranks: (0..topology.size()).map(state).collect(),
            slots: (0..).zip(programs).flat_map(slots).collect(),
            packets: Vec::new(),
            free_packets: Vec::new(),
            links: vec![[0.0; 2]; topology.hosts() as usize],
            events: BinaryHeap::new(),
            network_bytes: 0,
        }
    }

    fn run(&mut self) {
        (0..self.slots.len() as u32).for_each(|slot| self.start_segment(slot));
        while let Some(Reverse((time, event))) = self.events.pop() {
            match event {
                Event::Depart(packet) => self.depart(packet, f64::from_bits(time)),
                Event::Arrive(packet) => self.arrive(packet, f64::from_bits(time)),
                Event::EndRound(slot) => self.end_round(slot),
            }
        }
        assert!(self.slots.iter().all(|slot| slot.pending == 0), "the schedules deadlock");
    }

    fn at(&mut self, time: f64, event: Event) {
        self.events.push(Reverse((time.to_bits(), event)));
    }

    fn start_segment(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        let next = &mut self.ranks[slot.rank as usize].next;
        let Some(stage) = self.programs[slot.rank as usize].stages.get(next.0) else { return };
        (slot.stage, slot.number, slot.round) = (next.0, stage.first + next.1, 0);
        *next = if next.1 + 1 < stage.segments { (next.0, next.1 + 1) } else { (next.0 + 1, 0) };
        self.start_round(index);
    }

    fn start_round(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        let Slot { rank, number, round, .. } = *slot;
        let stage = &self.programs[rank as usize].stages[slot.stage];
        // `pending` starts at one, so that the round cannot end before all its steps have begun.
        (slot.pending, slot.first_arrival, slot.last_arrival) = (1, f64::INFINITY, 0.0);
        let mut now = self.ranks[rank as usize].free_at;
        for &Transfer { bytes, peer, ordinal, kind } in stage.transfers(round) {
            match kind {
                Kind::Stage | Kind::Share => {
                    now += if kind == Kind::Stage {
                        self.machine.local_send(bytes as f64, self.topology)
                    } else {
                        0.0
                    };
                    self.match_end(
                        peer,
                        (rank, number, ordinal),
                        End::Arrived(now + self.machine.within.latency),
                    );
                }
                Kind::Inject => {
                    now += self.machine.between.overhead;
                    self.slots[index as usize].pending += 1;
                    self.inject(Packet { slot: index, to: peer, id: (rank, number, ordinal), bytes }, now);
                }
                Kind::Receive => {
                    self.slots[index as usize].pending += 1;
                    self.match_end(rank, (peer, number, ordinal), End::AwaitedBy(index));
                }
            }
        }
        now += f64::from(stage.rounds[round].own_work);
        self.ranks[rank as usize].free_at = now;
        self.sent(index, now);
    }

    fn end_round(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        let rounds = &self.programs[slot.rank as usize].stages[slot.stage].rounds;
        let (round, free_at) = (rounds[slot.round], &mut self.ranks[slot.rank as usize].free_at);
        // Receiving starts with the first arrival, and cannot end before the last message has been processed.
        let backlog = free_at.max(slot.first_arrival.min(slot.last_arrival)) + f64::from(round.receive_work);
        *free_at = backlog.max(slot.last_arrival + f64::from(round.last_receive_work)).max(slot.sent_at);
        slot.round += 1;
        if slot.round < rounds.len() { self.start_round(index) } else { self.start_segment(index) }
    }

    /// Records one end of a message at its receiver. If the other end is known already, the receive completes.
    fn match_end(&mut self, rank: Rank, id: MessageId, end: End) {
        let other = match self.ranks[rank as usize].unmatched.entry(id) {
            Entry::Vacant(entry) => {
                entry.insert(end);
                return;
            }
            Entry::Occupied(entry) => entry.remove(),
        };
        let ((End::Arrived(time), End::AwaitedBy(index)) | (End::AwaitedBy(index), End::Arrived(time))) =
            (end, other)
        else {
            unreachable!("two messages have the same id")
        };
        let slot = &mut self.slots[index as usize];
        (slot.first_arrival, slot.last_arrival) = (slot.first_arrival.min(time), slot.last_arrival.max(time));
        self.count_down(index);
    }

    fn sent(&mut self, index: u32, time: f64) {
        let slot = &mut self.slots[index as usize];
        slot.sent_at = slot.sent_at.max(time);
        self.count_down(index);
    }

    fn count_down(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        slot.pending -= 1;
        if slot.pending == 0 {
            let time = slot.last_arrival.max(slot.sent_at);
            self.at(time, Event::EndRound(index));
        }
    }

    fn inject(&mut self, packet: Packet, time: f64) {
        let index = self.free_packets.pop().unwrap_or_else(|| {
            self.packets.push(packet);
            self.packets.len() as u32 - 1
        });
        self.packets[index as usize] = packet;
        self.network_bytes = self.network_bytes.saturating_add(packet.bytes);
        self.at(time, Event::Depart(index));
    }

    /// Queues a packet for one direction of a rank's link. Returns when it gets on and when it is through.
    fn occupy(&mut self, rank: Rank, direction: usize, bytes: usize, time: f64) -> (f64, f64) {
        let free_at = &mut self.links[self.ranks[rank as usize].host as usize][direction];
        let start = free_at.max(time);
        *free_at = start + self.machine.between.occupancy(bytes as f64);
        (start, *free_at)
    }

    fn depart(&mut self, index: u32, time: f64) {
        let Packet { slot, id: (from, ..), bytes, .. } = self.packets[index as usize];
        let (start, end) = self.occupy(from, 0, bytes, time);
        self.at(start + self.machine.between.latency, Event::Arrive(index));
        self.sent(slot, end);
    }

    fn arrive(&mut self, index: u32, time: f64) {
        let Packet { to, id, bytes, .. } = self.packets[index as usize];
        self.free_packets.push(index);
        let (_, end) = self.occupy(to, 1, bytes, time);
        self.match_end(to, id, End::Arrived(end));
    }
}
