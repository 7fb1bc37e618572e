//! Teams: running operations, and deriving further teams.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use allhands_core as core;
use allhands_core::wait::block_on;

use crate::{Algorithm, Context, Failed, Operation, Persistent, Request, Result, Scope, Transport};

/// An ordered set of ranks that run collectives together. It keeps its context alive.
///
/// **Collectives match by the order in which they start**, so all ranks must start the same ones in the same
/// order. They may then end, and be waited for, in any order. Different teams are independent of each other.
///
/// Clones are the same team, with one order. Threads that run collectives at the same time need a team each,
/// which [`duplicate`](Self::duplicate) provides.
#[derive(Clone)]
pub struct Team {
    pub(crate) inner: Arc<core::Team>,
}

/// Ranks.
impl Team {
    pub(crate) fn new(inner: core::Team) -> Self {
        Self { inner: Arc::new(inner) }
    }

    /// This rank, counted from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.inner.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.inner.size()
    }

    /// A member's rank in the context's world, or `None` if there is no such member or it is not in that world.
    pub fn world_rank(&self, rank: usize) -> Option<usize> {
        self.inner.context_rank(rank)
    }

    /// The context.
    pub fn context(&self) -> Context {
        Context { inner: self.inner.context().clone() }
    }
}

/// The four ways to run an operation.
impl Team {
    /// Runs an operation to its end. To keep a buffer if it fails, lend it.
    ///
    /// ```
    /// use allhands::{Max, Scan};
    ///
    /// # allhands::threads(3, |world| {
    /// let mut highest = [[5, 9, 7][world.rank()]];
    /// world.run(Scan::new(&mut highest, Max))?;
    /// assert_eq!(highest, [[5, 9, 9][world.rank()]]);
    /// # Ok(()) }).unwrap();
    /// ```
    #[inline]
    pub fn run<O: Operation>(&self, mut operation: O) -> Result<O::Output> {
        let report = operation.run(self)?;
        Ok(operation.into_output(report))
    }

    /// Lets `body` start operations on borrowed buffers, and returns when they have all ended.
    ///
    /// The error is that of `body`, or else that of an operation that was not waited for. If `body` panics, the
    /// team is revoked first, so that the scope does not wait for other ranks.
    ///
    /// If `body` returns an error, its receives are withdrawn. Other operations get half a second to end, after
    /// which the team is revoked with that error as the reason.
    ///
    /// ```
    /// use allhands::{Allreduce, Sum};
    ///
    /// # allhands::threads(2, |world| {
    /// let mut layers = vec![vec![0; 1000]; 4];
    /// world.scope(|s| {
    ///     for layer in &mut layers {
    ///         layer.fill(1); // while the layers before it are reduced
    ///         s.start(Allreduce::new(layer, Sum))?;
    ///     }
    ///     Ok(())
    /// })?;
    /// assert_eq!(layers[3][0], world.size());
    /// # Ok(()) }).unwrap();
    /// ```
    ///
    /// A buffer must outlive the scope, whatever becomes of its request:
    ///
    /// ```compile_fail,E0597
    /// # let world = allhands::Context::from_env().unwrap().world();
    /// world.scope(|s| {
    ///     let mut buffer = vec![0u8; 8];
    ///     std::mem::forget(s.start(allhands::Bcast::new(&mut buffer, 0))?);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// Until the scope ends, only the request can give it back:
    ///
    /// ```compile_fail,E0499
    /// # let world = allhands::Context::from_env().unwrap().world();
    /// let mut buffer = vec![0u8; 8];
    /// world.scope(|s| {
    ///     drop(s.start(allhands::Bcast::new(&mut buffer, 0))?);
    ///     buffer.clear();
    ///     Ok(())
    /// });
    /// ```
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        Scope::run(self, body)
    }

    /// As [`scope`](Self::scope), for a body that returns the program's own error. If that error has to revoke the
    /// team, its text is the reason that the other ranks get.
    ///
    /// ```
    /// use allhands::{Allreduce, Sum};
    ///
    /// fn step(world: &allhands::Team, loss: &mut f64, next: &str) -> Result<u32, Box<dyn std::error::Error>> {
    ///     world.try_scope(|s| {
    ///         s.start(Allreduce::new(loss, Sum))?;
    ///         Ok(next.parse()?)
    ///     })
    /// }
    /// # assert_eq!(step(&allhands::Context::from_env().unwrap().world(), &mut 1.0, "7").unwrap(), 7);
    /// ```
    pub fn try_scope<'env, T, E: From<crate::Error> + std::fmt::Display>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        Scope::run(self, body)
    }

    /// Starts an operation that owns its buffers. It advances from now on, whether or not it is polled.
    ///
    /// ```
    /// use allhands::{Allreduce, Sum, Team};
    ///
    /// async fn total(world: &Team, values: Vec<f64>) -> allhands::Result<Vec<f64>> {
    ///     Ok(world.start(Allreduce::new(values, Sum))?.await?)
    /// }
    /// # let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    /// # assert_eq!(runtime.block_on(total(&allhands::Context::from_env()?.world(), vec![1.5]))?, [1.5]);
    /// # Ok::<(), allhands::Error>(())
    /// ```
    ///
    /// What is borrowed, by a buffer or by a closure, needs a [`scope`](Self::scope):
    ///
    /// ```compile_fail,E0597
    /// # let world = allhands::Context::from_env().unwrap().world();
    /// let mut buffer = vec![0u8; 8];
    /// std::mem::forget(world.start(allhands::Bcast::new(&mut buffer, 0)));
    /// ```
    ///
    /// ```compile_fail,E0373
    /// # use allhands::{Allreduce, Custom};
    /// # let world = allhands::Context::from_env().unwrap().world();
    /// let modulus = 7;
    /// world.start(Allreduce::new(vec![1], Custom::commutative(|a: u32, b| (a + b) % modulus)));
    /// ```
    #[inline]
    pub fn start<O: Operation + Send + 'static>(
        &self,
        operation: O,
    ) -> Result<Request<O>, Failed<O::Buffers>> {
        Request::start(operation, self)
    }

    /// Checks and plans an operation that will run many times. This involves no other rank.
    pub fn prepare<O: Operation + Send + 'static>(
        &self,
        operation: O,
    ) -> Result<Persistent<O>, Failed<O::Buffers>> {
        Persistent::new(operation, self)
    }
}

/// Further teams. Each begins with this one's tuning and timeout, and fails or is dropped by itself.
impl Team {
    /// The team of the ranks that give this colour, ordered by key and then by rank. It is a collective.
    ///
    /// ```
    /// # allhands::threads(4, |world| {
    /// let row = world.split(world.rank() / 2, world.rank())?;
    /// assert_eq!((row.rank(), row.size()), (world.rank() % 2, 2));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn split(&self, colour: usize, key: usize) -> Result<Team> {
        block_on(self.split_async(colour, key))
    }

    /// As [`split`](Self::split), without blocking. Like any collective, it starts at the call.
    pub fn split_async(&self, colour: usize, key: usize) -> impl Future<Output = Result<Team>> + Send {
        // Keys are signed below, so shift them in a way that keeps their order.
        let split = self.inner.split(Some(colour as u64), i64::MIN.wrapping_add_unsigned(key as u64));
        async { Ok(Self::new(split.await?.expect("a rank with a colour gets a team"))) }
    }

    /// The team of these ranks, in this order. Only they call it, and it sends nothing.
    ///
    /// Each member's first call with a list gives the same team, and so does each one's second, and so on. The
    /// methods below match in the same way.
    pub fn subset(&self, ranks: &[usize]) -> Result<Team> {
        self.inner.subset(ranks, 0).map(Self::new)
    }

    /// The team of the ranks that share memory with this one: those of its host.
    pub fn local(&self) -> Result<Team> {
        self.inner.local().map(Self::new)
    }

    /// A team of the same ranks, with an order of calls of its own.
    pub fn duplicate(&self) -> Result<Team> {
        self.tuned("")
    }

    /// A team of the same ranks, whose algorithms follow these rules first. All ranks give the same rules.
    ///
    /// ```
    /// # allhands::threads(2, |world| {
    /// let team = world.tuned("allreduce:0-4k:@flat_sra")?;
    /// team.allreduce(&mut [1.0; 8], allhands::Sum)?;
    /// assert_eq!(team.last_algorithm().unwrap().name(), "flat_sra");
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn tuned(&self, rules: &str) -> Result<Team> {
        self.inner.tuned(rules, None).map(Self::new)
    }

    /// A team of the same ranks, whose reductions combine values in an order that depends only on its size.
    ///
    /// So an element gets the same bits whatever the vector's length, the transport, and the ranks' placement.
    /// A tuning rule that forces another order makes the call [`Unsupported`](crate::Error::Unsupported).
    pub fn reproducible(&self) -> Result<Team> {
        self.inner.tuned("", Some(true)).map(Self::new)
    }
}

/// Timeouts, revocation and inspection.
impl Team {
    /// Fails each later operation of this rank on this team that takes longer than `timeout`.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.inner.set_timeout(timeout);
    }

    /// Fails the team's running and later operations on all ranks, with an error that quotes `reason`.
    ///
    /// Any one rank may call it, from any thread.
    pub fn revoke(&self, reason: &str) {
        self.inner.revoke(reason);
    }

    /// The algorithm of the latest collective that this rank started on the team, unless that was refused.
    pub fn last_algorithm(&self) -> Option<Algorithm> {
        self.inner.latest_algorithm().map(Algorithm)
    }

    /// How data reaches a member.
    pub fn transport(&self, rank: usize) -> Result<Transport> {
        self.inner.path(rank).map(Transport::of)
    }

    /// Whether a member on another host reads this rank's large messages straight from their buffers, by RDMA. That is
    /// known once this rank has sent it anything.
    pub fn uses_zero_copy(&self, rank: usize) -> Result<bool> {
        Ok(matches!(self.inner.path(rank)?, allhands_core::Path::Ucp { zero_copy: true, .. }))
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
