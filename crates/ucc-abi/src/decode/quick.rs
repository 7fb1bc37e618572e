//! A short way through decoding for the calls whose latency matters most.
//!
//! It takes only valid calls of common collectives on predefined datatypes, and leaves all else,
//! and every explanation, to [`Call::decode`]. So it calls nothing and needs no stack frame.

use allhands_core::{Collective, Operation, Reduction};

use super::{Call, Seat, Whole};
use crate::abi::*;
use crate::datatype::{self, OPS, PREDEFINED, SIZES};

/// Below this count, sizes fit in 32 bits, and no product with a team's size overflows.
const COUNT_LIMIT: u64 = 1 << 26;

/// For each predefined datatype, a bit for each operation that a team's members can apply to it.
pub struct Reducible([u16; PREDEFINED.len()]);

impl Reducible {
    pub fn new(seat: &Seat) -> Self {
        Self(PREDEFINED.map(|datatype| {
            let served =
                OPS.iter().enumerate().filter(|&(_, &op)| super::builtin(datatype, op, seat).is_ok());
            served.map(|(number, _)| 1 << number).sum()
        }))
    }

    #[inline(always)]
    fn reduction(&self, handle: u64, op: usize) -> Option<Reduction> {
        let number = datatype::number(handle);
        let reduction = Reduction::Builtin(*PREDEFINED.get(number)?, *OPS.get(op)?);
        (self.0[number] >> op & 1 != 0).then_some(reduction)
    }
}

#[inline(always)]
unsafe fn whole(side: *const BufferInfo) -> Option<Whole> {
    // SAFETY: the caller passes a side that the collective uses.
    let BufferInfo { buffer, count, datatype, mem_type } = unsafe { *side };
    if buffer.is_null()
        || !(1..COUNT_LIMIT).contains(&count)
        || !matches!(mem_type, MEMORY_TYPE_HOST | MEMORY_TYPE_UNKNOWN)
    {
        return None;
    }
    Some(Whole { start: buffer, bytes: count as usize * SIZES.get(datatype::number(datatype))? })
}

impl Call {
    /// Does what `decode` would, or returns `None`. The seat has no devices.
    ///
    /// # Safety
    /// As for `decode`.
    #[inline(always)]
    pub unsafe fn decode_quickly(
        &mut self,
        args: *const CollArgs,
        seat: &Seat,
        reducible: &Reducible,
    ) -> Option<()> {
        use Collective::*;
        // SAFETY: each branch reads the fields that its collective uses.
        unsafe {
            let flags = if (*args).mask & COLL_ARGS_FIELD_FLAGS != 0 { (*args).flags } else { 0 };
            if flags & (COLL_ARGS_FLAG_TIMEOUT | COLL_ARGS_FLAG_PERSISTENT) != 0 {
                return None;
            }
            let in_place = flags & COLL_ARGS_FLAG_IN_PLACE != 0;
            let (src, dst) = (&raw const (*args).src.info, &raw const (*args).dst.info);
            let operation = &mut self.operation;
            match (*args).coll_type {
                COLL_TYPE_BARRIER => *operation = Operation::new(Barrier),
                COLL_TYPE_BCAST => {
                    let Whole { start: output, bytes } = whole(src)?;
                    let root = Some((*args).root as usize).filter(|&root| root < seat.size)?;
                    *operation = Operation { root, output, bytes, ..Operation::new(Bcast) };
                }
                COLL_TYPE_ALLREDUCE => {
                    let reduction = reducible.reduction((*dst).datatype, (*args).op as usize)?;
                    let Whole { start: output, bytes } = whole(dst)?;
                    *operation =
                        Operation { output, bytes, in_place, reduction, ..Operation::new(Allreduce) };
                    if !in_place {
                        operation.input = alike(src, dst, 1)?;
                    }
                }
                COLL_TYPE_REDUCE_SCATTER if !in_place => {
                    let reduction = reducible.reduction((*dst).datatype, (*args).op as usize)?;
                    let Whole { start: output, bytes } = whole(dst)?;
                    let input = alike(src, dst, seat.size)?;
                    *operation =
                        Operation { input, output, bytes, reduction, ..Operation::new(ReduceScatter) };
                }
                COLL_TYPE_ALLGATHER if !in_place => {
                    let Whole { start, bytes } = whole(src)?;
                    let output = alike(dst, src, seat.size)?;
                    *operation = Operation { input: start, output, bytes, ..Operation::new(Allgather) };
                }
                COLL_TYPE_ALLTOALL if !in_place => {
                    let Whole { start: output, bytes: total } = whole(dst)?;
                    let input = alike(src, dst, 1)?;
                    let bytes = (total as u32).checked_div(seat.size as u32)? as usize;
                    (bytes * seat.size == total).then_some(())?;
                    *operation = Operation { input, output, bytes, ..Operation::new(Alltoall) };
                }
                _ => return None,
            }
        }
        Some(())
    }
}

/// The buffer of `side`, if it holds `times` what the checked side `model` does, in the same types.
#[inline(always)]
unsafe fn alike(side: *const BufferInfo, model: *const BufferInfo, times: usize) -> Option<*mut u8> {
    // SAFETY: the caller passes sides that the collective uses.
    let (side, model) = unsafe { (*side, *model) };
    let same_types = side.datatype == model.datatype && side.mem_type == model.mem_type;
    (same_types && side.count == model.count * times as u64 && !side.buffer.is_null()).then_some(side.buffer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::Client;

    /// Picks from each list by the next digit of a number, so that counting up tries all combinations.
    fn pick<T: Copy>(number: &mut usize, choices: &[T]) -> T {
        let choice = choices[*number % choices.len()];
        *number /= choices.len();
        choice
    }

    #[test]
    fn whatever_it_takes_the_full_decoder_reads_alike() {
        let seat = Seat {
            rank: 1,
            size: 3,
            client: Client::OpenMpi,
            has_devices: false,
            mixes_datatypes: true,
            one_sided: false,
        };
        let (reducible, mut quick, mut full) = (Reducible::new(&seat), Call::new(), Call::new());
        let mut taken = std::collections::BTreeSet::new();
        for mut number in 0.. {
            let number = &mut number;
            // SAFETY: zeros are valid in every field.
            let mut args: CollArgs = unsafe { std::mem::zeroed() };
            for (side, address) in [(&mut args.src, 64), (&mut args.dst, 128)] {
                side.info = BufferInfo {
                    buffer: std::ptr::without_provenance_mut(pick(number, &[0, address])),
                    count: pick(number, &[0, 1, 3, u64::MAX]),
                    datatype: pick(number, &[2 << 3, 11 << 3, 14 << 3]),
                    mem_type: pick(number, &[MEMORY_TYPE_UNKNOWN, 1]),
                };
            }
            args.coll_type = 1 << pick(number, &[0, 2, 3, 5, 6, 11, 12]);
            args.mask = COLL_ARGS_FIELD_FLAGS;
            args.flags = pick(number, &[0, COLL_ARGS_FLAG_IN_PLACE, COLL_ARGS_FLAG_TIMEOUT]);
            (args.op, args.root) = pick(number, &[(0, 1), (7, 2), (13, 3)]);
            if *number > 0 {
                break;
            }
            // SAFETY: the arguments are initialised, and no decoder looks into the buffers.
            unsafe {
                if quick.decode_quickly(&args, &seat, &reducible).is_some() {
                    let collective = super::super::collective(&args).unwrap();
                    let root = if collective.is_rooted() { args.root as usize } else { 0 };
                    assert!(root < seat.size);
                    full.decode(&args, collective, root, &seat).unwrap();
                    assert_eq!(format!("{:?}", quick.operation()), format!("{:?}", full.operation()));
                    taken.insert(collective);
                }
            }
        }
        assert_eq!(taken.len(), 6);
    }
}
