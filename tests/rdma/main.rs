//! The library over verbs. `scripts/rdma` runs these tests on an emulated machine with a Soft-RoCE device, and
//! anywhere else each says that it is skipped.

#[path = "../common/mod.rs"]
mod common;
#[path = "../suite/model.rs"]
#[allow(dead_code, reason = "the suite uses all of it")]
mod model;
#[path = "../suite/failures/strikes.rs"]
#[allow(dead_code, reason = "the suite uses all of it")]
mod strikes;

mod bad_input;
mod collectives;
mod datapath;
mod failures;
mod guest;
mod native;
mod open_mpi;
