//! A byte stream between two ranks, made of tagged messages. An empty message ends it.

use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use futures_io::{AsyncRead, AsyncWrite};

use crate::{Error, RecvFrom, Request, Result, SendTo, Team};

/// The longest message. Every transport sends this length eagerly, so a writer waits only when it is out of credit.
const LONGEST: usize = 31 << 10;

/// A stream of bytes in both directions between two ranks, from [`Team::stream`].
///
/// It has [`Read`] and [`Write`], also through a shared reference, and [`AsyncRead`] and [`AsyncWrite`]. Each write
/// is a message, so wrap it in a `BufWriter` for many small ones. A writer waits once it is `ALLHANDS_WINDOW` ahead.
///
/// Dropping it, or [`shutdown`](Self::shutdown), ends this rank's direction: the peer reads all that was written,
/// and then gets `Ok(0)`. If this rank dies or panics instead, the peer reads what had arrived, and then gets an
/// error of the kind `ConnectionReset`, which holds the library's [`Error`].
///
/// ```
/// use std::io::{Read, Write};
///
/// # allhands::threads(2, |world| {
/// let mut stream = world.stream(1 - world.rank(), 0)?;
/// write!(stream, "from rank {}", world.rank()).unwrap();
/// stream.shutdown().unwrap();
/// let mut text = String::new();
/// stream.read_to_string(&mut text).unwrap();
/// assert_eq!(text, format!("from rank {}", 1 - world.rank()));
/// # Ok(()) }).unwrap();
/// ```
pub struct Stream {
    ends: Ends,
    reader: Mutex<Reader>,
    writer: Mutex<Writer>,
}

struct Ends {
    team: Team,
    peer: usize,
    tag: u64,
}

#[derive(Default)]
struct Reader {
    /// The latest message, and the part of it that has not been read.
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
    pending: Option<Request<RecvFrom<Vec<u8>>>>,
    has_ended: bool,
}

#[derive(Default)]
struct Writer {
    spare: Vec<u8>,
    pending: Option<Request<SendTo<Vec<u8>>>>,
    has_ended: bool,
}

impl Team {
    /// This rank's end of a byte stream with `peer`, which makes the other end with the same tag. It sends nothing.
    ///
    /// The stream takes all messages between the two that have this tag. A later stream needs another.
    pub fn stream(&self, peer: usize, tag: u64) -> Result<Stream> {
        self.transport(peer)?;
        let ends = Ends { team: self.clone(), peer, tag };
        Ok(Stream { ends, reader: Mutex::default(), writer: Mutex::default() })
    }
}

/// `lost` is the kind of the error if the peer is gone.
fn io_error(error: impl Into<Error>, lost: ErrorKind) -> io::Error {
    let error = error.into();
    let kind = match error {
        Error::PeerFailed { .. } => lost,
        Error::Timeout { .. } => ErrorKind::TimedOut,
        Error::Truncated { .. } => ErrorKind::InvalidData,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, error)
}

fn read_error(error: impl Into<Error>) -> io::Error {
    io_error(error, ErrorKind::ConnectionReset)
}

fn write_error(error: impl Into<Error>) -> io::Error {
    io_error(error, ErrorKind::BrokenPipe)
}

fn lock<T>(half: &Mutex<T>) -> MutexGuard<'_, T> {
    half.lock().unwrap_or_else(PoisonError::into_inner)
}

type Outcome<O> = Result<<O as crate::Operation>::Output, crate::Failed<<O as crate::Operation>::Buffers>>;

/// Waits for a request if there is no task to wake, and takes it once it has ended.
fn finish<O: crate::Operation + Send>(
    pending: &mut Option<Request<O>>,
    task: Option<&mut Context>,
) -> Poll<Option<Outcome<O>>> {
    let Some((request, task)) = pending.as_mut().zip(task) else {
        return Poll::Ready(pending.take().map(Request::wait));
    };
    let outcome = ready!(Pin::new(request).poll(task));
    *pending = None;
    Poll::Ready(Some(outcome))
}

/// The result of a call that had no task, and so has waited.
fn waited<T>(outcome: Poll<T>) -> T {
    let Poll::Ready(outcome) = outcome else { unreachable!("only a call with a task returns early") };
    outcome
}

impl Reader {
    fn read(&mut self, ends: &Ends, into: &mut [u8], task: Option<&mut Context>) -> Poll<io::Result<usize>> {
        if self.unread.is_empty() && !self.has_ended && !into.is_empty() {
            if self.pending.is_none() {
                self.unread = 0..0;
                self.buffer.resize(LONGEST, 0);
                let receive = RecvFrom::new(mem::take(&mut self.buffer), ends.peer, ends.tag);
                self.pending = Some(ends.team.start(receive).map_err(read_error)?);
            }
            if let Some(outcome) = ready!(finish(&mut self.pending, task)) {
                let (buffer, status) = outcome.map_err(read_error)?;
                (self.buffer, self.unread, self.has_ended) = (buffer, 0..status.bytes, status.bytes == 0);
            }
        }
        let len = (&self.buffer[self.unread.clone()]).read(into)?;
        self.unread.start += len;
        Poll::Ready(Ok(len))
    }
}

impl Writer {
    fn flush(&mut self, task: Option<&mut Context>) -> Poll<io::Result<()>> {
        if let Some(outcome) = ready!(finish(&mut self.pending, task)) {
            self.spare = outcome.map_err(write_error)?;
        }
        Poll::Ready(Ok(()))
    }

    fn write(
        &mut self,
        ends: &Ends,
        bytes: &[u8],
        mut task: Option<&mut Context>,
    ) -> Poll<io::Result<usize>> {
        if self.has_ended {
            return Poll::Ready(Err(io::Error::new(ErrorKind::BrokenPipe, "the stream has been shut down")));
        }
        ready!(self.flush(task.as_deref_mut()))?;
        let bytes = &bytes[..bytes.len().min(LONGEST)];
        match task {
            _ if bytes.is_empty() => {}
            Some(_) => self.start(ends, bytes)?,
            None => ends.team.send(bytes, ends.peer, ends.tag).map_err(write_error)?,
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn start(&mut self, ends: &Ends, bytes: &[u8]) -> io::Result<()> {
        bytes.clone_into(&mut self.spare);
        let send = SendTo::new(mem::take(&mut self.spare), ends.peer, ends.tag);
        self.pending = Some(ends.team.start(send).map_err(write_error)?);
        Ok(())
    }

    fn shutdown(&mut self, ends: &Ends, mut task: Option<&mut Context>) -> Poll<io::Result<()>> {
        ready!(self.flush(task.as_deref_mut()))?;
        if !mem::replace(&mut self.has_ended, true) {
            self.start(ends, &[])?;
        }
        self.flush(task)
    }
}

impl Stream {
    /// Ends this rank's direction. It can still read.
    pub fn shutdown(&self) -> io::Result<()> {
        waited(lock(&self.writer).shutdown(&self.ends, None))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let mut writer = lock(&self.writer);
        if !writer.has_ended && !std::thread::panicking() {
            // The send runs on by itself, behind any earlier one. If it fails, the peer gets an error in its place.
            let _ = writer.start(&self.ends, &[]);
        }
    }
}

impl Read for &Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        waited(lock(&self.reader).read(&self.ends, into, None))
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        waited(lock(&self.writer).write(&self.ends, bytes, None))
    }

    fn flush(&mut self) -> io::Result<()> {
        waited(lock(&self.writer).flush(None))
    }
}

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context, into: &mut [u8]) -> Poll<io::Result<usize>> {
        lock(&self.reader).read(&self.ends, into, Some(task))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        lock(&self.writer).write(&self.ends, bytes, Some(task))
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        lock(&self.writer).flush(Some(task))
    }

    fn poll_close(self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        lock(&self.writer).shutdown(&self.ends, Some(task))
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("peer", &self.ends.peer).field("tag", &self.ends.tag).finish()
    }
}
