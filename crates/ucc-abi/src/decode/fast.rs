//! The fast path of decoding, for the calls whose latency matters most.
//!
//! It takes only valid calls of common collectives on predefined datatypes, and leaves all else,
//! and every explanation, to [`DecodedCall::decode`]. So it calls nothing and needs no stack frame.

use allhands_core::{Collective, MemoryKind, Operation, Reduction};

use super::{Args, Contiguous, DecodedCall, TeamInfo};
use crate::abi::*;
use crate::datatype::{DatatypeHandle, OPS, PREDEFINED, SIZES};

/// Below this count, sizes fit in 32 bits, and no product with a team's size overflows.
const COUNT_LIMIT: u64 = 1 << 26;

/// For each predefined datatype, a bit for each operation that a team's members can apply to it.
pub struct ValidOps([u16; PREDEFINED.len()]);

impl ValidOps {
    pub fn new(team: &TeamInfo) -> Self {
        Self(PREDEFINED.map(|datatype| {
            let served =
                OPS.iter().enumerate().filter(|&(_, &op)| super::builtin(datatype, op, team).is_ok());
            served.map(|(number, _)| 1 << number).sum()
        }))
    }

    #[inline(always)]
    fn reduction(&self, handle: DatatypeHandle, op: usize) -> Option<Reduction> {
        let number = handle.number();
        let reduction = Reduction::Builtin(*PREDEFINED.get(number)?, *OPS.get(op)?);
        (self.0[number] >> op & 1 != 0).then_some(reduction)
    }
}

#[inline(always)]
fn contiguous(side: &BufferInfo) -> Option<Contiguous> {
    let start = Some(side.buffer).filter(|buffer| !buffer.is_null())?;
    if side.count.wrapping_sub(1) >= COUNT_LIMIT - 1
        || !matches!(side.mem_type, MEMORY_TYPE_HOST | MEMORY_TYPE_UNKNOWN)
    {
        return None;
    }
    Some(Contiguous { start, bytes: side.count as usize * SIZES.get(side.datatype.number())? })
}

impl DecodedCall {
    /// Does what `decode` would, or returns `None`. No member of the team has another GPU runtime than CUDA.
    #[inline(always)]
    pub fn decode_fast(&mut self, args: Args, team: &TeamInfo, valid_ops: &ValidOps) -> Option<()> {
        use Collective::*;
        if args.has_flag(COLL_ARGS_FLAG_TIMEOUT | COLL_ARGS_FLAG_PERSISTENT) {
            return None;
        }
        let (in_place, operation) = (args.has_flag(COLL_ARGS_FLAG_IN_PLACE), &mut self.operation);
        // SAFETY: each branch reads only the fields that its collective uses.
        unsafe {
            match args.coll_type() {
                COLL_TYPE_BARRIER => *operation = Operation::new(Barrier),
                COLL_TYPE_BCAST => {
                    let Contiguous { start: output, bytes } = contiguous(args.src())?;
                    let root = Some(super::root(args, Bcast)).filter(|&root| root < team.size)?;
                    *operation = Operation { root, output, bytes, ..Operation::new(Bcast) };
                }
                COLL_TYPE_ALLREDUCE => {
                    let reduction = valid_ops.reduction(args.dst().datatype, args.op() as usize)?;
                    let Contiguous { start: output, bytes } = contiguous(args.dst())?;
                    *operation =
                        Operation { output, bytes, in_place, reduction, ..Operation::new(Allreduce) };
                    if !in_place {
                        operation.input = matching_buffer(args.src(), args.dst(), 1)?;
                    }
                }
                COLL_TYPE_REDUCE_SCATTER if !in_place => {
                    let reduction = valid_ops.reduction(args.dst().datatype, args.op() as usize)?;
                    let Contiguous { start: output, bytes } = contiguous(args.dst())?;
                    let input = matching_buffer(args.src(), args.dst(), team.size)?;
                    *operation =
                        Operation { input, output, bytes, reduction, ..Operation::new(ReduceScatter) };
                }
                COLL_TYPE_ALLGATHER if !in_place => {
                    let Contiguous { start, bytes } = contiguous(args.src())?;
                    let output = matching_buffer(args.dst(), args.src(), team.size)?;
                    *operation = Operation { input: start, output, bytes, ..Operation::new(Allgather) };
                }
                COLL_TYPE_ALLTOALL if !in_place => {
                    let Contiguous { start: output, bytes: total } = contiguous(args.dst())?;
                    let input = matching_buffer(args.src(), args.dst(), 1)?;
                    let bytes = (total as u32).checked_div(team.size as u32)? as usize;
                    (bytes * team.size == total).then_some(())?;
                    *operation = Operation { input, output, bytes, ..Operation::new(Alltoall) };
                }
                _ => return None,
            }
            let side = match operation.collective {
                Barrier => return Some(()),
                Bcast => args.src(),
                _ => args.dst(),
            };
            operation.memory =
                if side.mem_type == MEMORY_TYPE_HOST { MemoryKind::Host } else { team.unknown_memory };
        }
        Some(())
    }
}

/// The buffer of `side`, if it holds `times` what the checked side `model` does, in the same types.
#[inline(always)]
fn matching_buffer(side: &BufferInfo, model: &BufferInfo, times: usize) -> Option<*mut u8> {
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
        let team = TeamInfo {
            rank: 1,
            size: 3,
            client: Client::OpenMpi,
            has_devices: false,
            unknown_memory: MemoryKind::Unknown,
            mixes_datatypes: true,
            one_sided: false,
        };
        let (valid_ops, mut fast, mut full) = (ValidOps::new(&team), DecodedCall::new(), DecodedCall::new());
        let mut taken = std::collections::BTreeSet::new();
        for mut number in 0.. {
            let number = &mut number;
            // SAFETY: zeros are valid in every field.
            let mut args: CollArgs = unsafe { std::mem::zeroed() };
            for (side, address) in [(&mut args.src, 64), (&mut args.dst, 128)] {
                side.info = BufferInfo {
                    buffer: std::ptr::without_provenance_mut(pick(number, &[0, address])),
                    count: pick(number, &[0, 1, 3, u64::MAX]),
                    datatype: DatatypeHandle::of_number(pick(number, &[2, 11, 14])),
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
            let args = Args::new(&mut args);
            if fast.decode_fast(args, &team, &valid_ops).is_some() {
                let collective = super::super::collective(args).unwrap();
                let root = super::super::root(args, collective);
                assert!(root < team.size);
                full.decode(args, collective, root, &team).unwrap();
                assert_eq!(format!("{:?}", fast.operation()), format!("{:?}", full.operation()));
                taken.insert(collective);
            }
        }
        assert_eq!(taken.len(), 6);
    }
}
