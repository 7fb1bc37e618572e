//! Listening for contexts that were started apart.
//!
//! The listener's thread checks tokens, and makes each connection's team before anybody accepts it:
//!
//! ```text
//! client:   Connect, its address                              an empty message
//! listener:                        the team's id, its address
//! ```
//!
//! Each end adds a route to the other before it sends its next message, so nobody accepts a team until both have
//! one. A newcomer sends `Join` and its address, and waits in the queue until a team grows.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, Waker};

use allhands_oob::listener::{self, Clients, Connection, Server};
use parking_lot::Mutex;
use slab::Slab;

use super::Context;
use super::address::ContextAddress;
use crate::digest::digest_words;
use crate::foreign::contain;
use crate::log::Level;
use crate::runtime::{os, wait};
use crate::{Error, Map, Result, Team};

/// The most connections that wait to be accepted, and the most newcomers that wait to be admitted.
const BACKLOG: usize = 1024;

/// The first byte of a client's first message.
pub(super) const CONNECT: u8 = 0;
pub(super) const JOIN: u8 = 1;

/// A TCP port at which other contexts connect or join. It keeps its context alive.
pub struct Listener {
    queue: Arc<Queue>,
    address: SocketAddr,
    context: Context,
}

/// A context that has asked to join a team.
pub(super) struct Newcomer {
    pub address: Vec<u8>,
    pub connection: Connection,
}

/// What the listener's thread passes to the application's.
#[derive(Default)]
pub(super) struct Queue(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    /// Until the listener is closed.
    server: Option<Server>,
    teams: VecDeque<Team>,
    newcomers: VecDeque<Newcomer>,
    /// An entry for each pending accept.
    wakers: Slab<Option<Waker>>,
}

impl Queue {
    pub fn close(&self) {
        // The listener's thread takes the lock, so the lock is released before that thread is joined.
        let server = self.0.lock().server.take();
        drop(server);
        self.update(|waiting| (std::mem::take(&mut waiting.teams), std::mem::take(&mut waiting.newcomers)));
    }

    /// Changes the queue, and wakes all pending accepts, since any one of them may be dropped before it looks.
    fn update<T>(&self, change: impl FnOnce(&mut Waiting) -> T) -> T {
        let mut waiting = self.0.lock();
        let outcome = change(&mut waiting);
        let wakers: Vec<Waker> = waiting.wakers.iter_mut().filter_map(|(_, waker)| waker.take()).collect();
        drop(waiting);
        wakers.into_iter().for_each(|waker| _ = contain(|| waker.wake()));
        outcome
    }
}

impl Waiting {
    /// A newcomer says nothing more until it is admitted, so anything else means that it has gone.
    fn forget_lost_newcomers(&mut self) {
        self.newcomers.retain_mut(|it| matches!(it.connection.poll(), Ok(None)));
    }
}

impl Context {
    /// Listens at `host:port` for contexts that know the token.
    pub fn listen(&self, address: &str, token: &str) -> Result<Listener> {
        let subject = format!("listening at {address:?}");
        let queue = Arc::<Queue>::default();
        let admission = Admission {
            context: self.clone(),
            address: self.full_address(&subject)?,
            queue: Arc::clone(&queue),
            unconfirmed: Map::default(),
            turned_away: 0,
        };
        let (server, address) = os::without_signals(|| listener::listen(address, token, admission))
            .map_err(|cause| socket_error(&subject, &cause))?;
        queue.0.lock().server = Some(server);
        let listeners = &mut self.0.strangers.lock().listeners;
        listeners.retain(|known| known.strong_count() > 0);
        listeners.push(Arc::downgrade(&queue));
        Ok(Listener { queue, address, context: self.clone() })
    }
}

/// The error that `subject` ends with, if its socket has failed.
pub(super) fn socket_error(subject: &str, cause: &std::io::Error) -> Error {
    let message = format!("{subject} failed: {cause}");
    match cause.kind() {
        std::io::ErrorKind::InvalidInput => Error::invalid(message),
        _ => Error::bootstrap(message),
    }
}

impl Listener {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The team of this context and the next one that connects. Dropping the future loses no client.
    pub async fn accept(&self) -> Result<Team> {
        struct Registration<'a>(&'a Queue, usize);
        impl Drop for Registration<'_> {
            fn drop(&mut self) {
                let _waker = self.0.0.lock().wakers.remove(self.1);
            }
        }

        self.context.shared().enter()?;
        let registration = Registration(&self.queue, self.queue.0.lock().wakers.insert(None));
        poll_fn(|task| {
            let mut waker = (!wait::is_polling()).then(|| task.waker().clone());
            let mut waiting = self.queue.0.lock();
            if waiting.server.is_none() {
                let text =
                    format!("accept failed: the listener at {} or its context is closed", self.address);
                return Poll::Ready(Err(Error::closed(text)));
            }
            std::mem::swap(&mut waiting.wakers[registration.1], &mut waker);
            waiting.teams.pop_front().map_or(Poll::Pending, |team| Poll::Ready(Ok(team)))
        })
        .await
    }

    /// Frees the port. Pending and later accepts fail, and clients that were not accepted see their team dropped.
    pub fn close(&self) {
        if !self.context.shared().is_inherited() {
            self.queue.close();
        }
    }

    /// The newcomers that have waited longest, once `count` are waiting or it is `too_late` for more.
    pub(super) fn take_newcomers(&self, count: usize, too_late: bool) -> Option<Vec<Newcomer>> {
        let mut waiting = self.queue.0.lock();
        let is_last_look = too_late || waiting.server.is_none();
        if is_last_look || waiting.newcomers.len() >= count {
            waiting.forget_lost_newcomers();
        }
        let taken = waiting.newcomers.len().min(count);
        (is_last_look || taken == count).then(|| waiting.newcomers.drain(..taken).collect())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.close();
    }
}

/// The state of the listener's thread.
struct Admission {
    context: Context,
    address: Arc<[u8]>,
    queue: Arc<Queue>,
    /// The teams of the clients that have yet to say that they have made theirs.
    unconfirmed: Map<u64, Team>,
    turned_away: u64,
}

impl Admission {
    fn make_team(&self, client: &[u8]) -> Result<Team> {
        check_backlog(self.queue.0.lock().teams.len() + self.unconfirmed.len())?;
        let (own, _) = ContextAddress::read(&self.address, 0, &self.context.0.settings.values)?;
        // Consecutive ids take little memory to remember once their teams are dropped.
        let recipe = digest_words("connection", [own.id]);
        let id = recipe.wrapping_add(self.context.world().count_child(recipe)?);
        self.context.connection(id, [&self.address, client])
    }

    fn check_newcomer(&self, address: &[u8]) -> Result<()> {
        ContextAddress::read(address, 1, &self.context.0.settings.values)?;
        let mut waiting = self.queue.0.lock();
        if waiting.newcomers.len() == BACKLOG {
            waiting.forget_lost_newcomers();
        }
        check_backlog(waiting.newcomers.len())
    }
}

fn check_backlog(waiting: usize) -> Result<()> {
    if waiting >= BACKLOG {
        return Err(Error::bootstrap(format!("{BACKLOG} others wait there already; try again later")));
    }
    Ok(())
}

impl Clients for Admission {
    fn request(&mut self, client: u64, data: Vec<u8>, mut connection: Connection) -> Option<Connection> {
        let error = match (self.unconfirmed.remove(&client), data.split_first()) {
            (Some(team), _) => {
                // This ends the client's wait, and goes on by itself.
                drop(team.exchange(0u8, Some(self.context.settings().bootstrap_timeout())));
                self.context.shared().hand_over();
                self.queue.update(|waiting| waiting.teams.push_back(team));
                return None;
            }
            (None, Some((&CONNECT, address))) => match self.make_team(address) {
                Ok(team) => {
                    connection.send([&team.id.to_le_bytes()[..], &self.address].concat());
                    self.unconfirmed.insert(client, team);
                    return Some(connection);
                }
                Err(error) => error,
            },
            (None, Some((&JOIN, address))) => match self.check_newcomer(address) {
                Ok(()) => {
                    self.queue.0.lock().newcomers.push_back(Newcomer { address: address.into(), connection });
                    return None;
                }
                Err(error) => error,
            },
            (None, _) => {
                Error::invalid("the request is unknown; run the same version of allhands everywhere")
            }
        };
        connection.refuse(&error.to_string());
        None
    }

    fn left(&mut self, client: u64) {
        self.unconfirmed.remove(&client);
    }

    fn turned_away(&mut self, from: SocketAddr, cause: &str) {
        self.turned_away += 1;
        // A flood of strangers must not flood the log.
        if self.turned_away.is_power_of_two() && self.context.settings().log() >= Level::Warn {
            os::warn_from_thread(format!(
                "a listener has turned away {from}, because {cause} ({} so far)",
                self.turned_away
            ));
        }
    }
}
