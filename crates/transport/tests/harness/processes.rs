//! A test is rank 0. It starts further ranks by running itself again, and talks to each over a socket.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid};

const ROLE: &str = "TRANSPORT_TEST_RANK";
/// How long anything that should be prompt may take on a loaded machine.
pub const TIME_LIMIT: Duration = Duration::from_secs(30);

/// The test's own channel between two ranks.
pub struct Channel(pub UnixStream);

impl Channel {
    pub fn put(&mut self, bytes: &[u8]) {
        self.0.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat()).unwrap();
    }

    #[track_caller]
    pub fn get(&mut self) -> Vec<u8> {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).expect("the other rank is gone");
        let mut bytes = vec![0; u32::from_le_bytes(len) as usize];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn signal(&mut self) {
        self.put(&[]);
    }

    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }
}

/// Another process. It is killed if the test ends first.
pub struct Other {
    child: Child,
    pub channel: Channel,
    /// What must not be in its output. With a log level set, UCX may report a lost peer, but no leak.
    forbidden: &'static str,
    _watchdog: mpsc::Sender<()>,
}

/// In a process that [`spawn`] started as `rank`, runs `body` and exits. Elsewhere it does nothing.
pub fn role(rank: u32, body: impl FnOnce(&mut Channel)) {
    if env::var(ROLE).is_ok_and(|role| role == rank.to_string()) {
        body(&mut Channel(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
        process::exit(0);
    }
}

/// Runs the current test again, in a process where [`role`] `rank` applies.
pub fn spawn(rank: u32) -> Other {
    spawn_with(rank, &[], &[])
}

/// The same under a `wrapper` command that ends in `exec`, with more variables.
pub fn spawn_with(rank: u32, wrapper: &[&str], variables: &[(&str, &str)]) -> Other {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--quiet"]);
    command.env(ROLE, rank.to_string()).envs(variables.iter().copied());
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped());
    // SAFETY: these are plain system calls.
    unsafe {
        command.pre_exec(|| {
            // UCX's sockets are inherited otherwise, and would outlive the tests that own them.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    let (watchdog, ended) = mpsc::channel();
    let test = thread::current().name().unwrap().to_owned();
    thread::spawn(move || {
        if ended.recv_timeout(4 * TIME_LIMIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            let _ = writeln!(std::io::stderr(), "{test} hangs");
            process::abort();
        }
    });
    let verbose = variables.iter().any(|variable| variable.0 == "UCX_LOG_LEVEL");
    let forbidden = if verbose { " WARN " } else { " UCX " };
    Other { child: command.spawn().unwrap(), channel: Channel(ours), forbidden, _watchdog: watchdog }
}

/// Runs `body` in a process of its own, with these variables.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    role(9, |_| body());
    spawn_with(9, &[], variables).join();
}

impl Other {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        let status = self.child.wait().unwrap();
        assert_eq!(
            std::os::unix::process::ExitStatusExt::signal(&status),
            Some(libc::SIGKILL),
            "it had ended"
        );
    }

    pub fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        assert!(
            waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped()
        );
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Waits for it to succeed, without UCX having printed anything.
    #[track_caller]
    pub fn join(mut self) {
        let mut output = String::new();
        self.child.stdout.take().unwrap().read_to_string(&mut output).unwrap();
        let status = self.child.wait().unwrap();
        assert!(status.success() && output.contains("running 1 test"), "{status}: {output}");
        assert!(!output.contains(self.forbidden), "{output}");
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Tells the user, past the test harness's capture, that a test could not run.
pub fn cannot_run(why: &str) {
    let _ = writeln!(std::io::stderr(), "\n*** NOT RUN: {}: {why} ***", thread::current().name().unwrap());
}
