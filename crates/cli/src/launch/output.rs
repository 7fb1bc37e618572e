//! Forwards the ranks' output in whole lines.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// A longer line is forwarded in parts.
const MAX_LINE: usize = 16 << 20;
/// On a terminal, an unfinished line such as a prompt or a progress bar is shown after this long.
const PROMPT_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Copy)]
pub enum Stream {
    Out,
    Err,
}

/// The reading end of a pipe, and where its lines go.
pub struct Source {
    pipe: Option<File>,
    stream: Stream,
    unfinished: Vec<u8>,
    unfinished_since: Instant,
}

impl Source {
    pub fn new(pipe: impl Into<OwnedFd>, stream: Stream) -> Source {
        Source {
            pipe: Some(pipe.into().into()),
            stream,
            unfinished: Vec::new(),
            unfinished_since: Instant::now(),
        }
    }

    /// Reads once, and returns how much of `unfinished` is now fit to be forwarded.
    fn read(&mut self, buffer: &mut [u8]) -> usize {
        let Some(Ok(read @ 1..)) = self.pipe.as_mut().map(|pipe| pipe.read(buffer)) else {
            self.pipe = None;
            return self.unfinished.len();
        };
        let held = self.unfinished.len();
        let last_newline = buffer[..read].iter().rposition(|&byte| byte == b'\n');
        self.unfinished.extend_from_slice(&buffer[..read]);
        if held == 0 || last_newline.is_some() {
            self.unfinished_since = Instant::now();
        }
        match last_newline {
            Some(at) => held + at + 1,
            None if held + read >= MAX_LINE => held + read,
            None => 0,
        }
    }
}

struct Sink<'a> {
    fd: BorrowedFd<'a>,
    is_terminal: bool,
    /// 0 or 1. Standard output and standard error have the same number if they are the same file.
    file: usize,
}

/// Forwards until all pipes are closed, or until `done` is and they are empty. Returns the first error in
/// writing, other than a reader that has gone.
pub fn forward(mut sources: Vec<Source>, done: &OwnedFd) -> io::Result<()> {
    let (out, err) = (rustix::stdio::stdout(), rustix::stdio::stderr());
    let identity = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let sinks = [(out, 0), (err, usize::from(identity(out) != identity(err)))];
    let sinks = sinks.map(|(fd, file)| Sink { fd, is_terminal: fd.is_terminal(), file });
    // For each file, the source whose unfinished line was written last.
    let mut open_line = [None; 2];
    let mut outcome = Ok(());
    let mut buffer = vec![0; 1 << 16];
    loop {
        let prompting =
            |source: &Source| sinks[source.stream as usize].is_terminal && !source.unfinished.is_empty();
        let (ready, ending) = wait(&sources, done, sources.iter().any(prompting))?;
        let finished = ending && !ready.contains(&true);
        for (index, source) in sources.iter_mut().enumerate() {
            let mut length = if ready[index] { source.read(&mut buffer) } else { 0 };
            if finished || prompting(source) && source.unfinished_since.elapsed() >= PROMPT_DELAY {
                length = source.unfinished.len();
            }
            let Some(&last) = source.unfinished[..length].last() else { continue };
            let sink = &sinks[source.stream as usize];
            let interrupts = open_line[sink.file].is_some_and(|owner| owner != index);
            open_line[sink.file] = (last != b'\n').then_some(index);
            let written = write_all(sink.fd, if interrupts { b"\n" } else { b"" })
                .and_then(|()| write_all(sink.fd, &source.unfinished[..length]));
            source.unfinished.drain(..length);
            if let Err(error) = written {
                // The rank now meets a closed pipe, as it would without a launcher.
                source.pipe = None;
                source.unfinished.clear();
                if error != Errno::PIPE {
                    outcome = outcome.and(Err(error.into()));
                }
            }
        }
        if finished {
            return outcome;
        }
    }
}

/// Returns which sources can be read, and whether `done` is closed.
fn wait(sources: &[Source], done: &OwnedFd, briefly: bool) -> io::Result<(Vec<bool>, bool)> {
    // `done` comes first: whatever was written before it was closed then shows in the same call.
    let mut fds = vec![PollFd::new(done, PollFlags::IN)];
    fds.extend(sources.iter().filter_map(|source| Some(PollFd::new(source.pipe.as_ref()?, PollFlags::IN))));
    let timeout = Timespec::try_from(PROMPT_DELAY / 4).ok().filter(|_| briefly);
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    let mut events = fds.iter().map(|fd| !fd.revents().is_empty());
    let ending = events.next() == Some(true);
    Ok((sources.iter().map(|source| source.pipe.is_some() && events.next() == Some(true)).collect(), ending))
}

fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            // Whoever shares the descriptor may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
