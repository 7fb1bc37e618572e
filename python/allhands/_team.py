"""Teams: deriving them, and going on after a failure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, overload

from . import _native
from ._graph import Graph, Grid, Neighbour
from ._messages import Messages
from ._objects import ObjectCollectives
from ._remote import RemoteMemory
from ._request import Request, waited
from ._types import Closable

if TYPE_CHECKING:
    from ._context import Context, Listener


class Team(ObjectCollectives, Messages, RemoteMemory, Closable):
    """An ordered set of ranks that run collectives together. This is the rank `rank` of `size`.

    Collectives match by the order in which they start, so all ranks must start the same ones in the same order.
    Threads that run collectives at the same time need a team each, which `duplicate` provides.

    A buffer is anything C-contiguous with the buffer protocol or DLPack, and is used without a copy. Without `out`, a
    collective works in place. A reduction takes its type from the buffer, unless `dtype` names another. A collective
    also takes a list of buffers of one type, which it copies to one and back.

    A call blocks unless `wait=False`, and then returns a `Request`. After `timeout` seconds an operation fails, and
    revokes the team. So does Ctrl-C in a blocking call, except in a receive.
    """

    def __init__(self, native: _native.Team, context: Context) -> None:
        self._native = native
        self.context = context
        self.rank = native.rank
        self.size = native.size

    @overload
    def split(self, colour: int, key: int = 0, *, wait: Literal[True] = True) -> Team: ...
    @overload
    def split(self, colour: int, key: int = 0, *, wait: Literal[False]) -> Request[Team]: ...
    def split(self, colour: int, key: int = 0, *, wait: bool = True) -> Team | Request[Team]:
        """The team of the ranks that give this colour, ordered by key and then by rank. It is a collective."""
        return waited(Request(self._native.split(colour, key), self._child), wait)

    def subset(self, ranks: Iterable[int]) -> Team:
        """The team of these ranks, in this order. Only they call it, and it sends nothing."""
        return self._child(self._native.subset(ranks))

    def local(self) -> Team:
        """The team of the ranks that share memory with this one: those of its host."""
        return self._child(self._native.local())

    def duplicate(self) -> Team:
        """A team of the same ranks, with an order of calls of its own."""
        return self.tuned("")

    def tuned(self, rules: str) -> Team:
        """A team of the same ranks whose algorithms follow these rules first, such as "allreduce:@ring"."""
        return self._child(self._native.tuned(rules, None))

    def reproducible(self) -> Team:
        """A team of the same ranks whose reductions combine values in an order that depends only on its size."""
        return self._child(self._native.tuned("", True))

    def farm(self) -> Team:
        """A team of the same ranks, on which the loss of a rank fails only the operations that need it."""
        return self._child(self._native.farm())

    def graph(self, sources: Iterable[Neighbour], destinations: Iterable[Neighbour]) -> Graph:
        """The graph in which this rank receives from `sources` and sends to `destinations`. It is a collective.

        Several edges between two ranks match in order. If the ends of any edge disagree, all ranks get an error.
        """
        return Graph(self._native, [(it, 0) for it in sources], [(it, 0) for it in destinations])

    def grid(self, shape: Iterable[int], periodic: bool | Iterable[bool] = False) -> Grid:
        """The ranks as a grid, whose `periodic` axes wrap around. Extents of 0 are chosen. It sends nothing."""
        return Grid(self._native, shape, periodic)

    @overload
    def shrink(self, *, wait: Literal[True] = True) -> Team: ...
    @overload
    def shrink(self, *, wait: Literal[False]) -> Request[Team]: ...
    def shrink(self, *, wait: bool = True) -> Team | Request[Team]:
        """The team of the surviving ranks, in their order. It is a collective, and works on a revoked team."""
        return waited(Request(self._native.shrink(), self._child), wait)

    @overload
    def grow(
        self, listener: Listener | None = None, count: int = 1, *, timeout: float = 60, wait: Literal[True] = True
    ) -> Team: ...
    @overload
    def grow(
        self, listener: Listener | None = None, count: int = 1, *, timeout: float = 60, wait: Literal[False]
    ) -> Request[Team]: ...
    def grow(
        self, listener: Listener | None = None, count: int = 1, *, timeout: float = 60, wait: bool = True
    ) -> Team | Request[Team]:
        """The team of the surviving ranks, followed by newcomers that have called `Context.join`.

        It is a collective, and works on a revoked team. Usually one rank passes a listener: it waits up to `timeout`
        seconds for `count` newcomers, and admits those that have come. All ranks pass the same `timeout`.
        """
        native = None if listener is None else listener._native
        return waited(Request(self._native.grow(native, count, timeout), self._child), wait)

    @overload
    def agree(self, flag: bool, *, wait: Literal[True] = True) -> bool: ...
    @overload
    def agree(self, flag: bool, *, wait: Literal[False]) -> Request[bool]: ...
    def agree(self, flag: bool, *, wait: bool = True) -> bool | Request[bool]:
        """Whether `flag` is true on all surviving ranks. They all get the same answer, also on a revoked team."""
        return waited(Request[bool](self._native.agree(bool(flag))), wait)

    def revoke(self, reason: str) -> None:
        """Fails the team's running and later operations on all ranks, with an error that quotes `reason`."""
        self._native.revoke(reason)

    def set_timeout(self, timeout: float | None) -> None:
        """Fails each later operation of this rank on this team that takes more than `timeout` seconds."""
        self._native.set_timeout(timeout)

    def world_rank(self, rank: int) -> int | None:
        """A member's rank in the context's world, or None if it is not in that world."""
        return self._native.world_rank(rank)

    def last_algorithm(self) -> str | None:
        """The algorithm of the latest collective that this rank started on the team."""
        return self._native.last_algorithm()

    def transport(self, rank: int) -> str:
        """How data reaches a member: "self", "shm", "tcp" or "ucx"."""
        return self._native.transport(rank)

    def failed(self) -> list[int]:
        """The ranks that are known to have died or been cut off. One that has closed is not among them."""
        return self._native.failed()

    def alloc(self, size: int) -> memoryview:
        """Zeroed bytes, as for `numpy.frombuffer`, which ranks of this host read in place: large messages gain."""
        return memoryview(self.context._native.allocate(size))

    def close(self) -> None:
        """Drops the team now, instead of when it is collected. Operations that have started run on."""
        self._native.close()

    def __repr__(self) -> str:
        return f"<allhands.Team, rank {self.rank} of {self.size}>"

    def _child(self, native: _native.Team) -> Team:
        return Team(native, self.context)
