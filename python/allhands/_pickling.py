"""Objects as bytes, by pickle 5. Large buffers travel outside the pickle, and are used where they were received.

A frame is the number of parts and their lengths, as 64-bit integers, and then the parts: the pickle, and its buffers.
Each part starts at a multiple of 64 bytes.
"""

from __future__ import annotations

import pickle
import struct
from typing import Any

_ALIGNMENT = 64
# Smaller buffers are copied into the pickle, so that they do not keep a whole frame alive.
_OUT_OF_BAND_FROM = 64 << 10


def dumps(value: object) -> list[bytes | memoryview]:
    """The pickle, followed by its large buffers, which are not copied."""
    buffers: list[bytes | memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _OUT_OF_BAND_FROM:
            buffers.append(view)
        return view.nbytes < _OUT_OF_BAND_FROM

    return [pickle.dumps(value, protocol=5, buffer_callback=is_in_band), *buffers]


def loads(parts: list[Any]) -> Any:
    """The inverse of `dumps`."""
    return pickle.loads(parts[0], buffers=parts[1:])


def pack(value: object) -> bytes:
    """The object as one frame, whose length is a multiple of 64 bytes."""
    parts = dumps(value)
    pieces: list[bytes | memoryview] = []
    for part in (struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts)), *parts):
        pieces += part, bytes(-len(part) % _ALIGNMENT)
    return b"".join(pieces)


def unpack(frame: memoryview) -> Any:
    """The object in a frame."""
    try:
        (count,) = struct.unpack_from("<Q", frame)
        lengths = struct.unpack_from(f"<{count}Q", frame, 8)
    except struct.error:
        lengths = ()
    parts, end = [], 8 + 8 * len(lengths)
    for length in lengths:
        start = end + -end % _ALIGNMENT
        end = start + length
        parts.append(frame[start:end])
    if not parts or end + -end % _ALIGNMENT != len(frame):
        raise pickle.UnpicklingError(f"the message of {len(frame)} bytes was not sent as an object")
    return loads(parts)
