//! Values of any type that serde knows, with the feature `serde`.
//!
//! They travel as CBOR, in vectors of bytes. The team's methods, such as [`Team::allgather_value`], block. For the
//! other ways to run an operation, and for sparse exchanges and messages, [`encode`] and [`decode`] the bytes.
//!
//! ```
//! use allhands::{AllgatherVec, value};
//!
//! # allhands::threads(2, |world| {
//! let request = world.start(AllgatherVec::new(value::encode(&format!("rank {}", world.rank()))?))?;
//! let names: Vec<String> = request.wait()?.1.decode()?;
//! assert_eq!(names, ["rank 0", "rank 1"]);
//! # Ok(()) }).unwrap();
//! ```

use std::any::type_name;

use allhands_core::Irregular;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Blocks, Error, Result, Team};

/// A value's bytes.
pub fn encode<V: Serialize + ?Sized>(value: &V) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map(|()| bytes).map_err(|error| {
        let cause = match error {
            ciborium::ser::Error::Value(cause) => cause,
            ciborium::ser::Error::Io(cause) => cause.to_string(),
        };
        Error::invalid(format!("a `{}` could not be encoded: {cause}", type_name::<V>()))
    })
}

/// The value of these bytes.
pub fn decode<V: DeserializeOwned>(bytes: &[u8]) -> Result<V> {
    read(bytes, None)
}

fn read<V: DeserializeOwned>(mut bytes: &[u8], source: Option<usize>) -> Result<V> {
    use ciborium::de::Error::{RecursionLimitExceeded, Semantic};
    let cause = match ciborium::from_reader(&mut bytes) {
        Ok(value) if bytes.is_empty() => return Ok(value),
        Ok(_) => format!("{} bytes are left over", bytes.len()),
        Err(Semantic(_, cause)) => cause,
        Err(RecursionLimitExceeded) => "it is nested too deeply".into(),
        Err(_) => "they are not a whole encoded value".into(),
    };
    let source = source.map(|rank| format!(" from rank {rank}")).unwrap_or_default();
    Err(Error::invalid(format!(
        "the bytes{source} could not be decoded as a `{}`: {cause}",
        type_name::<V>()
    )))
}

impl Blocks<u8> {
    /// The value of each block, in rank order.
    pub fn decode<V: DeserializeOwned>(&self) -> Result<Vec<V>> {
        self.iter().map(|(rank, bytes)| read(bytes, Some(rank))).collect()
    }
}

/// Blocking collectives of values, with the feature `serde`.
///
/// A value that cannot be decoded is an [`InvalidArgument`](Error::InvalidArgument) on that rank alone.
impl Team {
    /// Gives every rank the root's value. Other ranks' arguments are ignored.
    pub fn bcast_value<V: Serialize + DeserializeOwned>(&self, value: Option<V>, root: usize) -> Result<V> {
        let kind = Irregular::BcastVec;
        let value = value.filter(|_| self.rank() == root);
        let mut bytes = match &value {
            Some(value) => self.encode_for(kind, value)?,
            None if self.rank() == root => {
                return Err(self.inner.refuse_irregular(kind, "the root has no value", true));
            }
            None => Vec::new(),
        };
        self.bcast_vec(&mut bytes, root)?;
        value.map_or_else(|| read(&bytes, Some(root)), Ok)
    }

    /// Gives the root each rank's value, in rank order, and the other ranks none.
    pub fn gather_value<V: Serialize + DeserializeOwned>(&self, value: &V, root: usize) -> Result<Vec<V>> {
        self.gather_vec(&self.encode_for(Irregular::GatherVec, value)?, root)?.decode()
    }

    /// Gives every rank each rank's value, in rank order.
    pub fn allgather_value<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        self.allgather_vec(&self.encode_for(Irregular::AllgatherVec, value)?)?.decode()
    }

    /// Sends value `j` to rank `j`, and returns the value that each rank has sent to this one.
    pub fn alltoall_value<V: Serialize + DeserializeOwned>(&self, values: &[V]) -> Result<Vec<V>> {
        let (kind, count, size) = (Irregular::AlltoallVec, values.len(), self.size());
        if count != size {
            let cause = format!("there are {count} values; give one for each of the {size} ranks");
            return Err(self.inner.refuse_irregular(kind, &cause, true));
        }
        let encoded = values.iter().map(|value| self.encode_for(kind, value)).collect::<Result<Vec<_>>>()?;
        self.alltoall_vec(encoded)?.decode()
    }

    /// A value that cannot be encoded counts as a refused call, so that the other ranks do not wait for it.
    fn encode_for<V: Serialize>(&self, kind: Irregular, value: &V) -> Result<Vec<u8>> {
        encode(value).map_err(|error| self.inner.refuse_irregular(kind, &error.to_string(), true))
    }
}
