//! What a seed decides before its run begins: the job, its settings, the fabric's properties and the faults.

use std::time::Duration;

use allhands_algorithms::{Collective, Tuning};
use fastrand::Rng;

use crate::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    /// A rank gets no turn for a while.
    Stop,
    /// Some hosts are cut off from the others, for a while or for ever.
    Partition,
    /// A rank's operations get deadlines that they can hardly meet, until one has passed.
    TimeOut,
    /// A rank drops all that it has and closes, as by an early return from `main`.
    Leave,
    /// The same while it unwinds.
    Panic,
    /// Another thread of a rank revokes all its teams.
    Revoke,
}

impl Fault {
    pub const ALL: [Self; 7] =
        [Self::Kill, Self::Stop, Self::Partition, Self::TimeOut, Self::Leave, Self::Panic, Self::Revoke];

    pub fn name(self) -> &'static str {
        ["kills", "stops", "partitions", "time-outs", "early closes", "panics", "revocations"][self as usize]
    }
}

/// The properties of one of the two transports.
#[derive(Clone, Copy, Debug)]
pub struct Properties {
    pub longest_delay: Duration,
    /// How many messages may be on their way to one peer.
    pub depth: usize,
    pub piece: usize,
    pub rendezvous_from: usize,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    /// Each rank's host.
    pub hosts: Vec<u32>,
    pub settings: Vec<(&'static str, String)>,
    pub tuning: String,
    pub local: Properties,
    pub network: Properties,
    /// Whether the network's service lane overtakes its data lane.
    pub two_lanes: bool,
    /// Whether the kernel refuses some single copies.
    pub denies_copies: bool,
    pub oversubscribed: bool,
    /// The longest time between two turns of a busy rank.
    pub longest_turn: Duration,
    pub peer_timeout: Duration,
    /// The program has so many phases, of up to so many steps.
    pub phases: usize,
    pub steps: usize,
    /// Each fault comes so many busy turns after the one before it.
    pub faults: Vec<(u64, Fault)>,
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let size = pick(rng, &[1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7, 9]);
        let host_count = pick(rng, &[1, 2, 3, 100]);
        let mut properties = |delays: &[u64]| Properties {
            longest_delay: Duration::from_micros(pick(rng, delays)),
            depth: pick(rng, &[1, 2, 4, 30]),
            piece: pick(rng, &[4096, 5000, 8192]),
            rendezvous_from: pick(rng, &[4097, 12_000, usize::MAX]),
        };
        let (local, network) = (properties(&[0, 2, 20]), properties(&[10, 200, 5000]));
        let (phases, steps) = (rng.usize(1..=4), pick(rng, &[2, 4, 8, 12]));

        // Later faults often come soon after the first, to strike the recovery.
        let turns = (size * phases * steps * 4) as u64;
        let mut kinds = Fault::ALL.to_vec();
        kinds.retain(|_| rng.bool());
        kinds.extend([Fault::Kill, pick(rng, &Fault::ALL)]);
        let fault = |index| {
            let most = if index == 0 { turns } else { pick(rng, &[turns / 2, 5 * size as u64, 3]) };
            (rng.u64(..=most), pick(rng, &kinds))
        };
        let faults: Vec<_> = (0..seed % 6).map(fault).collect();

        let two_lanes = rng.bool();
        let timeout =
            if faults.is_empty() { "off" } else { pick(rng, &["off", "off", "off", "500ms", "2s"]) };
        let settings = [
            ("WINDOW", pick(rng, &["4k", "4k", "32k", "4m"])),
            ("SERVICE_WORKER", if two_lanes && rng.bool() { "on" } else { "off" }),
            ("PRECONNECT", pick(rng, &["0", "0", "0", "4"])),
            ("CHECK", pick(rng, &["off", "off", "off", "on"])),
            ("FIRST_SEQUENCE", pick(rng, &["0", "4294967293"])),
            ("LONG_WAIT", "1s"),
            ("TIMEOUT", timeout),
        ];
        let rule = |collective: &Collective| {
            let algorithm = pick(rng, collective.algorithms());
            let segments = pick(rng, &["", "", ":segment=2k:depth=3"]);
            rng.bool().then(|| format!("{}:@{algorithm}{segments}", collective.name()))
        };
        let tuning = Collective::ALL.iter().filter_map(rule).collect::<Vec<_>>().join("#");
        Self {
            seed,
            hosts: (0..size).map(|_| rng.u32(..host_count)).collect(),
            settings: settings.map(|(name, value)| (name, value.into())).into(),
            tuning,
            local,
            network,
            two_lanes,
            denies_copies: rng.u8(..4) == 0,
            oversubscribed: rng.bool(),
            longest_turn: Duration::from_micros(pick(rng, &[2, 20, 500])),
            peer_timeout: Duration::from_secs(3),
            phases,
            steps,
            faults,
        }
    }

    pub fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        self.settings.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
        settings.tune_further(Tuning::parse(&self.tuning).unwrap().advisory());
        settings
    }

    /// Whether an operation may end because its deadline has passed.
    pub fn has_deadlines(&self) -> bool {
        self.has_timeout() || self.faults.iter().any(|(_, fault)| *fault == Fault::TimeOut)
    }

    /// Whether an agreement may give up on a rank that lives.
    pub fn may_suspect(&self) -> bool {
        self.has_timeout() || self.faults.iter().any(|(_, fault)| *fault == Fault::Partition)
    }

    pub fn has_timeout(&self) -> bool {
        self.settings.iter().any(|(name, value)| *name == "TIMEOUT" && value != "off")
    }
}
