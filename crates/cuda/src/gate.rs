//! Holds back an application's stream until the host lets it go on.

use std::ffi::c_uint;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use parking_lot::Mutex;

use crate::chunk::{PAGE, register};
use crate::device::{Device, Stream};
use crate::driver::{Result, output};

/// `CU_STREAM_WAIT_VALUE_GEQ`, which compares cyclically.
const AT_LEAST: c_uint = 0;

/// Words of registered memory. Each only counts up, so it can be reused before the stream has seen it change.
static FREE_WORDS: Mutex<Vec<&'static AtomicU32>> = Mutex::new(Vec::new());

static CLOSED: AtomicUsize = AtomicUsize::new(0);

/// Work that is queued on a stream behind this does not run until this is dropped.
pub struct Gate(&'static AtomicU32);

impl Gate {
    /// Queues a gate on a stream of this context.
    pub fn new(device: &Device, stream: Stream) -> Result<Self> {
        let gate = Self(take_word(device)?);
        CLOSED.fetch_add(1, Relaxed);
        // SAFETY: the word is registered and mapped for good, and the stream is valid.
        device.enter(|driver| unsafe {
            let word = output(|it| driver.cuMemHostGetDevicePointer_v2(it, gate.0.as_ptr().cast(), 0))?;
            driver.cuStreamWaitValue32_v2(stream.0, word, gate.0.load(Relaxed).wrapping_add(1), AT_LEAST)
        })?;
        Ok(gate)
    }

    /// Whether this process holds back any stream.
    pub fn any_is_closed() -> bool {
        CLOSED.load(Relaxed) > 0
    }
}

fn take_word(device: &Device) -> Result<&'static AtomicU32> {
    let mut free = FREE_WORDS.lock();
    if let Some(word) = free.pop() {
        return Ok(word);
    }
    let start = register(device, PAGE)?.as_ptr().cast();
    // SAFETY: the page is zeroed, aligned, never freed, and used for nothing else.
    let words: &[AtomicU32] = unsafe { std::slice::from_raw_parts(start, PAGE / size_of::<u32>()) };
    free.extend(&words[1..]);
    Ok(&words[0])
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
        CLOSED.fetch_sub(1, Relaxed);
        FREE_WORDS.lock().push(self.0);
    }
}
