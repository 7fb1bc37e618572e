//! `MpiOob` under the mpirun of the Open MPI that rsmpi was built against.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use allhands::{Context, Oob, Sum};
use allhands_mpi::MpiOob;
use mpi::topology::Color;
use mpi::traits::{Communicator, CommunicatorCollectives};

#[path = "../examples/hello.rs"]
mod hello;

const RANKS: usize = 3;

#[test]
fn ranks_meet_over_mpi() {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return rank();
    }
    assert_eq!(mpirun("ranks_meet_over_mpi").matches("rank is done").count(), RANKS);
}

#[test]
fn the_example_greets_over_addresses_that_mpi_carried() {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return hello::main().unwrap();
    }
    let text = mpirun("the_example_greets_over_addresses_that_mpi_carried");
    assert_eq!(text.matches("heard: hello from rank").count(), RANKS, "{text}");
}

/// Runs one of these tests as each rank, and returns what they printed.
fn mpirun(test: &str) -> String {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/yardstick/loopback"))
        .args(["timeout", "--kill-after=5", "90", "mpirun", "--oversubscribe", "-n", &RANKS.to_string()])
        .arg(env::current_exe().unwrap())
        .args([test, "--exact", "--nocapture"])
        .output()
        .unwrap();
    let text =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(output.status.success(), "{text}");
    text
}

fn allgather(channel: &mut MpiOob, data: &[u8]) -> Vec<u8> {
    channel.start(data).unwrap();
    loop {
        match channel.poll().unwrap() {
            Some(all) => return all,
            None => thread::sleep(Duration::from_micros(200)),
        }
    }
}

fn rank() {
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let me = world.rank() as u8;

    let mut channel = MpiOob::new(&world);
    assert_eq!((channel.rank(), channel.size()), (me.into(), RANKS));
    for length in [0, 1, 1000, 100_000] {
        let expected: Vec<u8> = (0..RANKS as u8).flat_map(|rank| vec![rank; length]).collect();
        assert_eq!(allgather(&mut channel, &vec![me; length]), expected);
    }

    let context = Context::builder().oob(MpiOob::new(&world)).build().unwrap();
    let mut sum = [me];
    context.world().allreduce(&mut sum, Sum).unwrap();
    assert_eq!(sum, [3]);
    context.close().unwrap();

    // The channel outlives the communicator that it was made from.
    let mut half = MpiOob::new(&world.split_by_color(Color::with_value(world.rank() % 2)).unwrap());
    assert_eq!(allgather(&mut half, &[me]), if me == 1 { vec![1] } else { vec![0, 2] });
    let refusal = thread::spawn(move || half.start(&[0])).join().unwrap().unwrap_err();
    assert!(refusal.to_string().contains("Threading::Multiple"), "{refusal}");

    // Rank 0 abandons an allgather before the others start it. That neither blocks nor disturbs `world`.
    let mut abandoned = MpiOob::new(&world);
    if me == 0 {
        abandoned.start(&[me]).unwrap();
        assert_eq!(abandoned.poll().unwrap(), None);
        drop(abandoned);
        world.barrier();
    } else {
        world.barrier();
        assert_eq!(allgather(&mut abandoned, &[me]), [0, 1, 2]);
    }
    world.barrier();

    drop(universe);
    assert!(channel.start(&[0]).unwrap_err().to_string().contains("finalised"));
    println!("rank is done");
}
