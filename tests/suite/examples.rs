//! The examples, each of which checks its own answer.

use crate::common::{Job, Net};

#[path = "../../examples/bfs.rs"]
mod bfs;
#[path = "../../examples/conjugate_gradient.rs"]
mod conjugate_gradient;
#[path = "../../examples/halo_2d.rs"]
mod halo_2d;
#[path = "../../examples/sort.rs"]
mod sort;
#[path = "../../examples/train.rs"]
mod train;

fn run(main: fn() -> allhands::Result<()>, last_words: &str) {
    for (size, net) in [(1, Net::Shm), (4, Net::Shm), (3, Net::Tcp), (5, Net::Mixed)] {
        if let Some(outcome) = Job::new(size, net).run_bare(|_| main().unwrap()) {
            assert!(outcome.outputs[0].contains(last_words), "{}", outcome.outputs[0]);
        }
    }
}

#[test]
fn training_finds_the_weights() {
    run(train::main, "the same model");
}

#[test]
fn conjugate_gradients_converge() {
    run(conjugate_gradient::main, "solved");
}

#[test]
fn the_search_finds_the_distances() {
    run(bfs::main, "as a serial search does");
}

#[test]
fn heat_flows_between_tiles() {
    run(halo_2d::main, "of exact");
}

#[test]
fn the_sort_sorts() {
    run(sort::main, "sorted");
}
