//! Teams of contexts that know each other only by address.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allhands_oob::Oob;

use super::Context;
use super::address::ContextAddress;
use super::create::{add_network_peer, attach, note_oversubscription, usable_address};
use super::exchange::{OobExchange, rank_and_size};
use crate::channel::PeerId;
use crate::digest::digest_words;
use crate::fabric::{Preference, Route};
use crate::teams::Group;
use crate::{Error, Result, Set, Team};

impl Context {
    /// The team of the contexts with these addresses, in this order. All of them call it alike.
    pub async fn team_from_addresses(&self, addresses: &[impl AsRef<[u8]> + Sync]) -> Result<Team> {
        self.team_of(addresses, None).await
    }

    /// Calls with the same addresses and number make the same team. With no number, the n-th calls do.
    async fn team_of(&self, addresses: &[impl AsRef<[u8]> + Sync], number: Option<u64>) -> Result<Team> {
        let (contexts, _) = self.read_addresses(addresses)?;
        // Each member may have a world of its own, so the id comes from the list alone.
        let label = if number.is_some() { "channel" } else { "addresses" };
        let make = |(rank, group)| {
            let recipe = digest_words(label, contexts.iter().map(|address| address.id));
            let count = number.map_or_else(|| self.world().count_child(recipe), Ok)?;
            self.world().adopt(recipe.wrapping_add(count), &format!("{label} {count}"), rank, group)
        };
        if self.0.has_oob {
            return make(self.world().select(&self.world_ranks(&contexts)?)?);
        }
        let team = self.team_of_strangers(addresses, |rank, group| make((rank, Arc::new(group))))?;
        // Until all have attached, a rank that ended would take its messages with it.
        team.exchange(0u8, Some(self.settings().bootstrap_timeout())).await?;
        Ok(team)
    }

    /// The fixed part of each address, and the network's part.
    fn read_addresses<'a>(
        &self,
        all: &'a [impl AsRef<[u8]>],
    ) -> Result<(Vec<ContextAddress>, Vec<&'a [u8]>)> {
        let settings = &self.0.settings.values;
        all.iter().enumerate().map(|(rank, it)| ContextAddress::read(it.as_ref(), rank, settings)).collect()
    }

    /// Adds a route to each of these contexts, and has `make` form a team of this rank's place and their group.
    pub(super) fn team_of_strangers(
        &self,
        addresses: &[impl AsRef<[u8]>],
        make: impl FnOnce(usize, Group) -> Result<Team>,
    ) -> Result<Team> {
        let (addresses, networks) = self.read_addresses(addresses)?;
        // The peers must not be freed before the team holds them.
        let peers = self.0.shared.enter()?.update(|sub, _| {
            let peers: Vec<PeerId> =
                addresses.iter().map(|address| sub.base.channel.enter(address.id)).collect();
            sub.base.channel.hold(&peers);
            peers
        });
        let team = self.add_routes(&addresses, &networks, &peers).and_then(|(rank, group)| make(rank, group));
        self.0.shared.enter()?.update(|sub, _| sub.base.channel.release(&peers));
        team
    }

    /// The team of all ranks of a channel, in its order. The channel is not needed afterwards.
    pub async fn team_from_oob(&self, oob: &mut dyn Oob) -> Result<Team> {
        rank_and_size(oob)?;
        let mut exchange = OobExchange::new(&self.0.shared, oob, &self.0.settings.values);
        // Creations over several channels may end in any order, so rank 0's number names this one.
        static CREATIONS: AtomicU64 = AtomicU64::new(1);
        let number = CREATIONS.fetch_add(1, Relaxed).to_ne_bytes();
        let parts = exchange.allgather_unequal([&number[..], &self.0.address].concat()).await?;
        let (numbers, addresses): (Vec<_>, Vec<_>) =
            parts.iter().map(|part| part.split_at(number.len())).unzip();
        self.team_of(&addresses, Some(bytemuck::pod_read_unaligned(numbers[0]))).await
    }

    fn world_ranks(&self, addresses: &[ContextAddress]) -> Result<Vec<usize>> {
        let engine = self.0.shared.enter()?;
        let find = |(rank, address): (usize, &ContextAddress)| {
            engine.base().channel.find(address.id).map(|peer| peer as usize).filter(|&peer| peer < self.size()).ok_or_else(|| {
                Error::invalid(format!("rank {rank} of the team is not in this context's world; to reach any context, create this one with no out-of-band channel"))
            })
        };
        addresses.iter().enumerate().map(find).collect()
    }

    /// Finds the way to each of these contexts. Returns this rank's place among them, and their group.
    fn add_routes(
        &self,
        addresses: &[ContextAddress],
        networks: &[&[u8]],
        peers: &[PeerId],
    ) -> Result<(usize, Group)> {
        let settings = &self.0.settings.values;
        let (own, _) = ContextAddress::read(&self.0.address, 0, settings)?;
        let ids: Vec<u64> = addresses.iter().map(|address| address.id).collect();
        let absent =
            || Error::invalid("this context's own address is not in the list; only members create a team");
        let rank = ids.iter().position(|&id| id == own.id).ok_or_else(absent)?;
        // A lone rank may have gained shared memory since it was created.
        let own = addresses[rank];
        let mut seen = Set::default();
        if let Some(twice) = ids.iter().position(|id| !seen.insert(id)) {
            return Err(Error::invalid(format!(
                "the address of rank {twice} is listed twice; a team has each context once"
            )));
        }
        let spread = addresses.iter().any(|address| address.host != own.host);
        if spread {
            Preference::check_alike(addresses.iter().map(ContextAddress::network))?;
        }
        let usable = |(rank, bytes)| if spread { usable_address(bytes, rank) } else { Ok(&[][..]) };
        let networks = networks.iter().copied().enumerate().map(usable).collect::<Result<Vec<_>>>()?;

        self.0.shared.enter()?.update(|sub, _| {
            note_oversubscription(sub, addresses, &own);
            for (index, (address, &peer)) in addresses.iter().zip(peers).enumerate() {
                match sub.base.channel[peer].route {
                    Route::Unknown if address.host == own.host => {
                        attach(sub, peer, address).map_err(|cause| Error::PeerFailed {
                            rank: index,
                            message: format!("the shared memory of rank {index} cannot be attached ({cause}); its context has probably ended"),
                        })?;
                    }
                    Route::Unknown => add_network_peer(sub, peer, address, networks[index], index)?,
                    _ => {}
                }
            }
            Ok((rank, Group::new(settings, addresses, peers, true, false)))
        })
    }
}
