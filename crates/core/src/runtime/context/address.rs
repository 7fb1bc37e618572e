//! What a context tells others about itself.

use bytemuck::{Pod, Zeroable};

use crate::digest::digest_words;
use crate::fabric::{LocalAddress, Preference, host_key, link_speed};
use crate::host::Cores;
use crate::process::Process;
use crate::settings::{AGREED, Values};
use crate::wire::PROTOCOL;
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"allhands";
/// In Mbit/s.
const SPEED_UNIT: u32 = 10;

fn in_speed_units(speed: u32) -> u16 {
    speed.div_ceil(SPEED_UNIT).try_into().unwrap_or(u16::MAX)
}

/// The part of fixed length. Its length and its first two fields are the same in every version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ContextAddress {
    magic: [u8; 8],
    protocol: u32,
    /// How far peers may send ahead.
    pub window: u32,
    pub id: u64,
    /// Equal on contexts that should be able to share memory, and unlike any other's without it.
    pub host: u64,
    /// The same for contexts that would share memory if their namespaces and users were the same.
    pub intended_host: u64,
    pub shm: LocalAddress,
    pub cores: Cores,
    pub single_copy: u8,
    network: u8,
    /// In units of [`SPEED_UNIT`]. Unless the settings give it, it is zero until the context needs a network.
    pub speed_units: u16,
    agreed: [u32; AGREED],
    pub process: Process,
}

impl ContextAddress {
    pub fn new(id: u64, settings: &Values, shm: Option<LocalAddress>) -> Self {
        let cores = Cores::here();
        let node = settings.node_id.as_deref().unwrap_or_default();
        let shared = |key: u64| if shm.is_some() { digest_words(node, [key]) } else { id };
        Self {
            magic: MAGIC,
            protocol: PROTOCOL,
            window: settings.window as u32,
            id,
            host: shared(host_key()),
            intended_host: shared(cores.machine),
            shm: shm.unwrap_or_default(),
            cores,
            single_copy: (shm.is_some() && settings.wants_single_copy()).into(),
            network: Preference::of(settings) as u8,
            speed_units: in_speed_units(settings.link_speed),
            agreed: settings.agreed().map(|(_, digest)| digest),
            process: Process::current(),
        }
    }

    /// Fills in the speed of this host's link. That lists its interfaces, which a job on one host does without.
    pub fn find_link_speed(&mut self, settings: &Values) {
        self.speed_units = in_speed_units(link_speed(settings, self.network()));
    }

    /// As [`link_speed`].
    pub fn link_speed(&self) -> u32 {
        u32::from(self.speed_units) * SPEED_UNIT
    }

    pub fn network(&self) -> Preference {
        Preference::decode(self.network)
    }

    pub fn set_network(&mut self, preference: Preference) {
        self.network = preference as u8;
    }

    /// Reads the fixed part at the start of rank `rank`'s bytes, and returns what follows it too.
    pub fn read<'a>(bytes: &'a [u8], rank: usize, settings: &Values) -> Result<(Self, &'a [u8])> {
        let parts = bytes.split_at_checked(size_of::<Self>()).filter(|_| bytes.starts_with(&MAGIC));
        let garbled = || {
            Error::invalid(format!(
                "the address of rank {rank} is not one that a context made; pass it on whole and unchanged"
            ))
        };
        let (address, rest) = parts.ok_or_else(garbled)?;
        let address: Self = bytemuck::pod_read_unaligned(address);
        if address.protocol != PROTOCOL {
            return Err(Error::settings(format!(
                "rank {rank} speaks protocol {} and this rank {PROTOCOL}; run the same version of allhands everywhere",
                address.protocol
            )));
        }
        match settings.agreed().into_iter().zip(address.agreed).find(|((_, ours), theirs)| ours != theirs) {
            Some(((name, _), _)) => Err(Error::settings(format!(
                "ALLHANDS_{name} differs between rank {rank} and this rank; give all ranks the same value"
            ))),
            None => Ok((address, rest)),
        }
    }
}

/// How a context is reached from other hosts: its network transport's address, or why it has none.
pub(super) type NetworkAddress<'a> = Result<&'a [u8], std::borrow::Cow<'a, str>>;

pub(super) fn write_network_address(address: NetworkAddress) -> Vec<u8> {
    let (usable, body) = match &address {
        Ok(address) => (1, *address),
        Err(cause) => (0, cause.as_bytes()),
    };
    [&[usable][..], &(body.len() as u32).to_le_bytes(), body].concat()
}

/// Ignores any padding after it.
pub(super) fn read_network_address(bytes: &[u8]) -> NetworkAddress<'_> {
    let parts = || {
        let (&[usable, len @ ..], rest) = bytes.split_first_chunk::<5>()?;
        Some((usable, rest.get(..u32::from_le_bytes(len) as usize)?))
    };
    match parts() {
        Some((1, address)) => Ok(address),
        Some((_, cause)) => Err(String::from_utf8_lossy(cause)),
        None => Err("its address is cut short".into()),
    }
}
