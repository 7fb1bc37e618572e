"""How an endpoint's messages become a team's tagged messages.

The upper four bits of a tag say what kind of message it is, so a receive of one kind never takes another.

A message of several buffers starts with a *head*: their number, their lengths, and the bytes of the short ones.
Each long buffer follows as a message of its own, with `FOLLOWS` in its tag, so that it is not copied.
"""

import hashlib
import operator
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any

from .. import InvalidArgument

Tag = int | str | bytes

TAG_BITS = 60
PLAIN, MULTI, OBJECT, ACTIVE, NEVER_SENT = (kind << TAG_BITS for kind in range(5))
FOLLOWS = 8 << TAG_BITS

# From this length a message of its own costs less than copying into the head and out of it.
LONG = 16 << 10
_NUMBER = struct.Struct("<Q")


def tag_of(kind: int, tag: Tag) -> int:
    """The team's tag for a user's. Text has the same digest in every process, unlike with `hash`."""
    if isinstance(tag, str):
        tag = tag.encode()
    if isinstance(tag, bytes):
        return kind | int.from_bytes(hashlib.blake2b(tag, digest_size=8).digest()) >> (64 - TAG_BITS)
    number = operator.index(tag)
    if number >> TAG_BITS:
        raise InvalidArgument(f"the tag {number} is not from 0 to 2**{TAG_BITS} - 1")
    return kind | number


def bytes_of(buffer: Any) -> memoryview:
    """A buffer as a flat view of bytes."""
    view = memoryview(buffer)
    if not view.c_contiguous:
        raise InvalidArgument(f"a buffer of type {type(buffer).__name__} is not C-contiguous; pass a copy that is")
    if view.format == "O":
        raise InvalidArgument("a buffer holds Python objects; send it with send_object")
    return pickle.PickleBuffer(view).raw()


def allocate(allocator: Callable[[int], Any], length: int) -> tuple[Any, memoryview]:
    """A user's new buffer of this length, and its bytes."""
    buffer = allocator(length)
    view = bytes_of(buffer)
    if view.readonly or len(view) != length:
        raise InvalidArgument(f"the allocator did not make a writable buffer of {length} bytes")
    return buffer, view


def pack(buffers: Iterable[Any]) -> tuple[bytes, list[memoryview]]:
    """The head of a message of these buffers, and those that follow it."""
    views = [bytes_of(buffer) for buffer in buffers]
    numbers = struct.pack(f"<{1 + len(views)}Q", len(views), *map(len, views))
    head = b"".join([numbers, *(view for view in views if len(view) < LONG)])
    return head, [view for view in views if len(view) >= LONG]


def unpack(head: memoryview) -> list[memoryview | int]:
    """Each buffer's bytes if they are in the head, and otherwise its length."""
    (count,) = _NUMBER.unpack_from(head)
    start = (1 + count) * _NUMBER.size
    parts: list[memoryview | int] = []
    for length in struct.unpack_from(f"<{count}Q", head, _NUMBER.size):
        if length < LONG:
            parts.append(head[start : start + length])
            start += length
        else:
            parts.append(length)
    return parts
