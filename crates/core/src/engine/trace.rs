//! The timeline of `ALLHANDS_TRACE`: the latest operations, in the JSON that Perfetto and Chrome open.

use std::collections::VecDeque;
use std::fmt::{self, Display, Write as _};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use allhands_algorithms::Choice;
use hashbrown::HashMap;

use super::teams::TeamSlot;
use super::{Engine, Ticket};
use crate::call::Call;
use crate::{Error, Operation, Result};

/// How many operations that have ended are kept.
const KEPT: usize = 1 << 16;
/// The least time between two writes that trouble causes.
const WRITE_EVERY: Duration = Duration::from_secs(5);

struct Span {
    team: std::rc::Rc<str>,
    ordinal: u64,
    call: Call,
    choice: Option<Choice>,
    start: Instant,
    end: Option<Instant>,
    error: Option<Box<str>>,
}

pub(crate) struct Trace {
    path: PathBuf,
    rank: usize,
    /// One moment by both clocks. Times are written by the wall clock, so that ranks' files line up.
    origin: (Instant, Duration),
    /// By team and number.
    running: HashMap<(u64, u32), Span>,
    ended: VecDeque<Span>,
    forgotten: u64,
    written: Option<Instant>,
}

impl Trace {
    /// Makes the file in `folder`, so that a mistake shows now and not at the end of the run.
    pub fn create(folder: &str, rank: usize, id: u64) -> Result<Box<Self>> {
        let trace = Self {
            path: Path::new(folder).join(format!("allhands-{rank}-{:08x}.json", id as u32)),
            rank,
            origin: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            running: HashMap::new(),
            ended: VecDeque::new(),
            forgotten: 0,
            written: None,
        };
        fs::create_dir_all(folder).and_then(|()| trace.write()).map_err(|cause| {
            Error::settings(format!(
                "ALLHANDS_TRACE={folder:?} cannot be written ({cause}); name a writable folder"
            ))
        })?;
        Ok(Box::new(trace))
    }

    fn keep(&mut self, span: Span, error: Option<&Error>) {
        if self.ended.len() == KEPT {
            self.ended.pop_front();
            self.forgotten += 1;
        }
        self.ended.push_back(Span {
            end: Some(Instant::now()),
            error: error.map(|it| it.to_string().into()),
            ..span
        });
    }

    /// Replaces the file whole, so that a rank that is killed meanwhile leaves one that opens.
    fn write(&self) -> io::Result<()> {
        let draft = self.path.with_extension("tmp");
        let mut file = BufWriter::new(File::create(&draft)?);
        let (rank, now) = (self.rank, Instant::now());
        write!(
            file,
            r#"[{{"ph":"M","name":"process_name","pid":{rank},"args":{{"name":"rank {rank}","forgotten":{}}}}}"#,
            self.forgotten
        )?;
        let mut spans: Vec<&Span> = self.ended.iter().chain(self.running.values()).collect();
        spans.sort_by_key(|span| span.start);
        // Spans of one track must not overlap, so each takes the first that is free.
        let mut tracks: Vec<Instant> = Vec::new();
        for span in spans {
            let track = tracks.iter().position(|&free| free <= span.start).unwrap_or(tracks.len());
            let end = span.end.unwrap_or(now);
            tracks.resize(tracks.len().max(track + 1), end);
            tracks[track] = end;
            let (start, length) =
                (Micros(self.origin.1 + (span.start - self.origin.0)), Micros(end - span.start));
            let outcome =
                span.error.as_deref().unwrap_or(if span.end.is_some() { "done" } else { "running" });
            let algorithm = span.choice.map(|it| it.to_string()).unwrap_or_default();
            write!(
                file,
                ",\n{{\"ph\":\"X\",\"name\":{},\"pid\":{rank},\"tid\":{},",
                Quoted(&span.call.to_string()),
                track + 1
            )?;
            write!(
                file,
                r#""ts":{start},"dur":{length},"args":{{"team":{},"call":{},"algorithm":{},"outcome":{}}}}}"#,
                Quoted(&span.team),
                span.ordinal,
                Quoted(&algorithm),
                Quoted(outcome)
            )?;
        }
        file.write_all(b"]\n")?;
        file.flush()?;
        fs::rename(draft, &self.path)
    }
}

struct Micros(Duration);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0.as_micros(), self.0.subsec_nanos() % 1000)
    }
}

struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|letter| match letter {
            '"' | '\\' | '\0'..' ' => write!(f, "\\u{:04x}", letter as u32),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    }
}

impl Engine {
    /// # Safety
    /// As for [`start`](Self::start).
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn start_traced(
        &mut self,
        slot: TeamSlot,
        operation: &Operation,
        flags: u8,
    ) -> Result<Option<Ticket>> {
        let (mut trace, seq, start) = (self.trace.take(), self.teams[slot].next_seq(), Instant::now());
        // SAFETY: the caller makes the same promise.
        let started = unsafe { self.start(slot, operation, flags, false) };
        let team = &self.teams[slot];
        if let Some((trace, call)) = trace.as_mut().zip(team.recall(seq)) {
            let (ordinal, choice) = (team.ordinal(seq), team.latest_choice());
            let span = Span { team: team.name.clone(), ordinal, call, choice, start, end: None, error: None };
            match &started {
                Ok(Some(_)) => drop(trace.running.insert((team.id, seq), span)),
                ended => trace.keep(span, ended.as_ref().err()),
            }
        }
        self.trace = trace;
        started
    }

    /// Notes the end of the task at this position among the active ones.
    #[cold]
    pub(super) fn trace_end(&mut self, position: usize) {
        let task = &self.tasks[self.tasks.active[position]];
        if let Some((trace, job)) = self.trace.as_mut().zip(task.run.job.as_ref())
            && let Some(span) = trace.running.remove(&(job.key.team, job.key.seq))
        {
            trace.keep(span, task.error.as_ref());
            if task.error.is_some() {
                self.write_trace_in_trouble();
            }
        }
    }

    /// The process may be about to end without closing.
    pub(super) fn write_trace_in_trouble(&mut self) {
        if self.trace.as_ref().is_some_and(|trace| trace.written.is_none_or(|at| at.elapsed() > WRITE_EVERY))
        {
            self.write_trace();
        }
    }

    pub fn write_trace(&mut self) {
        let Some(trace) = &mut self.trace else { return };
        if let Err(cause) = trace.write() {
            self.settings
                .log
                .warn_aside(format_args!("the trace {} was not written: {cause}", trace.path.display()));
        }
        trace.written = Some(Instant::now());
    }
}
