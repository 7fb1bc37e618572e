//! The timeline of `ALLHANDS_TRACE`: the latest operations, in the JSON that Perfetto and Chrome open.

use std::collections::VecDeque;
use std::fmt::{self, Display, Write as _};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use allhands_algorithms::Choice;

use super::os;
use crate::log::Level;
use crate::requests::{Observer, RequestId, Subject};
use crate::teams::Team;
use crate::{Error, Map, Result};

/// How many operations that have ended are kept.
const KEPT: usize = 1 << 16;
/// The least time between two writes that failures cause.
const WRITE_EVERY: Duration = Duration::from_secs(5);

struct Span {
    team: std::rc::Rc<str>,
    /// Which call of the team it is. Only collectives and agreements count.
    ordinal: Option<u64>,
    call: Subject,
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
    log: Level,
    running: Map<RequestId, Span>,
    ended: VecDeque<Span>,
    forgotten: u64,
    written: Option<Instant>,
}

impl Trace {
    /// Makes the file in `folder`, so that a mistake shows now and not at the end of the run.
    pub fn create(folder: &str, rank: usize, id: u64, log: Level) -> Result<Box<Self>> {
        let trace = Self {
            path: Path::new(folder).join(format!("allhands-{rank}-{:08x}.json", id as u32)),
            rank,
            origin: (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            log,
            running: Map::default(),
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
                span.ordinal.map_or("null".into(), |it| it.to_string()),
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

impl Observer for Trace {
    fn started(&mut self, id: RequestId, team: &Team, call: Subject) {
        let ordinal =
            (!matches!(call, Subject::Transfer(_))).then(|| team.ordinal(team.next_seq().wrapping_sub(1)));
        let span = Span {
            team: team.name.clone(),
            ordinal,
            call,
            choice: None,
            start: Instant::now(),
            end: None,
            error: None,
        };
        self.running.insert(id, span);
    }

    fn chose(&mut self, id: RequestId, algorithm: Choice) {
        self.running.entry(id).and_modify(|span| span.choice = Some(algorithm));
    }

    fn ended(&mut self, id: RequestId, error: Option<&Error>) {
        let Some(span) = self.running.remove(&id) else { return };
        if self.ended.len() == KEPT {
            self.ended.pop_front();
            self.forgotten += 1;
        }
        self.ended.push_back(Span {
            end: Some(Instant::now()),
            error: error.map(|it| it.to_string().into()),
            ..span
        });
        // After a failure the process may end without closing. A cancelled receive is none.
        let has_failed = error.is_some_and(|error| !matches!(error, Error::Closed { .. }));
        if has_failed && self.written.is_none_or(|at| at.elapsed() > WRITE_EVERY) {
            self.flush();
            self.written = Some(Instant::now());
        }
    }

    fn flush(&mut self) {
        if let Err(cause) = self.write()
            && self.log >= Level::Warn
        {
            os::warn_from_thread(format!("the trace {} was not written: {cause}", self.path.display()));
        }
    }
}
