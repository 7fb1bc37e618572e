//! Creating contexts.

use std::any::{Any, TypeId};
use std::path::Path;
use std::time::Duration;
use std::{fmt, panic, thread};

use allhands_core::wait::block_on;
use allhands_core::{self as core, Settings};
use allhands_frontend::errors::ranks_not_found;

use crate::{Context, Error, Oob, Rendezvous, Result, Team, Threads};

/// The settings of a new [`Context`], and how its ranks meet.
///
/// It starts from the `ALLHANDS_*` variables, and what is set here wins over them. A mistake in either is
/// reported when the context is built.
///
/// ```
/// use std::time::Duration;
///
/// let builder = allhands::Context::builder().timeout(Duration::from_secs(60)).set("WINDOW", "16 MiB");
/// let context = builder.build()?;
/// # Ok::<(), allhands::Error>(())
/// ```
#[must_use = "a builder does nothing until it is built"]
pub struct Builder {
    settings: Result<Settings>,
    bootstrap: Bootstrap,
}

enum Bootstrap {
    Launcher,
    /// With whether the channel is one of this library's, which a dropped context may use to close in the background.
    Channel(Box<dyn Oob>, bool),
    None,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self { settings: Settings::from_env(), bootstrap: Bootstrap::Launcher }
    }

    /// Meets the other ranks on this out-of-band channel, instead of finding them through a launcher.
    pub fn oob(self, channel: impl Oob) -> Self {
        let ours = [TypeId::of::<Rendezvous>(), TypeId::of::<Threads>()].contains(&channel.type_id());
        Self { bootstrap: Bootstrap::Channel(Box::new(channel), ours), ..self }
    }

    /// Meets nobody. Teams are then made [from addresses](Context::team_from_addresses), or
    /// [over their own channels](Context::team_from_oob).
    pub fn without_oob(self) -> Self {
        Self { bootstrap: Bootstrap::None, ..self }
    }

    /// Sets any setting, as its variable would. The name may be in either case, with or without `ALLHANDS_`.
    ///
    /// `allhands info` lists the settings.
    pub fn set(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.settings = self.settings.and_then(|mut all| all.set(name, &value.to_string()).map(|()| all));
        self
    }

    /// Loads a settings file or tuning table, in place of the one in `ALLHANDS_FILE`.
    ///
    /// The other variables win over it, and so does all that is set here, in any order.
    pub fn file(mut self, path: impl AsRef<Path>) -> Self {
        self.settings = self.settings.and_then(|mut all| all.load(path.as_ref()).map(|()| all));
        self
    }

    /// With its unit, since a bare 0 would switch a limit off.
    fn set_time(self, name: &str, time: Duration) -> Self {
        self.set(name, format_args!("{} s", time.as_secs_f64()))
    }

    /// Fails any operation that takes longer than this. By default, a slow rank is waited for.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set_time("TIMEOUT", timeout)
    }

    /// How long the ranks wait for each other to join.
    pub fn bootstrap_timeout(self, timeout: Duration) -> Self {
        self.set_time("BOOTSTRAP_TIMEOUT", timeout)
    }

    /// How long a host may be unreachable before its ranks count as failed.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        self.set_time("PEER_TIMEOUT", timeout)
    }

    /// Whether ranks of one host talk through shared memory, as they do by default.
    pub fn shared_memory(self, enabled: bool) -> Self {
        self.set("SHM", enabled)
    }

    /// The network devices to use, as in `UCX_NET_DEVICES`.
    pub fn devices(self, devices: &str) -> Self {
        self.set("DEVICES", devices)
    }

    /// Rules that choose algorithms on all teams, as in [`Team::tuned`].
    pub fn tune(self, rules: &str) -> Self {
        self.set("TUNE", rules)
    }

    /// Whether all teams are [reproducible](Team::reproducible).
    pub fn reproducible(self, enabled: bool) -> Self {
        self.set("REPRODUCIBLE", enabled)
    }

    /// Whether all ranks compare their calls before each collective, so that a mismatch fails it on all of them.
    pub fn check(self, enabled: bool) -> Self {
        self.set("CHECK", enabled)
    }

    /// Creates the context, together with the other ranks.
    pub fn build(self) -> Result<Context> {
        block_on(self.build_async())
    }

    /// As [`build`](Self::build), without blocking while the ranks meet.
    ///
    /// Under `mpirun`, a process's first context still blocks until rank 0 has published its address.
    pub async fn build_async(self) -> Result<Context> {
        let settings = self.settings?;
        let (channel, ours) = match self.bootstrap {
            Bootstrap::None => return core::Context::without_oob(settings).map(|inner| Context { inner }),
            Bootstrap::Channel(channel, ours) => (channel, ours),
            Bootstrap::Launcher => {
                (core::oob::from_env(settings.bootstrap_timeout()).map_err(ranks_not_found)?, true)
            }
        };
        let inner = core::Context::new(settings, channel).await?;
        if ours {
            inner.allow_background_close();
        }
        Ok(Context { inner })
    }

    /// As the function [`threads`], with these settings. The threads meet on a channel of their own.
    pub fn threads<T: Send>(self, ranks: usize, body: impl Fn(&Team) -> Result<T> + Sync) -> Result<Vec<T>> {
        let settings = &self.settings?;
        if ranks == 0 {
            return Err(Error::invalid("a job of 0 threads was asked for; it needs at least one"));
        }
        let rank = &|channel: Threads| {
            let bootstrap = Bootstrap::Channel(Box::new(channel), false);
            let context = Self { settings: Ok(settings.clone()), bootstrap }.build()?;
            let value = body(&context.world())?;
            context.close().map(|()| value)
        };
        let outcomes: Vec<Result<T>> = thread::scope(|scope| {
            let spawn = |channel: Threads| {
                let name = format!("rank {}", channel.rank());
                thread::Builder::new().name(name).spawn_scoped(scope, || rank(channel))
            };
            let threads: Vec<_> = Threads::group(ranks).into_iter().map(spawn).collect();
            let join = |thread: std::io::Result<thread::ScopedJoinHandle<'_, Result<T>>>| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
                Err(cause) => Err(Error::transport(format!(
                    "a rank's thread could not be started: {cause}. Use fewer, or raise the limit (ulimit -u)"
                ))),
            };
            threads.into_iter().map(join).collect()
        });
        let is_a_consequence =
            |error: &&Error| matches!(error, Error::PeerFailed { .. } | Error::Bootstrap { .. });
        match outcomes.iter().filter_map(|outcome| outcome.as_ref().err()).min_by_key(is_a_consequence) {
            Some(cause) => Err(cause.clone()),
            None => outcomes.into_iter().collect(),
        }
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

/// Runs `body` as a job whose ranks are threads of this process, and returns their values in rank order.
///
/// Each thread gets the world of its own context. If ranks fail, the error is that of one that did not just
/// lose a peer. A panic is passed on.
///
/// ```
/// let totals = allhands::threads(4, |world| {
///     let mut total = [world.rank()];
///     world.allreduce(&mut total, allhands::Sum)?;
///     Ok(total[0])
/// })?;
/// assert_eq!(totals, [6; 4]);
/// # Ok::<(), allhands::Error>(())
/// ```
pub fn threads<T: Send>(ranks: usize, body: impl Fn(&Team) -> Result<T> + Sync) -> Result<Vec<T>> {
    Builder::new().threads(ranks, body)
}
