//! The application's CUDA contexts, and our streams and events in each.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::detect;
use crate::driver::{Address, Driver, Handle, NOT_READY, Result, output};

const ATTRIBUTE_CONTEXT: c_uint = 1;
const ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
const ATTRIBUTE_IS_MANAGED: c_uint = 8;
const ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
const MEMORY_TYPE_DEVICE: c_uint = 2;
const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;

/// The errors with which the driver says that an address is not its own, or that it has no memory at all: invalid
/// value, not initialised, deinitialised, a stub library, no device, invalid context, and two mismatches of versions.
const NOT_CUDA_MEMORY: [c_int; 8] = [1, 3, 4, 34, 100, 201, 803, 804];

static DEVICES: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());
/// By ordinal, the primary contexts that we hold a reference to.
static PRIMARY: Mutex<Vec<(c_int, Handle)>> = Mutex::new(Vec::new());

/// A CUDA stream of the application's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(pub(crate) Handle);

impl Stream {
    /// The legacy default stream, in the context of the buffer that it is named for.
    pub const DEFAULT: Self = Self(0);
    /// The calling thread's default stream, likewise.
    pub const PER_THREAD: Self = Self(2);

    /// # Safety
    /// This is a `CUstream` or `cudaStream_t`, which lives whenever an operation is started with it.
    pub unsafe fn from_raw(handle: *mut c_void) -> Self {
        Self(handle.expose_provenance())
    }

    /// The context that it belongs to. A default stream is that of `buffer`'s context, or else the current one's.
    #[doc(hidden)]
    pub fn device(self, buffer: Option<&'static Device>) -> Result<Option<&'static Device>> {
        let is_default = self.0 <= Self::PER_THREAD.0;
        let Some(driver) = detect::loaded().filter(|_| !is_default || buffer.is_none()) else {
            return Ok(buffer);
        };
        // SAFETY: the stream is valid, and the pointers are to variables.
        let context = unsafe {
            match is_default {
                true => output(|context| driver.cuCtxGetCurrent(context)).unwrap_or(0),
                false => output(|context| driver.cuStreamGetCtx(self.0, context))?,
            }
        };
        Ok((context != 0).then(|| Device::in_context(driver, context)))
    }
}

/// Which way a copy goes. Each has a stream, so that both run at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From the device.
    ToHost,
    /// From the host, or from device memory.
    ToDevice,
}

/// A CUDA context: one process's share of a GPU.
pub struct Device {
    pub(crate) driver: &'static Driver,
    context: Handle,
    /// Tells it from an earlier context at the same address, as after `cudaDeviceReset`. Zero before CUDA 12.
    id: u64,
    streams: [OnceLock<Handle>; 2],
    spare_events: Mutex<Vec<Handle>>,
}

impl Device {
    /// The context of device or managed memory. `None` for host memory, pinned or not.
    pub fn of(address: *const u8) -> Result<Option<&'static Self>> {
        let Some(driver) = detect::loaded() else { return detect::confirm_host(address).map(|()| None) };
        let (mut context, mut kind, mut managed, mut ordinal): (Handle, c_uint, c_uint, c_int) = (0, 0, 0, 0);
        let mut names =
            [ATTRIBUTE_CONTEXT, ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_IS_MANAGED, ATTRIBUTE_DEVICE_ORDINAL];
        let mut values: [*mut c_void; 4] = [
            (&raw mut context).cast(),
            (&raw mut kind).cast(),
            (&raw mut managed).cast(),
            (&raw mut ordinal).cast(),
        ];
        // SAFETY: each attribute has a variable of its type. The address is not dereferenced.
        let asked = unsafe {
            driver.cuPointerGetAttributes(4, names.as_mut_ptr(), values.as_mut_ptr(), address as Address)
        };
        match asked {
            Err(error) if !NOT_CUDA_MEMORY.contains(&error.code) => Err(error),
            Ok(()) if kind == MEMORY_TYPE_DEVICE || managed != 0 => match context {
                // Memory from pools and from `cuMemCreate` belongs to a GPU, and to no context.
                0 => Self::primary(driver, ordinal).map(Some),
                _ => Ok(Some(Self::in_context(driver, context))),
            },
            _ => detect::confirm_host(address).map(|()| None),
        }
    }

    /// Loads and initialises the driver, and returns how many GPUs there are.
    pub fn count() -> Result<usize> {
        let driver = detect::load()?;
        // SAFETY: the flags must be zero, and the pointer is to a variable.
        unsafe { driver.cuInit(0).and_then(|()| output(|count| driver.cuDeviceGetCount(count))) }
            .map(|count| count as usize)
    }

    /// Loads and initialises the driver, and returns the primary context of a GPU, which is the one that CUDA's runtime
    /// uses.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        Self::count()?;
        Self::primary(detect::load()?, ordinal.try_into().unwrap_or(c_int::MAX))
    }

    fn primary(driver: &'static Driver, ordinal: c_int) -> Result<&'static Self> {
        let mut retained = PRIMARY.lock();
        if let Some(&(_, context)) = retained.iter().find(|(known, _)| *known == ordinal) {
            return Ok(Self::in_context(driver, context));
        }
        // SAFETY: the pointers are to variables, and the driver checks the ordinal.
        let context = unsafe {
            let device = output(|device| driver.cuDeviceGet(device, ordinal))?;
            output(|context| driver.cuDevicePrimaryCtxRetain(context, device))?
        };
        retained.push((ordinal, context));
        Ok(Self::in_context(driver, context))
    }

    fn in_context(driver: &'static Driver, context: Handle) -> &'static Self {
        // SAFETY: the driver has just named this context, and the pointer is to a variable.
        let id = output(|id| unsafe { driver.cuCtxGetId(context, id) }).unwrap_or(0);
        let mut devices = DEVICES.lock();
        if let Some(device) = devices.iter().find(|it| (it.context, it.id) == (context, id)) {
            return device;
        }
        let (streams, spare_events) = Default::default();
        devices.push(Box::leak(Box::new(Self { driver, context, id, streams, spare_events })));
        devices[devices.len() - 1]
    }

    /// Runs calls with this context current, and leaves the thread's own as it was.
    pub(crate) fn enter<T>(&self, calls: impl FnOnce(&'static Driver) -> Result<T>) -> Result<T> {
        // SAFETY: the application keeps a context while operations use its memory.
        unsafe { self.driver.cuCtxPushCurrent_v2(self.context) }?;
        let outcome = calls(self.driver);
        // SAFETY: the pointer is to a variable.
        let popped = output(|context| unsafe { self.driver.cuCtxPopCurrent_v2(context) });
        outcome.and_then(|value| popped.map(|_| value))
    }

    /// Our stream for a direction, in the current context. Its priority keeps it ahead of the application's work.
    fn stream(&self, direction: Direction) -> Result<Handle> {
        let slot = &self.streams[direction as usize];
        if let Some(&stream) = slot.get() {
            return Ok(stream);
        }
        // SAFETY: the pointers are to variables.
        let stream = unsafe {
            let priority = output(|greatest| self.driver.cuCtxGetStreamPriorityRange(&mut 0, greatest))?;
            output(|stream| self.driver.cuStreamCreateWithPriority(stream, STREAM_NON_BLOCKING, priority))?
        };
        Ok(*slot.get_or_init(|| stream))
    }

    /// Marks the work that is now queued on a stream of this context.
    pub fn record(&'static self, stream: Stream) -> Result<Event> {
        self.enter(|_| self.record_in_context(stream.0))
    }

    fn record_in_context(&'static self, stream: Handle) -> Result<Event> {
        let spare = self.spare_events.lock().pop();
        // SAFETY: the pointer is to a variable.
        let create = || output(|event| unsafe { self.driver.cuEventCreate(event, EVENT_DISABLE_TIMING) });
        let event = Event { device: self, handle: spare.map_or_else(create, Ok)? };
        // SAFETY: both handles are valid, and of the current context.
        unsafe { self.driver.cuEventRecord(event.handle, stream) }.map(|()| event)
    }

    /// Queues work on our stream for a direction. If that fails, what was queued has ended.
    pub(crate) fn submit(
        &'static self,
        direction: Direction,
        work: impl FnOnce(&Driver, Handle) -> Result,
    ) -> Result<Copies> {
        self.enter(|driver| {
            let stream = self.stream(direction)?;
            let event = work(driver, stream).and_then(|()| self.record_in_context(stream));
            if event.is_err() {
                // SAFETY: the stream is ours.
                let _ = unsafe { driver.cuStreamSynchronize(stream) };
            }
            event.map(|it| Copies(Some(it)))
        })
    }

    /// Queues copies, each given as its destination, its source and its length.
    ///
    /// # Safety
    /// Until the copies have ended, their memory stays valid, and nothing else writes to it or reads a destination.
    pub unsafe fn copy(
        &'static self,
        direction: Direction,
        copies: impl IntoIterator<Item = (*mut u8, *const u8, usize)>,
    ) -> Result<Copies> {
        self.submit(direction, |driver, stream| {
            copies.into_iter().filter(|&(.., len)| len > 0).try_for_each(|(into, from, len)| {
                // SAFETY: the caller keeps both ranges valid, and free of conflicting access, until the copy ends.
                unsafe { driver.cuMemcpyAsync(into as Address, from as Address, len, stream) }
            })
        })
    }
}

/// A place in a stream.
pub struct Event {
    device: &'static Device,
    handle: Handle,
}

impl Event {
    /// Whether the work before it is done.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is valid.
        match self.device.enter(|driver| unsafe { driver.cuEventQuery(self.handle) }) {
            Err(error) if error.code == NOT_READY => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Blocks until it is.
    pub fn wait(&self) -> Result {
        // SAFETY: the event is valid.
        self.device.enter(|driver| unsafe { driver.cuEventSynchronize(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.device.spare_events.lock().push(self.handle);
    }
}

/// Work on one of our streams. Dropping this waits until it has ended.
#[derive(Default)]
#[must_use]
pub struct Copies(Option<Event>);

impl Copies {
    /// Whether it has ended.
    pub fn have_ended(&mut self) -> Result<bool> {
        let ended = self.0.as_ref().map_or(Ok(true), Event::has_passed)?;
        self.0.take_if(|_| ended);
        Ok(ended)
    }

    /// Blocks until it has.
    pub fn wait(&mut self) -> Result {
        self.0.take().map_or(Ok(()), |event| event.wait())
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        // A context that has failed runs nothing any more.
        let _ = self.wait();
    }
}

/// Waits for the work on a stream, and then copies between host or device memory, all before it returns. Without
/// a stream, that is the default one if either is device memory.
///
/// # Safety
/// Both are valid for `len` bytes, do not overlap, and are used by nothing but that work.
pub unsafe fn copy_after(stream: Option<Stream>, into: *mut u8, from: *const u8, len: usize) -> Result {
    let (target, source) = (Device::of(into)?, Device::of(from)?);
    if let Some(stream) = stream.or(target.or(source).map(|_| Stream::DEFAULT))
        && let Some(device) = stream.device(target.or(source))?
    {
        device.record(stream)?.wait()?;
    }
    let direction = if target.is_some() { Direction::ToDevice } else { Direction::ToHost };
    // SAFETY: the caller keeps the memory until this returns, and without a device it is the host's.
    unsafe {
        match target.or(source) {
            Some(device) => device.copy(direction, [(into, from, len)])?.wait()?,
            None if len > 0 => into.copy_from_nonoverlapping(from, len),
            None => {}
        }
    }
    Ok(())
}
