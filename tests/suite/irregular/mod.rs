//! Vectors of unknown length, sparse and neighbour exchanges, synchronous sends, and fused lists.

mod fused;
mod neighbours;
mod sends;
mod values;
mod vectors;

use allhands::Team;

use crate::common::{Job, Net};

/// Runs `body` on one rank, and then on several over each net.
#[track_caller]
fn on_each_net(body: impl Fn(&Team)) {
    for (size, net) in [(1, Net::Shm), (4, Net::Shm), (3, Net::Tcp), (6, Net::Mixed)] {
        Job::new(size, net).run(&body);
    }
}

/// The `len` elements that `from` sends to `to`, which differ from any other pair's.
fn block(from: usize, to: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (from << 26 | to << 20 | index) as u32).collect()
}
