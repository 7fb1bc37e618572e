//! An out-of-band channel that advances only when it is polled, as an MPI library's does.

use std::io;

use allhands::{Context, Oob, Threads};

use crate::common::{Job, Net, kibibytes};

const POLLS: usize = 512;

/// Each allgather takes at least [`POLLS`] polls, between which the caller must hardly ever sleep.
struct Slow {
    channel: Threads,
    polls: usize,
    sleeps_at_start: usize,
}

fn sleeps() -> usize {
    kibibytes("/proc/thread-self/status", "voluntary_ctxt_switches:")
}

impl Oob for Slow {
    fn rank(&self) -> usize {
        self.channel.rank()
    }

    fn size(&self) -> usize {
        self.channel.size()
    }

    fn start(&mut self, data: &[u8]) -> io::Result<()> {
        (self.polls, self.sleeps_at_start) = (0, sleeps());
        self.channel.start(data)
    }

    fn poll(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.polls += 1;
        if self.polls == POLLS {
            let slept = sleeps() - self.sleeps_at_start;
            assert!(slept < POLLS / 8, "the thread slept {slept} times in {POLLS} polls");
        }
        if self.polls < POLLS { Ok(None) } else { self.channel.poll() }
    }
}

#[test]
fn a_channel_that_needs_many_polls_gets_them_without_sleeps() {
    Job::new(1, Net::Shm).run_bare(|_| {
        let group =
            || Threads::group(2).into_iter().map(|channel| Slow { channel, polls: 0, sleeps_at_start: 0 });
        std::thread::scope(|threads| {
            for (for_context, mut for_team) in group().zip(group()) {
                threads.spawn(move || {
                    let context = Context::builder().oob(for_context).build().unwrap();
                    context.team_from_oob(&mut for_team).unwrap().barrier().unwrap();
                    assert!(for_team.polls >= POLLS);
                    context.close().unwrap();
                });
            }
        });
    });
}
