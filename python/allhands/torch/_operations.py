"""The operations of a process group, under the names and with the arguments that PyTorch gives them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import allhands

from ._call import Call
from ._group import NAME, Group, seconds
from ._work import Work

T = TypeVar("T")
Tensors = list[Tensor]

_Kind = dist.ReduceOp.RedOpType
OPERATORS = {
    _Kind.SUM: "sum",
    _Kind.AVG: "avg",
    _Kind.PRODUCT: "product",
    _Kind.MIN: "min",
    _Kind.MAX: "max",
    _Kind.BAND: "bit_and",
    _Kind.BOR: "bit_or",
    _Kind.BXOR: "bit_xor",
}


class Options(NamedTuple):
    """What the backend reads of PyTorch's options, of which there is a class for each collective."""

    asyncOp: bool = True
    timeout: timedelta | None = None
    rootRank: int = 0
    reduceOp: dist.ReduceOp = dist.ReduceOp(_Kind.SUM)


DEFAULTS = Options()


def _reduction(op: dist.ReduceOp, data: Tensor) -> tuple[str, Tensor]:
    """The library's operator for `op`, and what this rank contributes: `data`, or a scaled copy."""
    kind = op.op
    if name := OPERATORS.get(kind):
        return name, data
    if kind != _Kind.PREMUL_SUM:
        raise allhands.InvalidArgument(f"{kind} is no reduction")
    return "sum", data.clone().mul_(float(op.__getstate__()[1]))


def _only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise allhands.InvalidArgument(f"each rank passes one tensor or list of tensors, not {len(items)}")
    return items[0]


class Operations:
    """What `Backend` and `ProcessGroup` share. A call whose `opts.asyncOp` is false ends before it returns."""

    _group: Group

    def broadcast(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        call, root = self._begin(opts), opts.rootRank
        stage = call.input if root == self._group.rank else call.output
        call.start(self._group.team.bcast, stage(_only(tensors)), root=root)
        return self._end(call, tensors)

    def allreduce(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        if _only(tensors).is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        call = self._begin(opts, reduces=True)
        for tensor in tensors:
            out = call.in_place(tensor)
            op, data = _reduction(opts.reduceOp, out)
            call.start(self._group.team.allreduce, data, out, op=op)
        return self._end(call, tensors)

    def allreduce_sparse(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        """Adds up COO tensors. It always blocks, since the sizes of its buffers come from the other ranks."""
        if opts.reduceOp.op != _Kind.SUM:
            raise allhands.InvalidArgument(
                f"sparse tensors can only be summed, and the operation is {opts.reduceOp.op}"
            )
        mine = _only(tensors).detach().coalesce()
        blocking = Options(asyncOp=False, timeout=opts.timeout)
        counts = torch.empty(self._group.size, dtype=torch.int64)
        self.all_gather_single(counts, torch.tensor([len(mine.values())]), blocking)

        def rows_of_all(rows: Tensor) -> Tensor:
            gathered = rows.new_empty(int(counts.sum()), *rows.shape[1:])
            self.allgather([list(gathered.split(counts.tolist()))], [rows], blocking)
            return gathered

        indices, values = rows_of_all(mine.indices().T).T, rows_of_all(mine.values())
        with torch.no_grad():
            tensors[0].copy_(torch.sparse_coo_tensor(indices, values, mine.shape, check_invariants=True).coalesce())
        if mine.is_cuda:
            torch.cuda.current_stream(mine.device).synchronize()
        return self._end(self._begin(opts), tensors)

    def reduce(self, tensors: Tensors, opts: Options = DEFAULTS) -> Work | None:
        call, root = self._begin(opts, reduces=True), opts.rootRank
        out = (call.in_place if root == self._group.rank else call.input)(_only(tensors))
        op, data = _reduction(opts.reduceOp, out)
        call.start(self._group.team.reduce, data, out, op=op, root=root)
        return self._end(call, tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = DEFAULTS) -> Work | None:
        return self.allgather_coalesced([[block] for block in _only(outputs)], [_only(inputs)], opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options = DEFAULTS) -> Work | None:
        """`outputs[rank][index]` receives that rank's `inputs[index]`."""
        call, team = self._begin(opts), self._group.team
        if any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise allhands.InvalidArgument(f"each list of outputs needs as many tensors as the input's {len(inputs)}")
        for index, tensor in enumerate(inputs):
            blocks = [of_rank[index] for of_rank in outputs]
            counts = self._counts(blocks)
            if len(set(counts)) == 1:
                call.start(team.allgather, call.input(tensor), call.outputs(blocks))
            else:
                call.start(team.allgatherv, call.input(tensor), call.outputs(blocks), counts=counts)
        return self._end(call, [block for of_rank in outputs for block in of_rank])

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = DEFAULTS) -> Work | None:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = DEFAULTS) -> Work | None:
        call = self._begin(opts)
        for output, tensor in zip(outputs, inputs, strict=True):
            data = call.input(tensor)
            call.start(self._group.team.allgather, data, self._gathered(call, output, data))
        return self._end(call, outputs)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = DEFAULTS) -> Work | None:
        call, root = self._begin(opts), opts.rootRank
        blocks = self._like(_only(outputs), _only(inputs)) if root == self._group.rank else []
        out = call.outputs(blocks) if blocks else None
        call.start(self._group.team.gather, call.input(_only(inputs)), out, root=root)
        return self._end(call, blocks)

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = DEFAULTS) -> Work | None:
        call, root = self._begin(opts), opts.rootRank
        data = call.input(input)
        out = self._gathered(call, output, data) if root == self._group.rank else None
        call.start(self._group.team.gather, data, out, root=root)
        return self._end(call, [output])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = DEFAULTS) -> Work | None:
        call, root = self._begin(opts), opts.rootRank
        out = call.output(_only(outputs))
        data = call.inputs(self._like(_only(inputs), outputs[0])) if root == self._group.rank else out
        call.start(self._group.team.scatter, data, out, root=root)
        return self._end(call, outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = DEFAULTS) -> Work | None:
        call, team = self._begin(opts, reduces=True), self._group.team
        counts = self._counts(_only(inputs))
        op, data = _reduction(opts.reduceOp, call.inputs(inputs[0]))
        if len(set(counts)) == 1:
            call.start(team.reduce_scatter, data, call.output(_only(outputs)), op=op)
        else:
            call.start(team.reduce_scatterv, data, call.output(_only(outputs)), op=op, counts=counts)
        return self._end(call, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = DEFAULTS) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = DEFAULTS
    ) -> Work | None:
        call = self._begin(opts, reduces=True)
        for output, tensor in zip(outputs, inputs, strict=True):
            op, data = _reduction(opts.reduceOp, call.input(tensor))
            call.start(self._group.team.reduce_scatter, data, call.output(output, beside=data), op=op)
        return self._end(call, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = DEFAULTS) -> Work | None:
        call = self._begin(opts)
        counts = {"send_counts": self._counts(inputs), "recv_counts": self._counts(outputs)}
        call.start(self._group.team.alltoallv, call.inputs(inputs), call.outputs(outputs), **counts)
        return self._end(call, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Options = DEFAULTS,
    ) -> Work | None:
        call, team = self._begin(opts), self._group.team
        data = call.input(input)
        out = call.output(output, beside=data)
        if output_split_sizes or input_split_sizes:
            sent, received = self._split(data, input_split_sizes), self._split(out, output_split_sizes)
            call.start(team.alltoallv, data, out, send_counts=sent, recv_counts=received)
        else:
            call.start(team.alltoall, data, out)
        return self._end(call, [output])

    def barrier(self, opts: Options = DEFAULTS) -> Work | None:
        """As with Gloo, it also waits for this rank's earlier collectives."""
        call = self._begin(opts)
        call.start(self._group.team.barrier)
        if not self._group.running:
            return self._end(call, [])
        while self._group.running:
            call.follow(self._group.running.popleft())
        if call.blocks:
            call.wait()
        return self._end(call, [])

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        call = Call(self._group, blocks=False)
        call.start(self._group.team.send, call.input(_only(tensors)), rank, _user_tag(tag))
        return Work(call, tensors)

    def recv(self, tensors: Tensors, rank: int | None, tag: int) -> Work:
        call = Call(self._group, blocks=False)
        # A shorter message leaves the rest of the tensor as it was.
        call.start(self._group.team.recv, call.in_place(_only(tensors)), rank, _user_tag(tag))
        self._group.receives.add(call)
        return Work(call, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def abort(self) -> None:
        self._group.abort("its process group was aborted")

    def shutdown(self) -> None:
        self._group.close()

    def _get_sequence_number_for_group(self) -> int:
        return self._group.collectives

    def _set_sequence_number_for_group(self) -> None:
        """There is nothing to agree on: every rank counts from 0."""

    def _begin(self, opts: Options, *, reduces: bool = False) -> Call:
        self._group.collectives += 1
        return Call(self._group, blocks=not opts.asyncOp, timeout=seconds(opts.timeout), reduces=reduces)

    def _end(self, call: Call, outputs: Tensors) -> Work | None:
        if call.blocks:
            call.copy_out()
            return None
        running = self._group.running
        while running and running[0].is_done():
            running.popleft()
        running.append(call)
        return Work(call, outputs)

    def _gathered(self, call: Call, output: Tensor, data: Tensor) -> Tensor:
        """The buffer to gather in. FSDP passes this rank's block of it as the input, which needs no copy."""
        is_own_block = data.data_ptr() - output.data_ptr() == self._group.rank * data.nbytes
        return call.output(output, beside=None if is_own_block else data)

    def _counts(self, blocks: Tensors) -> list[int]:
        if len(blocks) != self._group.size:
            raise allhands.InvalidArgument(f"a list has {len(blocks)} tensors for {self._group.size} ranks")
        if len({block.dtype for block in blocks}) > 1:
            raise allhands.InvalidArgument(f"a list's tensors differ in type: {[block.dtype for block in blocks]}")
        return [block.numel() for block in blocks]

    def _like(self, blocks: Tensors, own: Tensor) -> Tensors:
        if set(counts := self._counts(blocks)) != {own.numel()}:
            raise allhands.InvalidArgument(f"the list's tensors have {counts} elements, and each needs {own.numel()}")
        return blocks

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The counts of elements for these numbers of rows, or for equal parts if there are none."""
        size = self._group.size
        rows = rows or [len(tensor) // size] * size
        if len(rows) != size or min(rows) < 0 or sum(rows) != len(tensor):
            raise allhands.InvalidArgument(
                f"the split sizes {rows} do not divide {len(tensor)} rows among {size} ranks"
            )
        return [count * math.prod(tensor.shape[1:]) for count in rows]


def _user_tag(tag: int) -> int:
    """PyTorch's tags are signed and have 32 bits. The tags above them are the backend's own."""
    return tag & 0xFFFF_FFFF
