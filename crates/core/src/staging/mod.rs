//! What collectives and messages share to serve CUDA memory: where an operation's buffers are, and when the caller's
//! stream lets it begin. `coll::task::staged` and `p2p::staged` build on this.
//!
//! The host never touches a device buffer. Peers see the same messages as from a rank with host memory.

mod flow;
pub(crate) mod probe;
pub mod ptx;

use allhands_cuda::{self as cuda, Copies, Device, Event, Gate, Stream};

pub(crate) use self::flow::{Inbound, Outbound, Place};
use crate::buffer::RawBuf;
use crate::channel::{Channel, Fault, Step};

/// What the caller knows about an operation's buffers. Other ranks may pass another kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryKind {
    /// They are in host memory.
    #[default]
    Host,
    /// Either may be in CUDA memory. If one is, the operation waits for the default stream.
    Unknown,
    /// Either may be in CUDA memory, pinned memory included.
    Cuda {
        /// For the input and the output, the stream whose queued work the operation waits for.
        streams: [Stream; 2],
        /// Whether a collective holds back later work on the output's stream until it has ended.
        holds_stream: bool,
    },
}

impl MemoryKind {
    /// CUDA memory that is ready once the work now queued on this stream is done.
    pub fn cuda(stream: Stream) -> Self {
        Self::Cuda { streams: [stream; 2], holds_stream: false }
    }

    /// The kind of an operation whose input and output are of these kinds.
    #[inline(always)]
    pub fn of_pair(input: Self, output: Self) -> Self {
        match (input, output) {
            (Self::Cuda { streams: [first, _], .. }, Self::Cuda { streams: [_, second], holds_stream }) => {
                Self::Cuda { streams: [first, second], holds_stream }
            }
            (kind @ Self::Cuda { .. }, _) | (kind, Self::Host) | (_, kind) => kind,
        }
    }

    /// Whether buffers at these addresses are host memory for certain, without asking the driver.
    #[inline(always)]
    pub(crate) fn is_host(&self, [input, output]: [*const u8; 2]) -> bool {
        match self {
            Self::Host => true,
            Self::Unknown => cuda::is_known_host(input) & cuda::is_known_host(output),
            Self::Cuda { .. } => false,
        }
    }
}

impl From<cuda::Error> for Box<Fault> {
    #[cold]
    fn from(error: cuda::Error) -> Self {
        Box::new(Fault::Device(error.to_string()))
    }
}

/// The address to ask the driver about: null for a buffer that is empty.
pub(crate) fn address_of(buffer: RawBuf) -> *const u8 {
    if buffer.is_empty() { std::ptr::null() } else { buffer.as_ptr().cast() }
}

/// An operation's link to CUDA. Dropping it lets a stream that it holds go on, so its copies are dropped first.
#[derive(Default)]
pub(crate) struct Staging {
    /// The contexts of the input and the output, unless they are in host memory.
    pub devices: [Option<&'static Device>; 2],
    /// The caller's work that is not known to be done.
    earlier_work: Vec<Event>,
    gate: Option<Gate>,
}

impl Staging {
    /// `None` if the operation can run like any other. It must be called on the caller's thread.
    #[cold]
    pub fn new(kind: MemoryKind, addresses: [*const u8; 2]) -> cuda::Result<Option<Self>> {
        let locate = |address| if cuda::is_known_host(address) { Ok(None) } else { Device::of(address) };
        let (devices, streams, holds_stream) = match kind {
            MemoryKind::Host => return Ok(None),
            MemoryKind::Unknown => match [locate(addresses[0])?, locate(addresses[1])?] {
                [None, None] => return Ok(None),
                devices => (devices, devices.map(|it| it.map(|_| Stream::DEFAULT)), false),
            },
            MemoryKind::Cuda { streams, holds_stream } => {
                ([Device::of(addresses[0])?, Device::of(addresses[1])?], streams.map(Some), holds_stream)
            }
        };
        let (mut staging, mut last) = (Self { devices, ..Self::default() }, None::<(&Device, Stream)>);
        for (side, stream) in streams.into_iter().enumerate() {
            let Some(stream) = stream else { continue };
            let Some(device) = stream.device(devices[side].or(devices[1 - side]))? else { continue };
            if last.replace((device, stream)).is_none_or(|it| !std::ptr::eq(it.0, device) || it.1 != stream) {
                staging.earlier_work.push(device.record(stream)?);
            }
        }
        if let Some((device, stream)) = last.filter(|_| holds_stream) {
            staging.gate = Some(Gate::new(device, stream)?);
        }
        Ok(Some(staging))
    }

    /// Whether the work that the caller had queued is done. Until then, neither buffer may be touched.
    pub fn is_ready(&mut self, channel: &mut Channel) -> Step<bool> {
        while let Some(event) = self.earlier_work.last() {
            if !channel.note_device(event.has_passed()?) {
                return Ok(false);
            }
            self.earlier_work.pop();
        }
        Ok(true)
    }

    /// Blocks until it is.
    pub fn wait(&mut self) -> cuda::Result {
        self.earlier_work.drain(..).try_for_each(|event| event.wait())
    }
}

impl Channel {
    /// Passes on whether a device has done something. No descriptor announces that, so the engine must keep polling.
    fn note_device(&mut self, is_done: bool) -> bool {
        self.awaits_device |= !is_done;
        is_done
    }

    /// Whether these copies have ended.
    pub fn poll_copies(&mut self, copies: &mut Copies) -> Step<bool> {
        Ok(self.note_device(copies.have_ended()?))
    }
}
