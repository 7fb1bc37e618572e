//! Counts primes on a farm that loses workers, repeats their tasks, and takes in their replacements.
//!
//! ```text
//! allhands run -n 4 --respawn target/release/examples/farm
//! ```

use std::collections::BTreeMap;
use std::time::Duration;

use allhands::{ANY_RANK, ANY_TAG, Context, Error, Respawn, Result, Team};

const TASKS: u64 = 100;
const NUMBERS_PER_TASK: u64 = 1000;
const PRIMES_BELOW_100_000: u64 = 9592;
/// How long the farm waits for replacements, before it goes on without them.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

/// These ranks of the world are killed in their first task.
const CRASHING: [usize; 2] = [1, 3];

/// The tags.
const TASK: u64 = 0;
const GROW: u64 = 1;
const STOP: u64 = 2;

fn count_primes(task: u64) -> u64 {
    let is_prime = |&number: &u64| number > 1 && (2..=number.isqrt()).all(|factor| number % factor != 0);
    (task * NUMBERS_PER_TASK..(task + 1) * NUMBERS_PER_TASK).filter(is_prime).count() as u64
}

fn work(mut farm: Team, crashes: bool) -> Result<()> {
    let (mut task, mut done) = ([0], 0);
    loop {
        match farm.recv(&mut task, 0, ANY_TAG)?.tag {
            // SAFETY: it takes no pointers.
            TASK if crashes => _ = unsafe { libc::raise(libc::SIGKILL) },
            TASK => farm.send(&[count_primes(task[0])], 0, TASK).map(|()| done += 1)?,
            GROW => farm = farm.grow(None, 0, JOIN_TIMEOUT)?,
            _ => break,
        }
    }
    println!("worker {} has done {done} tasks", farm.rank());
    Ok(())
}

/// Sends to a worker. If that one is lost, the next receive from any rank says so.
fn tell(farm: &Team, worker: usize, tag: u64, task: u64) -> Result<()> {
    match farm.send(&[task], worker, tag) {
        Err(Error::PeerFailed { .. }) => Ok(()),
        outcome => outcome,
    }
}

/// Hands out tasks until all are done or a worker is lost, waits for the busy workers, and returns their sum.
fn hand_out(farm: &Team, tasks: &mut Vec<u64>) -> Result<u64> {
    let (mut idle, mut busy) = (Vec::from_iter(1..farm.size()), BTreeMap::new());
    let (mut sum, mut is_complete) = (0, true);
    loop {
        while is_complete && let Some((&worker, &task)) = idle.last().zip(tasks.last()) {
            tell(farm, worker, TASK, task)?;
            busy.extend(idle.pop().zip(tasks.pop()));
        }
        if busy.is_empty() {
            return Ok(sum);
        }
        let mut primes = [0];
        match farm.recv(&mut primes, ANY_RANK, TASK) {
            Ok(status) => {
                sum += primes[0];
                busy.remove(&status.source);
                idle.push(status.source);
            }
            Err(Error::PeerFailed { rank, .. }) => {
                tasks.extend(busy.remove(&rank));
                is_complete = false;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Runs rank 0 as the manager, and the others as workers.
pub fn main() -> Result<()> {
    let respawn = Respawn::from_env().expect("start this with `allhands run --respawn`");
    let context = Context::from_env()?;
    if respawn.replaces.is_some() {
        return work(context.join(&respawn.address, &respawn.token)?, false);
    }
    let mut farm = context.world().farm()?;
    if farm.rank() > 0 {
        let crashes = CRASHING.contains(&farm.rank());
        return work(farm, crashes);
    }
    let listener = context.listen(&respawn.address, &respawn.token)?;
    let (mut tasks, mut primes) = (Vec::from_iter(0..TASKS), 0);
    while farm.size() > 1 {
        primes += hand_out(&farm, &mut tasks)?;
        let next = if tasks.is_empty() { STOP } else { GROW };
        (1..farm.size()).try_for_each(|worker| tell(&farm, worker, next, 0))?;
        if next == STOP {
            break;
        }
        let lost = farm.failed();
        farm = farm.grow(Some(&listener), lost.len(), JOIN_TIMEOUT)?;
        println!("lost the workers {lost:?}, and goes on with {}", farm.size() - 1);
    }
    assert_eq!(primes, PRIMES_BELOW_100_000);
    println!("found {primes} primes");
    Ok(())
}
