"""Objects by pickle."""

import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allhands
from jobs import threads


@threads(3)
def test_collectives_on_objects(world):
    rank = world.rank
    assert world.bcast_object({"rate": 0.1} if rank == 2 else None, root=2) == {"rate": 0.1}
    assert world.allgather_object("x" * 100 * rank) == ["", "x" * 100, "x" * 200]
    assert world.gather_object((rank,), root=1) == ([(0,), (1,), (2,)] if rank == 1 else None)
    assert world.scatter_object([None, "b", [3]] if rank == 0 else None) == [None, "b", [3]][rank]
    assert world.alltoall_object((rank, to) for to in range(3)) == [(source, rank) for source in range(3)]
    assert world.allreduce_object([rank]) == [0, 1, 2]
    assert world.allreduce_object(rank, max) == 2


@threads(2)
def test_large_arrays_arrive_writable_and_are_not_copied_again(world):
    value = [np.arange(100_001, dtype="u1"), np.arange(90_000.0).reshape(300, 300).T, np.arange(3)]
    world.send_object(value, 1 - world.rank, wait=False)
    for received in (world.recv_object(), world.bcast_object(value), world.allgather_object(value)[1]):
        for ours, theirs in zip(value, received, strict=True):
            assert_array_equal(theirs, ours)
            assert theirs.flags.writeable and theirs.flags.aligned
        assert received is value or not received[0].flags.owndata


@threads(2)
def test_an_object_past_two_gibibytes(world):
    length = 2**31 + 8
    value = None
    if world.rank == 0:
        value = np.zeros(length, "u1")
        value[-1] = 7
    received = world.bcast_object(value)
    assert (len(received), received[-2], received[-1]) == (length, 0, 7)


@threads(2)
def test_an_object_that_cannot_be_pickled_is_an_error_wherever_it_was_expected(world):
    value = threading.Lock() if world.rank == 0 else None
    for call in (
        lambda: world.bcast_object(value),
        lambda: world.allgather_object(value),
        lambda: world.gather_object(value, root=1),
        lambda: world.scatter_object([value] * 2),
        lambda: world.alltoall_object([value] * 2),
    ):
        expected = (TypeError, "cannot pickle") if world.rank == 0 else (allhands.InvalidArgument, "rank 0 .* pickle")
        with pytest.raises(expected[0], match=expected[1]):
            call()
    with pytest.raises(allhands.InvalidArgument, match="one object for each of the 2 ranks"):
        world.scatter_object([1, 2, 3])
    world.barrier()


@threads(1)
def test_a_plain_message_is_not_taken_for_an_object(world):
    for message in (b"", b"\xff" * 64, b"\1" + bytes(200), bytes(64)):
        world.send(message, 0)
        with pytest.raises(pickle.UnpicklingError, match="not sent as an object"):
            world.recv_object()
