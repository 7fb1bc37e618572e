//! Calls that go from device to device by CUDA IPC, and when they fall back to staging.

use std::process::Command;
use std::time::Duration;

use allhands::*;
use allhands_core::ptx::Recipe;
use allhands_core::{Collective, Datatype, Op};

use crate::assert_fails;
use crate::collectives::{Case, same_bits};
use crate::common::{self, Job, Net, count, lookup, publish};
use crate::driver::{self, HeldStream};
use crate::memory::{Kind, Memory};

const COLLECTIVES: [Collective; 5] = [
    Collective::Allreduce,
    Collective::ReduceScatter,
    Collective::Allgather,
    Collective::Bcast,
    Collective::Alltoall,
];
const WARNING: &str = "CUDA IPC";

fn job(size: usize) -> Job {
    driver::job(size, Net::Shm).env("ALLHANDS_CUDA_IPC", "on")
}

/// How many calls go from device to device while `calls` runs.
fn direct_calls(team: &Team, calls: impl FnOnce()) -> u64 {
    let before = count(team, "cuda_ipc_calls");
    calls();
    count(team, "cuda_ipc_calls") - before
}

fn small_sum(team: &Team, kind: Kind) {
    Case { collective: Collective::Allreduce, count: 9, in_place: true }.compare(team, [kind; 2]);
}

#[test]
fn cuda_ipc_is_off_by_default_and_between_hosts() {
    for job in [driver::job(2, Net::Shm), driver::job(2, Net::Tcp).env("ALLHANDS_CUDA_IPC", "on")] {
        job.run(|world| assert_eq!(direct_calls(world, || small_sum(world, Kind::Device)), 0));
    }
}

/// The rule cuts an allreduce into segments whose blocks are each added in another order.
#[test]
fn five_collectives_go_directly_with_the_same_bits_as_on_the_host() {
    for size in [2, 3] {
        job(size).run(|world| {
            let team =
                world.tuned("allreduce:1k-inf:@flat_sra:segment=2k # reduce_scatter:segment=1k").unwrap();
            for kind in [Kind::Device, [Kind::Device, Kind::OtherDevice][world.rank() % 2]] {
                for (collective, count) in COLLECTIVES.into_iter().flat_map(|it| [(it, 1), (it, 1301)]) {
                    for in_place in [false, true] {
                        let case = Case { collective, count, in_place };
                        let is_staged = in_place && collective == Collective::Alltoall;
                        assert_eq!(
                            direct_calls(&team, || case.compare(&team, [kind; 2])),
                            !is_staged as u64,
                            "{case:?}"
                        );
                    }
                }
            }
        });
    }
}

fn compare_all_operations<T: Element>(team: &Team, values: &[u16])
where
    Sum: Operator<T>,
    Avg: Operator<T>,
    Product: Operator<T>,
    Min: Operator<T>,
    Max: Operator<T>,
{
    fn compare<T: Element>(team: &Team, values: &[T], operator: impl Operator<T> + Copy) {
        let expected = team.run(Allreduce::new(values.to_vec(), operator)).unwrap();
        let mut device = Memory::new(Kind::Device, values);
        assert_eq!(direct_calls(team, || _ = team.run(Allreduce::new(&mut device, operator)).unwrap()), 1);
        assert!(
            same_bits(&expected, &device.read()),
            "{}",
            std::any::type_name_of_val(&(values[0], operator))
        );
    }
    let values: Vec<T> = bytemuck::pod_collect_to_vec(values);
    compare(team, &values, Sum);
    compare(team, &values, Avg);
    compare(team, &values, Product);
    compare(team, &values, Min);
    compare(team, &values, Max);
}

#[test]
fn every_kernel_gives_the_bits_of_the_hosts() {
    job(3).run(|world| {
        let team = world.tuned("allreduce:@flat_sra:segment=1k").unwrap();
        let mut random = fastrand::Rng::with_seed(world.rank() as u64);
        let special = [0, 0, 0x8000, 0x7c00, 0xfc00, 0x7f80, 0xff80, 0x7ff0, 0xffff, 1];
        let word = |index| if index < 600 { special[random.usize(..special.len())] } else { random.u16(..) };
        let values: Vec<u16> = (0..1200).map(word).collect();
        compare_all_operations::<f32>(&team, &values);
        compare_all_operations::<f64>(&team, &values);
        compare_all_operations::<f16>(&team, &values);
        compare_all_operations::<bf16>(&team, &values);
        compare_all_operations::<i32>(&team, &values);
        compare_all_operations::<u32>(&team, &values);
        compare_all_operations::<i64>(&team, &values);
        compare_all_operations::<u64>(&team, &values);
    });
}

#[test]
fn nvidias_assembler_takes_every_kernel() {
    let Some(ptxas) = std::env::var_os("PTXAS") else {
        return common::skip("PTXAS is not set; scripts/ptxas installs it and prints its path");
    };
    let recipes =
        Datatype::ALL.into_iter().flat_map(|it| Op::ALL.map(|op| Recipe::new(it, op, 3, 2))).flatten();
    let recipes: Vec<_> = recipes.chain(Recipe::new(Datatype::F64, Op::Min, 16, 16)).collect();
    assert_eq!(recipes.len(), 8 * 5 + 1);
    // One module has them all, since each run of the assembler takes long to start.
    let mut module = String::new();
    for (index, ptx) in recipes.iter().map(|it| it.ptx()).enumerate() {
        let start = if index == 0 { 0 } else { ptx.find(".visible").unwrap() };
        module += &ptx[start..].replace(".entry reduce", &format!(".entry reduce{index}"));
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("all.ptx"), module).unwrap();
    for gpu in ["sm_75", "sm_90"] {
        let output = Command::new(&ptxas)
            .args(["-Werror", "-arch", gpu, "all.ptx"])
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn memory_that_cannot_be_mapped_is_staged_with_one_warning() {
    let outcome = job(2).run(|world| {
        for kind in [Kind::Host, Kind::Pinned, Kind::Pooled, Kind::Managed, Kind::Pooled] {
            let kind = if world.rank() == 1 { kind } else { Kind::Device };
            assert_eq!(direct_calls(world, || small_sum(world, kind)), 0);
        }
        assert_eq!(direct_calls(world, || small_sum(world, Kind::Device)), 1);
    });
    if let Some(outcome) = outcome {
        let warnings: Vec<_> = outcome.outputs.iter().map(|it| it.matches(WARNING).count()).collect();
        assert_eq!(warnings, [0, 1], "{:?}", outcome.outputs);
    }
}

/// Each rank has a GPU of its own, so both launch.
#[test]
fn a_failed_check_or_mapping_leaves_the_call_to_staging() {
    if !driver::has_standin() {
        return;
    }
    for cause in ["another result than the host's", "cuIpcOpenMemHandle", "cuModuleLoadData"] {
        let outcome = job(2).run(|world| {
            match cause {
                "cuIpcOpenMemHandle" => driver::fail("cuIpcOpenMemHandle_v2", 1, 1),
                "cuModuleLoadData" => driver::fail(cause, 0, 218),
                _ => driver::break_kernels(),
            }
            let kind = [Kind::Device, Kind::OtherDevice][world.rank()];
            assert_eq!(direct_calls(world, || (0..3).for_each(|_| small_sum(world, kind))), 0);
        });
        for output in outcome.into_iter().flat_map(|it| it.outputs) {
            assert!(output.matches(WARNING).count() == 1 && output.contains(cause), "{output}");
        }
    }
}

#[test]
fn one_rank_of_a_gpu_launches_and_mappings_are_kept_until_their_memory_is_replaced() {
    if !driver::has_standin() {
        return;
    }
    job(2).run(|world| {
        let total = |name| world.run(Allreduce::new(vec![driver::count(name)], Sum)).unwrap()[0];
        for round in 1..4u32 {
            let mut data = Memory::new(Kind::Device, &[round; 100]);
            let before = ["cuIpcOpenMemHandle_v2", "cuLaunchKernel", "cuModuleLoadData"].map(total);
            (0..10).for_each(|_| _ = world.run(Allreduce::new(&mut data, Sum)).unwrap());
            let checks = total("cuModuleLoadData") - before[2];
            assert!(total("cuIpcOpenMemHandle_v2") - before[0] <= 2 + checks);
            assert_eq!(total("cuLaunchKernel") - before[1], 10 + checks);
            assert_eq!(data.read(), [round << 10; 100]);
        }
    });
}

#[test]
fn ranks_that_are_threads_need_no_mapping() {
    job(1).run_bare(|_| {
        driver::library();
        let calls = threads(3, |world| Ok(direct_calls(world, || small_sum(world, Kind::Device))));
        assert_eq!(calls.unwrap(), [1; 3]);
    });
}

#[test]
fn a_deadline_ends_a_call_and_a_late_peer_writes_nothing() {
    job(2).run(|world| {
        let (team, held) = (world.duplicate().unwrap(), HeldStream::new());
        let stream = if world.rank() == 1 { held.stream() } else { cuda::Stream::DEFAULT };
        let mut data = Memory::on_stream(Kind::Device, &[1u32; 9], stream);
        team.set_timeout((world.rank() == 0).then_some(Duration::from_millis(50)));
        let result = team.scope(|scope| {
            let request = scope.start(Allreduce::new(&mut data, Sum))?;
            if world.rank() == 1 {
                lookup("ended");
                held.release();
            }
            request.wait().map(drop)
        });
        publish("ended", "");
        held.release();
        assert_fails!(result, Timeout, "50ms");
        world.barrier().unwrap();
        assert_eq!(data.read(), [1; 9]);
    });
}

/// Each rank has a GPU of its own, so all launch.
#[test]
fn a_rank_that_fails_or_dies_in_a_launch_ends_the_call_everywhere() {
    if !driver::has_standin() {
        return;
    }
    job(2).dies(1).run_bare(|rank| {
        let world = Context::from_env().unwrap().world();
        let mut data = Memory::new([Kind::Device, Kind::OtherDevice][rank], &[1u32; 20_000]);
        let team = world.duplicate().unwrap();
        team.run(Allreduce::new(&mut data, Sum)).unwrap();
        if rank == 1 {
            driver::fail("cuLaunchKernel", 0, 700);
        }
        assert_fails!(team.run(Allreduce::new(&mut data, Sum)), Transport, "on rank 1, cuLaunchKernel");
        assert_eq!(driver::count("outstanding work"), 0);
        world.barrier().unwrap();
        if rank == 1 {
            driver::fail("cuLaunchKernel", 0, driver::KILL);
        }
        assert_fails!(world.run(Allreduce::new(&mut data, Sum)), PeerFailed, "rank 1");
    });
}
