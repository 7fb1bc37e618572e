//! Cross-memory attach (CMA): one copy, by the kernel, between two processes' private memory.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, hint, io, process, ptr};

use rustix::process::PTracer;

use crate::transport::Address;

/// Lets the other ranks, which descend from our launcher, use cross-memory attach on this process under Yama.
///
/// The setting replaces the last one and cannot be read back. MPI libraries and UCX admit all of the user's processes
/// and rely on that, so in a process that has one of them we do the same.
pub(crate) fn allow_peers() {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let has_mpi =
        ["/libmpi", "/libuct", "/libucc"].iter().any(|name| String::from_utf8_lossy(&maps).contains(name));
    let launcher = rustix::process::getppid().filter(|parent| !parent.is_init()).map(PTracer::ProcessID);
    if let Some(tracer) = has_mpi.then_some(PTracer::Any).or(launcher) {
        // This fails on a kernel without Yama, which needs no permission. `probe` finds out what is allowed.
        let _ = rustix::process::set_ptracer(tracer);
    }
}

/// Whether we may read the peer's memory, and its process id means the same to us.
pub(crate) fn probe(peer: &Address) -> bool {
    let mut id = 0u64;
    // SAFETY: `id` is eight writable bytes.
    unsafe { read(peer.pid, peer.probe, ptr::from_mut(&mut id).cast(), 8) }.is_ok() && id == peer.id
}

/// Whether one copy by the kernel is faster on this machine than the two that pass a message through shared memory.
///
/// The kernel has to pin each page, at a cost that depends on the processor, its mitigations and the hypervisor. This
/// measures that cost once, in about half a millisecond. It is also true if the kernel refuses, so that the refusal
/// is reported like any other.
pub fn kernel_copies_faster() -> bool {
    /// Both buffers fit in a core's own cache, so that other programs do not disturb the measurement.
    const PAGES: u32 = 32;
    const LEN: usize = PAGES as usize * 4096;
    /// What the second copy of a page costs, at about 25 GB/s.
    const SECOND_COPY: Duration = Duration::from_nanos(160);
    static IS_FASTER: LazyLock<bool> = LazyLock::new(|| {
        let (from, mut into) = (vec![1_u8; LEN], vec![1_u8; LEN]);
        let mut fastest = |copy: &dyn Fn(&mut [u8]) -> io::Result<()>| {
            let time = |_| {
                let start = Instant::now();
                copy(hint::black_box(&mut into)).ok().map(|()| start.elapsed())
            };
            (0..5).map(time).min().flatten()
        };
        let own = fastest(&|into| {
            allhands_transport::copy_slice(&from, into);
            Ok(())
        });
        // SAFETY: `into` is that long.
        let kernel = fastest(&|into| unsafe {
            read(process::id() as i32, from.as_ptr() as u64, into.as_mut_ptr(), LEN)
        });
        kernel.zip(own).is_none_or(|(kernel, own)| kernel < own + PAGES * SECOND_COPY)
    });
    *IS_FASTER
}

/// Copies from an address of another process.
///
/// # Safety
/// `into` is valid for writing `len` bytes.
pub(crate) unsafe fn read(pid: i32, from: u64, into: *mut u8, len: usize) -> io::Result<()> {
    let local = libc::iovec { iov_base: into.cast(), iov_len: len };
    let remote = libc::iovec { iov_base: from as *mut _, iov_len: len };
    // SAFETY: the local range is writable, and the kernel checks the remote one.
    match unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } {
        -1 => Err(io::Error::last_os_error()),
        copied if copied as usize == len => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

/// Whether the thread may be inside a system call: it exists, and is neither stopped nor dead.
pub(crate) fn may_run(pid: i32, thread: usize) -> bool {
    match fs::read_to_string(format!("/proc/{pid}/task/{thread}/stat")) {
        Ok(status) => !status.rsplit(") ").next().is_some_and(|rest| rest.starts_with(['T', 't', 'Z', 'X'])),
        Err(_) => rustix::process::Pid::from_raw(pid)
            .is_some_and(|pid| rustix::process::test_kill_process(pid).is_ok()),
    }
}
