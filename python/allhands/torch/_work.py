"""The handle that PyTorch gets for an asynchronous call."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ._call import Call
from ._group import seconds


class _Search(threading.local):
    """While `found` is a list, `get_future` only adds its `Work` to it."""

    found: list[Work] | None = None


_search = _Search()


class Work(dist.Work):
    """An operation that is under way. Any thread may wait for it, any number of times."""

    def __init__(self, call: Call, outputs: list[Tensor]) -> None:
        super().__init__()
        self._call, self._outputs = call, outputs
        self._future: Future[list[Tensor]] | None = None
        # Holds the future that `_future` follows, until some thread takes it to complete it.
        self._trigger: list[Future[None]] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._call.wait(seconds(timeout))
        self._complete_future()
        return True

    def is_completed(self) -> bool:
        return self._call.is_done()

    def result(self) -> list[Tensor]:
        self._call.wait()
        return self._outputs

    def source_rank(self) -> int:
        """The rank in the group that a receive got its message from."""
        self._call.wait()
        return int(self._call.outcome.source)

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        """A future of the output tensors, which completes whether or not anybody waits."""
        if _search.found is not None:
            _search.found.append(self)
            return Future()
        if self._future is None:
            # With its devices, a future has its waiters' streams wait for the work that its callbacks have queued.
            trigger: Future[None] = Future(devices=list({tensor.device for tensor in self._outputs if tensor.is_cuda}))
            # Up to PyTorch 2.15, C++ callers such as DDP take `set_exception` for a result. They do see what a callback raises.
            self._future = trigger.then(lambda _: self.result())
            self._trigger.append(trigger)
            self._call.when_done(self._complete_future)
        return self._future

    def _complete_future(self) -> None:
        try:
            trigger = self._trigger.pop()
        except IndexError:
            return
        trigger.set_result(None)


def _behind(holder: dist.Work) -> Work | None:
    """Our `Work` inside PyTorch's wrapper, or None if that belongs to another backend."""
    found: list[Work] = []
    _search.found = found
    try:
        with contextlib.suppress(RuntimeError):
            holder.get_future()
    finally:
        _search.found = None
    return found[0] if found else None


@functools.cache
def reach_through_wrapper() -> None:
    """Makes polling, and receiving from any rank, work under PyTorch 2.14 and 2.15.

    Those hand users a C++ wrapper of our `Work` that passes on only `wait` and `get_future`. So `is_completed` would
    never turn true, and `recv` could not tell its sender. This replaces the missing methods on PyTorch's class by ones
    that find our `Work` through `get_future`. The work of other backends gets the original methods.
    """
    if torch.__version__ >= (2, 16):
        return

    def passed_on(name: str) -> Callable[[dist.Work], Any]:
        original = getattr(dist.Work, name)

        def method(holder: dist.Work) -> Any:
            ours = _behind(holder) if type(holder) is dist.Work else None
            return original(holder) if ours is None else getattr(ours, name)()

        method.__name__, method.__doc__ = name, original.__doc__
        return method

    for name in "is_completed", "result", "source_rank", "_source_rank":
        setattr(dist.Work, name, passed_on(name))
