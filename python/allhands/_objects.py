"""A team's collectives on Python objects. Each takes several steps, so they always block."""

from __future__ import annotations

import functools
import itertools
import operator
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from . import _native, _pickling
from ._collectives import Collectives
from ._errors import InvalidArgument

T = TypeVar("T")


class _Failure:
    """Travels in place of an object that its rank could not pickle, so that the ranks stay in step."""

    def __init__(self, rank: int, error: Exception) -> None:
        self._message = f"rank {rank} could not send its object: {type(error).__name__}: {error}"

    def __reduce__(self) -> tuple[Callable[[str], None], tuple[str]]:
        return _fail, (self._message,)


def _fail(message: str) -> None:
    raise InvalidArgument(message)


def _unpack_all(frames: memoryview, lengths: Sequence[int]) -> list[Any]:
    ends = itertools.accumulate(lengths)
    return [_pickling.unpack(frames[end - length : end]) for end, length in zip(ends, lengths, strict=True)]


def _allocate(length: int) -> memoryview:
    return memoryview(_native.Memory(length))


class ObjectCollectives(Collectives):
    """The collectives of `Team` on anything that can be pickled."""

    def bcast_object(self, value: T | None = None, root: int = 0) -> T:
        """Returns the root's object on every rank. Large arrays in it are sent without a copy."""
        parts: list[Any] = []
        failure = None
        if self.rank == root:
            try:
                parts = _pickling.dumps(value)
            except Exception as error:  # noqa: BLE001
                parts, failure = _pickling.dumps(_Failure(root, error)), error
        # One call tells the length of the pickle and the number of buffers, of which there are usually none.
        head = array("Q", [len(parts[0]), len(parts) - 1] if parts else [0, 0])
        self.bcast(head, root)
        lengths = array("Q", map(len, parts[1:])) if parts else array("Q", [0]) * head[1]
        if lengths:
            self.bcast(lengths, root)
        parts = parts or [_allocate(length) for length in (head[0], *lengths)]
        for part in parts:
            self.bcast(part, root)
        if failure is not None:
            raise failure
        result: T = value if self.rank == root else _pickling.loads(parts)  # type: ignore[assignment]
        return result

    def allgather_object(self, value: T) -> list[T]:
        """Returns each rank's object, in rank order."""
        (frame,), failure = self._pack([value], 1)
        lengths = array("Q", [len(frame)]) * self.size
        self.allgather(lengths)
        frames = _allocate(sum(lengths))
        self.allgatherv(frame, frames, counts=lengths)
        if failure is not None:
            raise failure
        return _unpack_all(frames, lengths)

    def gather_object(self, value: T, root: int = 0) -> list[T] | None:
        """Returns each rank's object on the root, and None elsewhere."""
        (frame,), failure = self._pack([value], 1)
        lengths = array("Q", [0]) * self.size
        self.gather(array("Q", [len(frame)]), lengths, root=root)
        frames = _allocate(sum(lengths))
        self.gatherv(frame, frames, counts=lengths, root=root)
        if failure is not None:
            raise failure
        return _unpack_all(frames, lengths) if self.rank == root else None

    def scatter_object(self, values: Iterable[T] | None = None, root: int = 0) -> T:
        """Returns this rank's entry of the root's `values`."""
        frames, failure = self._pack(values, self.size) if self.rank == root else ([], None)
        lengths, length = array("Q", map(len, frames)), array("Q", [0])
        self.scatter(lengths, length, root=root)
        frame = _allocate(length[0])
        self.scatterv(b"".join(frames), frame, counts=lengths, root=root)
        if failure is not None:
            raise failure
        result: T = _pickling.unpack(frame)
        return result

    def alltoall_object(self, values: Iterable[T]) -> list[T]:
        """Sends entry j of `values` to rank j, and returns what each rank has sent to this one."""
        sent, failure = self._pack(values, self.size)
        send_counts, recv_counts = array("Q", map(len, sent)), array("Q", [0]) * self.size
        self.alltoall(send_counts, recv_counts)
        frames = _allocate(sum(recv_counts))
        self.alltoallv(b"".join(sent), frames, send_counts=send_counts, recv_counts=recv_counts)
        if failure is not None:
            raise failure
        return _unpack_all(frames, recv_counts)

    def sparse_exchange_object(self, messages: Mapping[int, T]) -> dict[int, T]:
        """Sends each object to its rank, and returns the object from each rank that named this one."""
        frames, failure = self._pack(messages.values(), len(messages))
        received = self.sparse_exchange(dict(zip(messages, frames, strict=True)))
        if failure is not None:
            raise failure
        return {rank: _pickling.unpack(frame) for rank, frame in received.items()}

    def allreduce_object(self, value: T, op: Callable[[T, T], T] = operator.add) -> T:
        """Combines all ranks' objects from left to right, on every rank. Each rank holds them all meanwhile."""
        return functools.reduce(op, self.allgather_object(value))

    def _pack(self, values: Any, count: int) -> tuple[list[bytes], Exception | None]:
        """A frame for each of `count` objects. If pickling fails, each frame raises that error on its receiver."""
        try:
            frames = [_pickling.pack(value) for value in itertools.islice(values, count + 1)]
            if len(frames) != count:
                raise InvalidArgument(f"`values` needs one object for each of the {count} ranks")
        except Exception as error:  # noqa: BLE001
            return [_pickling.pack(_Failure(self.rank, error))] * count, error
        return frames, None
