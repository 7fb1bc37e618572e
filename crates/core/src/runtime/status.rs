//! The socket at which a context answers `allhands status`, and the client's side of it.
//!
//! It is in the abstract namespace, so it needs no file and vanishes with its process. That namespace has no
//! permissions, so each end checks the other's user. The progress thread looks at it once in a tick. A client sends
//! nothing, and gets the job's ranks and then their answers as they come.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::lock::Shared;
use crate::digest::digest_words;
use crate::status::{Answer, Job};

/// Begins the names of the sockets. Its number changes with the format of what they send.
const PREFIX: &str = "allhands-status-1";
/// How many clients are served at once. Others wait for their turn.
const CLIENTS: usize = 8;

/// The status socket of a context on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StatusSocket {
    /// The context's process.
    pub pid: u32,
    /// A digest of the context's id, since all users can see the name.
    key: u64,
}

fn is_own_user(socket: impl AsFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

impl StatusSocket {
    /// The socket that a context of this id would have in this process.
    pub fn of(pid: u32, id: u64) -> Self {
        Self { pid, key: digest_words("status", [id]) }
    }

    fn name(self) -> String {
        format!("{PREFIX}/{}/{}/{:x}", geteuid().as_raw(), self.pid, self.key)
    }

    /// Those of this user in this network namespace, by process id.
    pub fn list() -> io::Result<Vec<Self>> {
        let (table, start) =
            (std::fs::read("/proc/net/unix")?, format!(" @{PREFIX}/{}/", geteuid().as_raw()));
        let parse = |line: &str| {
            let (pid, key) = line.split_once(&start)?.1.split_once('/')?;
            Some(Self { pid: pid.parse().ok()?, key: u64::from_str_radix(key, 16).ok()? })
        };
        let mut all: Vec<Self> = String::from_utf8_lossy(&table).lines().filter_map(parse).collect();
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    /// Has the context ask all ranks of its job. It waits until all have answered, or none has for `timeout`.
    ///
    /// # Errors
    /// `TimedOut` if the context itself does not answer. Any other means that it has ended, or is not this user's.
    pub fn ask(self, timeout: Duration) -> io::Result<Job> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // A blocking connect would wait for ever once a stopped process's backlog is full.
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.name().as_bytes())?)
            .map_err(|cause| if cause == Errno::AGAIN { Errno::TIMEDOUT } else { cause })?;
        if !is_own_user(&socket) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let (mut stream, mut bytes) = (UnixStream::from(socket), Vec::new());
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(timeout))?;
        let is_late = stream.read_to_end(&mut bytes).is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
        let (mut job, mut rest) = postcard::take_from_bytes::<Job>(&bytes)
            .map_err(|_| if is_late { io::ErrorKind::TimedOut } else { io::ErrorKind::UnexpectedEof })?;
        let numbers = job.numbers();
        while let Ok(((id, answer), more)) = postcard::take_from_bytes::<(u64, Answer)>(rest) {
            if let Some(&rank) = numbers.get(&id) {
                job.ranks[rank].answer = answer;
            }
            rest = more;
        }
        Ok(job)
    }
}

pub(super) struct StatusServer {
    listener: UnixListener,
    clients: Vec<Client>,
}

struct Client {
    stream: UnixStream,
    inquiry: u32,
    unsent: Vec<u8>,
}

impl StatusServer {
    pub fn bind(id: u64) -> io::Result<Self> {
        let name = StatusSocket::of(std::process::id(), id).name();
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, clients: Vec::new() })
    }

    /// Admits new clients and passes on what has come for each. It never waits for one.
    pub fn serve(&mut self, shared: &Shared) {
        let waiting = self.listener.incoming().take(CLIENTS - self.clients.len()).map_while(Result::ok);
        for stream in waiting.filter(|stream| is_own_user(stream) && stream.set_nonblocking(true).is_ok()) {
            let (inquiry, job) = shared.lock().update(|sub, faults| faults.inquire_of_all(sub));
            self.clients.push(Client { stream, inquiry, unsent: encode(&job) });
        }
        self.clients.retain_mut(|client| {
            let goes_on = client.advance(shared);
            if !goes_on {
                shared.lock().update(|_, faults| faults.end_inquiry(client.inquiry));
                let _ = client.stream.shutdown(Shutdown::Both);
            }
            goes_on
        });
    }
}

/// A forked child may hold the socket too, and must not keep it listening.
impl Drop for StatusServer {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.listener, net::Shutdown::Both);
    }
}

impl Client {
    /// Returns whether the client is still there, and has more to get.
    fn advance(&mut self, shared: &Shared) -> bool {
        let (answers, is_complete) =
            shared.lock().update(|sub, faults| faults.advance_inquiry(sub, self.inquiry));
        self.unsent.extend(answers.iter().flat_map(encode));
        // Even a send of nothing fails once the client has gone.
        match net::send(&self.stream, &self.unsent, SendFlags::NOSIGNAL) {
            Ok(sent) => drop(self.unsent.drain(..sent)),
            Err(Errno::AGAIN) => {}
            Err(_) => return false,
        }
        !is_complete || !self.unsent.is_empty()
    }
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("reports are plain data")
}
