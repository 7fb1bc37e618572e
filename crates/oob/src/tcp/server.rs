//! The handle of a rendezvous server: it starts the server's thread, sends it commands, and stops it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, mem, process};

use rustix::event::{EventfdFlags, eventfd};

use super::listener::Clients;
use super::service::{Command, Service};
use super::sessions::Losses;
use super::token::Token;

/// A rendezvous server, running on its own thread until it is dropped.
pub struct Server {
    address: SocketAddr,
    token: Token,
    commands: mpsc::Sender<Command>,
    wakeup: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
    owner: u32,
}

/// What a rank needs to join a launcher's server.
#[derive(Clone)]
pub struct Contact {
    pub(crate) address: SocketAddr,
    pub(crate) token: Token,
}

impl Server {
    /// Serves on a free loopback port, with a fresh token.
    pub fn on_loopback() -> io::Result<Server> {
        Server::start(vec![TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?], Token::fresh()?, 0)
    }

    /// Serves on at least one listener. The first gives the server's address.
    pub(crate) fn start(listeners: Vec<TcpListener>, token: Token, job: u64) -> io::Result<Server> {
        Server::start_for(listeners, token, job, None)
    }

    /// The same. If there are `clients`, they get the messages in place of the sessions.
    pub(super) fn start_for(
        listeners: Vec<TcpListener>,
        token: Token,
        job: u64,
        clients: Option<Box<dyn Clients>>,
    ) -> io::Result<Server> {
        for listener in &listeners {
            listener.set_nonblocking(true)?;
            // All ranks may connect at once. The kernel lowers the backlog to its own limit.
            rustix::net::listen(listener, i32::MAX)?;
        }
        let address = listeners[0].local_addr()?;
        let wakeup = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (commands, receiver) = mpsc::channel();
        let service = Service::new(listeners, token.clone(), job, wakeup.clone(), clients);
        let thread =
            thread::Builder::new().name("allhands-oob".into()).spawn(move || service.run(&receiver))?;
        Ok(Server { address, token, commands, wakeup, thread: Some(thread), owner: process::id() })
    }

    /// Reports that a rank's process is gone, so that nobody waits for it to join. `how` completes the
    /// sentence "rank 3 ...".
    pub fn rank_ended(&self, rank: usize, how: &str) {
        self.command(Command::FailAll(format!("rank {rank} has left: it {how}")));
    }

    /// What the ranks have [reported](crate::Oob::report) about each other.
    pub fn losses(&self) -> Losses {
        let (reply, losses) = mpsc::channel();
        self.command(Command::GetLosses(reply));
        losses.recv().unwrap_or_default()
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// How ranks on this host reach it.
    pub fn contact(&self) -> Contact {
        Contact { address: self.address, token: self.token.clone() }
    }

    /// Sends a notice to the launchers of the other hosts. Dropping the server does not overtake it.
    pub(super) fn relay(&self, notice: Vec<u8>) {
        self.command(Command::Relay(notice));
    }

    fn command(&self, command: Command) {
        // Both fail only if the thread has ended or has a wake-up pending.
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&*self.wakeup, &1u64.to_ne_bytes());
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if process::id() != self.owner {
            // The thread does not exist in a forked child.
            return mem::forget(thread);
        }
        // The thread blocks only in `poll`, so the wait is short, and the port is free after it.
        self.command(Command::Stop);
        // A waker that a listener's thread calls may have owned the listener.
        thread.filter(|it| it.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}
