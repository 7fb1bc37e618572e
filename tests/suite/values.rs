//! Single values, `bool`, `Located` with a `usize` index, and a scope with the program's own error.

use std::fmt;

use allhands::{
    Allgather, Allreduce, Bcast, Bool, Error, Located, LogicalAnd, LogicalOr, LogicalXor, Max, MaxLoc,
    MinLoc, RecvFrom, Scan, SendTo, Sum,
};

use crate::assert_fails;
use crate::common::{Job, Net};

#[test]
fn single_values_are_buffers_and_arguments() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            let rank = world.rank();
            assert_eq!(world.allreduce_one(rank, Sum).unwrap(), 3);
            assert_eq!(world.allreduce_one([1.0, rank as f32], Max).unwrap(), [1.0, 2.0]);
            assert_eq!(world.bcast_one(rank as i8 - 5, 2).unwrap(), -3);
            assert_eq!(world.allgather_one(rank * 2).unwrap(), [0, 2, 4]);

            let (mut loss, mut below, mut all) = (0.5, 0, [0; 3]);
            world.scope(|s| s.start(Allreduce::new(&mut loss, Sum)).map(drop)).unwrap();
            world.run(Scan::new((&rank, &mut below), Sum)).unwrap();
            world.run(Allgather::new((&rank, &mut all))).unwrap();
            assert_eq!((loss, below, all), (1.5, [0, 1, 3][rank], [0, 1, 2]));

            world.run(SendTo::new(&rank, (rank + 1) % 3, 0)).unwrap();
            world.run(RecvFrom::new(&mut below, (rank + 2) % 3, 0)).unwrap();
            assert_eq!(below, (rank + 2) % 3);
        });
    }
}

#[test]
fn bools_combine_and_stay_valid_whatever_a_peer_sends() {
    Job::new(3, Net::Mixed).run(|world| {
        let rank = world.rank();
        let flags = [false, rank == 0, rank > 0, true];
        let (mut all, mut any, mut odd) = (flags, flags, flags);
        world.allreduce_each(&mut all, LogicalAnd).unwrap();
        world.allreduce_each(&mut any, LogicalOr).unwrap();
        world.allreduce_each(&mut odd, LogicalXor).unwrap();
        assert_eq!(
            [all, any, odd],
            [[false, false, false, true], [false, true, true, true], [false, true, false, true]]
        );
        assert_eq!(world.allgather_one(rank == 1).unwrap(), [false, true, false]);

        if rank == 0 {
            (0..2).for_each(|_| world.bcast(&mut [0xfeu8], 0).unwrap());
            world.allreduce(&mut [0xfeu8], LogicalAnd).unwrap();
        } else {
            assert_eq!(u8::from(world.bcast_one(false, 0).unwrap()), 1);
            assert_eq!(world.run(Bcast::new(vec![Bool::default()], 0)).unwrap(), [Bool::from(true)]);
            assert_eq!(u8::from(world.allreduce_one(true, LogicalAnd).unwrap()), 1);
        }
    });
}

#[test]
fn an_index_may_be_a_usize_and_an_untyped_one_is_still_inferred() {
    Job::new(3, Net::Shm).run(|world| {
        let rank = world.rank();
        let far = (1 << 40) + rank;
        let least = world.allreduce_one(Located { value: [0.7f32, 0.1, 0.1][rank], index: far }, MinLoc);
        assert_eq!(least.unwrap(), Located { value: 0.1, index: (1 << 40) + 1 });
        let mut pairs =
            [Located { value: -(rank as i32), index: rank }, Located { value: rank as i32, index: rank }];
        world.allreduce_each(&mut pairs, MaxLoc).unwrap();
        assert_eq!(pairs, [Located { value: 0, index: 0 }, Located { value: 2, index: 2 }]);

        let (mut literal, mut cast) =
            ([Located { value: 1f64, index: 7 }], [Located { value: 1i64, index: rank as _ }]);
        world.allreduce(&mut literal, MinLoc).unwrap();
        world.allreduce(&mut cast, MinLoc).unwrap();
        assert_eq!([literal[0].index, cast[0].index], [7, 0]);
    });
}

#[derive(Debug)]
enum Training {
    Diverged,
    Library(Error),
}

impl From<Error> for Training {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl fmt::Display for Training {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Diverged => f.write_str("the loss has diverged"),
            Self::Library(error) => error.fmt(f),
        }
    }
}

#[test]
fn a_scope_returns_the_programs_own_error() {
    Job::new(2, Net::Shm).run(|world| {
        let (mut value, team) = (1, world.duplicate().unwrap());
        let sum = team.try_scope(|s| Ok::<_, Training>(*s.start(Allreduce::new(&mut value, Sum))?.wait()?));
        assert_eq!(sum.unwrap(), 2);
        world.barrier().unwrap();

        let result = team.try_scope(|s| match team.rank() {
            0 => {
                s.start(Allreduce::new(&mut value, Sum)).map_err(Training::from).and(Err(Training::Diverged))
            }
            // Nobody waits for this, so its failure is the scope's.
            _ => s.start(RecvFrom::new(&mut value, 0, 0)).map(drop).map_err(Training::from),
        });
        match result.unwrap_err() {
            Training::Diverged => assert_eq!(team.rank(), 0),
            Training::Library(error) => assert_fails!(Err::<(), _>(error), Revoked, "the loss has diverged"),
        }
        world.barrier().unwrap();
    });
}
