"""The backend for PyTorch 2.14 and later, which sits behind an ordinary process group."""

from __future__ import annotations

import functools
import time

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import allhands

from ._direct import DirectOperations
from ._group import DEVICES, NAME, Group, listed, seconds
from ._operations import Options
from ._work import reach_through_wrapper

_MONITORED_BARRIER_TAG = 1 << 32
# With TORCH_DISTRIBUTED_DEBUG=DETAIL, PyTorch keeps only the C++ half of a backend alive.
_open_backends: set[Backend] = set()


class Backend(DirectOperations, c10d.Backend):
    """A group's backend. PyTorch calls it."""

    # PyTorch 2.14 recurses without end on any of these that is left out.
    supports_shrinking = supports_splitting = True
    supports_coalescing = supports_reconfigure = supports_time_estimate = supports_window = False

    def __init__(self, group: Group) -> None:
        c10d.Backend.__init__(self, group.rank, group.size)
        self._group = group
        _open_backends.add(self)
        reach_through_wrapper()

    def abort(self) -> None:
        super().abort()
        _open_backends.discard(self)

    def shutdown(self) -> None:
        super().shutdown()
        _open_backends.discard(self)

    @property
    def options(self) -> c10d.Backend.Options:
        options = c10d.Backend.Options(NAME, self._group.timeout)
        options.global_ranks_in_group = self._group.global_ranks
        return options

    def get_error(self) -> c10d.ErrorType:
        try:
            self._group.team._native.check()
        except allhands.Timeout:
            return c10d.ErrorType.TIMEOUT
        except allhands.Error:
            return c10d.ErrorType.COMM_ERROR
        return c10d.ErrorType.SUCCESS

    def split(self, _store: dist.Store, ranks: list[int], options: c10d.Backend.Options) -> Backend | None:
        if self._group.rank in ranks:
            return Backend(self._group.subset(ranks, options._timeout))
        if torch.__version__ < (2, 16):
            # These versions crash when a backend that is written in Python returns None.
            raise allhands.Unsupported(
                f"split_group leaves out rank {self._group.rank}; use new_group, or PyTorch 2.16"
            )
        return None

    def shrink(self, excluded: list[int], flags: int = 0, options: c10d.Backend.Options | None = None) -> Backend:
        """The backend of the other ranks. Only they call it, and the excluded ranks may be dead or alive."""
        if flags & dist.distributed_c10d.SHRINK_ABORT:
            self._group.team.revoke(f"its process group was shrunk to exclude {listed(excluded)}")
        _label_shrunk_groups()
        survivors = sorted(set(range(self._group.size)) - set(excluded))
        return Backend(self._group.subset(survivors, options._timeout if options else self._group.timeout))

    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        """A barrier at which rank 0 names the ranks that do not come in time. The messages are PyTorch's usual ones."""
        team, rank = self._group.team, self._group.rank
        if rank != 0:
            try:
                team.send(b"", 0, _MONITORED_BARRIER_TAG)
                team.recv(bytearray(), 0, _MONITORED_BARRIER_TAG)
            except allhands.Error as error:
                raise dist.DistBackendError(
                    f"Rank {rank} successfully reached monitoredBarrier, but received errors while waiting for "
                    f"send/recv from rank 0: {error}"
                ) from error
            return
        limit = seconds(opts.timeout) or self._group.timeout.total_seconds()
        if missing := self._missing(time.monotonic() + limit, wait_all_ranks):
            complaint = f"{listed(missing).capitalize()} failed to pass monitoredBarrier in {limit * 1000:.0f} ms"
            team.revoke(complaint)
            raise allhands.Timeout(complaint)
        for peer in range(1, team.size):
            team.send(b"", peer, _MONITORED_BARRIER_TAG)

    def _missing(self, deadline: float, wait_all_ranks: bool) -> list[int]:
        """The ranks that have not reported by the deadline: all of them, or only the first."""
        team = self._group.team
        reports = {
            peer: team.recv(bytearray(), peer, _MONITORED_BARRIER_TAG, wait=False) for peer in range(1, team.size)
        }
        missing = []
        for peer, report in reports.items():
            try:
                report.wait(max(deadline - time.monotonic(), 0))
            except (TimeoutError, allhands.Timeout):
                missing.append(peer)
        return missing if wait_all_ranks else missing[:1]


@functools.cache
def _label_shrunk_groups() -> None:
    """PyTorch labels any shrunk group as Gloo's or NCCL's, and DDP then crashes by casting our backend to that class."""
    original = dist.distributed_c10d._create_shrunk_process_group

    @functools.wraps(original)
    def create(backend: c10d.Backend, *arguments: object, **named: object) -> dist.ProcessGroup:
        group = original(backend, *arguments, **named)
        if isinstance(backend, Backend):
            for device in DEVICES:
                group._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, backend)
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        return group

    dist.distributed_c10d._create_shrunk_process_group = create
