//! A hash table that is spread over all ranks' memory. No rank does anything for another's operations.
//!
//!     allhands run -n 4 target/release/examples/hash_table

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use allhands::{Context, Remote, Result, Team, Update, Window};

const KEYS: u64 = 300;
const SLOTS_PER_RANK: usize = 1024;
/// The key of a free slot.
const FREE: u64 = 0;

/// Counts by key, with open addressing. A slot is two words: the key and its count.
struct Counts {
    window: Window<u64>,
    ranks: usize,
}

impl Counts {
    fn new(team: &Team) -> Result<Self> {
        Ok(Self { window: team.window(2 * SLOTS_PER_RANK)?, ranks: team.size() })
    }

    /// The places that a key may have, in the order in which they are tried.
    fn slots(&self, key: u64) -> impl Iterator<Item = Result<(&Remote<u64>, usize)>> {
        let all = self.ranks * SLOTS_PER_RANK;
        let home = BuildHasherDefault::<DefaultHasher>::default().hash_one(key) as usize % all;
        (home..home + all)
            .map(move |slot| Ok((self.window.at(slot % all / SLOTS_PER_RANK)?, 2 * (slot % SLOTS_PER_RANK))))
    }

    /// Returns whether there was room.
    fn add(&self, key: u64, amount: u64) -> Result<bool> {
        for slot in self.slots(key) {
            let (owner, index) = slot?;
            let found = owner.atomic(index, Update::CompareExchange { expected: FREE, new: key })?;
            if found == FREE || found == key {
                owner.atomic(index + 1, Update::Add(amount))?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Only while no rank adds.
    fn get(&self, key: u64) -> Result<Option<u64>> {
        for slot in self.slots(key) {
            let ((owner, index), mut entry) = (slot?, [0; 2]);
            owner.get(index, &mut entry)?;
            match entry {
                [FREE, _] => break,
                [found, count] if found == key => return Ok(Some(count)),
                _ => {}
            }
        }
        Ok(None)
    }
}

/// All ranks add to the same keys at once, and then each looks them all up.
pub fn main() -> Result<()> {
    let context = Context::from_env()?;
    let world = context.world();
    let counts = Counts::new(&world)?;

    for key in 1..=KEYS {
        assert!(counts.add(key, key)?, "the table is full");
    }
    world.barrier()?;
    for key in 1..=KEYS {
        assert_eq!(counts.get(key)?, Some(key * world.size() as u64));
    }
    assert_eq!(counts.get(KEYS + 1)?, None);

    // A rank's part of the table must stay until nobody reads it.
    world.barrier()?;
    if world.rank() == 0 {
        println!("all {KEYS} keys have the right count");
    }
    Ok(())
}
