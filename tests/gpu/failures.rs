//! Deaths, deadlines and errors of the driver end an operation, and nothing is written afterwards.

use std::time::Duration;

use allhands::*;

use crate::assert_fails;
use crate::common::{Net, lookup, publish};
use crate::driver::{self, HeldStream, job};
use crate::memory::{Kind, Memory};

const LONG: usize = 3 << 20;

/// One operation for each way of staging, from rank 0 to rank 1 where it has a direction.
#[derive(Clone, Copy, Debug)]
enum Way {
    Segments,
    Streamed,
    Message,
}

impl Way {
    const ALL: [Self; 3] = [Self::Segments, Self::Streamed, Self::Message];

    fn run(self, team: &Team, data: &mut Memory<u32>) -> Result<()> {
        match (self, team.rank()) {
            (Self::Segments, _) => team.run(Allreduce::new(data, Sum)).map(drop),
            (Self::Streamed, _) => team.run(Bcast::new(data, 0)).map(drop),
            (Self::Message, 0) => team.run(SendTo::new(data, 1, 0)).map(drop),
            (Self::Message, _) => team.run(RecvFrom::new(data, 0, 0)).map(drop),
        }
    }
}

#[test]
fn a_deadline_ends_an_operation_whose_stream_is_stuck() {
    job(2, Net::Shm).run(|world| {
        for way in Way::ALL {
            let (team, held) = (world.duplicate().unwrap(), HeldStream::new());
            let stream = if world.rank() == 1 { held.stream() } else { cuda::Stream::DEFAULT };
            let mut data = Memory::on_stream(Kind::Device, &vec![world.rank() as u32 + 1; LONG], stream);
            world.barrier().unwrap();
            team.set_timeout((world.rank() == 1).then_some(Duration::from_millis(100)));
            let result = way.run(&team, &mut data).and_then(|()| team.barrier());
            // A receive that no message has matched yet just ends.
            team.revoke("the deadline has passed");
            held.release();
            world.barrier().unwrap();
            if world.rank() == 1 {
                assert_fails!(result, Timeout, "100ms");
                assert!(
                    data.read() == vec![2; LONG],
                    "{way:?} wrote before its stream was ready, or after its end"
                );
            }
        }
    });
}

#[test]
fn a_death_ends_an_operation_whose_stream_is_stuck() {
    for way in Way::ALL {
        job(2, Net::Shm).dies(0).run_bare(|rank| {
            let world = Context::from_env().unwrap().world();
            if rank == 0 {
                lookup("ready");
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                    .unwrap();
            }
            let held = HeldStream::new();
            let mut data = Memory::on_stream(Kind::Device, &[1; 9], held.stream());
            publish("ready", "");
            assert_fails!(way.run(&world, &mut data), PeerFailed, "rank 0");
            held.release();
        });
    }
}

#[test]
fn an_error_of_the_driver_names_its_call_on_all_ranks_and_no_copy_outlives_it() {
    if !driver::has_standin() {
        return;
    }
    job(2, Net::Shm).run(|world| {
        let calls = [("cuMemcpyAsync", 5), ("cuEventRecord", 5), ("cuEventQuery", 0)];
        for (way, (call, after)) in Way::ALL.into_iter().flat_map(|way| calls.map(|call| (way, call))) {
            for victim in 0..2 {
                let (team, mut data) =
                    (world.duplicate().unwrap(), Memory::new(Kind::Device, &vec![1; LONG]));
                if world.rank() == victim {
                    driver::fail(call, after, 700);
                }
                let result = way.run(&team, &mut data);
                assert_eq!(driver::count("outstanding work"), 0, "after {call} in {way:?}");
                driver::fail("", 0, 0);
                let (rank, cause) = (format!("on rank {victim}, {call}"), "CUDA_ERROR_ILLEGAL_ADDRESS (700)");
                assert_fails!(result.and_then(|()| team.barrier()), Transport, rank, cause);
                world.barrier().unwrap();
            }
        }
    });
}

#[test]
fn a_buffer_that_leaves_its_allocation_is_an_error() {
    job(2, Net::Shm).run(|world| {
        let data = Memory::new(Kind::Device, &[1u32]);
        // SAFETY: the length is wrong on purpose. Only the driver touches device memory, and it checks the range.
        let beyond = unsafe {
            cuda::DeviceBuffer::from_raw_parts(data.address() as *mut u32, LONG, cuda::Stream::DEFAULT)
        };
        let team = world.duplicate().unwrap();
        assert_fails!(
            team.run(Allreduce::new(beyond, Sum)),
            Transport,
            "cuMemcpyAsync",
            "CUDA_ERROR_INVALID_VALUE"
        );
        world.barrier().unwrap();
    });
}
