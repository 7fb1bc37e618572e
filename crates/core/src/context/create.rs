//! Creating a context.
//!
//! With an out-of-band channel, ranks exchange cards, attach their local peers, and exchange proof that this
//! worked. Only if some pair does not share memory do they start UCX and exchange its addresses. All ranks
//! decide from the same data, so they all succeed or all fail with the same cause.

use std::sync::Arc;
use std::time::Instant;

use allhands_oob::Oob;
use allhands_tl_shm as shm;
use allhands_tl_ucp as ucp;
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::address::{Card, read_reach, write_reach};
use super::{Context, Inner, Open};
use crate::digest::digest_words;
use crate::engine::{Engine, Member, PeerId, Roster, Route, Trace};
use crate::helper::Helper;
use crate::host::Cores;
use crate::process::Identity;
use crate::settings::Values;
use crate::shared::Shared;
use crate::workers::Workers;
use crate::{Error, Result, Settings, faults};

/// Bits of a rank's proof.
const ATTACHED: u8 = 1;
const READS_ALL: u8 = 2;

impl Context {
    /// Creates a context together with all ranks of a channel.
    pub async fn new(settings: Settings, mut oob: Box<dyn Oob>) -> Result<Self> {
        let (rank, size) = (oob.rank(), oob.size());
        if rank >= size || size > u32::MAX as usize {
            return Err(Error::invalid(format!(
                "the out-of-band channel says that this is rank {rank} of {size}"
            )));
        }
        let values = &settings.values;
        let (mut open, card) = Open::new(values, rank, size > 1)?;
        let mut meeting = Meeting::new(&open.shared, &mut *oob, values);

        let all = meeting.allgather(bytemuck::bytes_of(&card)).await?;
        let read = |(rank, bytes)| Card::read(bytes, rank, values).map(|(card, _)| card);
        let mut cards = all.chunks(size_of::<Card>()).enumerate().map(read).collect::<Result<Vec<_>>>()?;
        let proof = open.shared.enter()?.meet(&cards, rank)?;
        faults::reach("peers attached");
        let proofs = meeting.allgather(&[proof]).await?;
        for (card, _) in cards.iter_mut().zip(&proofs).filter(|(_, proof)| *proof & ATTACHED == 0) {
            card.host = card.id;
        }
        open.shared.enter()?.keep_proven_links(&cards, rank);
        if rank == 0 {
            warn_of_degradation(values, &cards, &proofs);
        }

        if cards.iter().any(|other| other.host != cards[0].host) {
            let reach = open.shared.enter()?.start_ucp(card.id, Some(size));
            let reaches = meeting.allgather_unequal(reach).await?;
            open.shared.enter()?.add_remote_peers(&reaches, rank)?;
        }
        let peers = (0..size as PeerId).collect::<Vec<_>>();
        let single_copy = proofs.iter().all(|proof| proof & READS_ALL != 0);
        let roster = Roster::new(values, &cards, &peers, single_copy, true);
        let id = digest_words("world", cards.iter().map(|card| card.id));
        open.oob = Some(oob);
        Self::assemble(open, settings, bytemuck::bytes_of(&card).to_vec(), id, rank, roster)
    }

    /// Creates a context by itself. Teams are then made from addresses, or over their own channels.
    pub fn without_oob(settings: Settings) -> Result<Self> {
        let (open, card) = Open::new(&settings.values, 0, true)?;
        let mut engine = open.shared.enter()?;
        let own = engine.io.peers.enter(card.id);
        engine.io.peers[own].credit = card.window as isize;
        let address = [bytemuck::bytes_of(&card), &engine.start_ucp(card.id, None)].concat();
        drop(engine);
        let roster = Roster::new(&settings.values, &[card], &[own], false, false);
        Self::assemble(open, settings, address, card.id, 0, roster)
    }

    fn assemble(
        open: Open,
        settings: Settings,
        address: Vec<u8>,
        id: u64,
        rank: usize,
        roster: Roster,
    ) -> Result<Self> {
        let (shared, roster) = (Arc::clone(&open.shared), Arc::new(roster));
        let mut engine = shared.enter()?;
        let slot = engine.teams.add(id, "world".into(), rank as u32, Arc::clone(&roster), &settings.values);
        engine.io.peers.myself = roster.members[rank].peer;
        engine.preconnect(&roster);
        drop(engine);
        let has_oob = open.oob.is_some();
        Ok(Self(Arc::new(Inner {
            shared,
            settings,
            address,
            rank,
            world: (slot, roster),
            has_oob,
            closes_in_background: (!has_oob).into(),
            open: Mutex::new(Some(open)),
        })))
    }
}

impl Open {
    fn new(settings: &Values, rank: usize, has_peers: bool) -> Result<(Self, Card)> {
        let lack = |cause: std::io::Error| {
            Error::transport(format!(
                "a context could not be created: {cause}. Raise the limits on descriptors and threads (ulimit -n, -u)"
            ))
        };
        let mut id = [0; 8];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())
            .map_err(|cause| lack(cause.into()))?;
        let id = u64::from_ne_bytes(id);
        let without = |cause: &std::io::Error| {
            settings.log.warn(format_args!("shared memory is not available ({cause}); this rank reaches its host's others through UCX, which is slower"));
        };
        let wanted = has_peers && settings.shm && transports_allow_shm(settings);
        let (shm, presence) = wanted
            .then(|| shm::Transport::new(id, settings.wants_single_copy()).inspect_err(without).ok())
            .flatten()
            .unzip();
        let address = shm.as_ref().map(shm::Transport::address);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if settings.threads > 1 { settings.threads.min(cores()) } else { 1 };
        let workers =
            Workers::start(threads).map_err(|cause| lack(std::io::Error::other(cause.to_string())))?;
        let mut engine = Engine::new(Values { workers, ..settings.clone() }, shm);
        engine.trace = settings.trace.as_deref().map(|folder| Trace::create(folder, rank, id)).transpose()?;
        let shared = Arc::new(Shared::new(engine).map_err(lack)?);
        let (helper, shown) = Helper::start(&shared, presence).map_err(lack)?;
        let address = address.filter(|_| shown.inspect_err(without).is_ok());
        Ok((Self { shared, oob: None, helper: Some(helper) }, Card::new(id, settings, address)))
    }
}

/// A user who takes shared memory away from UCX means to take it from us too.
fn transports_allow_shm(settings: &Values) -> bool {
    let Some(list) = settings.transports.clone().or_else(|| Some(ucp::user_setting("TLS")?.value)) else {
        return true;
    };
    let names =
        |wanted: &[&str]| list.trim_start_matches('^').split(',').any(|name| wanted.contains(&name.trim()));
    match list.starts_with('^') {
        true => !names(&["sm", "shm", "mm"]),
        false => list.is_empty() || names(&["all", "sm", "shm", "mm", "posix", "sysv", "xpmem"]),
    }
}

fn warn_of_degradation(settings: &Values, cards: &[Card], proofs: &[u8]) {
    let mut first_of_host = HashMap::new();
    let apart = cards.iter().enumerate().find_map(|(rank, card)| {
        let first = *first_of_host.entry(card.intended_host).or_insert(rank);
        (cards[first].host != card.host).then_some((first, rank))
    });
    let denied = cards
        .iter()
        .zip(proofs)
        .position(|(card, proof)| card.single_copy != 0 && proof & (ATTACHED | READS_ALL) == ATTACHED);
    if let Some((a, b)) = apart {
        settings.log.warn(format_args!(
            "ranks {a} and {b} are on one machine but cannot share memory, so they use UCX, which is slower. \
             Give them the same user and the same IPC and network namespaces, or different ALLHANDS_NODE_IDs"
        ));
    } else if let Some(rank) = denied {
        settings.log.warn(format_args!(
            "rank {rank} may not read the memory of its host's other ranks, so large messages are copied twice. \
             Allow ptrace and share the PID namespace, or set ALLHANDS_SINGLE_COPY=off"
        ));
    }
}

impl Roster {
    pub(super) fn new(
        settings: &Values,
        cards: &[Card],
        peers: &[PeerId],
        single_copy: bool,
        is_world: bool,
    ) -> Self {
        let (mut hosts, mut machines) = (HashMap::new(), HashMap::<u64, Vec<&Cores>>::new());
        let mut members = Vec::with_capacity(cards.len());
        for (card, &peer) in cards.iter().zip(peers) {
            let next = hosts.len() as u32;
            members.push(Member {
                peer,
                host: *hosts.entry(card.host).or_insert(next),
                domain: card.cores.domain,
                identity: Arc::new(Identity {
                    world_rank: is_world.then_some(members.len()),
                    process: card.process,
                }),
            });
            machines.entry(card.cores.machine).or_default().push(&card.cores);
        }
        Self {
            members,
            crowded: machines.into_values().any(|ranks| Cores::are_crowded(ranks.into_iter())),
            single_copy: single_copy && cards.iter().all(|card| card.single_copy != 0),
            reproducible: settings.reproducible,
            tuning: Arc::new(settings.tune.clone()),
        }
    }
}

impl Engine {
    /// Enters the world's ranks, attaches the local ones, and returns the proof.
    fn meet(&mut self, cards: &[Card], rank: usize) -> Result<u8> {
        self.note_crowding(cards, &cards[rank]);
        let mut proof = ATTACHED | READS_ALL;
        for (index, card) in cards.iter().enumerate() {
            let peer = self.io.peers.enter(card.id);
            if peer as usize != index {
                return Err(Error::bootstrap(
                    "the out-of-band channel gave two ranks the same data; its allgather is faulty",
                ));
            }
            self.io.peers[peer].credit = card.window as isize;
            if index != rank && card.host == cards[rank].host {
                proof &= match self.attach(peer, card) {
                    Ok(readable) => ATTACHED | if readable { READS_ALL } else { 0 },
                    Err(_) => 0,
                };
            }
        }
        Ok(proof)
    }

    pub(super) fn note_crowding(&mut self, cards: &[Card], own: &Card) {
        self.crowded |= Cores::are_crowded(
            cards.iter().map(|card| &card.cores).filter(|it| it.machine == own.cores.machine),
        );
    }

    /// Routes a peer through shared memory, and returns whether its memory can be read.
    pub(super) fn attach(&mut self, peer: PeerId, card: &Card) -> std::io::Result<bool> {
        let shm = self.io.shm.as_mut().ok_or(std::io::ErrorKind::Unsupported)?;
        let link = shm.attach(&card.shm)?;
        self.io.peers[peer].route = Route::Shm(link);
        self.io.local.push((peer, link));
        Ok(shm.can_read(link))
    }

    fn keep_proven_links(&mut self, cards: &[Card], rank: usize) {
        for (peer, _) in
            self.io.local.extract_if(.., |(peer, _)| cards[*peer as usize].host != cards[rank].host)
        {
            self.io.peers[peer].route = Route::None;
        }
    }

    /// Starts UCX, and returns what peers need to know of the outcome.
    fn start_ucp(&mut self, id: u64, ranks: Option<usize>) -> Vec<u8> {
        let settings = &self.settings;
        let service = settings.service_worker.then(|| ucp::ServiceConfig {
            transports: settings.service_transports.clone(),
            devices: settings.service_devices.clone(),
            throttle: settings.service_throttle,
        });
        let (transports, devices) = (settings.transports.clone(), settings.devices.clone());
        let (peer_timeout, rendezvous) = (settings.peer_timeout, settings.rendezvous);
        match ucp::Transport::new(&ucp::Config {
            id,
            ranks,
            transports,
            devices,
            service,
            peer_timeout,
            rendezvous,
        }) {
            Ok(ucp) => {
                ucp.warnings().iter().for_each(|warning| settings.log.warn(warning));
                write_reach(Ok(self.io.ucp.insert(ucp).address()))
            }
            Err(cause) => write_reach(Err(cause.to_string().into())),
        }
    }

    fn add_remote_peers(&mut self, reaches: &[Vec<u8>], own: usize) -> Result<()> {
        let addresses = reaches
            .iter()
            .enumerate()
            .map(|(rank, reach)| usable_address(reach, rank))
            .collect::<Result<Vec<_>>>()?;
        for (rank, address) in addresses.into_iter().enumerate() {
            if rank != own && self.io.peers[rank as PeerId].route == Route::None {
                self.add_remote(rank as PeerId, rank as u64, address, rank)?;
            }
        }
        Ok(())
    }

    /// Routes a peer through UCX, under `key` in the endpoint store.
    pub(super) fn add_remote(&mut self, peer: PeerId, key: u64, address: &[u8], rank: usize) -> Result<()> {
        let ucp = self.io.ucp.as_mut().ok_or_else(|| Error::closed("the context is closed"))?;
        ucp.add_peer(key, address)
            .map_err(|cause| Error::transport(format!("rank {rank} cannot be reached: {cause}")))?;
        self.io.peers[peer].route = Route::Ucp(key);
        Ok(())
    }

    /// Connects all of a small team's endpoints, if the settings ask for that.
    pub(crate) fn preconnect(&mut self, roster: &Roster) {
        let Some(ucp) = self.io.ucp.as_mut().filter(|_| roster.members.len() < self.settings.preconnect)
        else {
            return;
        };
        for member in &roster.members {
            if let Route::Ucp(key) = self.io.peers[member.peer].route {
                ucp.connect(key, ucp::Lane::Data);
            }
        }
    }
}

pub(super) fn usable_address(reach: &[u8], rank: usize) -> Result<&[u8]> {
    read_reach(reach).map_err(|cause| {
        Error::transport(format!(
            "some ranks do not share memory and so need UCX, which rank {rank} cannot use: {cause}"
        ))
    })
}

/// Polls a channel in a burst, since an allgather may advance only one step with each poll.
pub(super) fn poll_channel(oob: &mut dyn Oob) -> std::io::Result<Option<Vec<u8>>> {
    const BURST: usize = 32;
    (0..BURST).find_map(|_| oob.poll().transpose()).transpose()
}

/// Allgathers on an out-of-band channel, under the bootstrap deadline.
pub(super) struct Meeting<'a> {
    shared: &'a Shared,
    oob: &'a mut dyn Oob,
    deadline: Instant,
    limit: std::time::Duration,
}

impl<'a> Meeting<'a> {
    pub fn new(shared: &'a Shared, oob: &'a mut dyn Oob, settings: &Values) -> Self {
        // A channel that knows who is missing gets the time to say so first.
        let limit = settings.bootstrap_timeout;
        Self { shared, oob, deadline: Instant::now() + limit + std::time::Duration::from_secs(2), limit }
    }

    pub async fn allgather(&mut self, data: &[u8]) -> Result<Vec<u8>> {
        let (rank, size, shared) = (self.oob.rank(), self.oob.size(), self.shared);
        if size == 1 {
            return Ok(data.to_vec());
        }
        let failed = |cause: &dyn std::fmt::Display| {
            Error::bootstrap(format!("rank {rank} of {size} could not meet the others: {cause}"))
        };
        self.oob.start(data).map_err(|cause| failed(&cause))?;
        let look = || match poll_channel(self.oob).map_err(|cause| failed(&cause))? {
            None if shared.enter()?.closing => Err(Error::after_close("the creation of a team")),
            None if Instant::now() > self.deadline => Err(failed(&format_args!(
                "not all joined within {:?}. Start every rank, or raise ALLHANDS_BOOTSTRAP_TIMEOUT",
                self.limit
            ))),
            all => Ok(all),
        };
        let all = shared.repeat(look).await?;
        if all.len() != size * data.len() || all[rank * data.len()..][..data.len()] != *data {
            return Err(failed(&"the out-of-band channel did not return each rank's data in rank order"));
        }
        shared.enter()?.io.counts.oob_bytes += all.len();
        Ok(all)
    }

    /// An allgather of data whose length may differ. Each part comes back padded.
    pub async fn allgather_unequal(&mut self, mut data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        const LONGEST: usize = 1 << 20;
        let lengths = self.allgather(&(data.len() as u32).to_le_bytes()).await?;
        let longest = lengths.as_chunks().0.iter().map(|len| u32::from_le_bytes(*len) as usize).max();
        data.resize(longest.unwrap_or(0).clamp(1, LONGEST), 0);
        Ok(self.allgather(&data).await?.chunks(data.len()).map(<[u8]>::to_vec).collect())
    }
}
