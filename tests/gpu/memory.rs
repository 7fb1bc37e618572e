//! Buffers of every kind behind one type, and tests of what it costs to tell them apart.

use allhands::cuda::{DeviceBuffer, Stream};
use allhands::{Allreduce, Buffer, BufferMut, Element, Put, Sum};
use allhands_core::MemoryKind;

use crate::assert_fails;
use crate::common::{Net, shared_file};
use crate::driver::{self, HeldStream, call, get, job, on_gpu};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Host,
    Device,
    /// On the second GPU, if there is one.
    OtherDevice,
    /// From a memory pool, which belongs to no context.
    Pooled,
    Managed,
    Pinned,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Device, Self::Host, Self::Pooled, Self::OtherDevice, Self::Managed, Self::Pinned];
}

/// Elements that lie inside their allocation, off any wider alignment, between two guards.
pub struct Memory<T: Element> {
    kind: Kind,
    host: Vec<T>,
    /// With the guards, and without.
    whole: DeviceBuffer<T>,
    inner: DeviceBuffer<T>,
}

fn guard<T: Element>() -> T {
    bytemuck::pod_read_unaligned(&vec![0xa5; size_of::<T>()])
}

impl<T: Element> Memory<T> {
    pub fn new(kind: Kind, elements: &[T]) -> Self {
        Self::on_stream(kind, elements, Stream::DEFAULT)
    }

    pub fn on_stream(kind: Kind, elements: &[T], stream: Stream) -> Self {
        let mut host = [&[guard()], elements, &[guard()]].concat();
        let (len, bytes) = (host.len(), size_of_val(&host[..]));
        // SAFETY: the allocations take a length and flags or a stream. The memory is freed last.
        unsafe {
            let allocate = |gpu, name, last| on_gpu(gpu, || get(name, &[bytes, last])) as *mut T;
            let start = match kind {
                Kind::Host => host.as_mut_ptr(),
                Kind::Device => allocate(0, "cuMemAlloc_v2", 0),
                Kind::OtherDevice => allocate(1, "cuMemAlloc_v2", 0),
                Kind::Pooled => allocate(0, "cuMemAllocAsync", 0),
                Kind::Managed => allocate(0, "cuMemAllocManaged", 1),
                Kind::Pinned => allocate(0, "cuMemAllocHost_v2", 0),
            };
            let mut whole = DeviceBuffer::from_raw_parts(start, len, Stream::DEFAULT);
            if kind != Kind::Host {
                whole.write(&std::mem::take(&mut host)).unwrap();
            }
            Self {
                kind,
                host,
                whole,
                inner: DeviceBuffer::from_raw_parts(start.wrapping_add(1), len - 2, stream),
            }
        }
    }

    /// Elements that are `stale` until the stream is released, and `fresh` then. The second buffer must outlive that.
    pub fn written_late(kind: Kind, stale: &[T], fresh: &[T], held: &HeldStream) -> (Self, Self) {
        let (memory, source) = (Self::on_stream(kind, stale, held.stream()), Self::new(Kind::Device, fresh));
        // SAFETY: both are as long, and freeing either waits for the stream.
        unsafe { held.copy(memory.address(), source.address(), size_of_val(stale)) };
        (memory, source)
    }

    pub fn address(&self) -> usize {
        self.inner.as_ptr().expose_provenance()
    }

    /// It does not wait for the buffer's own stream.
    pub fn read(&self) -> Vec<T> {
        let all = if self.kind == Kind::Host { self.host.clone() } else { self.whole.to_vec().unwrap() };
        let guards = [all[0], all[all.len() - 1]];
        assert!(
            bytemuck::cast_slice::<T, u8>(&guards).iter().all(|&it| it == 0xa5),
            "a guard was overwritten"
        );
        all[1..all.len() - 1].to_vec()
    }

    fn memory(&self) -> MemoryKind {
        if self.kind == Kind::Host { MemoryKind::Host } else { self.inner.locate().1 }
    }
}

impl<T: Element> Drop for Memory<T> {
    fn drop(&mut self) {
        let free = if self.kind == Kind::Pinned { "cuMemFreeHost" } else { "cuMemFree_v2" };
        // Freeing waits for all streams, and a test that fails may have left one held.
        if self.kind != Kind::Host && !std::thread::panicking() {
            // SAFETY: `whole` starts an allocation of the kind that `free` takes, and nothing uses it afterwards.
            on_gpu(0, || unsafe { call(free, &[self.whole.as_ptr().expose_provenance()]) });
        }
    }
}

// SAFETY: this value owns the allocation, which stays in place when the value moves.
unsafe impl<T: Element> Buffer for Memory<T> {
    type Element = T;

    fn elements(&self) -> &[T] {
        self.inner.elements()
    }

    fn locate(&self) -> (*const [T], MemoryKind) {
        (self.inner.locate().0, self.memory())
    }
}

// SAFETY: as for `Buffer`, and only this value can read the allocation.
unsafe impl<T: Element> BufferMut for Memory<T> {
    fn elements_mut(&mut self) -> &mut [T] {
        self.inner.elements_mut()
    }

    fn locate_mut(&mut self) -> (*mut [T], MemoryKind) {
        (self.inner.locate_mut().0, self.memory())
    }
}

#[test]
fn a_program_with_host_memory_never_calls_the_driver() {
    if driver::has_standin() {
        job(2, Net::Shm).run(|world| {
            world.allreduce(&mut [1], Sum).unwrap();
            assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));
            driver::library();
            world.allreduce(&mut [1], Sum).unwrap();
            assert_eq!(["cuInit", "cuPointerGetAttributes"].map(driver::count), [0, 0]);
        });
    }
}

#[test]
fn the_library_allocates_device_memory_and_says_when_there_is_none() {
    job(2, Net::Shm).run(|world| {
        driver::library();
        let mut values = DeviceBuffer::from_slice(0, &[1u64, 2, 3]).unwrap();
        world.run(Allreduce::new(&mut values, Sum)).unwrap();
        assert_eq!(values.to_vec().unwrap(), [2, 4, 6]);
        assert_fails!(values.write(&[1]), InvalidArgument, "1 elements", "3");
        let beyond = allhands::cuda::gpu_count().unwrap();
        assert_fails!(
            DeviceBuffer::from_slice(beyond, &[1]),
            Transport,
            "cuDeviceGet",
            "CUDA_ERROR_INVALID_DEVICE"
        );
        if !driver::is_real() {
            driver::fail("cuMemAlloc_v2", 0, 2);
            assert_fails!(
                DeviceBuffer::from_slice(0, &[1]),
                Transport,
                "cuMemAlloc",
                "CUDA_ERROR_OUT_OF_MEMORY"
            );
        }
    });
}

#[test]
fn operations_that_need_host_memory_refuse_a_device_buffer() {
    job(1, Net::Shm).run(|world| {
        let (device, window) = (Memory::new(Kind::Device, &[7u32]), world.window::<u32>(1).unwrap());
        let fused = allhands::Fused::new(vec![Memory::new(Kind::Device, &[7u32])]);
        assert_fails!(world.run(Allreduce::new(fused, Sum)), InvalidArgument, "host memory");
        assert_fails!(world.run(allhands::AllgatherVec::new(&device)), InvalidArgument, "host memory");
        assert_fails!(world.run(Put::new(&device, window.at(0).unwrap(), 0)), InvalidArgument, "host memory");
        assert_fails!(
            world.run(allhands::SendActive::new(&device, &[1u8], 0, 1)),
            InvalidArgument,
            "host memory"
        );
        assert_fails!(
            world.run(allhands::WindowAlltoall::new(&device, &window)),
            InvalidArgument,
            "host memory"
        );
    });
}

/// One word whose kind of memory the library has to find out, as it must under MPI.
struct Unknown(*mut u32);

// SAFETY: the word outlives the blocking call. If the host cannot read it, the library must not touch it.
unsafe impl Buffer for Unknown {
    type Element = u32;

    fn elements(&self) -> &[u32] {
        unreachable!()
    }

    fn locate(&self) -> (*const [u32], MemoryKind) {
        (std::ptr::slice_from_raw_parts(self.0, 1), MemoryKind::Unknown)
    }
}

// SAFETY: as for `Buffer`, and nothing else reads the word during the call.
unsafe impl BufferMut for Unknown {
    fn elements_mut(&mut self) -> &mut [u32] {
        unreachable!()
    }

    fn locate_mut(&mut self) -> (*mut [u32], MemoryKind) {
        (self.locate().0.cast_mut(), MemoryKind::Unknown)
    }
}

#[test]
fn memory_of_another_vendors_runtime_that_is_loaded_late_fails_the_call_on_all_ranks() {
    job(2, Net::Shm).run(|world| {
        let path = shared_file(&format!("libamdhip64.so.{}", world.rank()));
        let mut cc = std::process::Command::new("cc");
        assert!(cc.args(["-shared", "-xc", "/dev/null", "-o"]).arg(&path).status().unwrap().success());
        // SAFETY: the library is empty, and the mapping is new.
        let (_runtime, unreadable) = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            (
                libloading::Library::new(path).unwrap(),
                libc::mmap(std::ptr::null_mut(), 4, libc::PROT_NONE, flags, -1, 0),
            )
        };
        for has_cuda in [false, true] {
            let (team, mut word) = (world.duplicate().unwrap(), 1);
            has_cuda.then(|| Memory::new(Kind::Device, &[1u8]));
            team.run(Allreduce::new(Unknown(&raw mut word), Sum)).map(drop).unwrap();
            assert_eq!(word, 2);
            world.barrier().unwrap();
            let buffer = Unknown(if world.rank() == 1 { unreadable.cast() } else { &raw mut word });
            let error = team.run(Allreduce::new(buffer, Sum)).map(drop).unwrap_err().to_string();
            assert!(error.contains("on rank 1") && error.contains("ROCm"), "{error}");
        }
    });
}
