//! The ranks' parent: it starts them, watches them, and ends them when the job is over.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use allhands_core::ucp::user_setting;
use allhands_oob::launcher::RespawnPort;
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getpid, getppid, getrlimit, kill_process,
    set_parent_process_death_signal, setrlimit, wait,
};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::control::Control;
use super::coordinator::Action;
use super::output::{self, Source, Stream};
use super::signals::{self, Caught, Signals};
use super::status::Cause;
use super::{Job, cores, node_of, tree};

/// The time between SIGTERM and SIGKILL.
const TERM_TO_KILL: Duration = Duration::from_secs(1);
/// How long what the ranks left running, such as a `tee`, has to finish.
const DRAIN_TIME: Duration = Duration::from_millis(250);
/// A signal to the process group reaches the supervisor twice within this time: directly, and through the launcher.
const DUPLICATE_WITHIN: Duration = Duration::from_millis(50);
/// How long a job that is being stopped waits for the other hosts, after its own ranks were due to be killed.
const OTHER_HOSTS: Duration = Duration::from_secs(5);
/// How often the supervisor polls for events that raise no signal, such as messages from other hosts.
const POLL: Duration = Duration::from_millis(50);

/// Runs the job on behalf of the process `launcher`, which is this one's parent.
pub fn supervise(job: &Job, command: &[OsString], launcher: i32) -> io::Result<ExitCode> {
    let signals = Signals::catch()?;
    set_parent_process_death_signal(Some(signals::ORPHANED))?;
    tree::adopt_orphans()?;
    let files = getrlimit(Resource::Nofile);
    // Each rank takes two pipes and a connection. If the limit cannot be raised, starting a rank says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let (notices_reader, notices) = io::pipe()?;
    let (done_reader, done) = io::pipe()?;
    let control = Control::new(job, &signals)?;
    let mut supervisor = Supervisor {
        job,
        command,
        files,
        cores: if job.no_bind { None } else { cores::share(job.ranks) },
        outputs: HashMap::new(),
        launcher: Pid::from_raw(launcher.max(0)),
        on_loopback: control.is_one_machine() && user_setting("NET_DEVICES").is_none(),
        control,
        notices,
        running: HashMap::new(),
        next_step: None,
        cause: Cause::Own,
        cause_after_grace: Cause::Stopped,
        give_up_at: None,
        outcome: None,
        last_forwarded: None,
    };

    let mut sources = Vec::new();
    if let Err(error) = supervisor.start_all(&mut sources) {
        tree::kill_descendants(&[]);
        let status = explain_failed_start(&command[0], &error);
        if job.hosts.is_none() {
            return Ok(status.into());
        }
        supervisor.running.clear();
        for rank in supervisor.control.local_ranks() {
            supervisor.control.rank_ended(rank, ExitStatus::from_raw(i32::from(status) << 8), Cause::Own);
        }
    }
    sources.push(Source::new(notices_reader, Stream::Err));
    // On its own thread, because a reader that stalls must not stall the supervision.
    let forwarder = thread::Builder::new().spawn(move || output::forward(sources, &done_reader.into()));
    let watched = if forwarder.is_ok() { supervisor.watch(&signals) } else { Ok(()) };
    tree::kill_descendants(&[]);
    watched?;

    // From here on a signal ends the supervisor, which may be waiting for a stalled reader.
    signals::unblock_all();
    if supervisor.is_orphaned() {
        return Ok(ExitCode::FAILURE);
    }
    let (status, line) = supervisor.outcome.take().unwrap_or((1, None));
    line.inspect(|line| supervisor.print(line));
    drop(done);
    match forwarder?.join() {
        Ok(Err(error)) => Err(io::Error::other(format!("cannot forward the ranks' output: {error}"))),
        _ => Ok(status.into()),
    }
}

/// Prints why the program could not be started, and returns the status that a shell would.
fn explain_failed_start(program: &OsString, error: &io::Error) -> u8 {
    let (status, remedy) = match error.raw_os_error() {
        Some(libc::ENOENT) if program.as_encoded_bytes().contains(&b'/') => {
            (127, "check the path, and that the program has been built")
        }
        Some(libc::ENOENT) => (127, "check the name, and write ./NAME for a program in this directory"),
        Some(libc::EMFILE | libc::EAGAIN | libc::ENOMEM) => {
            (126, "use fewer ranks, or raise `ulimit -n` and `-u`")
        }
        _ => (126, "check that it is an executable file, and start a script as in: python NAME"),
    };
    allhands_frontend::print(&format!("cannot start {}: {error}; {remedy}", program.display()));
    status
}

struct Supervisor<'a> {
    job: &'a Job,
    command: &'a [OsString],
    /// The ranks' limit on descriptors, and each local rank's cores.
    files: Rlimit,
    cores: Option<Vec<CpuSet>>,
    on_loopback: bool,
    /// The pipes for each rank's output and errors. With `--respawn` they are kept for its replacements.
    outputs: HashMap<usize, [PipeWriter; 2]>,
    launcher: Option<Pid>,
    control: Control,
    notices: PipeWriter,
    running: HashMap<Pid, usize>,
    /// When to send which signal to the ranks that are still running.
    next_step: Option<(Instant, Signal)>,
    /// The cause that is recorded for a rank that ends now, and for one that ends after the grace period.
    cause: Cause,
    cause_after_grace: Cause,
    /// When to stop waiting for the other hosts.
    give_up_at: Option<Instant>,
    /// The job's status and the line that explains it, once they are known.
    outcome: Option<(u8, Option<String>)>,
    last_forwarded: Option<(Instant, Signal)>,
}

impl Supervisor<'_> {
    fn start_all(&mut self, sources: &mut Vec<Source>) -> io::Result<()> {
        for rank in self.control.local_ranks() {
            // A lone rank's lines cannot mix with another's, so it keeps the terminal, as a debugger needs.
            if self.job.ranks > 1 {
                let (out, err) = (io::pipe()?, io::pipe()?);
                sources.extend([Source::new(out.0, Stream::Out), Source::new(err.0, Stream::Err)]);
                self.outputs.insert(rank, [out.1, err.1]);
            }
            self.start(rank)?;
            self.outputs.retain(|_, _| self.job.respawn.is_some());
        }
        Ok(())
    }

    fn start(&mut self, rank: usize) -> io::Result<()> {
        let Job { ranks, nodes, .. } = *self.job;
        let mut process = Command::new(&self.command[0]);
        for name in RespawnPort::VARIABLES {
            process.env_remove(name);
        }
        process.args(&self.command[1..]).envs(self.control.rank_variables(rank));
        process.envs(nodes.map(|nodes| ("ALLHANDS_NODE_ID", node_of(rank, ranks, nodes).to_string())));
        if self.on_loopback {
            process.env("UCX_NET_DEVICES", "lo");
        }
        if rank > 0 {
            process.stdin(Stdio::null());
        }
        if let Some([out, err]) = self.outputs.get(&rank) {
            process.stdout(out.try_clone()?).stderr(err.try_clone()?);
        }
        let cores = self.cores.as_ref().map(|cores| cores[rank - self.control.local_ranks().start]);
        prepare(&mut process, cores, self.files);
        #[allow(clippy::zombie_processes, reason = "`reap` waits for all children")]
        self.running.insert(Pid::from_child(&process.spawn()?), rank);
        Ok(())
    }

    /// Starts a replacement for a rank that has ended, if it is to have one. Returns whether it did.
    fn replace(&mut self, rank: usize, status: ExitStatus) -> bool {
        self.job.respawn.is_some_and(|times| self.control.replaces(rank, status, times))
            && self
                .start(rank)
                .inspect_err(|error| self.print(&format!("cannot start a replacement: {error}")))
                .is_ok()
    }

    fn is_orphaned(&self) -> bool {
        getppid() != self.launcher
    }

    /// Returns when the ranks of all hosts have ended or the launcher has.
    fn watch(&mut self, signals: &Signals) -> io::Result<()> {
        while (self.outcome.is_none() || !self.running.is_empty()) && !self.is_orphaned() {
            let poll = self.control.needs_polling().then(|| Instant::now() + POLL);
            let wake = self.next_step.map(|(at, _)| at).into_iter().chain(poll).min();
            let timeout = wake.map(|at| at.saturating_duration_since(Instant::now()));
            if let Some(caught) = signals.next(timeout)? {
                self.pass_on(&caught);
            }
            self.reap();
            self.follow_coordinator();
            if let Some((_, signal)) = self.next_step.take_if(|(at, _)| *at <= Instant::now()) {
                self.cause = self.cause_after_grace;
                self.signal_all(signal);
                self.next_step = Some((Instant::now() + TERM_TO_KILL, Signal::KILL));
            }
        }
        let until = Instant::now() + DRAIN_TIME;
        while self.reap() && !self.is_orphaned() && Instant::now() < until {
            signals.next(Some(until.saturating_duration_since(Instant::now())))?;
        }
        Ok(())
    }

    fn pass_on(&mut self, caught: &Caught) {
        let duplicate = self
            .last_forwarded
            .is_some_and(|(at, signal)| signal == caught.signal && at.elapsed() < DUPLICATE_WITHIN);
        if caught.needs_forwarding && !duplicate {
            self.last_forwarded = Some((Instant::now(), caught.signal));
            self.signal_all(caught.signal);
        }
        // A single rank that survives Ctrl-C is a debugger or an interpreter, and the job goes on.
        let is_lone = self.job.ranks == 1 && !self.running.is_empty();
        if signals::ENDING.contains(&caught.signal) && (caught.needs_forwarding || !is_lone) {
            self.control.interrupt();
            if self.job.keep_going {
                // A rank that this signal kills fails the job, even with `--keep-going`.
                (self.cause, self.cause_after_grace) = (Cause::Stopped, Cause::Stopped);
            }
        }
    }

    fn follow_coordinator(&mut self) {
        if self.give_up_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.control.give_up_on_other_hosts();
        }
        for action in self.control.poll() {
            match action {
                Action::Print(line) => self.print(&line),
                Action::Stop(cause) => self.begin_grace(cause),
                Action::Finish(status, line) => self.outcome = Some((status, line)),
            }
        }
    }

    fn begin_grace(&mut self, cause_after_grace: Cause) {
        if self.next_step.is_none() {
            let end = Instant::now() + self.job.grace;
            self.next_step = Some((end, Signal::TERM));
            self.cause_after_grace = cause_after_grace;
            self.give_up_at = Some(end + TERM_TO_KILL + OTHER_HOSTS);
        }
    }

    fn signal_all(&self, signal: Signal) {
        for &pid in self.running.keys() {
            // It cannot be another's id, since the rank has not been reaped.
            let _ = kill_process(pid, signal);
        }
    }

    /// Collects the children that have ended, and returns whether any are left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => (pid, ExitStatus::from_raw(status.as_raw())),
                other => return other.is_ok(),
            };
            if let Some(rank) = self.running.remove(&pid)
                && !self.replace(rank, status)
            {
                self.control.rank_ended(rank, status, self.cause);
            }
        }
    }

    /// Prints a line among the ranks' own.
    fn print(&self, line: &str) {
        let _ = (&self.notices).write_all(format!("allhands: {line}\n").as_bytes());
    }
}

/// Undoes in the rank what the supervisor changed for itself, binds it, and ties its life to the supervisor's.
fn prepare(process: &mut Command, cores: Option<CpuSet>, files: Rlimit) {
    let supervisor = getpid();
    let in_child = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(supervisor) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        setrlimit(Resource::Nofile, files)?;
        if let Some(cores) = &cores {
            // Binding is only for speed, and some sandboxes forbid it.
            let _ = sched_setaffinity(None, cores);
        }
        signals::unblock_all();
        Ok(())
    };
    // SAFETY: the closure makes system calls only. It neither allocates nor takes a lock.
    unsafe { process.pre_exec(in_child) };
}
