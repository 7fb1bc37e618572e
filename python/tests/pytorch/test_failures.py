"""Dead ranks, time-outs, abort, shrink and restarts. The ranks are forked, so that PyTorch is imported only once."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch._dynamo  # DDP needs it, and it would take each rank seconds.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import allhands

needs_backend = pytest.mark.skipif(torch.__version__ < (2, 14), reason="before 2.14 PyTorch refuses this")
FORK = multiprocessing.get_context("fork")
# The watchdog ends a test long before the group's timeout could, so an error never comes from that.
WATCHDOG, GROUP_TIMEOUT = 100, timedelta(hours=1)
BRIEF = timedelta(milliseconds=200)


class Job:
    """Three ranks with a default group. One of them may kill itself."""

    size = 3

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.death, self.delay = FORK.Value("d", 0.0), FORK.Value("d", 0.0)
        self.barrier = FORK.Barrier(self.size)

    def join(self, rank: int) -> None:
        store = dist.FileStore(str(self.folder / "store"), -1)
        dist.init_process_group("allhands", store=store, rank=rank, world_size=self.size, timeout=GROUP_TIMEOUT)

    def run(self, body: Callable[[int], None], *, dead: int | None = None) -> None:
        def main(rank: int) -> None:
            torch.set_num_threads(1)
            self.join(rank)
            self.meet()
            body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()

        ranks = [FORK.Process(target=main, args=[rank]) for rank in range(self.size)]
        deadline = time.monotonic() + WATCHDOG
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        assert statuses == [-signal.SIGKILL if rank == dead else 0 for rank in range(self.size)]
        if self.delay.value:
            print(f"The last survivor knew of the death after {self.delay.value * 1000:.0f} ms.")

    def meet(self) -> None:
        """A barrier that does not use the backend."""
        self.barrier.wait(WATCHDOG)

    def die(self, *_: object) -> None:
        self.death.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    def noticed(self) -> None:
        """Records the longest time that a survivor took to learn of the death."""
        with self.delay.get_lock():
            self.delay.value = max(self.delay.value, time.monotonic() - self.death.value)


@pytest.fixture(params=["on", "off"], ids=["shm", "tcp"])
def job(request: pytest.FixtureRequest, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Job:
    monkeypatch.setenv("ALLHANDS_SHM", request.param)
    return Job(tmp_path)


def total(group: dist.ProcessGroup | None = None) -> int:
    tensor = torch.ones(1)
    dist.all_reduce(tensor, group=group)
    return int(tensor)


WAYS_TO_WAIT: dict[str, Callable[[], object]] = {
    "blocking": total,
    "work": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "future": lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
    "receive": lambda: dist.recv(torch.ones(1), 1),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_a_dead_rank_is_named(job: Job, way: str) -> None:
    def body(rank: int) -> None:
        if rank == 1:
            job.die()
        with pytest.raises(RuntimeError, match=r"failed: rank 1\b") as caught:
            WAYS_TO_WAIT[way]()
        job.noticed()
        assert way == "future" or isinstance(caught.value, allhands.PeerFailed) and caught.value.rank == 1

    job.run(body, dead=1)


def test_a_rank_that_dies_in_the_backward_pass_is_named(job: Job) -> None:
    def body(rank: int) -> None:
        layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
        for _ in range(2):
            model(torch.ones(2, 64)).sum().backward()
        loss = model(torch.ones(2, 64)).sum()
        job.meet()
        if rank == 1:
            layers[1].weight.register_hook(job.die)
        # The error comes from a bucket's future, or from starting a later bucket.
        with pytest.raises(RuntimeError, match=r"failed: rank 1\b"):
            loss.backward()
        job.noticed()

    job.run(body, dead=1)


def test_a_subgroup_names_the_global_rank_too(job: Job) -> None:
    def body(rank: int) -> None:
        with_victim, without = dist.new_group([1, 2]), dist.new_group([0, 1])
        job.meet()
        if rank == 2:
            job.die()
        if rank == 1:
            with pytest.raises(allhands.PeerFailed, match="Rank 1 of this process group is global rank 2"):
                total(with_victim)
        assert total(without) == 2

    job.run(body, dead=2)


@pytest.mark.parametrize("scope", ["group", "call"])
def test_a_timeout_names_the_late_rank(job: Job, scope: str) -> None:
    def body(rank: int) -> None:
        group, options = dist.new_group([0, 2]), dist.AllreduceOptions()
        job.meet()
        if rank == 0:
            if scope == "group":
                group.set_timeout(BRIEF)
            else:
                options.timeout = BRIEF
            with pytest.raises(allhands.Timeout, match=r"for rank 1\b"):
                group.allreduce([torch.ones(1)], options).wait()
        job.meet()
        assert total() == 3

    job.run(body)


def test_a_rank_that_does_not_join_is_named(job: Job) -> None:
    def body(rank: int) -> None:
        if rank == 0:
            with pytest.raises(allhands.BootstrapError, match="ranks 1, 2 of 3 did not join"):
                dist.new_group(timeout=BRIEF)
        assert total() == 3

    job.run(body)


def test_a_mismatch_shows_both_calls(job: Job) -> None:
    def body(rank: int) -> None:
        with pytest.raises(allhands.Mismatch, match=r"(?s)(?=.*allreduce\(5 x f32)(?=.*allreduce\(6 x f32)"):
            dist.all_reduce(torch.ones(5 + rank // 2))
        job.meet()

    job.run(body)


def test_abort_ends_the_calls_of_all_ranks(job: Job) -> None:
    def body(rank: int) -> None:
        group = dist.new_group()
        work = dist.irecv(torch.ones(1), (rank + 1) % job.size, group)
        job.meet()
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(work.wait)
            if rank == 0:
                dist.distributed_c10d._abort_process_group(group)
            with pytest.raises(allhands.Revoked, match="rank 0 .* aborted"):
                waiting.result()
        assert total() == 3

    job.run(body)


def test_destroying_withdraws_receives_and_the_store_can_be_used_again(job: Job) -> None:
    def body(rank: int) -> None:
        for _ in range(5):
            assert total(dist.new_group()) == 3
            work = dist.irecv(torch.ones(1), (rank + 1) % job.size)
            job.meet()
            dist.destroy_process_group()
            with pytest.raises(allhands.Error):
                work.wait()
            job.join(rank)

    job.run(body)


def test_survivors_make_a_new_group(job: Job) -> None:
    def body(rank: int) -> None:
        if rank == 0:
            job.die()
        with pytest.raises(allhands.PeerFailed):
            total()
        assert total(dist.new_group([1, 2], use_local_synchronization=True)) == 2

    job.run(body, dead=0)


@needs_backend
@pytest.mark.parametrize("flags", ["SHRINK_DEFAULT", "SHRINK_ABORT"])
def test_training_goes_on_after_shrinking(job: Job, flags: str) -> None:
    def body(rank: int) -> None:
        if rank == 1:
            job.die()
        with pytest.raises(allhands.PeerFailed) as caught:
            total()
        dist.shrink_group([caught.value.rank], shrink_flags=getattr(dist.distributed_c10d, flags))
        assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == 1

    job.run(body, dead=1)


@needs_backend
def test_shrinking_leaves_out_a_living_rank(job: Job) -> None:
    def body(rank: int) -> None:
        group = dist.new_group()
        job.meet()
        if rank != 2:
            assert total(dist.shrink_group([2], group)) == 2
        assert total() == 3

    job.run(body)


@needs_backend
def test_a_monitored_barrier_names_all_late_ranks(job: Job) -> None:
    def body(rank: int) -> None:
        backend: Any = dist.group.WORLD._get_backend(torch.device("cpu"))
        dist.monitored_barrier()
        assert backend.get_error().name == "SUCCESS"
        job.meet()
        with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass monitoredBarrier"):
            if rank == 0:
                dist.monitored_barrier(timeout=BRIEF, wait_all_ranks=True)
            else:
                dist.recv(torch.ones(1), 0)
        assert backend.get_error().name == "COMM_ERROR"
        job.meet()

    job.run(body)
