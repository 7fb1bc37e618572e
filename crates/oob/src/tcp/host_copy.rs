//! A copy of an allgather's result in a memory file, which the other ranks of the host read through `/proc`.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process;

use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create, open};
use rustix::process::{Resource, getrlimit};

use super::token;
use super::wire::{Location, Nonce};

fn file_name(name: Nonce) -> String {
    format!("allhands-{:032x}", u128::from_le_bytes(name))
}

/// Makes a copy, which can be read for as long as the file is open.
pub fn store(result: &[u8]) -> Option<(File, Location)> {
    // Writing past this limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < result.len() as u64) {
        return None;
    }
    let name = token::nonce().ok()?;
    let mut file = File::from(memfd_create(file_name(name), MemfdFlags::CLOEXEC).ok()?);
    file.write_all(result).ok()?;
    let fd = file.as_raw_fd() as u32;
    Some((file, Location { pid: process::id(), fd, name }))
}

/// Reads a copy, unless it is gone, another user's, or in another PID namespace or on another host.
pub fn fetch(Location { pid, fd, name }: Location) -> Option<Vec<u8>> {
    // The numbers may by now mean any file, so it is not opened for reading until its name is known.
    let handle = open(format!("/proc/{pid}/fd/{fd}"), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let is_right = fs::read_link(&path).ok()?.to_str()?.starts_with(&format!("/memfd:{}", file_name(name)));
    is_right.then(|| fs::read(path).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_file_is_read() {
        let (file, location) = store(b"result").unwrap();
        let (_other_file, other) = store(b"other").unwrap();
        assert_eq!(fetch(location).unwrap(), b"result");
        assert_eq!(fetch(Location { fd: other.fd, ..location }), None);
        drop(file);
        assert_eq!(fetch(location), None);
    }
}
