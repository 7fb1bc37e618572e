//! Which process a rank is, for messages that name it.

use std::fmt;

use bytemuck::{Pod, Zeroable};

/// A process id and a host name, as they travel in a context's address.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Process {
    pid: u32,
    /// The start of the name, padded with zeroes.
    host: [u8; 32],
}

impl Process {
    pub fn current() -> Self {
        let mut host = [0; 32];
        let system = rustix::system::uname();
        host.iter_mut().zip(system.nodename().to_bytes()).for_each(|(place, byte)| *place = *byte);
        Self { pid: std::process::id(), host }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn host(&self) -> String {
        String::from_utf8_lossy(&self.host).trim_end_matches('\0').escape_debug().to_string()
    }
}

/// A team member's process, and its rank in this context's world if it has one.
#[derive(Debug)]
pub(crate) struct Identity {
    pub world_rank: Option<usize>,
    pub process: Process,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rank) = self.world_rank {
            write!(f, "world rank {rank}, ")?;
        }
        write!(f, "pid {} on host {}", self.process.pid, self.process.host())
    }
}
