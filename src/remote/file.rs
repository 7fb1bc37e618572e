//! A region as a file.

use std::io::{self, Read, Seek, SeekFrom, Write};

use super::Remote;

/// A region of bytes as a file of fixed length.
///
/// Seeks are clamped to the region. At its end a read returns nothing, and a write takes nothing. A write returns
/// when its bytes are there. An error holds the library's [`Error`](crate::Error).
///
/// ```
/// use std::io::{Read, Seek, SeekFrom, Write};
///
/// # let world = allhands::Context::from_env()?.world();
/// let region = world.register(b"0123456789".to_vec())?;
/// let mut file = allhands::RemoteFile::new(world.unpack(&region.key())?);
/// file.write_all(b"abc")?;
/// file.seek(SeekFrom::Current(-2))?;
/// let mut rest = String::new();
/// file.read_to_string(&mut rest)?;
/// assert_eq!(rest, "bc3456789");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct RemoteFile {
    remote: Remote<u8>,
    position: usize,
}

impl RemoteFile {
    /// Starts at the region's first byte.
    pub fn new(remote: Remote<u8>) -> Self {
        Self { remote, position: 0 }
    }

    /// Accesses as many of `wanted` bytes as are left, and moves past them.
    fn advance(
        &mut self,
        wanted: usize,
        access: impl FnOnce(&Remote<u8>, usize, usize) -> crate::Result<()>,
    ) -> io::Result<usize> {
        let len = wanted.min(self.remote.len() - self.position);
        if len > 0 {
            access(&self.remote, self.position, len).map_err(io::Error::other)?;
        }
        self.position += len;
        Ok(len)
    }
}

impl Read for RemoteFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.advance(buffer.len(), |remote, at, len| remote.get(at, &mut buffer[..len]))
    }
}

impl Write for RemoteFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.advance(bytes.len(), |remote, at, len| remote.put(at, &bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for RemoteFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let end = self.remote.len() as u64;
        let position = end.min(match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(distance) => (self.position as u64).saturating_add_signed(distance),
            SeekFrom::End(distance) => end.saturating_add_signed(distance),
        });
        self.position = position as usize;
        Ok(position)
    }
}
