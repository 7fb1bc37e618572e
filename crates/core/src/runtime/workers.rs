//! Opt-in threads that share large reductions with the thread that runs the engine.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use allhands_kernels::Kernel;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::buffer::{RawBuf, RawBufMut};
use crate::coll::Pool;

/// The bytes that a thread takes at a time: a multiple of every kernel's element.
const SLICE: usize = 32 << 10;

#[derive(Debug)]
pub(crate) struct Workers {
    pool: ThreadPool,
    /// How many reductions were split.
    pub splits: AtomicU64,
}

/// One reduction, whose slices go to whoever asks first.
struct Work {
    kernel: Kernel,
    buffers: [usize; 3],
    len: usize,
    next: AtomicUsize,
    done: AtomicUsize,
}

impl Work {
    fn help(&self) {
        while let start = self.next.fetch_add(SLICE, Relaxed)
            && start < self.len
        {
            let len = SLICE.min(self.len - start);
            let [into, left, right] =
                self.buffers.map(|base| std::ptr::with_exposed_provenance_mut(base + start));
            // SAFETY: the slice lies within all three buffers and is this thread's alone, and
            // `Workers::combine` waits until it is done.
            unsafe { self.kernel.combine(into, left, right, len) };
            self.done.fetch_add(len, AcqRel);
        }
    }
}

impl Workers {
    /// Starts the threads beyond the caller's own, if there are any.
    pub fn start(threads: usize) -> Result<Option<Arc<Self>>, impl std::error::Error> {
        let builder = ThreadPoolBuilder::new().thread_name(|index| format!("allhands-{index}"));
        let pool =
            (threads > 1).then(|| super::os::without_signals(|| builder.num_threads(threads - 1).build()));
        pool.transpose().map(|pool| pool.map(|pool| Arc::new(Self { pool, splits: AtomicU64::new(0) })))
    }
}

impl Pool for Workers {
    /// The caller works too, and never waits for a thread to start. It does not block in rayon, which could run the
    /// application's jobs under the engine's lock.
    fn combine(&self, kernel: Kernel, into: RawBufMut, left: RawBuf, right: RawBuf) {
        let len = into.len();
        let buffers = [into.as_const(), left, right]
            .map(|it| it.slice(0, len).as_ptr().cast::<u8>().expose_provenance());
        let work =
            Arc::new(Work { kernel, buffers, len, next: AtomicUsize::new(0), done: AtomicUsize::new(0) });
        for _ in 0..self.pool.current_num_threads().min(len / SLICE) {
            let work = Arc::clone(&work);
            self.pool.spawn(move || work.help());
        }
        work.help();
        while work.done.load(Acquire) < len {
            std::thread::yield_now();
        }
        self.splits.fetch_add(1, Relaxed);
    }
}
