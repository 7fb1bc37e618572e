"""Graphs and grids of ranks, and the exchange among neighbours."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, Final, Literal, TypeAlias

from . import _native
from ._errors import InvalidArgument
from ._request import Request, requested
from ._types import Buffer, Layout


class Nobody(enum.Enum):
    """The type of `NOBODY`, the neighbour beyond the edge of a grid. It is not None, which means any rank."""

    NOBODY = enum.auto()


NOBODY: Final = Nobody.NOBODY
Neighbour: TypeAlias = int | Literal[Nobody.NOBODY]
# Neighbours, each with a key. Edges between the same ranks match in the order of their keys.
_Keyed: TypeAlias = Sequence[tuple[Neighbour, Any]]


class Graph:
    """This rank's `sources` and `destinations`, from `Team.graph` or `Grid.graph`."""

    def __init__(self, team: _native.Team, sources: _Keyed, destinations: _Keyed) -> None:
        def edges(keyed: _Keyed) -> list[tuple[int, int]]:
            ordered = sorted(enumerate(keyed), key=lambda pair: pair[1][1])
            return [(rank, entry) for entry, (rank, _) in ordered if rank is not NOBODY]

        self.sources = [neighbour for neighbour, _ in sources]
        self.destinations = [neighbour for neighbour, _ in destinations]
        making = _native.graph(team, (edges(sources), edges(destinations)), (len(sources), len(destinations)))
        self._team, self._native = team, Request[_native.Graph](making).wait()

    def exchange(
        self, data: Buffer, out: Buffer = None, *, sent: Layout | None = None, received: Layout, wait: bool = True
    ) -> Request[None]:
        """Sends a block of `data` to each destination, and receives one from each source, into `out` or in place.

        `sent` and `received` have an entry for each: a count, a `range` of elements, or an index of the array such as
        `numpy.s_[:, 1]`. Without `sent`, each destination gets all of `data`. The block of `NOBODY` stays as it is.
        It is a collective, but each rank waits only for its neighbours.
        """
        return requested(self._native.exchange(self._team, data, out, sent, received, wait))


class Grid:
    """A team's ranks in row-major order, from `Team.grid`. It has a `shape`, and this rank's `coordinates`."""

    def __init__(self, team: _native.Team, shape: Iterable[int], periodic: bool | Iterable[bool]) -> None:
        self._team = team
        self.shape = tuple(_native.grid_shape(team.size, list(shape)))
        self._periodic = self._of_axes("periodic", [periodic] * len(self.shape) if isinstance(periodic, int) else periodic)
        self.coordinates = tuple(
            team.rank // math.prod(self.shape[axis + 1 :]) % extent for axis, extent in enumerate(self.shape)
        )

    def neighbour(self, offset: Iterable[int]) -> Neighbour:
        """The rank at this offset from this one, or `NOBODY` if that lies beyond an axis that is not periodic."""
        rank = 0
        for axis, step in enumerate(self._of_axes("offset", offset)):
            place, extent = self.coordinates[axis] + step, self.shape[axis]
            if not (self._periodic[axis] or 0 <= place < extent):
                return NOBODY
            rank = rank * extent + place % extent
        return rank

    def graph(self, offsets: Iterable[Sequence[int]]) -> Graph:
        """The graph whose sources and destinations are both the neighbours at these offsets. It is a collective.

        List each offset with its opposite: the block that is sent toward one arrives as the receiver's for the other.
        """
        # Both ends order their edges by the direction in which the data travels.
        outgoing = [(self.neighbour(offset), list(offset)) for offset in offsets]
        return Graph(self._team, [(rank, [-step for step in offset]) for rank, offset in outgoing], outgoing)

    def _of_axes(self, name: str, values: Iterable[int]) -> list[int]:
        if len(values := list(values)) != len(self.shape):
            raise InvalidArgument(f"`{name}` has {len(values)} entries, but the grid has {len(self.shape)} axes")
        return values
