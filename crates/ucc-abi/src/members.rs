//! Reads who is in a team, or in an active set.

use crate::abi::*;
use crate::client::Client;
use crate::context::Context;
use crate::failure::{Result, invalid, required};
use crate::handle::Fields;
use crate::open_mpi::Communicator;

/// The ranks `start`, `start + stride` and so on.
pub fn strided(start: u64, stride: i64, count: u64) -> Vec<usize> {
    (0..count).map(|i| start.wrapping_add(i.wrapping_mul(stride as u64)) as usize).collect()
}

/// What a team's parameters say about its members.
pub enum Members {
    /// These ranks of the context, which the core checks. `identity` tells the team from others of the
    /// same ranks: MPI lets ranks create communicators in different orders, from threads or by `MPI_Comm_idup`.
    Listed { ranks: Vec<usize>, identity: u64 },
    /// An MPI communicator with members of another job. Every member finds that out by itself.
    SeveralJobs,
    /// They must be learned through the team's own OOB.
    Unlisted,
}

impl Members {
    pub fn read(params: Fields<TeamParams>, context: &Context) -> Result<Self> {
        let (ranks, communicator) = match listed(params, context) {
            Ok(Some(listed)) => listed,
            Ok(None) => return Ok(Self::Unlisted),
            // It has more members than this job.
            Err(_) if context.client.is_mpi() => return Ok(Self::SeveralJobs),
            Err(failure) => return Err(failure),
        };
        if context.client.is_mpi() && !is_one_job(&ranks, communicator.as_ref(), context.core.size()) {
            return Ok(Self::SeveralJobs);
        }
        let id = params.id().filter(|_| context.is_inside_open_mpi || context.client == Client::Mpich);
        Ok(Self::Listed { ranks, identity: communicator.and_then(|it| it.context_id()).or(id).unwrap_or(0) })
    }
}

fn is_one_job(ranks: &[usize], communicator: Option<&Communicator>, job_size: usize) -> bool {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    if sorted.last() >= Some(&job_size) || sorted.windows(2).any(|pair| pair[0] == pair[1]) {
        return false;
    }
    // SAFETY: the ranks come from the communicator's map, and are all below the world's size.
    communicator.and_then(|communicator| unsafe { communicator.consists_of(ranks) }) != Some(false)
}

/// The context ranks that the parameters list, if they do, and Open MPI's communicator if they are its.
fn listed(
    params: Fields<TeamParams>,
    context: &Context,
) -> Result<Option<(Vec<usize>, Option<Communicator>)>> {
    let plausible = |count: u64| match context.core.size() as u64 {
        size if (1..=size).contains(&count) => Ok(count),
        size => invalid!("the team has {count} members, but must have 1 to {size}, as its context does"),
    };
    if !context.has_oob {
        return Ok(None);
    }
    let mut communicator = None;
    // SAFETY: the map is read only if the mask has it, and its union by its type. The client's arrays have an
    // entry for each member, and its callback takes each member's rank.
    let ranks = unsafe {
        if params.mask() & TEAM_PARAM_FIELD_EP_MAP == 0 {
            let (Some(list), Some(size), None) = (params.ep_list(), params.team_size(), params.oob()) else {
                return Ok(None);
            };
            return Ok(Some((array(list.cast(), size_of::<u64>(), plausible(size)?)?, None)));
        }
        let map = &raw const (*params.as_ptr()).ep_map;
        let (count, union) = (plausible((*map).ep_num)?, &raw const (*map).strided);
        match (*map).r#type {
            EP_MAP_FULL => strided(0, 1, count),
            EP_MAP_STRIDED => strided((*union).start, (*union).stride, count),
            EP_MAP_ARRAY => {
                let EpMapArray { map, elem_size } = union.cast::<EpMapArray>().read();
                array(map.cast(), elem_size, count)?
            }
            EP_MAP_CB => {
                let callback = union.cast::<EpMapCb>().read();
                let Some(function) = callback.cb else { invalid!("the ep_map's callback is NULL") };
                communicator = context.is_inside_open_mpi.then(|| Communicator::of(callback)).flatten();
                (0..count).map(|rank| function(rank, callback.cb_ctx) as usize).collect()
            }
            other => invalid!("{other} is not a type of ep_map"),
        }
    };
    Ok(Some((ranks, communicator)))
}

/// # Safety
/// `start` is null, or has `count` entries of `entry_size` bytes.
unsafe fn array(start: *const u8, entry_size: usize, count: u64) -> Result<Vec<usize>> {
    required(start, "array of ranks")?;
    let entries = 0..count as usize;
    // SAFETY: each entry lies in the array, and is read at any alignment.
    unsafe {
        match entry_size {
            4 => Ok(entries.map(|i| start.cast::<u32>().add(i).read_unaligned() as usize).collect()),
            8 => Ok(entries.map(|i| start.cast::<u64>().add(i).read_unaligned() as usize).collect()),
            other => invalid!("the ep_map's elem_size is {other}, but must be 4 or 8"),
        }
    }
}
