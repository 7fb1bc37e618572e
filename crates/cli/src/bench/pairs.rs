//! `allhands bench tag|am|put|get|atomic`: latency, bandwidth and message rate between two ranks.
//!
//! The loops are those of `ucx_perftest`. The latency of a message or a put is half of a round trip, and that of
//! a get or an atomic is one whole operation. Rates are of a stream from rank 0 to rank 1, with its completion.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use allhands::{Atomic, LogicalAnd, Result, Team, Transport, Update, wait_all};

use super::Args;
use super::collective::Sweep;
use super::device::Residence;
use super::memory::{self, zeroed};
use super::report::{Report, Row};
use crate::{Fallible, show};

/// How many atomics are under way at once, where they travel as messages.
const ATOMICS_AT_ONCE: usize = 32;

const PAGE: usize = 4096;

/// What can be measured.
pub const TESTS: [&str; 5] = ["tag", "am", "put", "get", "atomic"];

/// The mean of some rounds.
struct Mean {
    seconds: f64,
    rounds: usize,
}

impl Mean {
    /// The mean of each of a round's equal parts.
    fn split(self, parts: usize) -> Self {
        Self { seconds: self.seconds / parts as f64, ..self }
    }
}

/// The latency, the time for each message of a stream, and whether the data is right.
type Timing = (Mean, Mean, bool);

struct Pair<'a> {
    team: &'a Team,
    other: usize,
    /// Whether this is rank 0, which starts each exchange.
    is_initiator: bool,
    /// Whether windows are reached by loads and stores.
    shares_memory: bool,
    time: Duration,
}

/// Checks the arguments, before any rank is started.
pub fn sweep<'a>(test: &'static str, args: &'a Args) -> Fallible<Sweep<'a>> {
    if args.in_place || args.shared || args.memory != Residence::Host || !args.algorithm.is_empty() {
        return Err(format!(
            "--memory, --in-place, --shared and --algorithm are for collectives, not for {test}"
        )
        .into());
    }
    let sizes = if test == "atomic" { vec![4, 8] } else { args.sizes(1)? };
    Ok(Box::new(move |world| {
        if world.size() != 2 {
            return Err(format!("{test} is measured between 2 ranks, not {}; pass -n 2", world.size()).into());
        }
        // The data and its copy, and besides them a window or a message that waits for its handler.
        memory::check_fits(world, sizes[sizes.len() - 1], if test == "tag" { 2 } else { 3 })?;
        let (is_initiator, other) = (world.rank() == 0, 1 - world.rank());
        let shares_memory = matches!(world.transport(other)?, Transport::SharedMemory { .. });
        let pair = Pair { team: world, other, is_initiator, shares_memory, time: args.time };
        let rows = sizes.into_iter().map(|bytes| pair.measure(test, bytes)).collect::<Fallible<_>>()?;
        Ok(Report {
            subject: test,
            ranks: 2,
            datatype: None,
            in_place: false,
            transports: show::transports(world)?,
            method: match test {
                "get" | "atomic" => "Latency is the mean of whole operations. Rates are of a stream of them.",
                _ => "Latency is half of the mean round trip. Rates are of a stream in one direction.",
            },
            rows,
        })
    }))
}

fn pattern(bytes: usize) -> Fallible<Vec<u8>> {
    let mut data = zeroed(bytes)?;
    data.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8 + 1);
    Ok(data)
}

/// Makes `storage` hold `bytes` zeros from a page boundary on, as `ucx_perftest` has its buffers.
fn aligned(storage: &mut Vec<u8>, bytes: usize) -> Fallible<&mut [u8]> {
    *storage = zeroed(bytes + PAGE)?;
    let start = storage.as_ptr().align_offset(PAGE);
    Ok(&mut storage[start..][..bytes])
}

impl Pair<'_> {
    fn measure(&self, test: &str, bytes: usize) -> Fallible<Row> {
        let (latency, gap, right) = match test {
            "tag" => self.tag(bytes),
            "am" => self.active(bytes),
            "put" => self.put(bytes.max(1)),
            "get" => self.get(bytes),
            _ if bytes == 4 => self.atomic::<u32>(),
            _ => self.atomic::<u64>(),
        }?;
        if !self.team.allreduce_one(right, LogicalAnd)? {
            return Err(format!("{test} of {} gave a wrong result", show::bytes(bytes)).into());
        }
        Ok(Row {
            bytes,
            variant: "default".into(),
            latency_us: latency.seconds * 1e6,
            bandwidth_gb_s: bytes as f64 / gap.seconds / 1e9,
            bus_bandwidth_gb_s: None,
            messages_per_second: Some(gap.seconds.recip()),
            algorithm: String::new(),
            samples: latency.rounds,
        })
    }

    /// Runs ever longer batches, until one takes long enough on rank 0.
    fn time(&self, mut batch: impl FnMut(usize) -> Result<()>) -> Result<Mean> {
        let mut rounds = 2;
        loop {
            self.team.barrier()?;
            let start = Instant::now();
            batch(rounds)?;
            let seconds = self.team.bcast_one(start.elapsed().as_secs_f64(), 0)?;
            let share = seconds / self.time.as_secs_f64().max(1e-9);
            // The first batch also pays for connecting and for fresh pages.
            if rounds > 2 && share >= 0.5 {
                return Ok(Mean { seconds, rounds }.split(rounds));
            }
            rounds = (rounds as f64 * share.recip().clamp(1.5, 20.0)) as usize;
        }
    }

    /// Times a ping-pong, and returns half of a round trip.
    fn ping_pong<S>(
        &self,
        state: &mut S,
        send: impl Fn(&mut S) -> Result<()>,
        receive: impl Fn(&mut S) -> Result<()>,
    ) -> Result<Mean> {
        let round = |state: &mut S| match self.is_initiator {
            true => send(state).and_then(|()| receive(state)),
            false => receive(state).and_then(|()| send(state)),
        };
        Ok(self.time(|rounds| (0..rounds).try_for_each(|_| round(state)))?.split(2))
    }

    /// Times a stream of messages from rank 0 to rank 1, and returns the time for each.
    fn stream<S>(
        &self,
        state: &mut S,
        send: impl Fn(&mut S) -> Result<()>,
        receive: impl Fn(&mut S) -> Result<()>,
    ) -> Result<Mean> {
        self.time(|rounds| {
            (0..rounds).try_for_each(|_| if self.is_initiator { send(state) } else { receive(state) })?;
            self.team.barrier()
        })
    }

    /// Times what rank 0 does to the memory of rank 1, which meanwhile waits in the library.
    fn one_sided(&self, mut access: impl FnMut() -> Result<()>) -> Result<Mean> {
        self.time(|rounds| match self.is_initiator {
            true => (0..rounds).try_for_each(|_| access()).and_then(|()| self.team.flush_all()),
            false => Ok(()),
        })
    }

    fn tag(&self, bytes: usize) -> Fallible<Timing> {
        let (data, mut buffer) = (pattern(bytes)?, zeroed(bytes)?);
        let send = |_: &mut Vec<u8>| self.team.send(&data, self.other, 0);
        let receive = |buffer: &mut Vec<u8>| self.team.recv(buffer, self.other, 0).map(drop);
        let latency = self.ping_pong(&mut buffer, send, receive)?;
        let gap = self.stream(&mut buffer, send, receive)?;
        Ok((latency, gap, buffer == data))
    }

    fn active(&self, bytes: usize) -> Fallible<Timing> {
        let (data, handled) = (pattern(bytes)?, Arc::new(AtomicUsize::new(0)));
        let (expected, counter, mut count) = (pattern(bytes)?, Arc::clone(&handled), 0);
        let (result, results) = std::sync::mpsc::channel();
        let _handler = self.team.on_message(0, move |message| {
            if count == 0 {
                result.send(message.payload == expected).expect("the receiver outlives the handler");
            }
            count += 1;
            counter.store(count, Release);
        })?;
        let send = |_: &mut usize| self.team.send_active(&[], &data, self.other, 0);
        let receive = |due: &mut usize| {
            *due += 1;
            while handled.load(Acquire) < *due {
                self.team.progress()?;
            }
            Ok(())
        };
        let mut due = 0;
        let latency = self.ping_pong(&mut due, send, receive)?;
        let gap = self.stream(&mut due, send, receive)?;
        Ok((latency, gap, results.try_recv() == Ok(true)))
    }

    fn put(&self, bytes: usize) -> Fallible<Timing> {
        let window = self.team.window::<u8>(bytes)?;
        let (remote, last) = (window.at(self.other)?, bytes - 1);
        // The last byte counts the rounds, and tells the target that a put has come.
        let send = |(data, _): &mut (&mut [u8], u8)| {
            data[last] = data[last].wrapping_add(1);
            remote.put_implicit(0, data)
        };
        let receive = |(_, due): &mut (&mut [u8], u8)| {
            *due = due.wrapping_add(1);
            let mut seen = [0];
            for polls in 1u32.. {
                window.local().read(last, &mut seen)?;
                if seen == [*due] {
                    break;
                }
                if !self.shares_memory || polls.is_multiple_of(256) {
                    self.team.progress()?;
                }
            }
            Ok(())
        };
        let (mut storage, mut arrived) = (Vec::new(), zeroed(bytes)?);
        let latency = self.ping_pong(&mut (aligned(&mut storage, bytes)?, 0), send, receive)?;
        let data = aligned(&mut storage, bytes)?;
        data.copy_from_slice(&pattern(bytes)?);
        let gap = self.one_sided(|| remote.put_implicit(0, data))?;
        window.local().read(0, &mut arrived)?;
        Ok((latency, gap, self.is_initiator || arrived == data))
    }

    fn get(&self, bytes: usize) -> Fallible<Timing> {
        let (window, data, mut storage) = (self.team.window::<u8>(bytes)?, pattern(bytes)?, Vec::new());
        let buffer = aligned(&mut storage, bytes)?;
        if !self.is_initiator {
            window.local().write(0, &data)?;
        }
        let remote = window.at(self.other)?;
        let latency = self.one_sided(|| remote.get(0, buffer))?;
        let right = !self.is_initiator || buffer == data;
        let gap = self.one_sided(|| remote.get_implicit(0..bytes, window.local(), 0))?;
        window.local().read(0, buffer)?;
        Ok((latency, gap, right && buffer == data))
    }

    fn atomic<T: allhands::Word + From<u32> + Into<u64>>(&self) -> Fallible<Timing> {
        let window = self.team.window::<T>(1)?;
        let (remote, add, mut count) = (window.at(self.other)?, Update::Add(T::from(1)), 0u32);
        let latency = self.one_sided(|| {
            count = count.wrapping_add(1);
            remote.atomic(0, add).map(drop)
        })?;
        let right = remote.atomic(0, Update::Load)?.into() as u32 == count;
        if self.shares_memory {
            return Ok((latency, self.one_sided(|| remote.atomic(0, add).map(drop))?, right));
        }
        let prepare = |_| Ok(self.team.prepare(Atomic::new(add, remote, 0))?);
        let mut requests = (0..ATOMICS_AT_ONCE).map(prepare).collect::<Result<Vec<_>>>()?;
        let burst = self.one_sided(|| {
            requests.iter_mut().try_for_each(|request| request.start().map(drop))?;
            wait_all(&mut requests)
        })?;
        Ok((latency, burst.split(ATOMICS_AT_ONCE), right))
    }
}
