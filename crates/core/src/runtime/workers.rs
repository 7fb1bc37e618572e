//! Opt-in threads that share large reductions with the thread that runs the engine.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::coll::{Pool, SplitReduction};

#[derive(Debug)]
pub(crate) struct Workers {
    pool: ThreadPool,
    /// How many reductions were split.
    pub splits: AtomicU64,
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
    fn share(&self, reduction: &Arc<SplitReduction>, most_threads: usize) {
        for _ in 0..self.pool.current_num_threads().min(most_threads) {
            let reduction = Arc::clone(reduction);
            self.pool.spawn(move || reduction.take_part());
        }
        self.splits.fetch_add(1, Relaxed);
    }

    /// To block in rayon instead could run the application's jobs under the engine's lock.
    fn yield_core(&self) {
        std::thread::yield_now();
    }
}
