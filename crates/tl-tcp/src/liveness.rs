//! Tells a slow peer from a host that is cut off, and that from a process that has ended.
//!
//! The kernel's keepalive watches an idle connection. It pauses while sent data is unacknowledged, and
//! `TCP_USER_TIMEOUT` cannot fill that gap, since it also ends a connection whose reader is merely stopped. But this
//! end always reads, so the peer's own send queue empties, and its kernel sends keepalive probes whatever its process
//! does. A connection with unacknowledged data is therefore lost once no segment at all has come for the timeout.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use allhands_transport::PeerState;
use rustix::io::{Errno, Result};
use rustix::net::sockopt;

use crate::socket::Socket;

/// How long a peer's host gets to refuse a connection. A process that is killed closes its sockets one by one.
const PROBE_FOR: Duration = Duration::from_millis(900);

/// Has the kernel end an idle connection after `own` seconds without an answer. Probes are frequent enough for a
/// peer that waits only `shortest` seconds.
pub(crate) fn keep_alive(socket: &Socket, own: u32, shortest: u32) -> Result<()> {
    const MOST_PROBES: u32 = 127;
    let seconds = |count: u32| Duration::from_secs(count.into());
    let idle = (shortest / 3).max(1);
    let interval = (own / 30).clamp(1, idle).max(own.div_ceil(MOST_PROBES));
    sockopt::set_tcp_keepidle(socket, seconds(idle))?;
    sockopt::set_tcp_keepintvl(socket, seconds(interval))?;
    sockopt::set_tcp_keepcnt(socket, (own - idle).div_ceil(interval))?;
    sockopt::set_socket_keepalive(socket, true)
}

/// Watches a connection that has unacknowledged data.
#[derive(Default)]
pub(crate) struct Silence {
    /// The count of segments at the last check, and since when it has not changed.
    last: Option<(u32, Duration)>,
}

pub(crate) enum Verdict {
    /// All data is acknowledged, so the kernel's keepalive watches the connection again.
    Acknowledged,
    Waiting,
    Lost,
}

impl Silence {
    /// `now` is the time for which this process has run, plus at least `timeout`.
    pub fn check(&mut self, socket: &Socket, now: Duration, timeout: Duration) -> Verdict {
        let info = socket.info();
        if !info.has_unacknowledged {
            return Verdict::Acknowledged;
        }
        let since = match self.last {
            // Keepalive probes may have gone unanswered already, so the silence counts from the last segment. But what
            // was just sent gets at least a second.
            None => now - Duration::from_millis(info.quiet.into()).min(timeout - Duration::from_secs(1)),
            Some((segments, since)) if segments == info.segments && segments != 0 => since,
            Some(_) => now,
        };
        self.last = Some((info.segments, since));
        if now - since >= timeout { Verdict::Lost } else { Verdict::Waiting }
    }
}

/// Finds out whether a peer that has failed is dead or only unreachable, by connecting to a port on which it listened.
///
/// How its connection ended does not tell: a killed peer may show as a time-out, and a living one that gave up on us
/// during a partition as a reset. But its host refuses connections to that port only once its transport is gone.
pub struct LivenessProbe(Probe);

enum Probe {
    Running { address: SocketAddr, socket: Option<Socket>, since: Option<Instant> },
    Done(PeerState),
}

impl LivenessProbe {
    /// A probe of this listen address. It connects at the first [`advance`](Self::advance).
    pub fn start(address: SocketAddr) -> Self {
        Self(Probe::Running { address, socket: None, since: None })
    }

    /// A probe whose result is known already.
    pub fn done(state: PeerState) -> Self {
        Self(Probe::Done(state))
    }

    /// [`PeerState::Up`] until there is a result, which takes less than a second and then never changes.
    pub fn advance(&mut self) -> PeerState {
        let (address, socket, since) = match &mut self.0 {
            Probe::Running { address, socket, since } => {
                (*address, socket, since.get_or_insert_with(Instant::now))
            }
            Probe::Done(state) => return *state,
        };
        let attempt = socket.take().map_or_else(|| Socket::dial(address), Ok);
        let state = match attempt.and_then(|attempt| socket.insert(attempt).send(&[])) {
            Err(Errno::CONNREFUSED) => PeerState::Dead,
            _ if since.elapsed() > PROBE_FOR => PeerState::Unreachable,
            outcome => {
                socket.take_if(|_| outcome != Err(Errno::AGAIN));
                return PeerState::Up;
            }
        };
        *self = Self::done(state);
        state
    }
}
