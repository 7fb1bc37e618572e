//! A repeated call allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use allhands::{Allreduce, Custom, Sum};

use crate::common::{Job, Net};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the layout's size is not zero, as `GlobalAlloc` requires of the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `System` with this layout, through one of the methods above.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// The allocations of all threads during the best of several series of calls.
///
/// Pools grow whenever a peer is further ahead than ever before, which may be in any one series.
pub fn allocations(mut call: impl FnMut() -> allhands::Result<()>) -> usize {
    let series = |_| {
        let before = ALLOCATIONS.load(Relaxed);
        (0..20).for_each(|_| call().unwrap());
        ALLOCATIONS.load(Relaxed) - before
    };
    (0..6).map(series).min().unwrap()
}

#[test]
fn repeated_calls_allocate_nothing() {
    for net in Net::ALL {
        Job::new(3, net).run(|world| {
            assert_eq!(
                allocations(|| world
                    .bcast(&mut std::hint::black_box(vec![0u8]), 0)
                    .and_then(|()| world.barrier())),
                20
            );
            // Each series is long enough for the progress thread to sleep, and to run the watchdog.
            let with_pauses = || world.barrier().map(|()| std::thread::sleep(Duration::from_millis(2)));
            assert_eq!(allocations(with_pauses), 0);
            for length in [1, 40_000] {
                let (mut one, mut other) = (vec![1u32; 3 * length], vec![1u32; 3 * length]);
                let mut owned = Some(one.clone());
                let mut step = world.prepare(Allreduce::new(one.clone(), Sum)).unwrap();
                let counts = [
                    ("barrier", allocations(|| world.barrier())),
                    ("allreduce", allocations(|| world.allreduce(&mut one, Sum))),
                    (
                        "closure",
                        allocations(|| world.allreduce(&mut one, Custom::ordered(|a: u32, b| a | b))),
                    ),
                    ("bcast", allocations(|| world.bcast(&mut one, 1).and_then(|()| world.barrier()))),
                    ("alltoall", allocations(|| world.alltoall(&one, &mut other))),
                    (
                        "alltoallv",
                        allocations(|| world.alltoallv(&one, [length; 3], &mut other, [length; 3])),
                    ),
                    ("persistent", allocations(|| step.start()?.wait())),
                    (
                        "owned",
                        allocations(|| {
                            owned = Some(world.start(Allreduce::new(owned.take().unwrap(), Sum))?.wait()?);
                            Ok(())
                        }),
                    ),
                    (
                        "scoped",
                        allocations(|| {
                            world.scope(|s| {
                                s.start(Allreduce::new(&mut one, Sum))?;
                                s.start(Allreduce::new(&mut other, Sum))?.wait().map(drop)
                            })
                        }),
                    ),
                ];
                assert!(counts.iter().all(|(_, count)| *count == 0), "at length {length}: {counts:?}");
            }
        });
    }
}
