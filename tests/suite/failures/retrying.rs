//! Repeating a step on the survivors, as the manual shows it.

use allhands::{Allreduce, Sum};

use super::*;
use crate::assert_fails;

fn count_ranks(team: &Team) -> Result<usize> {
    Ok(team.run(Allreduce::new(vec![1], Sum))?[0])
}

#[test]
fn a_step_that_fails_though_nobody_dies_ends_with_its_error() {
    for job in each_net(3) {
        job.run(|world| {
            let (mut team, mut runs) = (world.clone(), 0);
            let refusal = world.send::<u8>(&[], 99, 0).unwrap_err();
            // It fails on all ranks, then on one while the others wait for it, then on one after they are done.
            for (culprits, others_wait) in [(0..3, false), (1..2, true), (2..3, false)] {
                let is_culprit = culprits.contains(&world.rank());
                let outcome = team.retry(|team| {
                    runs += 1;
                    if is_culprit {
                        pause(50);
                        return Err(refusal.clone());
                    }
                    if others_wait { team.barrier() } else { Ok(()) }
                });
                match is_culprit {
                    true => assert_fails!(outcome, InvalidArgument, "there is no rank 99"),
                    false => assert_fails!(outcome, Revoked, "there is no rank 99"),
                }
                assert_eq!(mem::take(&mut runs), 1);
                assert_works(&team, &[0, 1, 2]);
                meet(world, &format!("checked-{}", culprits.start));
            }
        });
    }
}

#[test]
fn a_step_is_repeated_for_each_death_and_then_ends_with_its_own_error() {
    for job in each_net(4) {
        job.dies(2).dies(3).run(|world| {
            meet(world, "start");
            let mut sizes = Vec::new();
            let outcome = world.clone().retry(|team| -> Result<(), Box<dyn std::error::Error>> {
                sizes.push(team.size());
                if team.rank() >= 2 && team.rank() == team.size() - 1 {
                    die();
                }
                let ranks = count_ranks(team)?;
                meet(team, "counted");
                Err(format!("{ranks} ranks are too few").into())
            });
            assert_eq!(
                (outcome.unwrap_err().to_string(), sizes),
                ("2 ranks are too few".into(), vec![4, 3, 2])
            );
        });
    }
}

#[test]
fn revoking_the_context_frees_a_rank_that_waits_on_a_healthy_row() {
    for job in each_net(4) {
        job.dies(3).run(|world| {
            let (mut team, mut kept, mut errors) = (world.clone(), Vec::new(), Vec::new());
            let total = team.retry(|team| {
                let (row, column) = (team.split(team.rank() / 2, 0)?, team.split(team.rank() % 2, 0)?);
                // To drop the row would tell its other rank too.
                kept.push((row.clone(), column.clone()));
                meet(team, &format!("split-{}", team.size()));
                if team.rank() == 3 {
                    die();
                }
                // Rank 1 fails in its column, and so never joins rank 0 in their row.
                count_ranks(&column)
                    .and_then(|_| count_ranks(&row))
                    .and_then(|_| count_ranks(team))
                    .inspect_err(|error| errors.push(error.clone()))
                    .inspect_err(|error| team.context().revoke(&error.to_string()))
            });
            assert_soon_after("death", 2 * PROMPTLY);
            assert_eq!((total, errors.len()), (Ok(3), 1));
            if world.rank() == 0 {
                assert_fails!(Err::<(), _>(errors.remove(0)), Revoked, "world rank 3");
            }
            assert!(kept[0].0.progress().is_err() && kept[0].1.progress().is_err());
            assert_works(&team, &[0, 1, 2]);
        });
    }
}
