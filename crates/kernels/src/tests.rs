//! Every kernel of every instruction set that this processor has, against a scalar reference.

use std::cmp::Ordering;

use half::{bf16, f16};

use crate::Datatype::*;
use crate::table::Table;
use crate::{Datatype, Kernel, Op};

/// Element counts around every block size, and past the one where stores are aligned.
const COUNTS: [usize; 12] = [0, 1, 2, 3, 7, 8, 17, 31, 64, 129, 300, 2201];

struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        self.0 ^ (self.0 >> 32)
    }

    /// Random bits, mixed with the values where kernels tend to go wrong.
    fn scalar(&mut self, datatype: Datatype) -> u128 {
        let bits = u128::from(self.next()) << 64 | u128::from(self.next());
        let special = [0.0, -0.0, 1.0, -1.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 65504.0];
        match (datatype, self.next() % 4) {
            (F16 | Bf16 | F32 | F64 | F80, 0) => encode(datatype, special[bits as usize % special.len()]),
            (F16 | Bf16 | F32 | F64, 1) | (F80, _) => encode(datatype, f64::from(bits as i16) / 64.0),
            (_, 0) => (bits % 3).wrapping_sub(1),
            (_, 1) => 1 << (bits % (8 * datatype.size() as u128)),
            _ => bits,
        }
    }

    fn elements(&mut self, datatype: Datatype, count: usize) -> Vec<u8> {
        let parts = parts(datatype);
        let parts = parts.iter().cycle().take(count * parts.len());
        parts.flat_map(|&part| self.scalar(part).to_le_bytes().into_iter().take(part.size())).collect()
    }
}

fn parts(datatype: Datatype) -> Vec<Datatype> {
    match datatype {
        ComplexF32 => vec![F32, F32],
        ComplexF64 => vec![F64, F64],
        ComplexF80 => vec![F80, F80],
        LocatedI32 => vec![I32, U32],
        LocatedU32 => vec![U32, U32],
        LocatedF32 => vec![F32, U32],
        LocatedI64 => vec![I64, U64],
        LocatedU64 => vec![U64, U64],
        LocatedF64 => vec![F64, U64],
        scalar => vec![scalar],
    }
}

fn is_integer(datatype: Datatype) -> bool {
    datatype as u8 <= U128 as u8
}

fn load(bytes: &[u8]) -> u128 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u128::from(byte))
}

fn signed(datatype: Datatype, bits: u128) -> Option<i128> {
    let spare = 128 - 8 * datatype.size();
    (datatype as u8 <= I128 as u8).then_some((bits << spare) as i128 >> spare)
}

/// The tests give `F80` only values whose sums and products an `f64` holds exactly.
fn decode(datatype: Datatype, bits: u128) -> f64 {
    match datatype {
        F16 => f16::from_bits(bits as u16).to_f64(),
        Bf16 => bf16::from_bits(bits as u16).to_f64(),
        F32 => f32::from_bits(bits as u32).into(),
        F64 => f64::from_bits(bits as u64),
        _ => {
            let exponent = match (bits >> 64) as u64 & 0x7fff {
                0 => 0,
                0x7fff => 0x7ff,
                biased => biased + 1023 - 16383,
            };
            f64::from_bits(((bits >> 79) as u64) << 63 | exponent << 52 | (bits as u64) << 1 >> 12)
        }
    }
}

fn encode(datatype: Datatype, value: f64) -> u128 {
    let value = if value.is_nan() { f64::from_bits(0x7ff8 << 48) } else { value };
    match datatype {
        F16 => f16::from_f32(value as f32).to_bits().into(),
        Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        F32 => (value as f32).to_bits().into(),
        F64 => value.to_bits().into(),
        _ => {
            let bits = value.to_bits();
            let (exponent, significand) = match bits >> 52 & 0x7ff {
                0 => (0, 0),
                0x7ff => (0x7fff, 1 << 63 | bits << 11),
                biased => (biased + 16383 - 1023, 1 << 63 | bits << 11),
            };
            u128::from(bits >> 63 << 15 | exponent) << 64 | u128::from(significand)
        }
    }
}

fn compare(datatype: Datatype, a: u128, b: u128) -> Option<Ordering> {
    match (signed(datatype, a), signed(datatype, b)) {
        (Some(a), Some(b)) => Some(a.cmp(&b)),
        _ if is_integer(datatype) => Some(a.cmp(&b)),
        _ => decode(datatype, a).partial_cmp(&decode(datatype, b)),
    }
}

fn scalar_reference(datatype: Datatype, op: Op, a: u128, b: u128) -> Option<u128> {
    if is_integer(datatype) {
        let less = compare(datatype, a, b) == Some(Ordering::Less);
        return Some(match op {
            Op::Sum | Op::Avg => a.wrapping_add(b),
            Op::Product => a.wrapping_mul(b),
            Op::Min => [b, a][usize::from(less)],
            Op::Max => [a, b][usize::from(less)],
            Op::LogicalAnd => (a != 0 && b != 0).into(),
            Op::LogicalOr => (a != 0 || b != 0).into(),
            Op::LogicalXor => ((a != 0) != (b != 0)).into(),
            Op::BitAnd => a & b,
            Op::BitOr => a | b,
            Op::BitXor => a ^ b,
            Op::MinLoc | Op::MaxLoc => return None,
        });
    }
    let (a, b) = (decode(datatype, a), decode(datatype, b));
    let result = match op {
        Op::Sum | Op::Avg => a + b,
        Op::Product => a * b,
        Op::Min | Op::Max if a.is_nan() || b.is_nan() => f64::NAN,
        Op::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Op::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => return None,
    };
    Some(encode(datatype, result))
}

/// One element of the result, or `None` if the pair has no meaning.
fn reference(datatype: Datatype, op: Op, left: &[u8], right: &[u8]) -> Option<Vec<u8>> {
    let parts = parts(datatype);
    let part = parts[0];
    if part == F80 && !cfg!(target_arch = "x86_64") {
        return None;
    }
    let [a, b] = [left, right].map(|bytes| bytes.chunks(part.size()).map(load).collect::<Vec<_>>());
    let scalar = |op, a, b| scalar_reference(part, op, a, b);
    let result = match (&parts[..], op) {
        ([_], _) => vec![scalar(op, a[0], b[0])?],
        ([_, U32 | U64], Op::MinLoc | Op::MaxLoc) => {
            let is_number = |value| compare(part, value, value).is_some();
            let order = match compare(part, a[0], b[0]) {
                Some(order) if op == Op::MinLoc => order,
                Some(order) => order.reverse(),
                None => is_number(a[0]).cmp(&is_number(b[0])),
            };
            if order.then(a[1].cmp(&b[1])).is_le() { a } else { b }
        }
        ([_, U32 | U64], _) => return None,
        (_, Op::Sum | Op::Avg) => vec![scalar(op, a[0], b[0])?, scalar(op, a[1], b[1])?],
        (_, Op::Product) => {
            let times = |i: usize, j: usize| scalar(op, a[i], b[j]).map(|bits| decode(part, bits));
            vec![encode(part, times(0, 0)? - times(1, 1)?), encode(part, times(0, 1)? + times(1, 0)?)]
        }
        _ => return None,
    };
    Some(result.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(part.size())).collect())
}

fn kernels(datatype: Datatype, op: Op, wide: bool) -> impl Iterator<Item = (&'static str, Option<Kernel>)> {
    Table::supported().map(move |table| (table.name, table.find(datatype, op, wide).map(Kernel)))
}

/// Puts `offset` guard bytes before the data, and more behind it.
fn guarded(offset: usize, data: &[u8]) -> Vec<u8> {
    [&vec![0xa5; offset], data, &[0xa5; 130]].concat()
}

fn check_combine(datatype: Datatype, op: Op, wide: bool, count: usize, random: &mut Random) {
    let computed = if wide { F32 } else { datatype };
    let size = computed.size();
    let (left, right) = (random.elements(computed, count), random.elements(computed, count));
    let meaningful = (!wide || datatype.is_half())
        && reference(computed, op, &[0; 32][..size], &[0; 32][..size]).is_some();
    let pairs = left.chunks(size).zip(right.chunks(size));
    let expected: Vec<u8> = pairs.filter_map(|(a, b)| reference(computed, op, a, b)).flatten().collect();
    for (isa, kernel) in kernels(datatype, op, wide) {
        assert_eq!(kernel.is_some(), meaningful, "{isa} {op} of {datatype}, wide: {wide}");
        let Some(kernel) = kernel else { continue };
        for offsets in [[0, 0, 0], [1, 3, 7], [8, 20, 48]] {
            for output in 0..3 {
                let inputs = [&left, &right, &vec![0; left.len()]];
                let mut buffers = [0, 1, 2].map(|i| guarded(offsets[i], inputs[i]));
                let mut wanted = buffers.clone();
                wanted[output] = guarded(offsets[output], &expected);
                let pointers = [0, 1, 2].map(|i| buffers[i].as_mut_ptr().wrapping_add(offsets[i]));
                // SAFETY: each buffer holds `left.len()` bytes from its offset on.
                unsafe { kernel.combine(pointers[output], pointers[0], pointers[1], left.len()) };
                assert!(buffers == wanted, "{isa} {op} of {count} {datatype} at {offsets:?} into {output}");
            }
        }
    }
}

#[test]
fn every_pair_matches_the_reference_unaligned_and_in_place() {
    let mut random = Random(1);
    for datatype in Datatype::ALL {
        for op in Op::ALL {
            for count in COUNTS {
                check_combine(datatype, op, false, count, &mut random);
                if datatype.is_half() || count == 0 {
                    check_combine(datatype, op, true, count, &mut random);
                }
            }
        }
    }
}

#[test]
fn averages_match_the_reference() {
    let mut random = Random(2);
    let plain = Datatype::ALL.map(|datatype| (datatype, false));
    for (datatype, wide) in plain.into_iter().chain([(F16, true), (Bf16, true)]) {
        let computed = if wide { F32 } else { datatype };
        let part = parts(computed)[0];
        for ranks in if part == F80 { [1, 2, 4, 256] } else { [1, 3, 200, 1_000_003] } {
            let sums = random.elements(computed, 301);
            let divide = |bits| match signed(part, bits) {
                Some(sum) => (sum / i128::from(ranks)) as u128,
                None if is_integer(part) => bits / u128::from(ranks),
                None => encode(part, decode(part, bits) / f64::from(ranks)),
            };
            for (isa, kernel) in kernels(datatype, Op::Avg, wide) {
                let Some(kernel) = kernel else { continue };
                let quotients = sums.chunks(part.size()).map(load).map(divide);
                let expected: Vec<u8> =
                    quotients.flat_map(|bits| bits.to_le_bytes().into_iter().take(part.size())).collect();
                let mut data = guarded(1, &sums);
                // SAFETY: the sums start at offset 1.
                unsafe { kernel.average(data.as_mut_ptr().add(1), sums.len(), ranks) };
                assert!(data == guarded(1, &expected), "{isa} average of {datatype} over {ranks}");
            }
        }
    }
}

#[test]
fn every_half_widens_exactly() {
    let halves = || (0..=u16::MAX).chain(1..4);
    let narrow = guarded(1, &halves().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    for datatype in [F16, Bf16] {
        let widen = |bits| match datatype {
            F16 => f16::from_bits(bits).to_f32().to_bits(),
            _ => u32::from(bits) << 16,
        };
        let expected: Vec<u8> = halves().map(widen).flat_map(u32::to_le_bytes).collect();
        for (isa, kernel) in kernels(datatype, Op::Sum, true) {
            let mut wide = guarded(3, &vec![0; expected.len()]);
            // SAFETY: both buffers hold all the elements from these offsets on.
            unsafe {
                kernel.unwrap().widen(wide[3..].as_mut_ptr(), narrow[1..].as_ptr(), expected.len() / 2)
            };
            assert!(wide == guarded(3, &expected), "{isa} widening {datatype}");
        }
    }
}

#[test]
fn narrowing_rounds_to_nearest_even() {
    // Every tie of both formats, and its two neighbours.
    let floats =
        || (0..1u32 << 20).flat_map(|top| [u32::MAX, 0, 1].map(|low| (top << 12).wrapping_add(low))).skip(3);
    let wide = guarded(1, &floats().flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    for datatype in [F16, Bf16] {
        let round = |value| match datatype {
            F16 => f16::from_f32(value).to_bits(),
            _ => bf16::from_f32(value).to_bits(),
        };
        let expected: Vec<u8> = floats().map(f32::from_bits).map(round).flat_map(u16::to_le_bytes).collect();
        for (isa, kernel) in kernels(datatype, Op::Sum, true) {
            let mut narrow = guarded(3, &vec![0; expected.len()]);
            // SAFETY: both buffers hold all the elements from these offsets on.
            unsafe { kernel.unwrap().narrow(narrow[3..].as_mut_ptr(), wide[1..].as_ptr(), expected.len()) };
            assert!(narrow == guarded(3, &expected), "{isa} narrowing to {datatype}");
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn long_double_keeps_all_its_bits_and_clears_its_padding() {
    let (one, last_place) = (encode(F80, 1.0), encode(F80, 0.5f64.powi(63)));
    let mut sum = one | 0xdead << 100;
    let into = (&raw mut sum).cast();
    // SAFETY: all three point to 16 bytes.
    unsafe {
        Kernel::new(F80, Op::Sum, false).unwrap().combine(into, into, (&raw const last_place).cast(), 16)
    };
    assert_eq!(sum, one + 1);
}

#[test]
fn streamed_outputs_equal_those_made_in_pieces() {
    const BYTES: usize = crate::stream::FROM + 1000;
    let input = Random(3).elements(U8, 4099).repeat(2 * BYTES / 4099 + 1);
    let (from, kernel) = (input.as_ptr(), Kernel::new(Bf16, Op::Sum, true).unwrap());
    let check = |name: &str, produce: &dyn Fn(*mut u8, usize, usize)| {
        for offset in [1, 4] {
            let [mut whole, mut pieces] = [(); 2].map(|()| vec![0xa5; BYTES + 64]);
            produce(whole[offset..].as_mut_ptr(), 0, BYTES);
            for (i, piece) in pieces[offset..][..BYTES].chunks_mut(4096).enumerate() {
                produce(piece.as_mut_ptr(), i * 4096, piece.len());
            }
            assert!(whole == pieces, "{name} at offset {offset}");
        }
    };
    // SAFETY: the input holds twice as many bytes as the output.
    unsafe {
        check("combine", &|into, at, bytes| kernel.combine(into, from.add(at), from.add(at + 5), bytes));
        check("widen", &|into, at, bytes| kernel.widen(into, from.add(at / 2), bytes / 2));
        check("narrow", &|into, at, bytes| kernel.narrow(into, from.add(2 * at), bytes));
    }
}

#[test]
fn numbers_round_trip() {
    assert!(Datatype::ALL.iter().all(|&datatype| Datatype::from_u8(datatype as u8) == Some(datatype)));
    assert!(Op::ALL.iter().all(|&op| Op::from_u8(op as u8) == Some(op)));
    assert_eq!(Datatype::from_u8(Datatype::ALL.len() as u8), None);
    assert_eq!(Op::from_u8(Op::ALL.len() as u8), None);
}
