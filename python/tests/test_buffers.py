"""What can be a buffer, and the errors for what cannot."""

import array
import ctypes
import gc
import mmap
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allhands
from jobs import threads


class Tensor:
    """Offers an array by DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldTensor(Tensor):
    """The same, as before version 1 of DLPack."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Patched(OldTensor):
    """The same with bytes of its DLTensor replaced, for what NumPy cannot export."""

    def __init__(self, array, offset, value):
        super().__init__(array)
        self.offset, self.value = offset, value

    def __dlpack__(self, stream=None):
        capsule = super().__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.memmove(address + self.offset, self.value, len(self.value))
        return capsule


DEVICE_TYPE, TYPE_CODE = 8, 20


def read_only(array):
    array.flags.writeable = False
    return array


@threads(2)
def test_anything_with_the_buffer_protocol(world):
    for data in (array.array("i", [3]), bytearray([3]), (ctypes.c_double * 1)(3), (ctypes.c_long * 1)(3)):
        world.allreduce(data)
        assert data[0] == 6
    scalar = np.array(2.5)
    world.allreduce(np.float64(world.rank + 1), scalar)
    assert scalar == 3

    with mmap.mmap(-1, 5) as pages:
        world.bcast(pages if world.rank else b"hello")
        assert pages[:] == (b"hello" if world.rank else bytes(5))
    for dtype in ("M8[s]", "U3", ">i4", [("Oh", "f4"), ("no", "u1")]):
        rows = np.arange(2).astype(dtype)
        out = np.zeros_like(rows)
        world.allgather(rows[world.rank :][:1], out)
        assert_array_equal(out, rows)


@pytest.mark.parametrize("kind", [Tensor, OldTensor])
@threads(2)
def test_a_dlpack_tensor_is_used_in_place_and_released(world, kind):
    for dtype in ("i2", "u8", "f2", "f4", "c16", "?"):
        data = np.ones((4, 1, 3), dtype)[1:]
        references = sys.getrefcount(data)
        world.allreduce(kind(data))
        assert_array_equal(data.base[:, 0, 0], np.array([1, 2, 2, 2]).astype(dtype))
        assert sys.getrefcount(data) == references
    world.allreduce(kind(np.ones((0, 3))))


@threads(2)
def test_bfloat16_by_dlpack(world):
    bits = (np.array([1.5, -20], "f4").view("u4") >> 16).astype("u2")
    world.allreduce(Patched(bits, TYPE_CODE, b"\4"))
    assert_array_equal((bits.astype("u4") << 16).view("f4"), [3, -40])


SHARED = np.ones(6)
REFUSALS = {
    "is read-only": [
        lambda team: team.allreduce(read_only(np.ones(4))),
        lambda team: team.allreduce(Tensor(read_only(np.ones(4)))),
        lambda team: team.allreduce([np.ones(4), read_only(np.ones(4))]),
        lambda team: team.allgather(b"a", b"ab"),
        lambda team: team.recv(b"ab"),
    ],
    "not C-contiguous": [
        lambda team: team.allreduce(np.ones(8)[::2]),
        lambda team: team.allreduce(np.ones((2, 3)).T),
        lambda team: team.allreduce(Tensor(np.ones(8)[::-1])),
        lambda team: team.send(memoryview(b"abcd")[::2], 0),
    ],
    "holds Python objects": [
        lambda team: team.bcast(np.array([1, "a"], object)),
        lambda team: team.bcast(np.zeros(2, "f8,O")),
        lambda team: team.bcast(np.zeros(2, "M8[s],O")),
        lambda team: team.bcast(np.array(["a"], "T")),
    ],
    "`root` and `op` by keyword": [lambda team: team.allreduce(np.ones(1), "max")],
    "type float has neither": [lambda team: team.allreduce(1.0), lambda team: team.allreduce([np.ones(2), 1.0])],
    "an empty list": [lambda team: team.allreduce([])],
    "is float64 and `data.1.` is int64": [lambda team: team.allreduce([np.ones(2), np.ones(2, int)])],
    "device's memory": [lambda team: team.allreduce(Patched(np.ones(4), DEVICE_TYPE, b"\x08"))],
    "dtype is not a number": [
        lambda team: team.allreduce(np.ones(4, np.dtype("f8").newbyteorder())),
        lambda team: team.allreduce(np.zeros(4, "M8[s]")),
        lambda team: team.allreduce(np.zeros(4, "f8,i4")),
    ],
    "no average": [lambda team: team.allreduce(np.ones(4, bool), op="avg")],
    'no dtype "f7"': [lambda team: team.allreduce(bytearray(8), dtype="f7")],
    "7 bytes are not a whole number of float32": [lambda team: team.allreduce(bytearray(7), dtype=np.float32)],
    "no op 'mean'": [lambda team: team.allreduce(np.ones(4), op="mean")],
    "bit_and": [lambda team: team.allreduce(np.ones(4), op="bit_and")],
    "`data` is float64 and `out` is float32": [lambda team: team.allreduce(np.ones(4), np.ones(8, "f4"))],
    "`data` has 4 elements and `out` has 3, but `out` needs 4": [lambda team: team.allreduce(np.ones(4), np.ones(3))],
    "`out` needs 6": [lambda team: team.allgather(np.ones(3), np.ones(4))],
    "3 elements do not make 2 equal blocks": [lambda team: team.alltoall(np.ones(3))],
    "overlap": [
        lambda team: team.allreduce(SHARED[:4], SHARED[1:5]),
        lambda team: team.reduce_scatter(SHARED[:4], SHARED[2 * team.rank :][:2]),
        lambda team: team.alltoallv(SHARED, SHARED, send_counts=[3, 3], recv_counts=[3, 3]),
        lambda team: team.allgatherv(np.ones(4), counts=[range(2), range(1, 3)]),
        lambda team: team.sendrecv(SHARED, 0, SHARED),
    ],
    "one count or range for each of the 2 ranks": [
        lambda team: team.allgatherv(np.ones(4), counts=[4]),
        lambda team: team.allgatherv(np.ones(4), counts=iter(int, 1)),
        lambda team: team.alltoallv(np.ones(4), np.ones(4), recv_counts=[2, 2]),
    ],
    "entry 1 of counts": [
        lambda team, bad=bad: team.allgatherv(np.ones(4), counts=[2, bad])
        for bad in (3, -1, 2**64 - 1, 2**70, 1.0, range(0, 4, 2), range(-1, 1), range(2**70))
    ],
    "the root is": [lambda team: team.bcast(np.ones(4), 2), lambda team: team.bcast(np.ones(4), -1)],
    "the tag is -1": [lambda team: team.send(b"", 0, -1)],
    "the timeout is": [lambda team: team.barrier(timeout=-1), lambda team: team.send(b"", 0, timeout=float("nan"))],
    "`data` is None": [lambda team: team.allreduce(None)],
}


@threads(2)
def test_a_refusal_names_its_cause_and_spares_the_team(world):
    for cause, calls in REFUSALS.items():
        for call in calls:
            with pytest.raises(allhands.InvalidArgument, match=cause):
                call(world)
    assert world.allreduce_object(1) == 2


@threads(2)
def test_a_refusal_on_one_rank_is_an_error_on_the_other(world):
    if world.rank == 0:
        with pytest.raises(ValueError, match="read-only"):
            world.allreduce(read_only(np.ones(4)))
    with pytest.raises(allhands.Mismatch):
        world.allreduce(np.ones(4))
        world.barrier()


@threads(2)
def test_a_request_keeps_its_buffer_alive_and_in_place_until_it_ends(world):
    signals = world.duplicate()
    if world.rank == 1:
        signals.barrier()
        for _ in range(2):
            data = np.ones(100_000, "u1")
            world.allreduce(data)
            assert_array_equal(data, 3)
    else:
        kept, dropped = bytearray([2]) * 100_000, np.full(100_000, 2, "u1")
        request, reference = world.allreduce(kept, wait=False), weakref.ref(dropped)
        world.allreduce(dropped, wait=False)
        del dropped
        gc.collect()
        assert reference() is not None
        with pytest.raises(BufferError):
            kept.clear()
        signals.barrier()
        request.wait()
        kept.clear()
        while reference() is not None:
            world.progress()
    signals.barrier()
