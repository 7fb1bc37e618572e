"""CUDA tensors. Run under torchrun, by scripts/interop-torch --cuda. The stand-in has no kernels, so these use none."""

import ctypes
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from test_cuda import call, get
from test_operations import assert_same, every_collective

pytestmark = [pytest.mark.usefixtures("world"), pytest.mark.filterwarnings("ignore")]


class Hold:
    """Keeps the current stream's later work from running, until `release`."""

    def __init__(self) -> None:
        self.word = ctypes.c_uint32.from_address(address := get("cuMemAllocHost_v2", 4))
        self.word.value = 0
        on_device = get("cuMemHostGetDevicePointer_v2", address, 0)
        call("cuStreamWaitValue32_v2", torch.cuda.current_stream().cuda_stream, on_device, 1, 0)

    def release(self) -> None:
        self.word.value = 1


def full(value: float, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full([1000], value, dtype=dtype).cuda()


def read_on_another_stream(tensor: Tensor) -> set[Any]:
    with torch.cuda.stream(torch.cuda.Stream()):
        return set(tensor.cpu().tolist())


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64], ids=str)
def test_collectives_equal_those_on_the_host(world: Any, dtype: torch.dtype, asynchronous: bool) -> None:
    got = every_collective(world, lambda tensor: tensor.to(dtype).cuda(), asynchronous=asynchronous)
    expected = every_collective(world, lambda tensor: tensor.to(dtype), asynchronous=False)
    assert all(tensor.is_cuda for tensor in got)
    assert_same([tensor.cpu() for tensor in got], expected)


def test_ranks_may_differ_in_their_device() -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    device = "cuda" if rank else "cpu"
    data, received = torch.arange(1 << 20).to(device), torch.empty(1 << 20, dtype=torch.int64, device=device)
    dist.all_reduce(data)
    ring = [dist.P2POp(dist.isend, data, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert torch.equal(received.cpu(), size * torch.arange(1 << 20))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_call_waits_for_the_current_stream(gloo: Any, dtype: torch.dtype) -> None:
    size = dist.get_world_size()
    data, fresh = full(0, dtype), full(1, dtype)
    with torch.cuda.stream(torch.cuda.Stream()):
        hold = Hold()
        data.copy_(fresh)
        work = dist.all_reduce(data, async_op=True)
    dist.barrier(gloo)
    assert not work.is_completed()
    hold.release()
    work.wait()
    assert read_on_another_stream(data) == {size}


def test_copied_results_are_in_place_although_the_stream_has_later_work() -> None:
    blocks = [full(-1) for _ in range(dist.get_world_size())]
    work = dist.all_gather(blocks, full(dist.get_rank()), async_op=True)
    hold = Hold()
    work.wait()
    found = [read_on_another_stream(block) for block in blocks]
    hold.release()
    assert found == [{rank} for rank in range(len(blocks))]


def test_the_waiter_of_a_future_sees_the_work_of_its_callback() -> None:
    """DDP's hooks rely on this."""
    data, copy, holds = full(1), full(0), []

    def hook(future: Any) -> Tensor:
        holds.append(Hold())
        return copy.copy_(future.value()[0])

    future = dist.all_reduce(data, async_op=True).get_future().then(hook)
    with torch.cuda.stream(torch.cuda.Stream()):
        future.wait()
        seen = torch.cuda.current_stream().record_event()
        is_early = seen.query()
        holds[0].release()
        assert not is_early and set(copy.cpu().tolist()) == {dist.get_world_size()}
