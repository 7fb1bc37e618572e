"""Graphs, grids, and the exchange among neighbours."""

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import allhands
from allhands import NOBODY
from jobs import threads


@pytest.mark.parametrize("periodic", [(False, True), (True, False)])
@threads(6)
def test_a_halo_exchange_fills_the_ghost_cells(world, periodic):
    grid = world.grid([0, 0], periodic)
    assert (grid.shape, grid.coordinates) == ((3, 2), divmod(world.rank, 2))
    stencil = grid.graph([(-1, 0), (1, 0), (0, -1), (0, 1)])
    assert stencil.sources.count(NOBODY) == (world.rank not in (2, 3) if periodic[1] else 1)
    edges = [s_[1, 1:-1], s_[-2, 1:-1], s_[1:-1, 1], s_[1:-1, -2]]
    ghosts = [s_[0, 1:-1], s_[-1, 1:-1], s_[1:-1, :1], s_[1:-1, -1]]
    row, column = grid.coordinates
    for step, (height, width) in enumerate([(4, 3), (4, 3), (3, 4)]):
        whole = np.arange(1, 73).reshape(3 * height, 2 * width) + step
        for axis, wraps in enumerate(periodic):
            whole = np.pad(whole, [(1 - axis,) * 2, (axis,) * 2], "wrap" if wraps else "constant")
        expected = whole[row * height :, column * width :][: height + 2, : width + 2].copy()
        expected[:: height + 1, :: width + 1] = 0
        tile = np.pad(expected[1:-1, 1:-1], 1)
        stencil.exchange(tile, sent=edges, received=ghosts, wait=step == 0).wait()
        assert_array_equal(tile, expected)


@threads(3)
def test_any_graph_takes_counts_and_ranges(world):
    left, right = (world.rank - 1) % 3, (world.rank + 1) % 3
    graph = world.graph([left, NOBODY, left], [right, right])
    data, out = np.arange(3) + 10 * world.rank, np.full(7, -1)
    graph.exchange(data, out, sent=[1, 2], received=[range(5, 6), range(0), 2])
    assert out.tolist() == [10 * left + 1, 10 * left + 2, -1, -1, -1, 10 * left, -1]
    graph.exchange(data, out, received=[3, 1, s_[4:]])
    assert out.tolist() == [*range(10 * left, 10 * left + 3), -1, *range(10 * left, 10 * left + 3)]


@threads(2)
def test_mistakes_are_refused_and_spare_the_team(world):
    graph, tile = world.graph([1 - world.rank], [1 - world.rank]), np.zeros((2, 3))
    for cause, call in {
        "cannot hold exactly 2 ranks": lambda: world.grid([3, 0]),
        "the extent is -1": lambda: world.grid([-1]),
        "`periodic` has 2 entries": lambda: world.grid([2], [True, True]),
        "`offset` has 2 entries": lambda: world.grid([2]).neighbour([0, 1]),
        "the neighbour is None": lambda: world.graph([None], []),
        "from rank 0 to rank 1": lambda: world.graph([], [1 - world.rank]),
        "one entry for each of the 1 neighbours": lambda: graph.exchange(tile, sent=[1, 1], received=[1]),
        "`sent` must say": lambda: graph.exchange(tile, received=[1]),
        "send entry 0 overlap": lambda: graph.exchange(tile, sent=[s_[:1]], received=[s_[:, 0]]),
        "`data` and `out` overlap": lambda: graph.exchange(tile, tile[1], received=[3]),
        "reaches element 6": lambda: graph.exchange(tile, sent=[1], received=[range(6, 7)]),
        "indices 3..4 on axis 1": lambda: graph.exchange(tile, sent=[s_[0, 3]], received=[1]),
        "entry 0 of `sent`": lambda: graph.exchange(tile, sent=[s_[::2]], received=[1]),
        "entry 0 of `received`": lambda: graph.exchange(tile, sent=[1], received=[s_[0, 0, 0]]),
        "same dtype": lambda: graph.exchange(tile, np.zeros(6, int), received=[6]),
    }.items():
        with pytest.raises(allhands.InvalidArgument, match=cause):
            call()
    world.barrier()
