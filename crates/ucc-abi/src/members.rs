//! Reads who is in a team, or in an active set.

use crate::abi::*;
use crate::client::Client;
use crate::context::Context;
use crate::failure::{Result, invalid, required};
use crate::open_mpi::Communicator;

/// The ranks `start`, `start + stride` and so on.
pub fn strided(start: u64, stride: i64, count: u64) -> Vec<usize> {
    (0..count).map(|i| start.wrapping_add(i.wrapping_mul(stride as u64)) as usize).collect()
}

/// The context ranks that a team's parameters list, if they do. The core checks them.
///
/// # Safety
/// `params` is valid in the fields of its mask.
pub unsafe fn listed(params: *const TeamParams, context: &Context) -> Result<Option<Vec<usize>>> {
    const LIST: u64 = TEAM_PARAM_FIELD_EP_LIST | TEAM_PARAM_FIELD_TEAM_SIZE;
    let plausible = |count: u64| match context.core.size() as u64 {
        size if (1..=size).contains(&count) => Ok(count),
        size => invalid!("the team has {count} members, but must have 1 to {size}, as its context does"),
    };
    // SAFETY: fields are read by the mask, and the map's union by its type.
    unsafe {
        let mask = (*params).mask;
        if !context.has_oob {
            return Ok(None);
        }
        if mask & TEAM_PARAM_FIELD_EP_MAP == 0 {
            if mask & (LIST | TEAM_PARAM_FIELD_OOB) != LIST {
                return Ok(None);
            }
            return array((*params).ep_list.cast(), size_of::<u64>(), plausible((*params).team_size)?)
                .map(Some);
        }
        let count = plausible((*params).ep_map.ep_num)?;
        let union = &raw const (*params).ep_map.strided;
        Ok(Some(match (*params).ep_map.r#type {
            EP_MAP_FULL => strided(0, 1, count),
            EP_MAP_STRIDED => strided((*union).start, (*union).stride, count),
            EP_MAP_ARRAY => {
                let EpMapArray { map, elem_size } = union.cast::<EpMapArray>().read();
                array(map.cast(), elem_size, count)?
            }
            EP_MAP_CB => {
                let EpMapCb { cb: Some(map), cb_ctx } = union.cast::<EpMapCb>().read() else {
                    invalid!("the ep_map's callback is NULL");
                };
                (0..count).map(|rank| map(rank, cb_ctx) as usize).collect()
            }
            other => invalid!("{other} is not a type of ep_map"),
        }))
    }
}

unsafe fn array(start: *const u8, entry_size: usize, count: u64) -> Result<Vec<usize>> {
    required(start, "array of ranks")?;
    let entries = 0..count as usize;
    // SAFETY: the caller's array has `count` entries of that size.
    unsafe {
        match entry_size {
            4 => Ok(entries.map(|i| start.cast::<u32>().add(i).read_unaligned() as usize).collect()),
            8 => Ok(entries.map(|i| start.cast::<u64>().add(i).read_unaligned() as usize).collect()),
            other => invalid!("the ep_map's elem_size is {other}, but must be 4 or 8"),
        }
    }
}

/// Open MPI's communicator, if these are the parameters of one.
unsafe fn communicator(params: *const TeamParams, context: &Context) -> Option<Communicator> {
    // SAFETY: fields are read by the mask, and the map's union by its type.
    unsafe {
        let map = &raw const (*params).ep_map;
        let is_callback = (*params).mask & TEAM_PARAM_FIELD_EP_MAP != 0 && (*map).r#type == EP_MAP_CB;
        (context.is_inside_open_mpi && is_callback).then_some(())?;
        Communicator::of((&raw const (*map).strided).cast::<EpMapCb>().read())
    }
}

/// Whether listed ranks, although they are all in range, stand for processes of several jobs.
///
/// # Safety
/// As for [`listed`], which has returned `ranks`.
pub unsafe fn spans_jobs(params: *const TeamParams, context: &Context, ranks: &[usize]) -> bool {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    if sorted.last() >= Some(&context.core.size()) || sorted.windows(2).any(|pair| pair[0] == pair[1]) {
        return true;
    }
    // SAFETY: the parameters are valid, and the ranks are the members' and in range.
    unsafe { communicator(params, context).and_then(|it| it.consists_of(ranks)) == Some(false) }
}

/// What tells a listed team from others of the same members, beyond the order of their creation. MPI lets
/// ranks create communicators in different orders, from threads or by `MPI_Comm_idup`.
///
/// # Safety
/// As for [`listed`].
pub unsafe fn identity(params: *const TeamParams, context: &Context) -> u64 {
    const BOTH: u64 = TEAM_PARAM_FIELD_EP_MAP | TEAM_PARAM_FIELD_ID;
    // SAFETY: fields are read by the mask.
    unsafe {
        let trusts_id = context.is_inside_open_mpi || context.client == Client::Mpich;
        let id = if trusts_id && (*params).mask & BOTH == BOTH { (*params).id } else { 0 };
        communicator(params, context).and_then(|it| it.context_id()).unwrap_or(id)
    }
}
