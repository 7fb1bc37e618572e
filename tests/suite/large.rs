//! Counts that do not fit in 31 bits.

use allhands::{ReduceScatterv, Sum};

use crate::common::{Job, Net, is_parent, kibibytes, skip};

const EDGE: usize = 1 << 31;
/// A prime, so that a block that lands at a wrong offset shows.
const PERIOD: usize = 65_521;

fn pattern(factor: u8) -> Vec<u8> {
    (0..PERIOD).map(|i| ((i % 251) as u8).wrapping_mul(factor)).collect()
}

#[test]
fn counts_past_two_to_the_31_are_reduced_in_little_extra_memory() {
    if is_parent() && kibibytes("/proc/meminfo", "MemAvailable:") < 5 << 20 {
        return skip("it needs 5 GiB of memory");
    }
    for net in [Net::Shm, Net::Tcp] {
        // Touching this much memory is slow on a busy machine.
        Job::new(2, net).limit(std::time::Duration::from_secs(400)).run(|world| {
            let mut data = pattern(world.rank() as u8 + 1).repeat(EDGE / PERIOD + 1);
            data.truncate(EDGE + 16);
            let holds = |data: &[u8], pattern: Vec<u8>| data.chunks(PERIOD).all(|it| pattern.starts_with(it));

            let before = kibibytes("/proc/self/status", "VmHWM:");
            world.allreduce(&mut data, Sum).unwrap();
            assert!(holds(&data, pattern(3)));
            let extra = kibibytes("/proc/self/status", "VmHWM:") - before;
            assert!(extra <= 64 << 10, "it took {extra} KiB beyond the buffer");

            world.run(ReduceScatterv::new(&mut data, [EDGE + 8, 8], Sum)).unwrap();
            match world.rank() {
                0 => assert!(holds(&data[..EDGE + 8], pattern(6))),
                _ => assert_eq!(data[EDGE + 8..], pattern(6)[(EDGE + 8) % PERIOD..][..8]),
            }
        });
    }
}
