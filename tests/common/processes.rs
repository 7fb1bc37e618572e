//! Child processes that are watched, and that never outlive their test.

use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process_group, set_parent_process_death_signal, waitid,
};

/// How long the others may go on once one process has failed the test, so that their errors show too.
const GRACE: Duration = Duration::from_secs(3);

pub struct Processes {
    folder: PathBuf,
    /// Each leads a process group. None is reaped before its group is killed, so its id is still ours then.
    children: Vec<Child>,
}

impl Processes {
    /// Their output goes to files in `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), children: Vec::new() }
    }

    pub fn spawn(&mut self, command: &mut Command) -> u32 {
        let output = File::create(self.log(self.children.len())).unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output).process_group(0);
        // SAFETY: the closure makes one system call, which a forked child may.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let child =
            command.spawn().unwrap_or_else(|cause| panic!("{command:?} could not be started: {cause}"));
        let id = child.id();
        self.children.push(child);
        id
    }

    /// Tells `ended` of each end, which answers whether all is well. Returns whether all ended in time.
    pub fn wait(&self, limit: Duration, mut ended: impl FnMut(usize, ExitStatus) -> bool) -> bool {
        let mut deadline = Instant::now() + limit;
        let mut running: Vec<usize> = (0..self.children.len()).collect();
        while !running.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
            running.retain(|&index| {
                let Some(status) = peek(&self.children[index]) else { return true };
                if !ended(index, status) {
                    deadline = deadline.min(Instant::now() + GRACE);
                }
                false
            });
        }
        running.is_empty()
    }

    /// Kills what still runs, and returns each process's status and output.
    pub fn finish(mut self) -> (Vec<ExitStatus>, Vec<String>) {
        let statuses = self.kill();
        let read = |index| String::from_utf8_lossy(&fs::read(self.log(index)).unwrap()).into_owned();
        let outputs = (0..statuses.len()).map(read).collect();
        (statuses, outputs)
    }

    fn kill(&mut self) -> Vec<ExitStatus> {
        for child in &self.children {
            // The group may be empty already.
            let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
        }
        self.children.drain(..).map(|mut child| child.wait().unwrap()).collect()
    }

    fn log(&self, index: usize) -> PathBuf {
        self.folder.join(log_name(index))
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The name of the file that takes a process's output.
pub fn log_name(index: usize) -> String {
    format!("output-{index}")
}

/// The status of a child that has ended, without reaping it.
fn peek(child: &Child) -> Option<ExitStatus> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let status = waitid(WaitId::Pid(Pid::from_child(child)), options).unwrap()?;
    status.exit_status().map(|code| code << 8).or(status.terminating_signal()).map(ExitStatus::from_raw)
}
