"""The types of arguments and results."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, Self, TypeAlias

# Anything with the buffer protocol, DLPack or `__cuda_array_interface__`. NumPy declares none of them in a way that
# Python 3.11's checkers can see.
Buffer: TypeAlias = Any

# An entry for each rank, in elements: counts of blocks that follow each other, or ranges that lie anywhere.
Counts: TypeAlias = Iterable[int] | Iterable[range]

# An entry for each neighbour: a count, a range, or an index of the array.
Layout: TypeAlias = Iterable[int | range | slice | tuple[int | slice, ...]]

# A name such as "float32", or a dtype of NumPy or PyTorch.
DType: TypeAlias = Any

Op: TypeAlias = """Custom | Literal[
    "sum", "product", "min", "max", "avg", "minloc", "maxloc",
    "logical_and", "logical_or", "logical_xor", "bit_and", "bit_or", "bit_xor",
]"""


class Closable(abc.ABC):
    """Closes at the end of a `with` block."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Status(NamedTuple):
    """What a receive or a probe has found: the sender's rank, the tag, and the message's length in bytes."""

    source: int
    tag: int
    bytes: int


class Custom:
    """A reduction by a function of two NumPy arrays of `dtype`, which combines them element by element.

    It is called on pieces of the vectors, on any thread, and must not call allhands. It must be associative. Unless it
    is `commutative`, its left operand comes from lower ranks. If it raises an exception, the team is revoked.

        world.allreduce(array, op=allhands.Custom(numpy.gcd, "int64", commutative=True))
    """

    def __init__(self, function: Callable[[Any, Any], Any], dtype: Any, *, commutative: bool = False) -> None:
        import numpy

        self._dtype = numpy.dtype(dtype)
        self._function = function
        self._itemsize: int = self._dtype.itemsize
        self._commutative = commutative

    def _combine(self, left: bytes, right: bytes) -> Buffer:
        import numpy

        result = self._function(numpy.frombuffer(left, self._dtype), numpy.frombuffer(right, self._dtype))
        return numpy.ascontiguousarray(result, self._dtype.base)
