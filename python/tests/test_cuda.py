"""Arrays in CUDA memory, against the stand-in for the driver. With GPU=real, against the real one."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import allhands
import jobs

BUILD = Path(__file__).parents[2] / "crates/cuda/tests/standin/build"
CUDA = 2
# Where a DLTensor has its address and its device's type, and a DLManagedTensorVersioned its DLTensor.
DATA, DEVICE_TYPE, TENSOR = 0, 8, 32


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert library.cuCtxPushCurrent_v2(context) == 0
    return library


def call(name, *arguments):
    assert getattr(driver(), name)(*map(ctypes.c_void_p, arguments)) == 0, name


def get(name, *arguments):
    result = ctypes.c_size_t()
    call(name, ctypes.addressof(result), *arguments)
    return result.value


class Device:
    """A device's copy of a NumPy array. On a stream of its own, it gets its values only after `release`."""

    def __init__(self, array, *, held=False):
        self.array, self.address, self.stream = array, get("cuMemAlloc_v2", max(array.nbytes, 1)), 0
        self.word = get("cuMemAllocHost_v2", 4 + array.nbytes)
        ctypes.memmove(self.word, bytes(4) + array.tobytes(), 4 + array.nbytes)
        if held:
            self.stream = get("cuStreamCreateWithPriority", 1, 0)
            call("cuStreamWaitValue32_v2", self.stream, get("cuMemHostGetDevicePointer_v2", self.word, 0), 1, 0)
        call("cuMemcpyAsync", self.address, self.word + 4, array.nbytes, self.stream)

    def release(self):
        ctypes.c_uint32.from_address(self.word).value = 1

    def read(self):
        copy = np.empty_like(self.array)
        call("cuMemcpyAsync", copy.ctypes.data, self.address, copy.nbytes, 0)
        call("cuStreamSynchronize", 0)
        return copy.tolist()

    def patched(self, capsule, name, start):
        """NumPy's export of the host's array, made to describe this one."""
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        managed = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
        ctypes.c_size_t.from_address(managed + start + DATA).value = self.address
        ctypes.c_int32.from_address(managed + start + DEVICE_TYPE).value = CUDA
        return managed


class Described(Device):
    """Offers it by `__cuda_array_interface__`."""

    changes = ()

    @property
    def __cuda_array_interface__(self):
        own = {"data": (self.address, False), "stream": self.stream or None, "version": 3}
        return self.array.__array_interface__ | own | dict(self.changes)


class Exported(Device):
    """Offers it by `__dlpack__`, and records the stream that the consumer passes."""

    def __dlpack__(self, stream=None):
        self.consumer_stream, capsule = stream, self.array.__dlpack__()
        self.patched(capsule, b"dltensor", 0)
        return capsule


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
def export(tensor, out):
    capsule = tensor.array.__dlpack__(max_version=(1, 0))
    out[0], Exchanged.current = tensor.patched(capsule, b"dltensor_versioned", TENSOR), tensor.stream
    return ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p))
def current_stream(_type, _id, out):
    out[0] = Exchanged.current
    return 0


class Exchanged(Device):
    """Offers it by DLPack's table of C functions, as PyTorch does."""

    name = b"dlpack_exchange_api"
    table = (ctypes.c_void_p * 7)(
        1, 0, 0, ctypes.cast(export, ctypes.c_void_p), 0, 0, ctypes.cast(current_stream, ctypes.c_void_p)
    )
    __dlpack_c_exchange_api__ = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
        ("PyCapsule_New", ctypes.pythonapi)
    )(table, name, None)


def calls(world):
    peer, values = 1 - world.rank, np.arange(3, dtype="f4") + world.rank
    with pytest.raises(allhands.InvalidArgument, match="no CUDA driver"):
        world.send(type("Fake", (), {"__cuda_array_interface__": values.__array_interface__})(), peer)
    for kind in Described, Exported, Exchanged:
        data, gathered, received = kind(values), np.zeros(6, "f4"), kind(np.zeros(3, "f4"))
        world.allgather(data, gathered)
        assert gathered.tolist() == [0, 1, 2, 1, 2, 3]
        world.sendrecv(data, peer, received, peer)
        assert received.read() == [peer, peer + 1, peer + 2]
        world.allreduce(data if world.rank else values.copy(), received, op="max")
        assert received.read() == [1, 2, 3]
        assert kind is not Exported or data.consumer_stream == 1
    for kind in Described, Exchanged:
        late = kind(values, held=True)
        request = world.allreduce(late, wait=False)
        world.barrier()
        assert not request.done()
        late.release()
        request.wait()
        assert late.read() == [1, 3, 5]


def refusals(world):
    for cause, changes in [
        ("not C-contiguous", {"strides": (16,)}),
        ("mask", {"mask": object()}),
        ("plain data", {"typestr": "|O8"}),
        ("read-only", {"data": (8, True)}),
    ]:
        data = Described(np.ones(4))
        data.changes = changes
        with pytest.raises(allhands.InvalidArgument, match=cause):
            world.recv(data, 0)
    with pytest.raises(allhands.InvalidArgument, match="`header` is in a device's memory"):
        world.send_active(b"", 0, 1, header=Described(np.ones(4)))


@pytest.mark.parametrize(("ranks", "body"), [(2, calls), (1, refusals)])
def test_cuda_arrays(ranks, body):
    with tempfile.TemporaryDirectory() as folder:
        if os.environ.get("GPU") != "real":
            subprocess.run([BUILD, folder], check=True)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
        job = jobs.run(ranks, body, LD_LIBRARY_PATH=path)
    assert job.returncode == 0, job.stdout
