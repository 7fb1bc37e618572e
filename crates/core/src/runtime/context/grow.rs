//! Growing a team by the newcomers that wait at its members' listeners.
//!
//! The surviving members make attempts until one is committed:
//!
//! 1. They gather their own and the newcomers' addresses, the *address list*, and agree that all of them have it.
//! 2. Each makes the team of all *candidates* on that list. Those with a listener send the list to their newcomers,
//!    who make that team too and say so. The members agree that this has worked everywhere, which commits the attempt.
//! 3. Every member tells every newcomer, so that it hears of the commit even if its listener's rank has died.
//! 4. The candidates shrink their team, which gives all of them the same result whoever has died meanwhile.
//!
//! After an attempt that was not committed, the members shrink their team, and the newcomers ask again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allhands_algorithms::Tuning;
use allhands_oob::listener::Connection;
use bytemuck::{Pod, Zeroable};

use super::Context;
use super::connect::Client;
use super::listener::{JOIN, Listener, Newcomer};
use crate::digest::digest_words;
use crate::fault::Purpose;
use crate::teams::Group;
use crate::{Error, Result, Team, fail_points};

/// The tag of the empty message with which a member tells a newcomer of the commit.
const COMMITTED: u64 = 0;

/// All that is needed to make the candidates' team.
struct AddressList {
    header: Header,
    tuning: String,
    /// The members' and then the newcomers'.
    addresses: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    id: u64,
    members: u32,
    is_farm: u16,
    reproducible: u16,
}

/// Puts its length in front of each part.
fn pack<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    parts.into_iter().flat_map(|part| [&(part.len() as u32).to_le_bytes(), part].concat()).collect()
}

fn unpack(mut bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let (len, rest) = bytes.split_first_chunk()?;
        let part;
        (part, bytes) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        Some(part.to_vec())
    })
}

impl AddressList {
    fn encode(&self) -> Vec<u8> {
        let head = [bytemuck::bytes_of(&self.header), self.tuning.as_bytes()];
        pack(head.into_iter().chain(self.addresses.iter().map(Vec::as_slice)))
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut parts = unpack(bytes);
        let header = bytemuck::try_pod_read_unaligned(&parts.next()?).ok()?;
        Some(Self { header, tuning: String::from_utf8(parts.next()?).ok()?, addresses: parts.collect() })
    }

    fn members(&self) -> usize {
        self.header.members as usize
    }

    /// Makes the candidates' team. It is a farm, so that the commit messages still arrive after a death.
    fn candidates(&self, parent: &Team) -> Result<Team> {
        let tuning = Tuning::parse(&self.tuning).map_err(|cause| Error::settings(cause.to_string()))?;
        let (tuning, reproducible) = (Arc::new(tuning), self.header.reproducible != 0);
        let team = parent.context().team_of_strangers(&self.addresses, |rank, group| {
            let group = Group { tuning, reproducible, is_farm: true, ..group };
            parent.adopt(self.header.id, "grow", rank, Arc::new(group))
        })?;
        let first_stranger = if team.rank() < self.members() { self.members() } else { 0 };
        team.shared.enter()?.update(|sub, _| sub.base.watch_members(team.slot, first_stranger));
        Ok(team)
    }

    async fn conclude(&self, candidates: &Team) -> Result<Team> {
        fail_points::reach("growth committed");
        candidates.shrink().await?.copy_as_farm(self.header.is_farm != 0)
    }
}

impl Team {
    /// The team of the surviving members, in their order, and then the newcomers. All get the same.
    ///
    /// A member with a listener waits up to `gather_for` for `count` newcomers, and admits those that have come. It starts
    /// at the call, and works on a revoked team.
    pub fn grow<'a>(
        &'a self,
        listener: Option<&'a Listener>,
        count: usize,
        gather_for: Duration,
    ) -> impl Future<Output = Result<Self>> + Send + 'a {
        let (survivors, began) = (self.shrink(), Instant::now());
        async move {
            let (mut members, mut listener) = (survivors.await?, listener);
            loop {
                let take = |it: &Listener| it.take_newcomers(count, began.elapsed() >= gather_for);
                let newcomers = self.shared.repeat(|| Ok(listener.map_or(Some(Vec::new()), take))).await?;
                let gathered = members.gather_addresses(&newcomers, gather_for).await;
                fail_points::reach("addresses gathered");
                let failure = match (members.agree(gathered.is_ok().into()).await?, gathered) {
                    (_, Err(error)) => Some(error),
                    (0, Ok(_)) => Some(Error::bootstrap("grow failed on another rank; see its output")),
                    (_, Ok((_, admitters))) if admitters.is_empty() => return Ok(members),
                    (_, Ok((list, admitters))) => match members.admit(&list, &admitters, newcomers).await? {
                        Some(team) => return Ok(team),
                        None => None,
                    },
                };
                let survivors = members.shrink().await?;
                if let Some(error) = failure.filter(|_| survivors.size() == members.size()) {
                    return Err(error);
                }
                // An attempt without newcomers fails only if a member is lost, so the loop ends.
                (members, listener) = (survivors, listener.filter(|_| began.elapsed() < gather_for));
            }
        }
    }

    /// Returns the address list, and the members that have newcomers.
    async fn gather_addresses(
        &self,
        newcomers: &[Newcomer],
        gather_for: Duration,
    ) -> Result<(AddressList, Vec<usize>)> {
        let own = self.context().full_address("grow")?;
        let own = pack([&*own].into_iter().chain(newcomers.iter().map(|it| &*it.address)));
        let timeout = self.timeout()?.map(|limit| limit.saturating_add(gather_for));
        let (mut addresses, mut appended, mut admitters) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, packed) in self.exchange_unequal(&own, timeout).await?.iter().enumerate() {
            let (mut parts, before) = (unpack(packed), appended.len());
            addresses.extend(parts.next());
            appended.extend(parts);
            admitters.extend((appended.len() > before).then_some(rank));
        }
        addresses.append(&mut appended);
        let header = Header {
            id: digest_words("grow", [self.id]),
            members: self.size() as u32,
            is_farm: self.group.is_farm.into(),
            reproducible: self.group.reproducible.into(),
        };
        Ok((AddressList { header, tuning: self.group.tuning.to_string(), addresses }, admitters))
    }

    /// Runs the steps from the second on. Returns `None` if the attempt was not committed.
    async fn admit(
        &self,
        list: &AddressList,
        admitters: &[usize],
        mut own: Vec<Newcomer>,
    ) -> Result<Option<Self>> {
        let candidates = list.candidates(self).inspect_err(|error| {
            if !matches!(error, Error::PeerFailed { .. }) {
                self.context().settings().log().warn(format_args!("newcomers cannot be admitted: {error}"));
            }
        });
        // A newcomer that cannot be admitted finds the cause in the list too.
        let is_ready = self.send_addresses(list, &mut own).await? && candidates.is_ok();
        fail_points::reach("addresses sent");
        let verdict = self.agreement(Purpose::Agree, is_ready.into()).await?;
        if verdict.flags == 0 || admitters.iter().any(|rank| verdict.members.binary_search(rank).is_err()) {
            own.iter_mut().for_each(|newcomer| newcomer.connection.send(Vec::new()));
            return Ok(None);
        }
        let candidates = candidates?;
        fail_points::reach("growth agreed");
        for to in list.members()..candidates.size() {
            // This fails only if the newcomer is gone, which the shrink then finds.
            drop(candidates.start_empty_send(to, COMMITTED));
        }
        list.conclude(&candidates).await.map(Some)
    }

    /// Returns whether all these newcomers have made the candidates' team.
    async fn send_addresses(&self, list: &AddressList, newcomers: &mut [Newcomer]) -> Result<bool> {
        let mut awaited: Vec<&mut Connection> = newcomers.iter_mut().map(|it| &mut it.connection).collect();
        awaited.iter_mut().for_each(|connection| connection.send(list.encode()));
        // The other members wait in the agreement, and would exclude this one after the team's timeout.
        let limit = self.context().settings().values.peer_timeout;
        let (limit, began) = (self.timeout()?.map_or(limit, |it| limit.min(it / 2)), Instant::now());
        let mut are_ready = true;
        let look = || {
            awaited
                .retain_mut(|it| it.poll().inspect_err(|_| are_ready = false).is_ok_and(|it| it.is_none()));
            Ok((awaited.is_empty() || began.elapsed() > limit).then_some(are_ready && awaited.is_empty()))
        };
        self.shared.repeat(look).await
    }
}

impl Context {
    /// Waits until the team whose member listens at `host:port` grows, and returns the new team.
    pub async fn join(&self, listener: &str, token: &str) -> Result<Team> {
        let client = Client::new(self, "joining at", listener, token)?;
        loop {
            // This ends the attempts at the deadline.
            client.check()?;
            let mut connection = client.request(JOIN, true).await?;
            let Some(list) = client.answer(&mut connection).await? else { continue };
            let garbled = || Error::bootstrap(format!("{} failed: the answer is garbled", client.subject));
            let list = AddressList::decode(&list).ok_or_else(garbled)?;
            fail_points::reach("addresses received");
            let candidates = match list.candidates(&self.world()) {
                Err(Error::PeerFailed { .. }) => continue,
                candidates => candidates?,
            };
            connection.send(Vec::new());
            fail_points::reach("addresses confirmed");
            let mut member = 0;
            let look = || Ok(is_committed(&candidates, list.members(), &mut member, &mut connection));
            if client.wait(look).await? {
                allhands_oob::report_admission();
                return list.conclude(&candidates).await;
            }
        }
    }
}

/// Whether the attempt was committed, once that is known. If it was not, the listener's rank says so, and all members
/// drop the candidates' team. `member` is the first that has not been seen to leave it.
fn is_committed(
    candidates: &Team,
    members: usize,
    member: &mut usize,
    link: &mut Connection,
) -> Option<bool> {
    // The first member may be stopped, and the others go on without it.
    if let Ok(Some(_)) = candidates.try_probe(None, Some(COMMITTED)) {
        return Some(true);
    }
    while *member < members && !matches!(link.poll(), Ok(Some(_))) {
        match candidates.try_probe(Some(*member), Some(COMMITTED)) {
            Ok(found) => return found.map(|_| true),
            Err(_) => *member += 1,
        }
    }
    Some(false)
}
