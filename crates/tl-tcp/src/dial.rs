//! When to try which of a peer's addresses, and when to give up. This module does no I/O.
//!
//! Addresses are tried in order, one more at each tick, and earlier attempts go on meanwhile. So the best address is
//! used if it works, and an unroutable one costs a tick.

use std::net::SocketAddr;
use std::time::Duration;

use allhands_transport::PeerState;

/// How long the other addresses get to answer once the best one has refused.
const AFTER_REFUSAL: Duration = Duration::from_millis(300);
const FIRST_RETRY: Duration = Duration::from_millis(10);

/// How an attempt ended.
pub(crate) enum Outcome {
    /// The peer does not listen at that address.
    Refused,
    /// It may work another time.
    Failed(String),
    /// The host answered at first, and then not for the whole timeout.
    TimedOut,
    /// No other attempt would do better.
    Fatal(String),
}

#[derive(Default)]
struct Attempts {
    is_running: bool,
    count: u32,
    not_before: Duration,
    refused_at: Option<Duration>,
    error: Option<String>,
}

pub(crate) struct Dial {
    /// One for each of the peer's addresses.
    attempts: Vec<Attempts>,
    /// For how long no address has answered. A peer whose kernel has accepted a connection is waited for.
    unanswered: Duration,
    fatal: Option<String>,
}

impl Dial {
    pub fn new(addresses: usize) -> Self {
        let attempts = (0..addresses).map(|_| Attempts::default()).collect();
        Self { attempts, unanswered: Duration::ZERO, fatal: None }
    }

    pub fn wait(&mut self, time: Duration) {
        self.unanswered += time;
    }

    /// The address to try now, if any.
    pub fn next(&mut self, now: Duration) -> Option<usize> {
        let is_due = |it: &Attempts| !it.is_running && it.refused_at.is_none() && it.not_before <= now;
        let due = self.attempts.iter_mut().enumerate().filter(|(_, it)| is_due(it));
        let (index, attempts) = due.min_by_key(|(_, it)| it.count)?;
        (attempts.is_running, attempts.count) = (true, attempts.count + 1);
        Some(index)
    }

    pub fn ended(&mut self, index: usize, outcome: Outcome, now: Duration, timeout: Duration) {
        let attempts = &mut self.attempts[index];
        (attempts.is_running, attempts.not_before) =
            (false, now + FIRST_RETRY * (1 << attempts.count.min(6)));
        match outcome {
            Outcome::Refused => attempts.refused_at = Some(self.unanswered),
            Outcome::Failed(cause) => attempts.error = Some(cause),
            Outcome::TimedOut => self.unanswered += timeout,
            Outcome::Fatal(cause) => self.fatal = Some(cause),
        }
    }

    /// The peer's state and the cause, if it is time to give up. Ask only while no attempt is connected.
    pub fn verdict(&mut self, addresses: &[SocketAddr], timeout: Duration) -> Option<(PeerState, String)> {
        if let Some(cause) = self.fatal.take() {
            return Some((PeerState::Unreachable, cause));
        }
        // A refusal at another address than the best may be that of another host.
        let all_refused = self.attempts.iter().all(|it| it.refused_at.is_some());
        if self.attempts[0].refused_at.is_some_and(|at| all_refused || self.unanswered >= at + AFTER_REFUSAL)
        {
            return Some((PeerState::Dead, format!("it no longer listens at {}", addresses[0])));
        }
        (self.unanswered >= timeout).then(|| {
            let describe = |(address, attempts): (&SocketAddr, &Attempts)| match attempts.refused_at {
                Some(_) => format!("{address}: refused"),
                None => format!("{address}: {}", attempts.error.as_deref().unwrap_or("no answer")),
            };
            let tried: Vec<_> = addresses.iter().zip(&self.attempts).map(describe).collect();
            let cause = format!(
                "no connection within {} s to {}. If its host is up, name a device that all hosts share in \
                 ALLHANDS_DEVICES or UCX_NET_DEVICES, or ports that the firewall admits in ALLHANDS_PORTS",
                timeout.as_secs(),
                tried.join("; ")
            );
            (PeerState::Unreachable, cause)
        })
    }
}
