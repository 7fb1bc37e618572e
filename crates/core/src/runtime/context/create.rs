//! Creating a context.
//!
//! With an out-of-band channel, ranks exchange addresses, attach their local peers, and exchange proof that this
//! worked. Only if some pair does not share memory do they start a network and exchange its addresses. All ranks
//! decide from the same data, so they all succeed or all fail with the same cause.

use std::sync::Arc;
use std::time::Instant;

use allhands_oob::Oob;
use parking_lot::Mutex;

use super::address::{ContextAddress, read_network_address, write_network_address};
use super::exchange::{OobExchange, rank_and_size};
use super::{Context, Inner, Open, warnings};
use crate::base::System;
use crate::channel::PeerId;
use crate::digest::digest_words;
use crate::dispatch::Subsystems;
use crate::engine::Engine;
use crate::fabric::{Fabric, JobSize, Local, NetworkChoice, Preference, Route};
use crate::host::Cores;
use crate::process::Identity;
use crate::runtime::handlers::IN_HANDLER;
use crate::runtime::lock::Shared;
use crate::runtime::progress::ProgressThread;
use crate::runtime::trace::Trace;
use crate::runtime::workers::Workers;
use crate::settings::Values;
use crate::teams::{Group, Member};
use crate::{Error, Map, Result, Settings, fail_points};

const SYSTEM: System =
    System { now: Instant::now, yield_core: std::thread::yield_now, in_handler: || IN_HANDLER.get() };

/// Bits of a rank's proof.
const ATTACHED: u8 = 1;
const READS_ALL: u8 = 2;

impl Context {
    /// Creates a context together with all ranks of a channel.
    pub async fn new(settings: Settings, mut oob: Box<dyn Oob>) -> Result<Self> {
        let (rank, size) = rank_and_size(&*oob)?;
        let values = &settings.values;
        let (mut open, address) = Open::new(values, rank, size > 1)?;
        let mut exchange = OobExchange::new(&open.shared, &mut *oob, values);

        let all = exchange.allgather(bytemuck::bytes_of(&address)).await?;
        let read = |(rank, bytes)| ContextAddress::read(bytes, rank, values).map(|(address, _)| address);
        let mut addresses =
            all.chunks(size_of::<ContextAddress>()).enumerate().map(read).collect::<Result<Vec<_>>>()?;
        let proof = open.shared.enter()?.update(|sub, _| enter_world(sub, &addresses, rank))?;
        fail_points::reach("peers attached");
        let proofs = exchange.allgather(&[proof]).await?;
        for (address, _) in addresses.iter_mut().zip(&proofs).filter(|(_, proof)| *proof & ATTACHED == 0) {
            address.host = address.id;
        }
        open.shared.enter()?.update(|sub, _| keep_proven_links(sub, &addresses, rank));
        if rank == 0 {
            warn_of_degradation(values, &addresses, &proofs);
        }

        if addresses.iter().any(|other| other.host != addresses[0].host) {
            start_world_network(&open.shared, &mut exchange, values, &mut addresses, rank).await?;
        }
        let peers = (0..size as PeerId).collect::<Vec<_>>();
        let single_copy = proofs.iter().all(|proof| proof & READS_ALL != 0);
        let group = Group::new(values, &addresses, &peers, single_copy, true);
        let id = digest_words("world", addresses.iter().map(|address| address.id));
        open.oob = Some(oob);
        Self::assemble(open, settings, bytemuck::bytes_of(&addresses[rank]).to_vec(), id, rank, group)
    }

    /// Creates a context by itself. Teams are then made from addresses, or over their own channels.
    pub fn without_oob(settings: Settings) -> Result<Self> {
        let (open, mut address) = Open::new(&settings.values, 0, true)?;
        address.find_link_speed(&settings.values);
        let (own, network) = open.shared.enter()?.update(|sub, _| {
            let own = sub.base.channel.enter(address.id);
            sub.base.channel.set_route(own, Route::Myself, address.window as usize);
            (own, start_network(sub, address.network().choice(&settings.values), None))
        });
        let group = Group::new(&settings.values, &[address], &[own], false, false);
        Self::assemble(
            open,
            settings,
            [bytemuck::bytes_of(&address), &network].concat(),
            address.id,
            0,
            group,
        )
    }

    fn assemble(
        open: Open,
        settings: Settings,
        address: Vec<u8>,
        id: u64,
        rank: usize,
        group: Group,
    ) -> Result<Self> {
        let (shared, group) = (Arc::clone(&open.shared), Arc::new(group));
        let slot = shared.enter()?.add_team(id, None, rank as u32, Arc::clone(&group));
        let has_oob = open.oob.is_some();
        Ok(Self(Arc::new(Inner {
            shared,
            settings,
            address,
            rank,
            world: (slot, group),
            has_oob,
            workers: open.workers.clone(),
            closes_in_background: (!has_oob).into(),
            open: Mutex::new(Some(open)),
            strangers: Mutex::default(),
        })))
    }
}

impl Open {
    fn new(settings: &Values, rank: usize, has_peers: bool) -> Result<(Self, ContextAddress)> {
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
            settings.log.warn(format_args!("shared memory is not available ({cause}); this rank reaches its host's others through the network, which is slower"));
        };
        let local =
            has_peers.then(|| Local::create(id, settings).inspect_err(without).ok()).flatten().flatten();
        let (local, address, liveness) = local
            .map_or((None, None, None), |(local, address, lock)| (Some(local), Some(address), Some(lock)));
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if settings.threads > 1 { settings.threads.min(cores()) } else { 1 };
        let workers =
            Workers::start(threads).map_err(|cause| lack(std::io::Error::other(cause.to_string())))?;
        let pool = workers.clone().map(|workers| workers as _);
        let mut engine = Engine::new(settings.clone(), SYSTEM, Fabric::new(id, local, None), pool, id);
        if let Some(folder) = &settings.trace {
            engine.requests().observer = Some(Trace::create(folder, rank, id, settings.log)?);
        }
        let shared = Arc::new(Shared::new(engine).map_err(lack)?);
        let (thread, held) = ProgressThread::start(&shared, liveness).map_err(lack)?;
        let address = address.filter(|_| held.inspect_err(without).is_ok());
        Ok((
            Self { shared, oob: None, progress_thread: Some(thread), workers },
            ContextAddress::new(id, settings, address),
        ))
    }
}

/// Starts the transport that the ranks prefer, and routes the peers on other hosts through it. Each rank sends the
/// digests of its warnings, its link's speed and its network address.
async fn start_world_network(
    shared: &Shared,
    exchange: &mut OobExchange<'_>,
    settings: &Values,
    addresses: &mut [ContextAddress],
    rank: usize,
) -> Result<()> {
    let preferences: Vec<_> = addresses.iter().map(ContextAddress::network).collect();
    let choice = Preference::agree(&preferences, rank, settings)?;
    let on_machine = addresses.iter().filter(|it| it.cores.machine == addresses[rank].cores.machine);
    let job = JobSize { ranks: addresses.len(), ranks_on_machine: on_machine.count() };
    Preference::fallback_warning(&preferences, rank).into_iter().for_each(|it| settings.log.warn(it));
    let (own, warnings) =
        shared.enter()?.update(|sub, _| (start_network(sub, choice, Some(job)), sub.fabric.take_warnings()));
    addresses[rank].find_link_speed(settings);
    let speed = addresses[rank].speed_units.to_le_bytes().to_vec();
    let all =
        exchange.allgather_unequal([warnings::prefix(settings.log, &warnings), speed, own].concat()).await?;
    warnings::print_new(settings.log, &warnings, &all[..rank]);

    let mut networks = Vec::with_capacity(all.len());
    for (rank, (address, bytes)) in addresses.iter_mut().zip(&all).enumerate() {
        let (speed, network) = warnings::split(bytes).1.split_first_chunk().unwrap_or((&[0; 2], &[]));
        address.speed_units = u16::from_le_bytes(*speed);
        networks.push(usable_address(network, rank)?);
    }
    shared.enter()?.update(|sub, _| {
        (0..addresses.len()).try_for_each(|rank| match sub.base.channel[rank as PeerId].route {
            Route::Unknown => add_network_peer(sub, rank as PeerId, &addresses[rank], networks[rank], rank),
            _ => Ok(()),
        })
    })
}

fn warn_of_degradation(settings: &Values, addresses: &[ContextAddress], proofs: &[u8]) {
    let mut first_of_host = Map::default();
    let apart = addresses.iter().enumerate().find_map(|(rank, address)| {
        let first = *first_of_host.entry(address.intended_host).or_insert(rank);
        (addresses[first].host != address.host).then_some((first, rank))
    });
    // A rank that does not want single copies gives its peers no permission for them either.
    let is_wanted = addresses.iter().all(|address| address.single_copy != 0);
    let denied = proofs.iter().position(|proof| is_wanted && proof & (ATTACHED | READS_ALL) == ATTACHED);
    if let Some((a, b)) = apart {
        settings.log.warn(format_args!(
            "ranks {a} and {b} are on one machine but cannot share memory, so they use the network, which is slower. \
             Give them the same user and the same IPC and network namespaces, or different ALLHANDS_NODE_IDs"
        ));
    } else if let Some(rank) = denied {
        settings.log.warn(format_args!(
            "rank {rank} may not read the memory of its host's other ranks, so large messages are copied twice. \
             Allow ptrace and share the PID namespace, or set ALLHANDS_SINGLE_COPY=off"
        ));
    }
}

impl Group {
    pub(super) fn new(
        settings: &Values,
        addresses: &[ContextAddress],
        peers: &[PeerId],
        single_copy: bool,
        is_world: bool,
    ) -> Self {
        let (mut hosts, mut machines) = (Map::default(), Map::<u64, Vec<&Cores>>::default());
        let mut members = Vec::with_capacity(addresses.len());
        for (address, &peer) in addresses.iter().zip(peers) {
            let next = hosts.len() as u32;
            members.push(Member {
                peer,
                host: *hosts.entry(address.host).or_insert(next),
                domain: address.cores.domain,
                identity: Arc::new(Identity {
                    world_rank: is_world.then_some(members.len()),
                    process: address.process,
                }),
            });
            machines.entry(address.cores.machine).or_default().push(&address.cores);
        }
        Self {
            members,
            oversubscribed: machines.into_values().any(|ranks| Cores::are_oversubscribed(ranks.into_iter())),
            single_copy: single_copy && addresses.iter().all(|address| address.single_copy != 0),
            link_speed: addresses.iter().map(ContextAddress::link_speed).filter(|&it| it != 0).min(),
            reproducible: settings.reproducible,
            is_farm: false,
            tuning: Arc::new(settings.tune.clone()),
        }
    }
}

/// Enters the world's ranks, attaches the local ones, and returns the proof.
fn enter_world(sub: &mut Subsystems, addresses: &[ContextAddress], rank: usize) -> Result<u8> {
    note_oversubscription(sub, addresses, &addresses[rank]);
    let mut proof = ATTACHED | READS_ALL;
    for (index, address) in addresses.iter().enumerate() {
        let peer = sub.base.channel.enter(address.id);
        if peer as usize != index {
            return Err(Error::bootstrap(
                "the out-of-band channel gave two ranks the same data; its allgather is faulty",
            ));
        }
        if index == rank {
            sub.base.channel.set_route(peer, Route::Myself, address.window as usize);
        } else if address.host == addresses[rank].host {
            proof &= attach(sub, peer, address)
                .map_or(0, |readable| ATTACHED | if readable { READS_ALL } else { 0 });
        }
    }
    Ok(proof)
}

pub(super) fn note_oversubscription(
    sub: &mut Subsystems,
    addresses: &[ContextAddress],
    own: &ContextAddress,
) {
    let cores = addresses.iter().map(|address| &address.cores).filter(|it| it.machine == own.cores.machine);
    sub.base.oversubscribed |= Cores::are_oversubscribed(cores);
}

/// Routes a peer through shared memory, and returns whether its memory can be read.
pub(super) fn attach(sub: &mut Subsystems, peer: PeerId, address: &ContextAddress) -> Result<bool, String> {
    let route = sub.fabric.add_local_peer(peer, bytemuck::bytes_of(&address.shm))?;
    sub.base.channel.set_route(peer, route, address.window as usize);
    Ok(sub.fabric.can_read(route))
}

/// Stops using the local peers that could not attach all of theirs, or all if this rank could not. It connects to
/// the others, so that no later send has to map memory.
fn keep_proven_links(sub: &mut Subsystems, addresses: &[ContextAddress], rank: usize) {
    for (peer, _) in sub.base.channel.local.clone() {
        if addresses[peer as usize].host != addresses[rank].host {
            sub.base.channel.set_route(peer, Route::Unknown, 0);
        }
        sub.fabric.connect(sub.base.channel[peer].route);
    }
}

/// Starts the transport between hosts, and returns what peers need to know of the outcome. A world's warnings are
/// left for its ranks to compare.
pub(super) fn start_network(sub: &mut Subsystems, choice: NetworkChoice, size: Option<JobSize>) -> Vec<u8> {
    let address = sub.fabric.start_network(choice, &sub.base.settings, size);
    if size.is_none() {
        sub.fabric.take_warnings().into_iter().for_each(|warning| sub.base.settings.log.warn(warning));
    }
    write_network_address(address.as_deref().map_err(Into::into))
}

/// Routes a peer, which is `rank` in some team, through the network.
pub(super) fn add_network_peer(
    sub: &mut Subsystems,
    peer: PeerId,
    address: &ContextAddress,
    network: &[u8],
    rank: usize,
) -> Result<()> {
    let route = sub.fabric.add_network_peer(peer, network);
    let route = route.map_err(|cause| Error::transport(format!("rank {rank} cannot be reached: {cause}")))?;
    sub.base.channel.set_route(peer, route, address.window as usize);
    Ok(())
}

pub(super) fn usable_address(bytes: &[u8], rank: usize) -> Result<&[u8]> {
    read_network_address(bytes).map_err(|cause| {
        Error::transport(format!(
            "some ranks do not share memory and so need the network, which rank {rank} cannot use: {cause}"
        ))
    })
}
