"""DDP, FSDP2 and DTensor give the results that they give on Gloo. Run under torchrun, on 4 ranks."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def network(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, 64), nn.Tanh(), nn.Linear(64, 7))


def samples(seed: int) -> Tensor:
    return torch.randn(8, 10, generator=torch.Generator().manual_seed(seed))


def train(model: nn.Module, batch: Tensor) -> list[Tensor]:
    """The weights after three steps."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).float().square().mean().backward()
        optimizer.step()
    return [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]


@pytest.fixture(scope="module")
def grids(world: Any) -> list[DeviceMesh]:
    """Two rows and two columns, on allhands and on Gloo."""
    names = "rows", "columns"
    ours = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    theirs = init_device_mesh("cpu", (2, 2), mesh_dim_names=names, backend_override=dict.fromkeys(names, "gloo"))
    assert [dist.get_backend(mesh.get_group("rows")) for mesh in (ours, theirs)] == ["allhands", "gloo"]
    return [ours, theirs]


@pytest.fixture(scope="module")
def lines(world: Any, gloo: Any) -> list[DeviceMesh]:
    """One-dimensional meshes of all ranks, on allhands and on Gloo."""
    return [DeviceMesh.from_group(group, "cpu") for group in (world, gloo)]


def compare(run: Callable[[Any], Any], ours_and_gloo: list[Any], tolerance: float = 1e-6) -> None:
    """Four ranks' floats may be added in another order than Gloo's, hence the tolerance."""
    ours, theirs = map(run, ours_and_gloo)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_ddp(world: Any, gloo: Any, options: dict[str, Any]) -> None:
    rank = dist.get_rank()
    compare(
        lambda group: train(DistributedDataParallel(network(rank), process_group=group, **options), samples(rank)),
        [world, gloo],
    )


def test_ddp_on_two_ranks_has_the_same_bits(grids: list[DeviceMesh]) -> None:
    def run(mesh: DeviceMesh) -> list[Tensor]:
        return train(DistributedDataParallel(network(), process_group=mesh.get_group("rows")), samples(dist.get_rank()))

    compare(run, grids, tolerance=0)


def test_ddp_equals_one_process(world: Any) -> None:
    alone = train(network(), torch.cat([samples(rank) for rank in range(world.size())]))
    torch.testing.assert_close(train(DistributedDataParallel(network()), samples(world.rank())), alone)


def test_ddp_hooks(world: Any, gloo: Any) -> None:
    def run(group: dist.ProcessGroup) -> list[list[Tensor]]:
        halves, low_rank = (DistributedDataParallel(network(), process_group=group) for _ in range(2))
        halves.register_comm_hook(group, default_hooks.fp16_compress_hook)
        # This hook starts collectives in the callbacks of futures, and waits for them there.
        low_rank.register_comm_hook(
            powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook
        )
        return [train(model, samples(dist.get_rank())) for model in (halves, low_rank)]

    compare(run, [world, gloo], tolerance=1e-4)


def test_ddp_with_sparse_gradients(world: Any, gloo: Any) -> None:
    def run(group: dist.ProcessGroup) -> list[Tensor]:
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Embedding(9, 3, sparse=True), process_group=group)
        return train(model, torch.arange(dist.get_rank() + 1))

    compare(run, [world, gloo])


def test_ddp_with_uneven_inputs(world: Any, gloo: Any) -> None:
    def run(group: dist.ProcessGroup) -> list[Tensor]:
        model = DistributedDataParallel(network(), process_group=group)
        with model.join():
            for _ in range(dist.get_rank()):
                train(model, samples(dist.get_rank()))
        return list(model.parameters())

    compare(run, [world, gloo])


def sharded(mesh: DeviceMesh, **options: Any) -> list[Tensor]:
    model = network()
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh, **options)
    return train(model, samples(dist.get_rank()))


def test_fsdp(lines: list[DeviceMesh]) -> None:
    compare(sharded, lines)


def test_fsdp_in_bfloat16(lines: list[DeviceMesh]) -> None:
    compare(lambda mesh: sharded(mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), lines, tolerance=1e-3)


def test_hybrid_fsdp(grids: list[DeviceMesh]) -> None:
    compare(sharded, grids, tolerance=0)


def test_tensor_parallel_inside_fsdp(grids: list[DeviceMesh]) -> None:
    def run(mesh: DeviceMesh) -> list[Tensor]:
        model = parallelize_module(network(), mesh["columns"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return train(fully_shard(model, mesh=mesh["rows"]), samples(mesh.get_local_rank("rows")))

    compare(run, grids, tolerance=0)


def test_dtensor_redistributes(lines: list[DeviceMesh]) -> None:
    def run(mesh: DeviceMesh) -> list[Tensor]:
        mine, placements = samples(dist.get_rank()), [Replicate(), Shard(0), Shard(1)]
        sources = [distribute_tensor(mine.clone(), mesh, [placement]) for placement in placements]
        sources += [DTensor.from_local(mine, mesh, [Partial(op)]) for op in ("sum", "max")]
        return [source.redistribute(mesh, [to]).to_local() + 0 for source in sources for to in placements]

    compare(run, lines)


def test_functional_collectives(world: Any, gloo: Any) -> None:
    def run(group: dist.ProcessGroup) -> list[Tensor]:
        mine = samples(dist.get_rank())
        results = [
            functional.all_reduce(mine, "sum", group),
            functional.broadcast(mine, 1, group),
            functional.all_to_all_single(mine, None, None, group),
            *functional.all_reduce_coalesced([mine, mine[0]], "min", group),
        ]
        return [result + 0 for result in results]

    compare(run, [world, gloo])
