"""Every operation, against Gloo where it has it and otherwise against the definition. Run under torchrun."""

import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import reduce
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

import allhands

pytestmark = [pytest.mark.usefixtures("world"), pytest.mark.filterwarnings("ignore::FutureWarning")]
needs_backend = pytest.mark.skipif(torch.__version__ < (2, 14), reason="before 2.14 PyTorch refuses this")

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex64, torch.complex128]
Make = Callable[[Tensor], Tensor]


def values(rank: int, *shape: int) -> Tensor:
    """Whole numbers from 0 to 3, whose sums and products are exact in any order."""
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(rank))


def assert_same(got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in expected]
    assert [tensor.tolist() for tensor in got] == [tensor.tolist() for tensor in expected]


def every_collective(group: dist.ProcessGroup, make: Make, *, asynchronous: bool, count: int = 6) -> list[Tensor]:
    """Runs each collective on tensors that `make` has laid out, and returns all inputs and outputs."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    tensors: list[Tensor] = []
    works: list[Any] = []

    def new(*shape: int) -> Tensor:
        tensors.append(make(values(100 * rank + len(tensors), *shape)))
        return tensors[-1]

    def blocks(root: int = rank) -> list[Tensor] | None:
        return [new(count, 2) for _ in range(size)] if rank == root else None

    def run(collective: Callable[..., Any], *arguments: object, **options: object) -> None:
        works.append(collective(*arguments, group=group, async_op=asynchronous, **options))

    run(dist.broadcast, new(count, 2), group_src=size - 1)
    run(dist.all_reduce, new(count, 2))
    run(dist.all_gather, blocks(), new(count, 2))
    run(dist.all_gather_into_tensor, new(size * count, 2), new(count, 2))
    run(dist.gather, new(count, 2), blocks(1), group_dst=1)
    run(dist.scatter, new(count, 2), blocks(1), group_src=1)
    run(dist.reduce_scatter, new(count, 2), blocks())
    run(dist.reduce_scatter_tensor, new(count, 2), new(size * count, 2))
    run(dist.all_to_all_single, new(size * count, 2), new(size * count, 2))
    sent, received = [(rank + 2 * peer) % 3 for peer in range(size)], [(peer + 2 * rank) % 3 for peer in range(size)]
    run(dist.all_to_all_single, new(sum(received), 2), new(sum(sent), 2), received, sent)
    run(dist.barrier)
    for work in reversed(works) if asynchronous else ():
        assert work.wait()
    return tensors


@pytest.fixture(scope="module")
def from_gloo(gloo: dist.ProcessGroup) -> list[Tensor]:
    return every_collective(gloo, Tensor.float, asynchronous=False)


LAYOUTS: dict[str, Make] = {
    "contiguous": Tensor.float,
    "transposed": lambda tensor: tensor.float().T.contiguous().T,
    "with gaps": lambda tensor: tensor.float().repeat_interleave(2, dim=1)[:, ::2],
    "parameter": lambda tensor: torch.nn.Parameter(tensor.float()),
    "inference": torch.inference_mode()(Tensor.float),
}
if torch.__version__ < (2, 14):
    # Later versions hand every backend a copy of such a view.
    LAYOUTS["negated view"] = lambda tensor: torch._neg_view(-tensor.float())


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_collectives_equal_gloo(world: Any, from_gloo: list[Tensor], layout: str, asynchronous: bool) -> None:
    assert_same(every_collective(world, LAYOUTS[layout], asynchronous=asynchronous), from_gloo)


def test_ranks_may_differ_in_their_layouts(world: Any, from_gloo: list[Tensor]) -> None:
    make = LAYOUTS["with gaps" if dist.get_rank() % 2 else "contiguous"]
    assert_same(every_collective(world, make, asynchronous=False), from_gloo)
    data = torch.full([dist.get_world_size()], dist.get_rank())
    out = data if dist.get_rank() % 2 else torch.empty_like(data)
    dist.all_to_all_single(out, data)
    assert out.tolist() == list(range(len(out)))


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS, *FLOATS, *COMPLEX], ids=str)
def test_collectives_take_every_type(world: Any, from_gloo: list[Tensor], dtype: torch.dtype) -> None:
    got = every_collective(world, lambda tensor: tensor.to(dtype), asynchronous=False)
    assert_same(got, [tensor.to(dtype) for tensor in from_gloo])


@pytest.mark.parametrize("count", [0, 70_001])
def test_empty_and_long_tensors(world: Any, gloo: Any, count: int) -> None:
    ours, theirs = (every_collective(group, Tensor.float, asynchronous=True, count=count) for group in (world, gloo))
    assert all(map(torch.equal, ours, theirs))


def test_subgroups_equal_gloo() -> None:
    members = [0, 2, 3]
    groups = dist.new_group(members), dist.new_group(members, backend="gloo")
    if dist.get_rank() in members:
        assert dist.get_backend(groups[0]) == "allhands"
        ours, theirs = (every_collective(group, Tensor.float, asynchronous=False) for group in groups)
        assert_same(ours, theirs)
        dist.destroy_process_group(groups[0])
    dist.barrier()


DEFINITIONS: list[tuple[Any, Callable[[Tensor, Tensor], Tensor], list[torch.dtype]]] = [
    (ReduceOp.SUM, torch.add, [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]),
    (ReduceOp.PRODUCT, torch.mul, [torch.bool, *INTEGERS, *FLOATS]),
    (ReduceOp.MIN, torch.minimum, [torch.bool, *INTEGERS, *FLOATS]),
    (ReduceOp.MAX, torch.maximum, [torch.bool, *INTEGERS, *FLOATS]),
    (ReduceOp.BAND, torch.bitwise_and, [torch.bool, *INTEGERS]),
    (ReduceOp.BOR, torch.bitwise_or, [torch.bool, *INTEGERS]),
    (ReduceOp.BXOR, torch.bitwise_xor, [torch.bool, *INTEGERS]),
]


def check_reductions(op: Any, dtype: torch.dtype, result: Tensor) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    mine, result = values(rank, size, 16).to(dtype), result.to(dtype)
    everywhere, at_root, block = mine.clone(), mine.clone(), mine[0].clone()
    dist.all_reduce(everywhere, op)
    dist.reduce(at_root, 1, op)
    dist.reduce_scatter_tensor(block, mine, op)
    expected = [result, result if rank == 1 else mine, result[rank], values(rank, size, 16).to(dtype)]
    assert_same([everywhere, at_root, block, mine], expected)


@pytest.mark.parametrize(("op", "combine", "dtypes"), DEFINITIONS, ids=[case[0].name for case in DEFINITIONS])
def test_operators(op: Any, combine: Callable[[Tensor, Tensor], Tensor], dtypes: list[torch.dtype]) -> None:
    size = dist.get_world_size()
    for dtype in dtypes:
        wide = torch.bool if dtype is torch.bool else torch.int64
        check_reductions(op, dtype, reduce(combine, (values(rank, size, 16).to(wide) for rank in range(size))))


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_average_and_scaled_sum(dtype: torch.dtype) -> None:
    size = dist.get_world_size()
    total = torch.stack([values(rank, size, 16) for rank in range(size)]).sum(0)
    check_reductions(ReduceOp.AVG, dtype, total / size)
    for factor in 0.5, torch.tensor([0.5]):
        check_reductions(dist._make_nccl_premul_sum(factor), dtype, total / 2)


def test_lists_of_unequal_tensors() -> None:
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    gathered = [torch.zeros(peer, 2) for peer in ranks]
    dist.all_gather(gathered, values(rank, rank, 2).float())
    assert_same(gathered, [values(peer, peer, 2).float() for peer in ranks])

    block = torch.zeros(rank)
    dist.reduce_scatter(block, [torch.full([peer], float(rank)) for peer in ranks])
    assert block.tolist() == [sum(ranks)] * rank

    received = [torch.zeros(peer + 2 * rank) for peer in ranks]
    dist.all_to_all(received, [torch.full([rank + 2 * peer], 10.0 * rank + peer) for peer in ranks])
    assert [tensor.tolist() for tensor in received] == [[10 * peer + rank] * (peer + 2 * rank) for peer in ranks]


def test_input_inside_output() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    of_all = torch.stack([values(peer, size, 5) for peer in range(size)])
    for places in list(range(size)), [0] * size:
        whole = of_all[rank].clone()
        dist.all_gather_into_tensor(whole, whole[places[rank]])
        assert_same([whole], [of_all[list(range(size)), places]])

    whole, expected = of_all[rank].clone(), of_all[rank].clone()
    expected[rank] = of_all.sum(0)[rank]
    dist.reduce_scatter_tensor(whole[rank], whole)
    assert_same([whole], [expected])

    whole = of_all[rank].clone()
    dist.all_to_all_single(whole, whole)
    assert_same([whole], [of_all[:, rank]])


def test_coalesced_collectives() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    sums = [torch.full([count], rank) for count in (1, 3)]
    with dist._coalescing_manager():
        for tensor in sums:
            dist.all_reduce(tensor)
    assert [tensor.tolist() for tensor in sums] == [[sum(range(size))] * count for count in (1, 3)]

    lists = [[torch.zeros(count) for count in (1, 3)] for _ in range(size)]
    dist.all_gather_coalesced(lists, [torch.full([count], float(rank)) for count in (1, 3)], async_op=True).wait()
    assert [torch.cat(of_rank).tolist() for of_rank in lists] == [[peer] * 4 for peer in range(size)]


def test_sparse_allreduce_equals_gloo(world: Any, gloo: Any) -> None:
    rank = dist.get_rank()
    dense = values(rank, 9, 2).float() * (torch.arange(9) % 4 < rank)[:, None]
    ours, theirs = dense.to_sparse(1), dense.to_sparse(1)
    dist.all_reduce(ours, group=world)
    dist.all_reduce(theirs, group=gloo)
    assert_same([ours.indices(), ours.values()], [theirs.indices(), theirs.values()])


def test_objects_equal_gloo(world: Any, gloo: Any) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()

    def exchange(group: dist.ProcessGroup) -> list[Any]:
        mine = {"rank": rank, "text": "x" * 1000 * rank}
        everyones, at_root, scattered, received = [None] * size, [None] * size, [None], [None]
        shared = [mine, rank]
        dist.all_gather_object(everyones, mine, group)
        dist.broadcast_object_list(shared, 2, group)
        dist.gather_object(mine, at_root if rank == 1 else None, 1, group)
        dist.scatter_object_list(scattered, [(rank, peer) for peer in range(size)], 3, group)
        if rank % 2:
            dist.send_object_list([mine], rank - 1, group)
        else:
            dist.recv_object_list(received, rank + 1, group)
        return [everyones, shared, at_root, scattered, received]

    assert exchange(world) == exchange(gloo)


def test_messages_match_by_tag_and_do_not_block() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    after, before = (rank + 1) % size, (rank - 1) % size
    long, strided = torch.zeros(300_000), torch.zeros(3, 2)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.full_like(long, rank), after, tag=7),
            dist.P2POp(dist.isend, torch.full([3], rank + 0.5), after, tag=-1),
            dist.P2POp(dist.irecv, strided[:, 1], before, tag=-1),
            dist.P2POp(dist.irecv, long, before, tag=7),
        ]
    )
    for work in works:
        work.wait()
    assert long.unique().tolist() == [before]
    assert strided.tolist() == [[0, before + 0.5]] * 3


def test_receive_from_any_rank_names_the_sender() -> None:
    tensor = torch.tensor([dist.get_rank()])
    if dist.get_rank():
        dist.send(tensor, 0)
    else:
        senders = {dist.recv(tensor): tensor.item() for _ in range(1, dist.get_world_size())}
        assert senders == {rank: rank for rank in range(1, dist.get_world_size())}


def test_polling_and_waiting_with_a_timeout(gloo: Any) -> None:
    tensor = torch.ones(2, 2)[:, 0]
    if dist.get_rank() == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(milliseconds=1))
    dist.barrier(gloo)
    if dist.get_rank() != 0:
        work = dist.all_reduce(tensor, async_op=True)
    while not work.is_completed():
        pass
    assert tensor.tolist() == work.result()[0].tolist() == [dist.get_world_size()] * 2


def test_gloo_can_still_be_polled(gloo: Any) -> None:
    work = dist.all_reduce(torch.ones(1), group=gloo, async_op=True)
    work.wait()
    assert work.is_completed()
    assert work.result()[0].item() == dist.get_world_size()


def test_futures_complete_with_nobody_waiting_and_may_start_collectives() -> None:
    size, done = dist.get_world_size(), threading.Event()

    def again(future: Any) -> Tensor:
        tensor: Tensor = future.value()[0]
        dist.all_reduce(tensor)
        done.set()
        return tensor

    with torch.inference_mode():
        future = dist.all_reduce(torch.ones(2, 2)[:, 0], async_op=True).get_future().then(again)
    assert done.wait(120)
    assert future.wait().tolist() == [size * size] * 2


def test_barrier_ends_earlier_collectives_and_frees_their_tensors() -> None:
    gathered, mine = [torch.zeros(1) for _ in range(dist.get_world_size())], torch.ones(1)
    dist.all_gather(gathered, mine, async_op=True)
    dist.barrier()
    assert torch.cat(gathered).all()
    reference = weakref.ref(mine)
    del mine
    gc.collect()
    assert reference() is None


def test_short_forms(world: Any) -> None:
    tensor = torch.tensor([dist.get_rank()])
    world.allreduce(tensor, ReduceOp.MAX).wait()
    world.broadcast(tensor, 0).wait()
    world.allreduce([tensor]).wait()
    world.barrier().wait()
    assert tensor.item() == (world.size() - 1) * world.size()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dist.all_gather([torch.ones(1)], torch.ones(1)), "1 tensors for 4 ranks"),
        (lambda: dist.all_gather_into_tensor(torch.ones(7), torch.ones(2)), "refused"),
        (lambda: dist.all_gather_into_tensor(torch.ones(4).int(), torch.ones(1)), "type"),
        (lambda: dist.all_reduce(torch.ones(1), ReduceOp.BAND), "f32|float32"),
        (lambda: dist.all_reduce(torch.ones(1).to_sparse(), ReduceOp.MAX), "only be summed"),
        (lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4), [1, 1, 1, 2], [1] * 4), "do not divide 4 rows"),
        (lambda: dist.group.WORLD.broadcast(torch.ones(1), 9).wait(), "root is 9"),
    ],
)
def test_bad_arguments_leave_the_group_working(call: Callable[[], object], cause: str) -> None:
    with pytest.raises(allhands.InvalidArgument, match=cause):
        call()
    dist.barrier()


@needs_backend
def test_beside_another_backend() -> None:
    group = dist.new_group(backend="cpu:allhands,cuda:gloo")
    gc.collect()
    assert group._get_backend(torch.device("cpu")).name() == "allhands"
    assert group._get_backend(torch.device("cuda")).name() == "gloo"
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == dist.get_world_size()
    dist.monitored_barrier(group)


@needs_backend
def test_split(world: Any) -> None:
    ranks = [3, 1] if dist.get_rank() % 2 else [0, 2]
    half = world.split_group(ranks, group_name=f"half {ranks}")
    gc.collect()
    gathered = torch.zeros(2, dtype=torch.int64)
    dist.all_gather_into_tensor(gathered, torch.tensor([dist.get_rank()]), half)
    assert gathered.tolist() == ranks
    half.shutdown()
