//! Puts and gets that the adapter carries out, and the collectives that are made of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use allhands::{Atomic, Element, Region, Sum, Team, Update, WindowAllreduce, WindowAlltoall};
use allhands_core::faults::{self, Hooks};

use crate::assert_fails;
use crate::common::{Net, count};
use crate::guest::{assert_lanes, has_device, job, job_on};
use crate::strikes::{die, meet, stop, stopped, wake};

/// In elements: short, copied, longer than a packet, and zero-copy.
const LENGTHS: [usize; 4] = [1, 300, 3000, 70_000];
const MOST: usize = LENGTHS[3];

fn pattern(len: usize, seed: u32) -> Vec<u32> {
    (seed << 20..).take(len).collect()
}

fn contents<T: Element>(region: &Region<T>, len: usize) -> Vec<T> {
    let mut elements = vec![T::zeroed(); len];
    region.read(0, &mut elements).unwrap();
    elements
}

/// Rank 1 is stopped, and rank 0 accesses its window in every way for the first time.
fn access_a_stopped_target(world: &Team) {
    let (window, destination) =
        (world.window::<u32>(MOST + 1).unwrap(), world.allocate_region(MOST).unwrap());
    world.barrier().unwrap();
    if world.rank() == 1 {
        stop();
        world.barrier().unwrap();
        assert!(contents(window.local(), MOST + 1) == [pattern(MOST, 2), vec![300]].concat());
        return;
    }
    stopped();
    let (remote, before) =
        (window.at(1).unwrap(), ["ucx_messages", "native_accesses"].map(|it| count(world, it)));
    for len in LENGTHS {
        let mut got = vec![0; len];
        remote.put(0, &pattern(len, 1)).unwrap();
        remote.get(0, &mut got).unwrap();
        assert!(got == pattern(len, 1), "{len}");
        remote.put_implicit(0, &pattern(len, 2)).unwrap();
        world.fence().unwrap();
        remote.get_implicit(0..len, &destination, 0).unwrap();
        world.flush_all().unwrap();
        assert!(contents(&destination, len) == pattern(len, 2), "{len}");
    }
    (0..200).try_for_each(|_| remote.put_implicit(MOST, &[200])).unwrap();
    world.flush(1).unwrap();
    assert_fails!(remote.put(MOST, &[1, 1]), InvalidArgument, "out of bounds");
    assert_fails!(remote.get(MOST + 1, &mut [0]), InvalidArgument, "out of bounds");
    assert_eq!(["ucx_messages", "native_accesses"].map(|it| count(world, it)), [before[0], before[1] + 216]);

    let mut atomic = world.start(Atomic::new(Update::Add(100), remote, MOST)).unwrap();
    assert!(!atomic.test(), "an atomic is served by the target");
    wake();
    assert_eq!(atomic.wait().unwrap(), 200);
    world.barrier().unwrap();
}

/// Rank 1 is stopped just before it gives a put to the adapter, and rank 0 ends the region or its team meanwhile.
fn write_too_late(world: &Team) {
    static ARMED: AtomicBool = AtomicBool::new(false);
    let reach = |state| (state == "using a key" && ARMED.swap(false, Relaxed)).then(stop).unwrap_or_default();
    faults::install(Hooks { reach: Box::new(reach), holds: Box::new(|_| false) });
    let (team, kept) = (world.duplicate().unwrap(), world.window::<u32>(1).unwrap());
    let (window, region) = (team.window::<u32>(1).unwrap(), world.register(vec![0u32]).unwrap());
    let mut key = region.key();
    world.bcast(&mut key, 0).unwrap();
    if world.rank() == 0 {
        stopped();
        let vector = region.into_vec().unwrap();
        wake();
        world.barrier().unwrap();
        stopped();
        team.revoke("its work is done");
        wake();
        world.barrier().unwrap();
        assert_eq!([vector, contents(window.local(), 1), contents(kept.local(), 1)], [[1], [3], [5]]);
        return;
    }
    let (freed, revoked) = (world.unpack::<u32>(&key).unwrap(), window.at(0).unwrap());
    freed.put(0, &[1]).unwrap();
    ARMED.store(true, Relaxed);
    freed.put_implicit(0, &[2]).unwrap();
    assert_fails!(world.flush(0), InvalidArgument, "lost", "stale");
    assert_fails!(freed.get(0, &mut [0]), InvalidArgument, "stale");
    world.barrier().unwrap();

    // The refused put has broken the connection, and these get a new one.
    let before = count(world, "native_accesses");
    revoked.put(0, &[3]).unwrap();
    ARMED.store(true, Relaxed);
    assert!(revoked.put(0, &[4]).unwrap_err().to_string().contains("its work is done"));
    kept.at(0).unwrap().put(0, &[5]).unwrap();
    assert_eq!(count(world, "native_accesses"), before + 2);
    world.barrier().unwrap();
}

/// Rank 0's part of the window exceeds its limit on locked memory.
fn exceed_the_locked_memory(world: &Team) {
    let window = world.window::<u32>([1 << 28, 1][world.rank()]).unwrap();
    let before = count(world, "native_accesses");
    window.at(1 - world.rank()).unwrap().put(0, &[7]).unwrap();
    world.barrier().unwrap();
    assert_eq!(contents(window.local(), 1), [7]);
    assert_eq!(count(world, "native_accesses") - before, [1, 0][world.rank()]);
}

#[test]
fn the_adapter_serves_a_stopped_target_and_refuses_late_writes() {
    if !has_device() {
        return;
    }
    let limited = ["prlimit", "--memlock=536870912", "setpriv", "--bounding-set=-ipc_lock"];
    // With its memory hooks, UCX would keep a registration in a cache after it has been released.
    let hooks = [("UCX_MEM_EVENTS", "y"), ("UCX_MEM_MALLOC_HOOKS", "n"), ("UCX_MEM_CUDA_HOOK_MODE", "none")];
    let job = hooks.into_iter().fold(job(2), |job, (name, value)| job.env(name, value));
    let outcome = job.wrap(0, &limited).run(|world| {
        world.set_timeout(Some(Duration::from_secs(200)));
        access_a_stopped_target(world);
        write_too_late(world);
        exceed_the_locked_memory(world);
        assert_lanes(world);
    });
    let Some(outcome) = outcome else { return };
    let warnings =
        outcome.outputs.iter().map(|output| output.matches("Raise the limit of `ulimit -l`").count());
    assert_eq!(warnings.collect::<Vec<_>>(), [1, 0], "{:?}", outcome.outputs);
}

/// Ranks 1 and 2 share a host.
#[test]
fn collectives_and_atomics_on_windows_span_both_transports_until_a_rank_dies() {
    if !has_device() {
        return;
    }
    job_on(3, Net::Mixed).dies(2).run(|world| {
        const LONG: usize = 3 * MOST;
        let (rank, window) = (world.rank() as u32, world.window::<u32>(LONG).unwrap());
        let counter = window.at(1).unwrap();
        let fetched = [(); 20].map(|()| counter.atomic(0, Update::Add(1)).unwrap());
        let mut all = [0; 60];
        world.allgather(&fetched, &mut all).unwrap();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..60), "{all:?}");

        let before = count(world, "native_accesses");
        for len in [2, LONG] {
            window.local().write(0, &pattern(len, rank)).unwrap();
            world.run(WindowAllreduce::new(&window, &window, len, Sum)).unwrap();
            assert!(
                contents(window.local(), len).into_iter().eq((0..len as u32).map(|it| (3 << 20) + 3 * it))
            );
        }
        let after = count(world, "native_accesses");
        world.run(WindowAlltoall::new(vec![rank; LONG], &window)).unwrap();
        assert!(contents(window.local(), LONG) == [0, 1, 2].map(|from| vec![from; MOST]).concat());
        // Each of a share's three pieces is got from each other host, and put there.
        let others = [2, 1, 1][world.rank()];
        assert_eq!(after - before, 2 * others * (3 + u64::from(rank < 2)));
        assert_eq!(count(world, "native_accesses") - after, others);
        assert_lanes(world);

        meet(world, "done");
        match rank {
            0 => {
                let mut puts = std::iter::repeat_with(|| window.at(2).unwrap().put(0, &pattern(MOST, 0)));
                assert_fails!(puts.find(Result::is_err).unwrap(), PeerFailed, "rank 2");
            }
            1 => assert_fails!(world.barrier(), PeerFailed, "rank 2"),
            _ => die(),
        }
    });
}
