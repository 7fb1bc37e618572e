//! Shared memory that only this user can attach, and that vanishes with its last process.
//!
//! System V segments do this on Linux: one that is marked for removal can still be attached by its id.
//! They also need no descriptor and no room in `/dev/shm`.

use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::ptr::{self, NonNull};
use std::{fs, io};

use siphasher::sip::SipHasher13;

/// An attached segment, or a part of one. A forked child does not inherit it.
#[derive(Debug)]
pub(crate) struct Segment {
    id: i32,
    base: NonNull<u8>,
    len: usize,
    process: u32,
    is_part: bool,
}

// SAFETY: the mapping belongs to the process, and this type never reads or writes through it.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// Makes a zeroed segment, whose pages are allocated as they are touched.
    pub fn create(len: usize) -> io::Result<Self> {
        Self::make(len, libc::SHM_NORESERVE)
    }

    /// The same for memory that will all be used: a length that the system could never give is refused.
    pub fn reserve(len: usize) -> io::Result<Self> {
        Self::make(len, 0)
    }

    fn make(len: usize, flags: i32) -> io::Result<Self> {
        // SAFETY: takes no pointers.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::IPC_CREAT | flags | 0o600) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let segment = Self::map(id, len);
        // SAFETY: this command takes no buffer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        segment
    }

    /// Attaches a range of a segment that this user made with the length `len`.
    pub fn attach_part(id: i32, len: usize, part: Range<usize>) -> io::Result<Self> {
        let mut segment = Self::attach_whole(id)?;
        if segment.len != len {
            return Err(io::Error::other("the segment has another length"));
        }
        assert!(part.start < part.end && part.end <= len);
        let (whole, page) = (segment.base, page_size());
        // SAFETY: the part lies within the mapping, and nothing refers to the pages that it does not touch.
        unsafe {
            unmap(whole.as_ptr(), part.start / page * page);
            let end = part.end.next_multiple_of(page);
            unmap(whole.as_ptr().wrapping_add(end), len.saturating_sub(end));
            (segment.base, segment.len, segment.is_part) = (whole.add(part.start), part.len(), true);
        }
        Ok(segment)
    }

    /// Attaches a segment that this user made.
    pub fn attach_whole(id: i32) -> io::Result<Self> {
        // SAFETY: zeroes are a valid value of this plain structure.
        let mut status: libc::shmid_ds = unsafe { std::mem::zeroed() };
        // SAFETY: `status` is writable.
        if unsafe { libc::shmctl(id, libc::IPC_STAT, &mut status) } < 0 {
            return Err(io::Error::last_os_error());
        }
        if status.shm_perm.cuid != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("the segment is somebody else's"));
        }
        Self::map(id, status.shm_segsz)
    }

    fn map(id: i32, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let address = unsafe { libc::shmat(id, ptr::null(), 0) };
        let base = NonNull::new(address.cast::<u8>()).filter(|_| address as isize != -1);
        let base = base.ok_or_else(io::Error::last_os_error)?;
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
            // SAFETY: the range is our mapping, and this advice leaves its contents alone.
            unsafe { libc::madvise(address, len, advice) };
        }
        Ok(Self { id, base, len, process: std::process::id(), is_part: false })
    }

    /// A second handle on this mapping, which does not detach it.
    ///
    /// # Safety
    /// It is not used after `self` is dropped.
    pub unsafe fn alias(&self) -> Self {
        // No process has the id zero, so dropping the alias does nothing.
        Self { process: 0, ..*self }
    }

    /// What a peer passes to attach it.
    pub fn id(&self) -> i32 {
        self.id
    }

    /// The first byte. That of a whole segment is aligned to a page.
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether this is a forked child, in which the address is unmapped or belongs to something else.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let (base, before) = (self.base.as_ptr(), self.base.addr().get() % page_size());
        match (self.is_inherited(), self.is_part) {
            (true, _) => {}
            // SAFETY: these pages are what is left of the mapping, and pointers into them do not outlive `self`.
            (false, true) => unsafe { unmap(base.wrapping_sub(before), before + self.len) },
            // SAFETY: the address came from `shmat`, and pointers into the segment do not outlive `self`.
            (false, false) => _ = unsafe { libc::shmdt(base.cast()) },
        }
    }
}

/// # Safety
/// The range starts on a page, and is empty or belongs to a mapping that nothing will use there any more.
unsafe fn unmap(start: *mut u8, len: usize) {
    if len > 0 {
        // SAFETY: the range starts on a page, and nothing uses its pages any more.
        unsafe { libc::munmap(start.cast(), len) };
    }
}

/// The kernel's page size.
pub(crate) fn page_size() -> usize {
    // SAFETY: it takes no pointers, and cannot fail for this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Equal in processes that can attach each other's segments and ring each other's doorbells.
pub fn host_key() -> u64 {
    let namespace = |path| fs::read_link(path).unwrap_or_default().into_os_string().into_vec();
    hash_fields(&[
        &fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        &namespace("/proc/thread-self/ns/ipc"),
        &namespace("/proc/thread-self/ns/net"),
        &rustix::process::geteuid().as_raw().to_le_bytes(),
    ])
}

/// SipHash-1-3 of each field's length and bytes, which is the same whichever compiler built the rank.
fn hash_fields(fields: &[&[u8]]) -> u64 {
    let framed = fields.iter().map(|field| [&(field.len() as u64).to_le_bytes(), *field].concat());
    SipHasher13::new().hash(&framed.collect::<Vec<_>>().concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value is from CPython's SipHash-1-3, with a key of zeroes.
    #[test]
    fn the_host_key_is_a_fixed_function_of_its_fields() {
        assert_eq!(hash_fields(&[b"boot", b"ipc:[1]", b"", &1000u32.to_le_bytes()]), 0x41ff91d227ea2271);
    }

    #[test]
    fn a_forked_child_keeps_what_it_has_attached_in_the_place_of_an_inherited_segment() {
        let inherited = Segment::create(4096).unwrap();
        let mut status = -1;
        // SAFETY: the child only makes system calls, and reads what it has attached.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let own = libc::shmat(inherited.id, inherited.base.as_ptr().cast(), 0);
                drop(inherited);
                libc::_exit(own.cast::<i32>().read_volatile());
            }
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
        }
        assert_eq!(status, 0);
    }
}
