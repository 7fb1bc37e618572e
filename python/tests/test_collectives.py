"""Every collective against NumPy, in each of its forms."""

import array

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allhands
from jobs import LIMIT, processes, threads

REDUCTIONS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "logical_and": np.logical_and,
    "logical_or": np.logical_or,
    "logical_xor": np.logical_xor,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
}


def vectors(world, length):
    """Row r is what rank r contributes."""
    return np.arange(world.size * length).reshape(world.size, length) * 7 % 1009


def check_equal_blocks(world, block, in_place, wait):
    rank, size, root = world.rank, world.size, world.size - 1
    rows, mine = vectors(world, size * block), slice(rank * block, (rank + 1) * block)

    def call(collective, data, length=size * block, **options):
        out = None if in_place else np.full(length, -1)
        data = data.copy()
        collective(data, out, wait=wait, **options).wait()
        return data if in_place else out

    assert_array_equal(call(world.allreduce, rows[rank]), rows.sum(0))
    assert_array_equal(call(world.scan, rows[rank]), rows[: rank + 1].sum(0))
    below, reduced = call(world.exscan, rows[rank]), call(world.reduce, rows[rank], root=root, op="max")
    if rank > 0:
        assert_array_equal(below, rows[:rank].sum(0))
    if rank == root:
        assert_array_equal(reduced, rows.max(0))
    assert_array_equal(call(world.alltoall, rows[rank]), rows[:, mine].ravel())
    part = call(world.reduce_scatter, rows[rank], block)
    assert_array_equal(part[mine] if in_place else part, rows.sum(0)[mine])

    diagonal = np.concatenate([rows[r, r * block : (r + 1) * block] for r in range(size)])
    assert_array_equal(call(world.allgather, rows[rank] if in_place else rows[rank, mine]), diagonal)
    gathered = call(world.gather, rows[rank] if in_place and rank == root else rows[rank, mine], root=root)
    if rank == root:
        assert_array_equal(gathered, diagonal)
    part = call(world.scatter, rows[rank] if rank == root else rows[rank, mine], block, root=root)
    assert_array_equal(part[mine] if in_place and rank == root else part, rows[root, mine])

    data = rows[rank].copy()
    world.bcast(data, root, wait=wait).wait()
    assert_array_equal(data, rows[root])
    for signal in (world.barrier, world.fanin, world.fanout):
        assert signal(wait=wait).wait() is None


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("in_place", [True, False])
@threads(3)
def test_collectives_of_equal_blocks(world, in_place, wait):
    for block in (0, 5, 9000):
        check_equal_blocks(world, block, in_place, wait)


@pytest.mark.parametrize("shm", ["on", "off"])
def test_collectives_between_processes(shm):
    processes(2, ALLHANDS_SHM=shm)(between_processes)(transport="shm" if shm == "on" else "tcp")


def between_processes(world, transport):
    for block in (1, 40_000):
        check_equal_blocks(world, block, in_place=False, wait=True)
    assert world.transport(1 - world.rank) in (transport, transport.replace("tcp", "ucx"))


@threads(3)
def test_collectives_of_unequal_blocks(world):
    rank, counts = world.rank, [2, 0, 3]
    own, whole = np.full(counts[rank], rank), np.array([0, 0, 2, 2, 2])

    out = np.full(5, -1)
    world.allgatherv(own, out, counts=np.array(counts))
    assert_array_equal(out, whole)
    out = np.full(7, rank)
    world.allgatherv(out, counts=[range(5, 7), range(0), range(1, 4)])
    assert_array_equal(out, [rank, 2, 2, 2, rank, 0, 0])

    out = np.full(5, -1)
    world.gatherv(own, out if rank == 1 else None, counts=counts if rank == 1 else None, root=1)
    assert_array_equal(out, whole if rank == 1 else -1)
    out = np.full(counts[rank], -1)
    world.scatterv(whole if rank == 2 else None, out, counts=counts, root=2)
    assert_array_equal(out, own)
    world.reduce_scatterv(whole + 1, out, counts=counts)
    assert_array_equal(out, 3 * (own + 1))

    out = np.full(3 * (rank + 1), -1)
    world.alltoallv(np.full(6, rank), out, send_counts=[1, 2, 3], recv_counts=[rank + 1] * 3)
    assert_array_equal(out, np.repeat([0, 1, 2], rank + 1))
    swapped = [rank + other for other in range(3)]
    data = np.full(sum(swapped), rank)
    world.alltoallv(data, recv_counts=swapped)
    assert_array_equal(data, np.repeat([0, 1, 2], swapped))


@threads(3)
def test_the_type_is_inferred(world):
    integers = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", np.longlong, bool]
    for dtype in [*integers, "f2", "f4", "f8", np.longdouble, ml_dtypes.bfloat16, "c8", "c16"]:
        rows = (vectors(world, 40) % 5 - 1).astype(dtype)
        ops = list(REDUCTIONS) if dtype in integers else ["sum", "product", "min", "max"]
        for op in ops[:2] if rows.dtype.kind == "c" else ops:
            data = rows[world.rank].copy()
            world.allreduce(data, op=op)
            expected = REDUCTIONS[op](REDUCTIONS[op](rows[0], rows[1]), rows[2]).astype(dtype)
            assert (data == expected).all(), (dtype, op)
            assert dtype is not bool or data.view("u1").max() <= 1


@threads(2)
def test_averages_pairs_and_named_types(world):
    data = array.array("d", [world.rank])
    world.allreduce(data, op="avg")
    assert data[0] == 0.5

    for dtype in ("f8,i8", "i4,u4"):
        pairs = np.array([(5 - world.rank, world.rank), (7, world.rank)], dtype)
        world.allreduce(pairs, op="minloc")
        assert pairs.tolist() == [(4, 1), (7, 0)]

    wide = bytearray((2**64 - 1).to_bytes(16, "little"))
    world.allreduce(wide, dtype="uint128")
    assert int.from_bytes(wide, "little") == 2**65 - 2


@threads(3)
def test_a_reduction_in_python_keeps_the_order_of_the_ranks(world):
    matrices = np.arange(3 * 500 * 4).reshape(3, 500, 2, 2) % 11
    data = matrices[world.rank].copy()
    request = world.allreduce(data, op=allhands.Custom(np.matmul, ("i8", (2, 2))), wait=False)
    request.wait()
    assert_array_equal(data, matrices[0] @ matrices[1] @ matrices[2])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@threads(2)
def test_an_exception_in_a_reduction_fails_the_team(world):
    with pytest.raises(allhands.Error, match="reduction"):
        world.allreduce(np.ones(4), op=allhands.Custom(lambda *_: 1 / 0, "f8"))


@threads(2)
def test_a_receive_that_is_collected_during_a_reduction_loses_no_message(world):
    def add(left, right):
        garbage.clear()
        return left + right

    garbage = [world.recv_object(1 - world.rank, wait=False)]
    world.allreduce(np.ones(1), op=allhands.Custom(add, float))
    garbage.clear()
    world.barrier()
    for word in "first", "second":
        world.send_object(word, 1 - world.rank)
    assert {world.recv_object(timeout=LIMIT / 2) for _ in range(2)} == {"first", "second"}


@pytest.mark.parametrize("count", [5, 100_000])
@threads(3)
def test_a_list_of_buffers_is_one_buffer(world, count):
    def cut(values):
        return [part.copy() for part in np.split(values, [world.rank, world.rank, 4])]

    values = np.arange(count, dtype="f4")
    sums, received = cut(values + world.rank), cut(values * (world.rank == 1))
    gathered = [np.zeros(count, "f4") for _ in range(world.size)]
    requests = [world.allreduce(sums, wait=False), world.allgather(cut(values + world.rank), gathered, wait=False)]
    world.bcast([part.tobytes() for part in received] if world.rank == 1 else received, 1)
    allhands.wait_all(requests)
    assert_array_equal(np.concatenate(sums), 3 * values + 3)
    assert_array_equal(np.concatenate(received), values)
    assert_array_equal(gathered, [values, values + 1, values + 2])


@threads(2)
def test_buffers_that_are_blocks_of_each_other_work_in_place(world):
    whole = np.full(4, world.rank)
    world.allgather(whole[2 * world.rank :][:2], whole)
    assert_array_equal(whole, [0, 0, 1, 1])
    world.allreduce(whole, whole)
    assert_array_equal(whole, [0, 0, 2, 2])


@threads(4)
def test_derived_teams(world):
    row = world.split(world.rank // 2, -world.rank)
    assert row.allgather_object(world.rank) == [[1, 0], [3, 2]][world.rank // 2]
    assert [row.world_rank(rank) for rank in range(3)] == [*row.allgather_object(world.rank), None]
    if world.rank != 1:
        assert world.subset([3, 0, 2]).allgather_object(world.rank) == [3, 0, 2]
    for team in (world.local(), world.duplicate(), world.reproducible()):
        assert team.allreduce_object(1) == 4
    with world.tuned("allreduce:@ring") as ring:
        ring.allreduce(np.ones(8))
        assert ring.last_algorithm() == "ring"
    with pytest.raises(allhands.Closed):
        ring.barrier()


@threads(2)
def test_allocated_memory_is_an_ordinary_buffer(world):
    data = np.frombuffer(world.alloc(1 << 20), "f4")
    data += world.rank + 1
    world.allreduce(data)
    assert_array_equal(data, 3)


@threads(3)
def test_a_sparse_exchange_tells_each_rank_its_sources(world):
    sent = [{2: np.arange(2, dtype="u1"), 1: b""}, {}, {1: b"abc", 2: b"self"}][world.rank]
    expected = [{}, {0: b"", 2: b"abc"}, {0: b"\0\1", 2: b"self"}][world.rank]
    assert world.sparse_exchange(sent) == world.sparse_exchange(sent, wait=False).wait() == expected
    assert world.sparse_exchange_object({0: [world.rank]}) == ({0: [0], 1: [1], 2: [2]} if world.rank == 0 else {})
    for wrong, cause in [({3: b""}, "rank 3"), ({-1: b""}, "destination is -1"), ({0: "text"}, "type str has neither")]:
        with pytest.raises(allhands.InvalidArgument, match=cause):
            world.sparse_exchange(wrong)
    world.barrier()
