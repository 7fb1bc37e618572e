//! The key-value store of a launcher that speaks the PMI-1 wire protocol on an inherited socket.
//!
//! Requests and replies are lines of `key=value` words. An MPI library in the same process uses the same
//! socket, so every exchange here is over when `share` returns, and `finalize` waits for the process's exit.

use std::io::{self, ErrorKind};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::process;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::RENDEZVOUS;
use super::process::Vars;
use super::published::{KEY, Store};
use crate::{invalid, ranks};

const MAX_LINE: usize = 4096;
/// How long the launcher may take over a request that depends on no other rank.
const PROMPTLY: Duration = Duration::from_secs(30);

/// The socket's number and inode, and the process that has to send `finalize` on it.
static INITIALISED: OnceLock<(RawFd, u64, u32)> = OnceLock::new();

pub struct Pmi {
    socket: Socket,
    store: String,
    rank: usize,
    size: usize,
    one_host: bool,
}

impl Pmi {
    pub fn connect(vars: &Vars, rank: usize, size: usize) -> io::Result<Pmi> {
        let fd = vars.number("PMI_FD")?.unwrap_or(-1);
        let (mut socket, inode) = Socket::inherited(fd).ok_or_else(|| {
            invalid(format!(
                "PMI_FD is {fd}, but that is not an open socket: MPI_Finalize or a wrapper has closed it. Create \
                 the first context before MPI_Finalize, or do without PMI by setting {RENDEZVOUS}"
            ))
        })?;
        socket.ask("cmd=init pmi_version=1 pmi_subversion=1")?;
        if INITIALISED.set((fd, inode, process::id())).is_ok() {
            // Launchers count an exit without `finalize` as a crash, and disconnect after it.
            // SAFETY: the handler is a plain function that may run at any time from now on.
            unsafe { libc::atexit(finalize) };
        }
        let store = socket.ask("cmd=get_my_kvsname")?.field("kvsname").unwrap_or_default().to_owned();
        let one_host = match vars.number::<usize>("MPI_LOCALNRANKS")? {
            Some(local) => local == size,
            None => vars.get("SLURM_STEP_NUM_NODES") == Some("1"),
        };
        Ok(Pmi { socket, store, rank, size, one_host })
    }

    /// A name that a rank publishes on arrival. Unlike keys, names can be looked up before the barrier ends.
    fn arrival_name(&self, rank: usize) -> String {
        format!("service=allhands-{}-{rank}", self.store)
    }

    /// Names the ranks that keep the barrier from ending, as far as the launcher's name service tells.
    fn missing_ranks(&mut self) -> String {
        let mut absent = Vec::new();
        for rank in 0..self.size {
            let found = self.socket.ask(&format!("cmd=lookup_name {}", self.arrival_name(rank)));
            match found.map_err(|error| error.kind()) {
                Ok(reply) if reply.field("port").is_some() => {}
                Ok(_) | Err(ErrorKind::NotFound) if rank != self.rank => absent.push(rank),
                _ => return "some ranks".into(),
            }
        }
        if absent.is_empty() { "some ranks".into() } else { ranks::name_ranks(absent) }
    }
}

impl Store for Pmi {
    fn size(&self) -> usize {
        self.size
    }

    fn is_one_host(&self) -> bool {
        self.one_host
    }

    fn share(mut self, record: Option<&str>, timeout: Duration) -> io::Result<String> {
        if let Some(record) = record {
            self.socket.ask(&format!("cmd=put kvsname={} key={KEY} value={record}", self.store))?;
        }
        match self.socket.ask(&format!("cmd=publish_name {} port=here", self.arrival_name(self.rank))) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        match self.socket.ask_within("cmd=barrier_in", timeout) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                return Err(io::Error::new(
                    ErrorKind::TimedOut,
                    ranks::never_joined(&ranks::RANKS, &self.missing_ranks(), timeout),
                ));
            }
            other => other?,
        };
        let reply = self.socket.ask(&format!("cmd=get kvsname={} key={KEY}", self.store))?;
        Ok(reply.field("value").unwrap_or_default().to_owned())
    }
}

extern "C" fn finalize() {
    // If MPI_Finalize has sent `finalize`, the number is closed or belongs to another file.
    if let Some(&(fd, inode, _)) = INITIALISED.get().filter(|(.., owner)| *owner == process::id())
        && let Some((mut socket, _)) = Socket::inherited(fd).filter(|(_, now)| *now == inode)
    {
        let _ = socket.ask_within("cmd=finalize", Duration::from_secs(2));
    }
}

struct Socket(OwnedFd);

struct Reply(String);

impl Reply {
    fn field(&self, key: &str) -> Option<&str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }
}

impl Socket {
    /// A copy of descriptor `fd` and its inode, if it is a socket.
    fn inherited(fd: RawFd) -> Option<(Socket, u64)> {
        // SAFETY: copying touches nothing, and fails for a number that is not open. The copy is ours alone.
        let copy = unsafe {
            let copy = libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 3);
            (copy >= 0).then(|| OwnedFd::from_raw_fd(copy))?
        };
        let stat = fstat(&copy).ok().filter(|stat| FileType::from_raw_mode(stat.st_mode).is_socket())?;
        Some((Socket(copy), stat.st_ino))
    }

    fn ask(&mut self, request: &str) -> io::Result<Reply> {
        self.ask_within(request, PROMPTLY)
    }

    /// A refusal is an error of kind `NotFound`.
    fn ask_within(&mut self, request: &str, timeout: Duration) -> io::Result<Reply> {
        let outcome = self.exchange(request, timeout).and_then(|reply| match reply.field("rc") {
            None | Some("0") => Ok(reply),
            Some(_) => Err(io::Error::new(ErrorKind::NotFound, format!("it answered {:?}", reply.0))),
        });
        outcome.map_err(|error| {
            // The rest of a request may hold the token.
            let command = request.split(' ').next().unwrap_or_default();
            let message = format!(
                "the launcher behind PMI_FD failed on {command}: {error}. Do without PMI by setting {RENDEZVOUS}"
            );
            io::Error::new(error.kind(), message)
        })
    }

    fn exchange(&mut self, request: &str, timeout: Duration) -> io::Result<Reply> {
        let line = format!("{request}\n");
        let mut unsent = line.as_bytes();
        while !unsent.is_empty() {
            unsent = &unsent[retry_on_intr(|| send(&self.0, unsent, SendFlags::NOSIGNAL))?..];
        }
        let began = Instant::now();
        let mut line = Vec::new();
        // Byte by byte, so as never to take what is meant for an MPI library.
        while line.len() < MAX_LINE {
            let mut byte = [0];
            match recv(&self.0, &mut byte, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(_) if byte == *b"\n" => return Ok(Reply(String::from_utf8_lossy(&line).into_owned())),
                Ok(_) => line.extend(byte),
                Err(Errno::AGAIN | Errno::INTR) => {
                    let left = timeout.checked_sub(began.elapsed()).ok_or(ErrorKind::TimedOut)?;
                    let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], left.try_into().ok().as_ref());
                }
                Err(error) => return Err(error.into()),
            }
        }
        Err(io::Error::new(ErrorKind::InvalidData, "its reply has no end"))
    }
}
