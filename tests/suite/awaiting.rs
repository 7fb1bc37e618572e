//! Futures, on an executor that has a single thread.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use allhands::{Allreduce, Context, Sum};
use tokio::time::{sleep, timeout};

use crate::common::{Job, Net, lookup, processor_time, publish, shared_file};

const TICK: Duration = Duration::from_millis(10);

fn on_tokio<T>(future: impl Future<Output = allhands::Result<T>> + Send) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future).unwrap()
}

/// Awaits a step that rank 1 takes only after timers have fired on rank 0, which must not block in it.
async fn in_turn<T>(rank: usize, name: &str, step: impl Future<Output = T>) -> T {
    let timers = async {
        sleep(TICK).await;
        publish(name, "");
    };
    if rank == 0 {
        return tokio::join!(biased; step, timers).0;
    }
    while !shared_file(name).exists() {
        sleep(TICK).await;
    }
    step.await
}

#[test]
fn a_pending_request_neither_spins_nor_starves_timers() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            world.barrier().unwrap();
            if world.rank() == 1 {
                lookup("ticked");
                return world.allreduce(&mut [1], Sum).unwrap();
            }
            let (mut request, mut polls) = (world.start(Allreduce::new(vec![1], Sum)).unwrap(), 0);
            let (sums, polls, used) = on_tokio(async {
                let counted = tokio::spawn(poll_fn(move |context| {
                    polls += 1;
                    Pin::new(&mut request).poll(context).map(|sums| (sums, polls))
                }));
                let before = processor_time();
                for _ in 0..50 {
                    sleep(TICK).await;
                }
                let used = processor_time() - before;
                publish("ticked", "");
                let (sums, polls) = counted.await.unwrap();
                Ok((sums?, polls, used))
            });
            assert_eq!((sums, polls), (vec![2], 2));
            assert!(used < 10 * TICK, "half a second of waiting took {used:?} of the processor");
        });
    }
}

#[test]
fn requests_survive_select_and_timeout() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run(|world| {
            let sum = |value: u32| Allreduce::new(vec![value; 100_000], Sum);
            if world.rank() == 1 {
                lookup("given-up");
                return (1..=3).for_each(|value| assert_eq!(world.run(sum(value)).unwrap()[0], 2 * value));
            }
            on_tokio(async {
                assert!(timeout(TICK, world.start(sum(1))?).await.is_err());
                let (mut request, mut step) = (world.start(sum(2))?, world.prepare(sum(3))?);
                assert!(timeout(TICK, step.start()?).await.is_err());
                for _ in 0..3 {
                    tokio::select! {
                        _ = &mut request => panic!("it ended without the other rank"),
                        _ = &mut step => panic!("it ended without the other rank"),
                        () = sleep(TICK) => {}
                    }
                }
                publish("given-up", "");
                (&mut step).await?;
                assert_eq!((request.await?[99_999], step.buffers()[99_999]), (4, 6));
                Ok(())
            });
        });
    }
}

#[test]
fn creating_splitting_and_closing_leave_the_executor_free() {
    for net in [Net::Shm, Net::Tcp] {
        Job::new(2, net).run_bare(|rank| {
            on_tokio(async {
                let context = in_turn(rank, "create", Context::builder().build_async()).await?;
                let world = context.world();
                let team = in_turn(rank, "split", async { world.split_async(0, 1 - rank).await }).await?;
                assert_eq!(team.rank(), 1 - rank);
                assert_eq!(team.start(Allreduce::new(vec![1], Sum))?.await?, [2]);
                in_turn(rank, "close", context.close_async()).await
            });
        });
    }
}

#[test]
fn one_thread_can_be_all_ranks() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let rank = async |channel| {
            let context = Context::builder().oob(channel).build_async().await?;
            let sums = context.world().start(Allreduce::new(vec![1u8; 1 << 20], Sum))?.await?;
            context.close_async().await.map(|()| sums)
        };
        let [first, second] = allhands::Threads::group(2).try_into().unwrap();
        let (first, second) = on_tokio(async { tokio::try_join!(rank(first), rank(second)) });
        assert!(first == second && first == vec![2; 1 << 20]);
    });
}
