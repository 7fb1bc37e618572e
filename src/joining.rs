//! Teams of processes that were started apart: connections, and teams that grow.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use allhands_core as core;
use allhands_core::wait::block_on;

use crate::{Context, Result, Team};

/// A TCP port at which other contexts [connect](Context::connect) or [join](Context::join).
///
/// It has a thread that checks their tokens, so clients are served while the program is at other work. Threads may
/// share it, and it keeps its context alive. Dropping it closes it.
///
/// ```
/// use allhands::Context;
///
/// let create = || Context::builder().without_oob().devices("lo").build();
/// let (server, client) = (create()?, create()?);
/// let listener = server.listen("127.0.0.1:0", "a secret")?;
///
/// let pair = client.connect(&listener.address().to_string(), "a secret")?;
/// pair.send(b"hello", 0, 7)?;
/// drop(pair);
///
/// let pair = listener.accept()?;
/// assert_eq!(pair.recv_vec::<u8>(1, 7)?.0, b"hello");
/// assert!(pair.recv_vec::<u8>(1, 7).is_err());
/// assert_eq!(pair.failed(), [0; 0], "the client has left, and has not died");
/// # Ok::<(), allhands::Error>(())
/// ```
pub struct Listener(core::Listener);

impl Listener {
    /// Where it listens, with the port that was chosen.
    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }

    /// Waits for the next client, and returns the team of the two. This context is rank 0, and the client rank 1.
    ///
    /// The team is a [farm](Team::farm). Once either end has dropped it, closed or died, the other still receives
    /// all that was sent, and then gets [`PeerFailed`](crate::Error::PeerFailed).
    pub fn accept(&self) -> Result<Team> {
        block_on(self.accept_async())
    }

    /// As [`accept`](Self::accept), without blocking. Dropping the future loses no client.
    pub async fn accept_async(&self) -> Result<Team> {
        self.0.accept().await.map(Team::new)
    }

    /// Frees the port now. Pending and later accepts get [`Closed`](crate::Error::Closed), and accepted teams go on.
    pub fn close(&self) {
        self.0.close();
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address()).finish()
    }
}

/// Meeting processes that were started apart. Any context can, whether or not it belongs to a job.
impl Context {
    /// Listens at `host:port` for contexts that know the token. Port 0 means any that is free.
    ///
    /// The token is never sent. It may be empty only on loopback.
    pub fn listen(&self, address: &str, token: &str) -> Result<Listener> {
        self.inner.listen(address, token).map(Listener)
    }

    /// The team of the context that listens at `host:port`, which is rank 0, and this one. See [`Listener::accept`].
    ///
    /// It does not wait for the accept. If nothing listens there it fails at once with
    /// [`Bootstrap`](crate::Error::Bootstrap), and a wrong token gives [`Settings`](crate::Error::Settings).
    pub fn connect(&self, address: &str, token: &str) -> Result<Team> {
        block_on(self.connect_async(address, token))
    }

    /// As [`connect`](Self::connect), without blocking.
    pub async fn connect_async(&self, address: &str, token: &str) -> Result<Team> {
        self.inner.connect(address, token).await.map(Team::new)
    }

    /// Waits until a team [grows](Team::grow) with the listener at `host:port`, and returns the new team.
    ///
    /// It keeps trying for `ALLHANDS_BOOTSTRAP_TIMEOUT`, also while nothing listens there.
    pub fn join(&self, address: &str, token: &str) -> Result<Team> {
        block_on(self.join_async(address, token))
    }

    /// As [`join`](Self::join), without blocking.
    pub async fn join_async(&self, address: &str, token: &str) -> Result<Team> {
        self.inner.join(address, token).await.map(Team::new)
    }
}

/// Ranks that come and go.
impl Team {
    /// The team of the surviving ranks, in their order, followed by newcomers that have called [`Context::join`].
    ///
    /// It is a collective that works on a revoked team, like [`shrink`](Self::shrink). All members and newcomers get
    /// the same team, whoever dies meanwhile. Usually one rank passes a listener: it waits up to `timeout` for
    /// `count` newcomers, and admits those that have come by then. All ranks pass the same `timeout`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use allhands::{Context, Sum};
    ///
    /// let create = || Context::builder().without_oob().devices("lo").build();
    /// let (first, second) = (create()?, create()?);
    /// let listener = first.listen("127.0.0.1:0", "a secret")?;
    /// let address = listener.address().to_string();
    /// let newcomer = std::thread::spawn(move || second.join(&address, "a secret")?.barrier());
    ///
    /// let team = first.world().grow(Some(&listener), 1, Duration::from_secs(60))?;
    /// assert_eq!((team.rank(), team.size()), (0, 2));
    /// team.barrier()?;
    /// # newcomer.join().unwrap()?;
    /// # Ok::<(), allhands::Error>(())
    /// ```
    pub fn grow(&self, listener: Option<&Listener>, count: usize, timeout: Duration) -> Result<Team> {
        block_on(self.grow_async(listener, count, timeout))
    }

    /// As [`grow`](Self::grow), without blocking. It starts at the call, and advances only while it is polled.
    pub fn grow_async<'a>(
        &'a self,
        listener: Option<&'a Listener>,
        count: usize,
        timeout: Duration,
    ) -> impl Future<Output = Result<Team>> + Send + 'a {
        let team = self.inner.grow(listener.map(|it| &it.0), count, timeout);
        async { team.await.map(Self::new) }
    }

    /// A team of the same ranks, on which the loss of a rank fails only the operations that need it.
    ///
    /// What that rank had sent can still be received. Collectives need all ranks, so they fail until the team is
    /// shrunk. A receive from any rank that finds no message fails once for each rank that has
    /// [failed](Self::failed), and names it. Teams that are made from a farm are farms.
    ///
    /// ```
    /// # allhands::threads(3, |world| {
    /// let farm = world.farm()?;
    /// match farm.rank() {
    ///     0 => {
    ///         assert!(farm.recv_vec::<i32>(2, 0).is_err());
    ///         farm.send(&[7], 1, 0)?;
    ///     }
    ///     1 => assert_eq!(farm.recv_vec::<i32>(0, 0)?.0, [7]),
    ///     _ => drop(farm),
    /// }
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn farm(&self) -> Result<Team> {
        self.inner.farm().map(Self::new)
    }

    /// The ranks that this one knows to have died, been cut off or panicked, in order. It does not wait.
    ///
    /// A rank that has closed its context or dropped the team has not failed, unless it is on another host and has
    /// ended before the two ever talked.
    pub fn failed(&self) -> Vec<usize> {
        self.inner.failed()
    }
}
