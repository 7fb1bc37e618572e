//! A breadth-first search of a graph whose vertices are spread over the ranks.
//!
//! At each level a rank tells the owners of the vertices that it has reached. Which ranks those are changes from
//! level to level, and the owners do not know who will tell them: that is a sparse exchange.
//!
//!     allhands run -n 4 target/release/examples/bfs

use std::collections::{BTreeMap, VecDeque};

use allhands::{Context, Result, Sum};

const VERTICES: usize = 20_000;
const UNREACHED: u32 = u32::MAX;

/// The ends of a vertex's edges: most are near it, a few are far, and some vertices have none.
fn successors(vertex: usize) -> impl Iterator<Item = usize> {
    let hash = (vertex as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let steps = [0, 8, 16, 24].map(|shift| 1 + (hash >> (32 + shift)) as usize % 50);
    let far = vertex.is_multiple_of(97).then_some((hash >> 40) as usize);
    steps.into_iter().take((vertex + 4) % 5).chain(far).map(move |step| (vertex + step) % VERTICES)
}

/// Each vertex's distance from vertex 0, found by one rank alone.
fn search_alone() -> Vec<u32> {
    let (mut distances, mut queue) = (vec![UNREACHED; VERTICES], VecDeque::from([(0, 0)]));
    while let Some((vertex, distance)) = queue.pop_front() {
        if distances[vertex] == UNREACHED {
            distances[vertex] = distance;
            queue.extend(successors(vertex).map(|next| (next, distance + 1)));
        }
    }
    distances
}

/// Searches from vertex 0, and compares the distances with those of a serial search.
pub fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let share = VERTICES.div_ceil(world.size());
    let first = (world.rank() * share).min(VERTICES);
    let mut distances = vec![UNREACHED; share.min(VERTICES - first)];

    let mut reached = if world.rank() == 0 { vec![0] } else { Vec::new() };
    let mut level = 0;
    loop {
        let mut by_owner = BTreeMap::<usize, Vec<usize>>::new();
        for vertex in reached {
            if distances[vertex - first] == UNREACHED {
                distances[vertex - first] = level;
                successors(vertex).for_each(|next| by_owner.entry(next / share).or_default().push(next));
            }
        }
        let mut messages = [by_owner.len()];
        world.allreduce(&mut messages, Sum)?;
        if messages == [0] {
            break;
        }
        reached = world.sparse_exchange(by_owner)?.into_elements();
        level += 1;
    }

    let all = world.gather_vec(&distances, 0)?;
    if world.rank() == 0 {
        assert!(all.elements() == search_alone(), "the distances differ from a serial search's");
        let count = all.elements().iter().filter(|&&distance| distance != UNREACHED).count();
        assert!(count > VERTICES / 2, "only {count} vertices were reached");
        println!("reached {count} of {VERTICES} vertices in {level} levels, as a serial search does");
    }
    Ok(())
}
