//! Runs shell commands under a watchdog.
//!
//! In them, `allhands` is the command under test, `$RANK_PROGRAM` is [`crate::rank`], and `$SCRATCH` is an
//! empty folder.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process_group};

pub const WATCHDOG: Duration = Duration::from_secs(90);
const YARDSTICK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/yardstick");

/// The folder with conda-forge's Open MPI and MPICH.
pub static PEERS: LazyLock<String> = LazyLock::new(|| {
    let output = Command::new(format!("{YARDSTICK}/peers")).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "benches/yardstick/peers cannot install the MPI libraries");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
});

pub struct Shell {
    child: Child,
    lines: mpsc::Receiver<String>,
    seen: Vec<String>,
    deadline: Instant,
    scratch: PathBuf,
}

/// A command's status, and its standard output and error together.
#[derive(Debug)]
pub struct Finished {
    pub status: i32,
    pub lines: Vec<String>,
}

/// Runs `script` in a network namespace that has only loopback.
pub fn sh(script: &str) -> Finished {
    Shell::start(script).finish()
}

impl Shell {
    pub fn start(script: &str) -> Shell {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let name = format!("allhands-{}-{}", process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
        let scratch = env::temp_dir().join(name);
        fs::create_dir_all(&scratch).unwrap();
        let commands = Path::new(env!("CARGO_BIN_EXE_allhands")).parent().unwrap();
        let (reader, writer) = io::pipe().unwrap();
        let mut command = Command::new(format!("{YARDSTICK}/loopback"));
        command
            .args(["bash", "-c", script])
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "HOME" || name == "LD_LIBRARY_PATH"))
            .env("PATH", format!("{}:{}", commands.display(), env::var("PATH").unwrap()))
            .env(
                "RANK_PROGRAM",
                format!("{} rank::program --nocapture", env::current_exe().unwrap().display()),
            )
            .envs([("SCRATCH", &scratch), ("TMPDIR", &scratch)])
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .process_group(0);
        // Tests that run in the background inherit SIG_IGN for these, and would pass it on.
        let reset_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                // SAFETY: the default action needs no handler.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: the closure calls only `signal`, which is async-signal-safe.
        let child = unsafe { command.pre_exec(reset_signals) }.spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        Shell { child, lines, seen: Vec::new(), deadline: Instant::now() + WATCHDOG, scratch }
    }

    /// The shell's id, and so that of a command that it runs with `exec`.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The next line, or `None` once all writers have gone.
    pub fn line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => {
                self.seen.push(line.clone());
                Some(line)
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => None,
            Err(mpsc::RecvTimeoutError::Timeout) => panic!("the command hangs after {:#?}", self.seen),
        }
    }

    /// Reads on until each of `wanted` has been found in a line of its own, in any order. Returns those lines.
    #[track_caller]
    pub fn await_lines(&mut self, wanted: &[&str]) -> Vec<String> {
        let mut found = vec![None; wanted.len()];
        while found.contains(&None) {
            let Some(line) = self.line() else { panic!("no {wanted:?} in {:#?}", self.seen) };
            if let Some(at) = (0..wanted.len()).find(|&at| found[at].is_none() && line.contains(wanted[at])) {
                found[at] = Some(line);
            }
        }
        found.into_iter().flatten().collect()
    }

    pub fn finish(&mut self) -> Finished {
        while self.line().is_some() {}
        let status = self.child.wait().unwrap();
        let status = status.code().or(status.signal().map(|signal| -signal)).unwrap();
        Finished { status, lines: std::mem::take(&mut self.seen) }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            // MPI launchers put ranks in other groups, and end them on SIGTERM, but cannot on SIGKILL.
            let _ = kill_process_group(self.pid(), Signal::TERM);
            thread::sleep(Duration::from_secs(2));
            let _ = kill_process_group(self.pid(), Signal::KILL);
            let _ = self.child.wait();
        }
        let _ = fs::remove_dir_all(&self.scratch);
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, status: i32) -> Finished {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn says(self, times: usize, words: &str) -> Finished {
        let count: usize = self.lines.iter().map(|line| line.matches(words).count()).sum();
        assert_eq!(count, times, "{words:?} in {self:#?}");
        self
    }

    /// Checks that one job of `size` ranks ran the rank program to its end.
    #[track_caller]
    pub fn met(self, size: usize) -> Finished {
        (0..size).fold(self.exits(0), |job, rank| job.says(1, &format!("rank {rank} of {size} is done")))
    }

    pub fn sorted(mut self) -> Vec<String> {
        self.lines.sort();
        self.lines
    }
}
