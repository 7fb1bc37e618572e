//! Ranks greet each other with active messages. MPI only carries the contexts' addresses.
//!
//!     cargo build --release -p allhands-mpi --features rsmpi --example hello
//!     mpirun -n 4 target/release/examples/hello

use std::sync::mpsc;

use allhands::{Context, Result};
use mpi::datatype::PartitionMut;
use mpi::traits::{Communicator, CommunicatorCollectives};

const HELLO: u32 = 1;

/// Gathers every rank's address. They may differ in length.
fn exchange(communicator: &impl Communicator, own: &[u8]) -> Vec<Vec<u8>> {
    let mut lengths = vec![0; communicator.size() as usize];
    communicator.all_gather_into(&(own.len() as i32), &mut lengths[..]);
    let starts: Vec<i32> = (0..lengths.len()).map(|rank| lengths[..rank].iter().sum()).collect();
    let mut all = vec![0u8; lengths.iter().sum::<i32>() as usize];
    communicator
        .all_gather_varcount_into(own, &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
    starts.iter().zip(&lengths).map(|(&start, &len)| all[start as usize..][..len as usize].to_vec()).collect()
}

/// Each rank greets the next, and checks the greeting that it gets.
pub fn main() -> Result<()> {
    let universe = mpi::initialize().expect("MPI is started once");
    let context = Context::builder().without_oob().build()?;
    let team = context.team_from_addresses(&exchange(&universe.world(), context.address()))?;
    let (rank, size) = (team.rank(), team.size());

    let (heard, greetings) = mpsc::channel();
    let _handler = team.on_message(HELLO, move |message| {
        let text = [message.header, message.payload].map(String::from_utf8_lossy).join(" ");
        heard.send((message.source, text)).expect("the main thread listens");
    })?;
    team.send_active(b"hello", format!("from rank {rank}").as_bytes(), (rank + 1) % size, HELLO)?;

    // The handler runs on a thread of the library's.
    let (source, text) = greetings.recv().expect("the handler is installed");
    assert_eq!(source, (rank + size - 1) % size);
    assert_eq!(text, format!("hello from rank {source}"));
    println!("rank {rank} heard: {text}");
    team.barrier()
}
