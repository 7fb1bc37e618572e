"""The fast path for the commonest blocking calls, whose latency is mostly that of Python code.

It needs PyTorch 2.14, which accepts None for a call that has ended, and resolves negated views before it calls us.
"""

from __future__ import annotations

import torch.distributed as dist
from torch import Tensor

import allhands
from allhands._native import try_collective

from ._group import ZERO
from ._operations import DEFAULTS, OPERATORS, Operations, Options, Tensors
from ._work import Work

_SUM = dist.ReduceOp.SUM


class DirectOperations(Operations):
    """Passes tensors to the library as they are. A call that it declines takes the general path, which copies."""

    def broadcast(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        if len(tensors) == 1 and self._runs(opts, "bcast", tensors[0], None, opts.rootRank, None):
            return None
        return super().broadcast(tensors, opts)

    def allreduce(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        if len(tensors) == 1 and self._runs(opts, "allreduce", tensors[0], None, None, opts.reduceOp):
            return None
        return super().allreduce(tensors, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = DEFAULTS) -> Work | None:
        if self._runs(opts, "allgather", input, output, None, None):
            return None
        return super().all_gather_single(output, input, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = DEFAULTS) -> Work | None:
        if self._runs(opts, "reduce_scatter", input, output, None, opts.reduceOp):
            return None
        return super().reduce_scatter_single(output, input, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Options = DEFAULTS,
    ) -> Work | None:
        if not (output_split_sizes or input_split_sizes) and self._runs(opts, "alltoall", input, output, None, None):
            return None
        return super().all_to_all_single(output, input, output_split_sizes, input_split_sizes, opts)

    def barrier(self, opts: Options = DEFAULTS) -> Work | None:
        if not self._group.running and self._runs(opts, "barrier", None, None, None, None):
            return None
        return super().barrier(opts)

    def _runs(
        self, opts: Options, name: str, data: Tensor, out: Tensor, root: int | None, op: dist.ReduceOp | None
    ) -> bool:
        if opts.asyncOp or (opts.timeout or ZERO) > ZERO:
            return False
        group = self._group
        # Comparing costs half as much as a look-up.
        operator = None if op is None else "sum" if op == _SUM else OPERATORS.get(op.op)
        try:
            has_run = try_collective(group.team._native, name, data, out, root, operator)
        except allhands.PeerFailed as error:
            group.explain(error)
            raise
        group.collectives += has_run
        return has_run
