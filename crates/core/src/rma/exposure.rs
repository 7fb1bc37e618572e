//! Native access at the target: giving out the adapter's key to a region, and taking it back.
//!
//! A region is registered when the first origin asks for its key. When the region ends or its team is revoked, it is
//! deregistered at once, and the adapter refuses whatever comes later. The origins are told too, so that they seldom
//! run into that, and do not keep a key whose number the adapter may use again.

use super::{Address, Queued, RemoteMemory};
use crate::Set;
use crate::base::Base;
use crate::channel::PeerId;
use crate::fabric::Fabric;
use crate::wire::{Kind, Packet};

/// A region whose key has been asked for.
pub(super) struct Exposure {
    start: Address,
    team: u64,
    pub origins: Set<PeerId>,
}

impl RemoteMemory {
    /// Answers a request for a key. The answer is empty if the region is to be reached by packets.
    pub(super) fn give_key(&mut self, base: &mut Base, fabric: &mut Fabric, to: PeerId, request: &Packet) {
        let (start, team, mut key) = (Address::of(request), request.team, Vec::new());
        if is_revoked(base, team) {
            self.withdraw(base, fabric, start);
        }
        if let Ok(memory) = self.regions.whole(start) {
            let exposure = Exposure { start, team, origins: Set::default() };
            self.exposures.entry(start.generation).or_insert(exposure).origins.insert(to);
            let most = fabric.max_payload(base.channel[to].route);
            match fabric.expose(start.generation, memory) {
                Some(Ok(bytes)) if bytes.len() <= most => key = bytes.to_vec(),
                Some(Ok(_)) => {
                    self.warn_of_packets(base, "its key is too long; name fewer devices in UCX_NET_DEVICES")
                }
                Some(Err(cause)) => {
                    let cause = format!("UCX could not register it: {cause}. Raise the limit of `ulimit -l`");
                    self.warn_of_packets(base, &cause);
                }
                None => {}
            }
        }
        self.peers.activate(to).queue.push_back(Queued::Copied(start.packet(Kind::Key, team), key));
    }

    /// Ends all access to a region of this rank's. It may have been withdrawn before.
    pub fn withdraw(&mut self, base: &Base, fabric: &mut Fabric, start: Address) {
        self.regions.remove(start);
        let Some(Exposure { team, origins, .. }) = self.exposures.remove(&start.generation) else { return };
        fabric.withdraw(start.generation);
        for origin in origins.into_iter().filter(|&it| !base.closing && base.channel[it].gone().is_none()) {
            self.send_short(origin, start.packet(Kind::KeyWithdrawn, team), &[]);
        }
    }

    /// An origin that has not heard of a revocation must not write to the team's regions either.
    pub(super) fn withdraw_revoked(&mut self, base: &Base, fabric: &mut Fabric) {
        let revoked = self.exposures.values().filter(|it| is_revoked(base, it.team));
        for start in revoked.map(|it| it.start).collect::<Vec<_>>() {
            self.withdraw(base, fabric, start);
        }
    }
}

pub(super) fn is_revoked(base: &Base, team: u64) -> bool {
    base.teams.find(team).is_some_and(|slot| base.teams[slot].is_revoked())
}
