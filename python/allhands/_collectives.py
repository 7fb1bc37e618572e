"""A team's collectives on buffers. They call no helper, since a call in Python would show in their latency."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias, overload

from . import _native
from ._native import collective
from ._request import ENDED, Request
from ._types import Buffer, Counts, DType, Op

Blocks: TypeAlias = dict[int, memoryview]


def _blocks(outcome: tuple[_native.Memory, list[tuple[int, int, int]]]) -> Blocks:
    whole = memoryview(outcome[0])
    return {rank: whole[start : start + length] for rank, start, length in outcome[1]}


class Collectives:
    """The collectives of `Team`, whose documentation has what they share."""

    _native: _native.Team
    rank: int
    size: int

    def barrier(self, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """Ends on each rank only once all ranks have started it."""
        started = collective(self._native, "barrier", None, None, None, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def fanin(self, root: int = 0, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """Ends on the root only once all ranks have started it."""
        started = collective(self._native, "fanin", None, None, root, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def fanout(self, root: int = 0, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """Ends on each rank only once the root has started it."""
        started = collective(self._native, "fanout", None, None, root, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def bcast(self, data: Buffer, root: int = 0, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """Copies the root's `data` to that of every other rank."""
        started = collective(self._native, "bcast", data, None, root, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def allreduce(
        self, data: Buffer, out: Buffer = None, *, op: Op = "sum", dtype: DType = None,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """Combines all ranks' vectors element by element, and gives every rank the same result."""
        started = collective(self._native, "allreduce", data, out, None, op, dtype, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def reduce(
        self, data: Buffer, out: Buffer = None, *, root: int = 0, op: Op = "sum", dtype: DType = None,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """As `allreduce`, but only the root gets the result. Other ranks' `out` is ignored."""
        started = collective(self._native, "reduce", data, out, root, op, dtype, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def scan(
        self, data: Buffer, out: Buffer = None, *, op: Op = "sum", dtype: DType = None,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """Gives each rank the combination of its own vector and those of all lower ranks."""
        started = collective(self._native, "scan", data, out, None, op, dtype, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def exscan(
        self, data: Buffer, out: Buffer = None, *, op: Op = "sum", dtype: DType = None,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """Gives each rank the combination of all lower ranks' vectors. Rank 0's output stays as it is."""
        started = collective(self._native, "exscan", data, out, None, op, dtype, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def reduce_scatter(
        self, data: Buffer, out: Buffer = None, *, op: Op = "sum", dtype: DType = None,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """Combines vectors that have an equal block for each rank, and gives each rank its block.

        In place, the result replaces this rank's own block, and the other blocks are left unspecified.
        """
        started = collective(self._native, "reduce_scatter", data, out, None, op, dtype, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def reduce_scatterv(
        self, data: Buffer, out: Buffer = None, *, counts: Counts, op: Op = "sum", dtype: DType = None,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """A `reduce_scatter` whose blocks differ in length. `counts` describes `data`, alike on all ranks."""
        started = collective(self._native, "reduce_scatterv", data, out, None, op, dtype, counts, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def allgather(
        self, data: Buffer, out: Buffer = None, *, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """Gives every rank each rank's block, in rank order.

        In place, `data` has room for all blocks, and this rank's is already where it belongs.
        """
        started = collective(self._native, "allgather", data, out, None, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def allgatherv(
        self, data: Buffer, out: Buffer = None, *, counts: Counts, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """An `allgather` whose blocks differ in length. `counts` describes the output, alike on all ranks."""
        started = collective(self._native, "allgatherv", data, out, None, None, None, None, counts, wait, timeout)
        return ENDED if started is None else Request(started)

    def gather(
        self, data: Buffer, out: Buffer = None, *, root: int = 0, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """As `allgather`, but only the root gets the blocks. Elsewhere `data` is one block, and `out` is ignored."""
        started = collective(self._native, "gather", data, out, root, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def gatherv(
        self, data: Buffer, out: Buffer = None, *, counts: Counts | None = None, root: int = 0,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """A `gather` whose blocks differ in length. `counts` describes the root's output, and is ignored elsewhere."""
        started = collective(self._native, "gatherv", data, out, root, None, None, None, counts, wait, timeout)
        return ENDED if started is None else Request(started)

    def scatter(
        self, data: Buffer, out: Buffer = None, *, root: int = 0, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """Gives each rank its block of the root's `data`.

        On other ranks `data` is ignored and may be None; without `out` it is their output. The root needs no `out`.
        """
        started = collective(self._native, "scatter", data, out, root, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def scatterv(
        self, data: Buffer, out: Buffer = None, *, counts: Counts | None = None, root: int = 0,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """A `scatter` whose blocks differ in length. `counts` describes the root's `data`, and is ignored elsewhere."""
        started = collective(self._native, "scatterv", data, out, root, None, None, counts, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def alltoall(
        self, data: Buffer, out: Buffer = None, *, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """Sends block j of rank i to block i of rank j. All ranks work in place, or none does."""
        started = collective(self._native, "alltoall", data, out, None, None, None, None, None, wait, timeout)
        return ENDED if started is None else Request(started)

    def alltoallv(
        self, data: Buffer, out: Buffer = None, *, send_counts: Counts | None = None, recv_counts: Counts,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """An `alltoall` whose blocks differ in length. `send_counts` describes `data`, and `recv_counts` the output.

        In place, each block is swapped with one of the same length, and only `recv_counts` is used.
        """
        started = collective(
            self._native, "alltoallv", data, out, None, None, None, send_counts, recv_counts, wait, timeout
        )
        return ENDED if started is None else Request(started)

    @overload
    def sparse_exchange(self, messages: Mapping[int, Buffer], *, wait: Literal[True] = True) -> Blocks: ...
    @overload
    def sparse_exchange(self, messages: Mapping[int, Buffer], *, wait: Literal[False]) -> Request[Blocks]: ...
    def sparse_exchange(self, messages: Mapping[int, Buffer], *, wait: bool = True) -> Blocks | Request[Blocks]:
        """Sends a copy of each buffer to its rank, and returns the bytes from each rank that named this one."""
        outcome = _native.sparse_exchange(self._native, messages, wait)
        return _blocks(outcome) if wait else Request(outcome, _blocks)
