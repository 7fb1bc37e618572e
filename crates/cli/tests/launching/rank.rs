//! The program that the other tests start as ranks. Run by itself, it tests the lone rank.
//!
//! | Variable | Effect |
//! |---|---|
//! | `TEST_TIMEOUT` | Seconds to wait for the others |
//! | `TEST_KILL` | This rank kills itself after the first allgather |
//! | `TEST_HOLD` | Rank 0 listens on these ports and never answers |
//! | `TEST_MPI`, `TEST_ORDER` | An MPI library, and when to `init` and `finalize` it and to `meet` |

use std::ffi::{c_int, c_void};
use std::net::TcpListener;
use std::time::Duration;
use std::{env, fs, io, process, ptr, thread};

use allhands_oob::{Oob, from_env};
use libloading::os::unix::Library;

#[test]
fn program() {
    let holds = env::var("TEST_HOLD").ok().filter(|_| env::var("RANK").is_ok_and(|rank| rank == "0"));
    let _held: Vec<_> = (holds.iter().flat_map(|ports| ports.split(',')))
        .map(|port| TcpListener::bind(format!("127.0.0.1:{port}")).unwrap())
        .collect();
    let mpi = env::var_os("TEST_MPI").map(|path| {
        // SAFETY: it is an MPI library, which stays loaded.
        &*Box::leak(Box::new(
            unsafe { Library::open(Some(path), libc::RTLD_NOW | libc::RTLD_GLOBAL) }.unwrap(),
        ))
    });
    let mut met = None;
    for step in env::var("TEST_ORDER").unwrap_or("meet".into()).split(',') {
        if step != "meet" {
            call_mpi(mpi.unwrap(), step);
            continue;
        }
        met = Some(meet().unwrap_or_else(|error| {
            say(&format!("failed: {error}"));
            process::exit(9)
        }));
    }
    let (rank, size) = met.unwrap();
    // Only the other tests set this, and they check the size themselves.
    assert!(env::var_os("RANK_PROGRAM").is_some() || size == 1);
    say(&format!("rank {rank} of {size} is done"));
}

/// In one write, so that no launcher can split the line.
fn say(line: &str) {
    rustix::io::write(io::stdout(), format!("{line}\n").as_bytes()).unwrap();
}

/// Runs allgathers on channels from the launcher, and an allreduce on a context. Returns the rank and the size.
fn meet() -> io::Result<(usize, usize)> {
    let timeout =
        Duration::from_secs(env::var("TEST_TIMEOUT").map_or(60, |seconds| seconds.parse().unwrap()));
    // Some launchers leak their own listeners to the ranks.
    let inherited = open_listeners();
    let mut first = [from_env(timeout)?];
    let (rank, size) = (first[0].rank(), first[0].size());
    allgather(&mut first, 1000)?;
    if env::var("TEST_KILL") == Ok(rank.to_string()) {
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)?;
    }
    if open_listeners() > inherited {
        say("a listener is open to other hosts");
    }
    allgather(&mut first, 1)?;
    drop(first);
    for _ in 0..5 {
        let mut two_at_once = [from_env(timeout)?, from_env(timeout)?];
        if rank % 2 == 1 {
            // Only the order of creation may matter, not that of first use.
            two_at_once.reverse();
        }
        allgather(&mut two_at_once, 16)?;
    }
    sum_ranks(rank, size).map_err(io::Error::other)?;
    Ok((rank, size))
}

fn sum_ranks(rank: usize, size: usize) -> allhands::Result<()> {
    let context = allhands::Context::from_env()?;
    let mut sum = [rank as u64];
    context.world().allreduce(&mut sum, allhands::Sum)?;
    assert_eq!(sum, [(0..size as u64).sum::<u64>()]);
    context.close()
}

/// Runs an allgather on each channel. Odd ranks hold the channels in reverse.
fn allgather(channels: &mut [Box<dyn Oob>], length: usize) -> io::Result<()> {
    let (rank, size, last) = (channels[0].rank(), channels[0].size(), channels.len() - 1);
    let piece = |at: usize, from: usize| {
        vec![(from + 100 * if rank % 2 == 1 { last - at } else { at }) as u8; length]
    };
    for (at, channel) in channels.iter_mut().enumerate() {
        channel.start(&piece(at, rank))?;
    }
    let mut pending = vec![true; channels.len()];
    while pending.contains(&true) {
        for (at, channel) in channels.iter_mut().enumerate() {
            if pending[at]
                && let Some(all) = channel.poll()?
            {
                assert_eq!(all, (0..size).flat_map(|from| piece(at, from)).collect::<Vec<_>>());
                pending[at] = false;
            }
        }
        thread::sleep(Duration::from_micros(500));
    }
    Ok(())
}

/// How many sockets of this process listen on all interfaces.
fn open_listeners() -> usize {
    let own: Vec<_> =
        fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path())).collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default());
    tables
        .concat()
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|row| {
            let on_all = row[1].trim_start_matches('0').starts_with(':');
            on_all && row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into())
        })
        .count()
}

/// Starts or ends MPI, and shows that it works by a barrier.
fn call_mpi(mpi: &Library, step: &str) {
    const MPICH_COMM_WORLD: usize = 0x4400_0000;
    // SAFETY: the signatures are MPI's. A communicator is a pointer in Open MPI and an integer in MPICH.
    unsafe {
        if step == "init" {
            let init =
                mpi.get::<unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int>(b"MPI_Init").unwrap();
            assert_eq!(init(ptr::null_mut(), ptr::null_mut()), 0);
        }
        let world =
            mpi.get::<*mut c_void>(b"ompi_mpi_comm_world").map_or(MPICH_COMM_WORLD, |at| *at as usize);
        assert_eq!(mpi.get::<unsafe extern "C" fn(usize) -> c_int>(b"MPI_Barrier").unwrap()(world), 0);
        if step == "finalize" {
            assert_eq!(mpi.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize").unwrap()(), 0);
        }
    }
}
