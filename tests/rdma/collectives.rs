//! Every collective, at sizes on both sides of the rendezvous threshold.

use crate::model::{Case, Collective};
use crate::rig::{assert_lanes, has_device, job};

#[test]
fn every_collective_is_right_at_eager_and_rendezvous_sizes() {
    if !has_device() {
        return;
    }
    job(3).run(|world| {
        for collective in Collective::ALL {
            for count in [3, 3001, 30_011] {
                Case { root: 1, ..Case::new(collective, count) }.check(world);
            }
        }
        assert_lanes(world);
    });
}
