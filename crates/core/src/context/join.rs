//! Teams of contexts that know each other only by address.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allhands_oob::Oob;

use super::Context;
use super::address::Card;
use super::create::{Meeting, usable_address};
use crate::digest::digest_words;
use crate::engine::{Roster, Route};
use crate::{Error, Result, Team};

impl Context {
    /// The team of the contexts with these addresses, in this order. All of them call it alike.
    pub async fn team_from_addresses(&self, addresses: &[impl AsRef<[u8]> + Sync]) -> Result<Team> {
        self.team_of(addresses, None).await
    }

    /// Calls with the same addresses and ticket make the same team. With no ticket, the n-th calls do.
    async fn team_of(&self, addresses: &[impl AsRef<[u8]> + Sync], ticket: Option<u64>) -> Result<Team> {
        let settings = &self.0.settings.values;
        let read =
            addresses.iter().enumerate().map(|(rank, address)| Card::read(address.as_ref(), rank, settings));
        let (cards, reaches): (Vec<Card>, Vec<&[u8]>) = read.collect::<Result<_>>()?;
        let (rank, roster) = match self.0.has_oob {
            true => self.world().select(&self.world_ranks(&cards)?)?,
            false => self.join(&cards, &reaches)?,
        };
        // Each member may have a world of its own, so the id comes from the list alone.
        let label = if ticket.is_some() { "channel" } else { "addresses" };
        let recipe = digest_words(label, cards.iter().map(|card| card.id));
        let count = match ticket {
            Some(ticket) => ticket,
            None => self.0.shared.enter()?.teams[self.0.world.0].count_child(recipe),
        };
        let team =
            self.world().adopt(recipe.wrapping_add(count), &format!("{label} {count}"), rank, roster)?;
        if self.0.has_oob {
            return Ok(team);
        }
        // Until all have attached, a rank that ended would take its messages with it.
        team.exchange(0u8, Some(settings.bootstrap_timeout)).await?;
        Ok(team)
    }

    /// The team of all ranks of a channel, in its order. The channel is not needed afterwards.
    pub async fn team_from_oob(&self, oob: &mut dyn Oob) -> Result<Team> {
        if oob.rank() >= oob.size() {
            return Err(Error::invalid(format!(
                "the out-of-band channel says that this is rank {} of {}",
                oob.rank(),
                oob.size()
            )));
        }
        let mut meeting = Meeting::new(&self.0.shared, oob, &self.0.settings.values);
        // Creations over several channels may end in any order, so rank 0's ticket names this one.
        static TICKETS: AtomicU64 = AtomicU64::new(1);
        let ticket = TICKETS.fetch_add(1, Relaxed).to_ne_bytes();
        let parts = meeting.allgather_unequal([&ticket[..], &self.0.address].concat()).await?;
        let (tickets, addresses): (Vec<_>, Vec<_>) =
            parts.iter().map(|part| part.split_at(ticket.len())).unzip();
        self.team_of(&addresses, Some(bytemuck::pod_read_unaligned(tickets[0]))).await
    }

    fn world_ranks(&self, cards: &[Card]) -> Result<Vec<usize>> {
        let engine = self.0.shared.enter()?;
        let find = |(rank, card): (usize, &Card)| {
            engine.io.peers.find(card.id).map(|peer| peer as usize).filter(|&peer| peer < self.size()).ok_or_else(|| {
                Error::invalid(format!("rank {rank} of the team is not in this context's world; to reach any context, create this one with no out-of-band channel"))
            })
        };
        cards.iter().enumerate().map(find).collect()
    }

    /// Finds the way to each of these contexts. Returns this rank's place among them, and their roster.
    fn join(&self, cards: &[Card], reaches: &[&[u8]]) -> Result<(usize, Arc<Roster>)> {
        let settings = &self.0.settings.values;
        let (own, _) = Card::read(&self.0.address, 0, settings)?;
        let ids: Vec<u64> = cards.iter().map(|card| card.id).collect();
        let absent =
            || Error::invalid("this context's own address is not in the list; only members create a team");
        let rank = ids.iter().position(|&id| id == own.id).ok_or_else(absent)?;
        let mut seen = hashbrown::HashSet::new();
        if let Some(twice) = ids.iter().position(|id| !seen.insert(id)) {
            return Err(Error::invalid(format!(
                "the address of rank {twice} is listed twice; a team has each context once"
            )));
        }
        let spread = cards.iter().any(|card| card.host != own.host);
        let usable = |(rank, reach)| if spread { usable_address(reach, rank) } else { Ok(&[][..]) };
        let addresses = reaches.iter().copied().enumerate().map(usable).collect::<Result<Vec<_>>>()?;

        let mut engine = self.0.shared.enter()?;
        engine.note_crowding(cards, &own);
        let peers: Vec<_> = ids.iter().map(|&id| engine.io.peers.enter(id)).collect();
        for (index, (card, &peer)) in cards.iter().zip(&peers).enumerate() {
            if index == rank || engine.io.peers[peer].route != Route::None {
                continue;
            }
            if card.host == own.host {
                engine.attach(peer, card).map_err(|cause| Error::PeerFailed {
                    rank: index,
                    message: format!("the shared memory of rank {index} cannot be attached ({cause}); its context has probably ended"),
                })?;
            } else {
                engine.add_remote(peer, card.id, addresses[index], index)?;
            }
            engine.io.peers[peer].credit += card.window as isize;
        }
        Ok((rank, Arc::new(Roster::new(settings, cards, &peers, true, false))))
    }
}
