"""The backend for PyTorch 2.11 to 2.13, where Python can only supply a whole process group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ._call import Call
from ._group import Group
from ._operations import Operations, Tensors
from ._work import Work


def _with_short_forms(name: str) -> Callable[..., Any]:
    """An operation that also has forms without options, such as `group.broadcast(tensor, root)`.

    PyTorch's own method turns those into the full form, and calls this one again.
    """

    def method(group: ProcessGroup, *arguments: Any, **named: Any) -> Any:
        is_full = "opts" in named or arguments and hasattr(arguments[-1], "asyncOp")
        return getattr(Operations if is_full else dist.ProcessGroup, name)(group, *arguments, **named)

    return method


class ProcessGroup(Operations, dist.ProcessGroup):
    """What `init_process_group` and `new_group` return."""

    def __init__(self, group: Group) -> None:
        dist.ProcessGroup.__init__(self, group.rank, group.size)
        self._group = group
        self._name = self._description = ""

    allgather = _with_short_forms("allgather")
    allreduce = _with_short_forms("allreduce")
    barrier = _with_short_forms("barrier")
    broadcast = _with_short_forms("broadcast")
    reduce_scatter = _with_short_forms("reduce_scatter")

    # The names before 2.13.
    _allgather_base = Operations.all_gather_single
    _reduce_scatter_base = Operations.reduce_scatter_single
    allgather_into_tensor_coalesced = Operations.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = Operations.reduce_scatter_single_coalesced
    alltoall_base = Operations.all_to_all_single

    # PyTorch keeps a group's name and description in its backends, and this group has none.
    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _end(self, call: Call, outputs: Tensors) -> Work:
        """These versions need a `Work` even for a call that has ended."""
        return super()._end(call, outputs) or Work(call, outputs)
