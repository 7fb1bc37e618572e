//! Finds and ends this process's descendants.

use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

use crate::process::Process;

/// Makes orphaned descendants children of this process, and returns the children that it has already.
pub fn adopt_orphans() -> io::Result<Vec<Pid>> {
    set_child_subreaper(Some(getpid()))?;
    Ok(children())
}

/// Kills all descendants but the `spared` children and theirs.
///
/// Only children are signalled, since their ids cannot be reused before they are reaped. Killing them turns
/// their own children into ours.
pub fn kill_descendants(spared: &[Pid]) {
    // A process that is stuck in the kernel, or is another user's, must not keep the launcher for ever.
    let deadline = Instant::now() + Duration::from_secs(10);
    loop {
        let targets: Vec<Pid> = children().into_iter().filter(|child| !spared.contains(child)).collect();
        if targets.is_empty() || Instant::now() > deadline {
            return;
        }
        for child in targets {
            let _ = kill_process(child, Signal::KILL);
            let _ = waitpid(Some(child), WaitOptions::NOHANG);
        }
        thread::sleep(Duration::from_millis(2));
    }
}

fn children() -> Vec<Pid> {
    let child = |entry: fs::DirEntry| {
        let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
        Pid::from_raw(pid.try_into().ok()?)
            .filter(|_| Process::find(pid).is_some_and(|it| it.parent == std::process::id()))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(child).collect()
}
