//! Allgathers on an out-of-band channel.

use std::time::Instant;

use allhands_oob::Oob;

use crate::runtime::lock::Shared;
use crate::settings::Values;
use crate::{Error, Result};

/// A channel's rank and size, unless they are impossible.
pub(super) fn rank_and_size(oob: &dyn Oob) -> Result<(usize, usize)> {
    let (rank, size) = (oob.rank(), oob.size());
    if rank >= size || size > u32::MAX as usize {
        return Err(Error::invalid(format!(
            "the out-of-band channel says that this is rank {rank} of {size}"
        )));
    }
    Ok((rank, size))
}

/// Polls a channel in a burst, since an allgather may advance only one step with each poll.
pub(super) fn poll_channel(oob: &mut dyn Oob) -> std::io::Result<Option<Vec<u8>>> {
    const BURST: usize = 32;
    (0..BURST).find_map(|_| oob.poll().transpose()).transpose()
}

/// Allgathers on an out-of-band channel, under the bootstrap deadline.
pub(super) struct OobExchange<'a> {
    shared: &'a Shared,
    oob: &'a mut dyn Oob,
    deadline: Instant,
    limit: std::time::Duration,
}

impl<'a> OobExchange<'a> {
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
            None if shared.enter()?.base().closing => Err(Error::after_close("the creation of a team")),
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
        shared.enter()?.update(|sub, _| sub.fabric.statistics.oob_bytes += all.len());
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
