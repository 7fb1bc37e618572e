"""Remote memory, within a host and through the network."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allhands
from jobs import threads


@pytest.mark.parametrize("shm", [True, False])
def test_puts_gets_and_atomics(shm):
    def body(world):
        other = 1 - world.rank
        with world.window(4, np.int32) as window:
            remote, local = window[other], np.frombuffer(window.local.view(), "i4")
            assert (remote.rank, len(remote), remote.dtype) == (other, 4, "int32")
            remote.put(1, np.array([5], "i4"))
            remote.put(2, np.array([world.rank, 7], "i4"), implicit=True)
            world.flush()
            world.barrier()
            assert_array_equal(local, [0, 5, other, 7])
            world.barrier()

            assert remote.atomic(0, "add", -3) == 0
            assert remote.atomic(0, "compare_exchange", 9, expected=4) == -3
            assert remote.atomic(0, "compare_exchange", 12, expected=-3, wait=False).wait() == -3
            found = [remote.atomic(0, update, 10) for update in ("and", "xor", "or", "swap", "load")]
            assert found == [12, 8, 2, 10, 10]
            out = np.zeros(2, "i4")
            remote.get(0, out, wait=False).wait()
            assert_array_equal(out, [10, 5])

            window.alltoall(np.arange(4, dtype="i4") + 10 * world.rank)
            assert_array_equal(local, np.array([0, 1, 10, 11]) + 2 * world.rank)
            window.alltoallv(np.full(2, world.rank, "i4"), send_counts=[1, 1], recv_counts=[range(3, 4), range(1)])
            assert (local[0], local[3]) == (1, 0)
            world.barrier()
        assert local[0] == 1

    allhands.threads(2, body, shm=shm, devices="lo")


@threads(2)
def test_a_region_is_a_file(world):
    region = world.allocate_region(12)
    with world.unpack(world.allgather_object(region.key)[1 - world.rank]).open() as file:
        text = io.TextIOWrapper(io.BufferedRandom(file))
        text.write("one\ntwo\n")
        text.seek(0)
        assert text.readline() == "one\n"
        text.detach().detach()
        assert file.seek(-2, io.SEEK_END) == 10
        assert file.write(b"abcd") == 2
        with pytest.raises(OSError, match="ends after 12 bytes"):
            file.write(b"e")
        assert (file.seek(99), file.read(), file.seek(-99, io.SEEK_CUR)) == (12, b"", 0)
        assert file.read() == b"one\ntwo\n\0\0ab"
    with pytest.raises(ValueError, match="closed file"):
        file.read(1)
    world.barrier()
    assert region.view()[:3] == b"one"


@threads(2)
def test_wrong_access_is_refused(world):
    floats, integers = world.window(2, "float64"), world.window(2, "uint32")
    for cause, call in {
        "out of bounds": lambda: floats[0].put(1, np.ones(2)),
        "the index is -1": lambda: floats[0].get(-1, np.ones(1)),
        "`data` is int64, but the region is float64": lambda: floats[0].put(0, np.ones(1, "i8")),
        'no dtype "i8"': lambda: world.allocate_region(2, "i8"),
        "atomics need": lambda: floats[0].atomic(0, "add", 1),
        "does not fit in uint32": lambda: integers[0].atomic(0, "add", 2**32),
        "no atomic": lambda: integers[0].atomic(0, "times", 2),
        "only a region of bytes": floats[0].open,
        "key was refused": lambda: world.unpack(b"nonsense"),
        "could not allocate|the length is -1": lambda: world.window(world.rank - 1),
    }.items():
        with pytest.raises(allhands.InvalidArgument, match=cause):
            call()
    world.barrier()
