"""Remote memory: regions that other ranks read, write and update without this rank's help."""

from __future__ import annotations

import contextlib
import errno
import io
import operator
from collections.abc import Iterable
from typing import Literal, TypeAlias, overload

from . import _native
from ._errors import InvalidArgument
from ._request import Request, requested
from ._types import Buffer, Closable, Counts, DType

Update: TypeAlias = Literal["load", "swap", "compare_exchange", "add", "and", "or", "xor"]


class Region(Closable):
    """Memory of this rank's that the ranks of a team can access, from `Team.allocate_region`.

    It ends when it is closed or collected and no view of it is left. Other ranks' access then fails.
    """

    def __init__(self, native: _native.Region) -> None:
        self._native = native

    @property
    def key(self) -> bytes:
        """What a rank of the team passes to `Team.unpack`. Carry it there by any means."""
        return self._native.key()

    def view(self) -> memoryview:
        """Its bytes, without a copy, as for `numpy.frombuffer`. Other ranks may write to them at any time."""
        return memoryview(self._native.memory())

    def close(self) -> None:
        """Lets go of the region."""
        self._native.close()


class Remote:
    """Access to the region of the rank `rank`. Indices and `len` count elements of its `dtype`."""

    def __init__(self, native: _native.Remote, team: _native.Team) -> None:
        self._native, self._team = native, team
        self.rank, self._length, self.itemsize, self.dtype = native.describe()

    def __len__(self) -> int:
        return self._length

    def put(
        self, index: int, data: Buffer, *, implicit: bool = False, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """Copies `data` to the elements from `index` on. It ends when they are there.

        If `implicit`, it ends as soon as `data` is no longer needed, and `Team.flush` completes it.
        """
        return requested(self._native.put(self._team, index, data, implicit, (wait, timeout)))

    def get(self, index: int, out: Buffer, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """Fills `out` with the elements from `index` on."""
        return requested(self._native.get(self._team, index, out, (wait, timeout)))

    @overload
    def atomic(
        self, index: int, update: Update, value: int = 0, *, expected: int = 0, wait: Literal[True] = True
    ) -> int: ...
    @overload
    def atomic(
        self, index: int, update: Update, value: int = 0, *, expected: int = 0, wait: Literal[False]
    ) -> Request[int]: ...
    def atomic(
        self, index: int, update: Update, value: int = 0, *, expected: int = 0, wait: bool = True
    ) -> int | Request[int]:
        """Updates one integer of 32 or 64 bits with `value`, and returns what it was. Additions wrap.

        `compare_exchange` stores `value` only if it finds `expected`.
        """
        if self.dtype not in ("int32", "uint32", "int64", "uint64"):
            raise InvalidArgument(f"atomics need a region of 32-bit or 64-bit integers, but this one is {self.dtype}")
        modulus = 1 << 8 * self.itemsize
        lowest = -modulus // 2 if self.dtype.startswith("i") else 0

        def bits(number: int) -> int:
            if not -modulus // 2 <= operator.index(number) < modulus:
                raise InvalidArgument(f"{number} does not fit in {self.dtype}")
            return operator.index(number) % modulus

        def number(bits: int) -> int:
            return (bits - lowest) % modulus + lowest

        outcome = self._native.atomic(self._team, index, (update, bits(value), bits(expected)), (wait, None))
        return number(outcome) if wait else Request(outcome, number)

    def open(self) -> RemoteFile:
        """A region of bytes as a binary file of fixed length."""
        return RemoteFile(self)


class RemoteFile(io.RawIOBase):
    """A region of bytes as a binary file. Seeks are clamped to it, and a write at its end raises `OSError`."""

    def __init__(self, remote: Remote) -> None:
        if remote.itemsize != 1:
            raise InvalidArgument(f"only a region of bytes can be a file, but this one is {remote.dtype}")
        self._remote, self._position = remote, 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        part = self._part_of(buffer)
        self._remote.get(self._position, part)
        self._position += len(part)
        return len(part)

    def write(self, buffer: Buffer, /) -> int:
        part = self._part_of(buffer)
        if not part and memoryview(buffer).nbytes:
            raise OSError(errno.ENOSPC, f"the region ends after {len(self._remote)} bytes")
        self._remote.put(self._position, part)
        self._position += len(part)
        return len(part)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._check_open()
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._remote)}
        if whence not in origins:
            raise InvalidArgument(f"whence is {whence}, but must be SEEK_SET, SEEK_CUR or SEEK_END")
        self._position = min(max(origins[whence] + operator.index(offset), 0), len(self._remote))
        return self._position

    def _part_of(self, buffer: Buffer) -> memoryview:
        """As much of a buffer as the file has left."""
        self._check_open()
        return memoryview(buffer).cast("B")[: len(self._remote) - self._position]

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("I/O operation on closed file")


class Window(Closable):
    """A region on each rank of a team, from `Team.window`. `window[rank]` accesses one, and `local` is this rank's.

    Closing it is local, and makes the others' access to this rank fail, so meet at a barrier first.
    """

    def __init__(self, local: Region, remotes: Iterable[_native.Remote], team: _native.Team) -> None:
        self.local = local
        self._team = team
        self._natives = list(remotes)
        self._remotes = [Remote(remote, team) for remote in self._natives]

    def __getitem__(self, rank: int) -> Remote:
        return self._remotes[rank]

    def __len__(self) -> int:
        return len(self._remotes)

    def alltoall(self, data: Buffer, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """A collective that puts an equal block of `data` into each rank's region, in the order of the senders."""
        return requested(_native.exchange(self._team, self._natives, data, None, (wait, timeout)))

    def alltoallv(
        self, data: Buffer, *, send_counts: Counts, recv_counts: Counts, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """An `alltoall` whose blocks differ in length. `recv_counts` describes this rank's own region."""
        return requested(_native.exchange(self._team, self._natives, data, (send_counts, recv_counts), (wait, timeout)))

    def close(self) -> None:
        """Lets go of this rank's region."""
        self.local.close()


class RemoteMemory:
    """The remote memory of `Team`. A `dtype` is a name such as "float32", or a dtype of NumPy or PyTorch."""

    _native: _native.Team

    def window(self, length: int, dtype: DType = "uint8") -> Window:
        """Creates a window with `length` zeroed elements on this rank. It is a collective, but lengths may differ."""
        try:
            local = self.allocate_region(length, dtype)
        except (InvalidArgument, TypeError):
            with contextlib.suppress(InvalidArgument):
                Request(_native.share(self._native, None)).wait()
            raise
        remotes: list[_native.Remote] = Request(_native.share(self._native, local._native)).wait()
        return Window(local, remotes, self._native)

    def allocate_region(self, length: int, dtype: DType = "uint8") -> Region:
        """Exposes `length` zeroed elements. It involves no other rank."""
        return Region(_native.Region(self._native, length, dtype))

    def unpack(self, key: bytes, dtype: DType = "uint8") -> Remote:
        """Gives access to the region with this `Region.key`."""
        return Remote(_native.Remote(self._native, key, dtype), self._native)

    def flush(self, rank: int | None = None, *, wait: bool = True, timeout: float | None = None) -> Request[None]:
        """Completes this rank's remote access so far, to one rank or all."""
        return requested(_native.flush(self._native, rank, (wait, timeout)))

    def fence(self) -> None:
        """Orders this rank's earlier puts before its later remote access to the same rank."""
        self._native.fence()
