//! Collectives of values that serde knows.

use std::collections::BTreeMap;

use allhands::value::{decode, encode};
use serde::{Deserialize, Serialize, Serializer};

use super::*;
use crate::assert_fails;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Report {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    losses: BTreeMap<(usize, i128), f64>,
    extra: serde_json::Value,
}

fn report(from: usize, to: usize) -> Report {
    Report {
        note: (from % 2 == 1).then(|| "é".repeat(5000 * to)),
        losses: (0..from).map(|step| ((step, i128::MIN), 0.1 * to as f64)).collect(),
        extra: serde_json::json!({ "from": from, "list": [null, true] }),
    }
}

#[test]
fn values_arrive() {
    on_each_net(|world| {
        let (rank, root) = (world.rank(), world.size() - 1);
        let each = |report: &dyn Fn(usize) -> Report| (0..world.size()).map(report).collect::<Vec<_>>();
        let own = report(rank, 1);
        assert_eq!(world.bcast_value((rank != 1).then(|| report(rank, 1)), root).unwrap(), report(root, 1));
        assert_eq!(world.allgather_value(&own).unwrap(), each(&|from| report(from, 1)));
        let gathered = world.gather_value(&own, root).unwrap();
        assert_eq!(gathered, if rank == root { each(&|from| report(from, 1)) } else { Vec::new() });
        let received = world.alltoall_value(&each(&|to| report(rank, to))).unwrap();
        assert_eq!(received, each(&|from| report(from, rank)));
    });
}

#[derive(Debug, Deserialize)]
struct Secret;

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("it stays here"))
    }
}

#[test]
fn values_that_cannot_travel_are_named() {
    Job::new(2, Net::Shm).run(|world| {
        match world.rank() {
            0 => assert_fails!(world.allgather_value(&7u8), InvalidArgument, "from rank 1", "`u8`"),
            _ => assert_fails!(world.allgather_value(&"7".to_owned()), InvalidArgument, "from rank 0"),
        }
        assert_fails!(world.allgather_value(&Secret), InvalidArgument, "Secret", "it stays here");
        assert_fails!(world.alltoall_value(&[1]), InvalidArgument, "1 values", "2 ranks");
        world.barrier().unwrap();
        let team = world.duplicate().unwrap();
        let mut result = team.bcast_value(None::<u8>, 0).map(drop);
        if world.rank() == 0 {
            assert_fails!(result, InvalidArgument, "the root has no value");
            result = team.barrier();
        }
        assert_fails!(result, Mismatch, "rank 0 made bcast_vec(refused");
        world.barrier().unwrap();
    });
    let bytes = encode("text").unwrap();
    assert_fails!(decode::<String>(&bytes[..3]), InvalidArgument, "not a whole");
    assert_fails!(decode::<String>(&bytes.repeat(2)), InvalidArgument, "5 bytes are left over");
    assert_fails!(decode::<serde_json::Value>(&[0x81; 100_000]), InvalidArgument, "nested too deeply");
}
