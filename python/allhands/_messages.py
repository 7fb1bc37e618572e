"""A team's messages between two ranks."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar, overload

from . import _native, _pickling
from ._errors import InvalidArgument
from ._request import Request, requested
from ._types import Buffer, Closable, Status

T = TypeVar("T")


def _received(outcome: Any, convert: Callable[[Any], T], wait: bool) -> T | Request[T]:
    return convert(outcome) if wait else Request(outcome, convert, cancellable=True)


def _bytes_and_status(outcome: tuple[_native.Memory, tuple[int, int, int]]) -> tuple[memoryview, Status]:
    return memoryview(outcome[0]), Status._make(outcome[1])


def _object(outcome: tuple[_native.Memory, object]) -> Any:
    return _pickling.unpack(memoryview(outcome[0]))


class Handler(Closable):
    """An installed handler. It stays until `close`, the end of a `with` block, or the program's exit.

    A context's handlers run one at a time: in `Team.progress`, or else on a thread of their own. They may call
    allhands, but must not wait for what only another handler would do. An exception revokes the team.
    """

    _installed: ClassVar[set[Handler]] = set()

    def __init__(self, team: _native.Team, id: int | None, function: Callable[..., object]) -> None:
        def call(*arguments: object) -> None:
            try:
                function(*arguments)
            except Exception as error:  # noqa: BLE001
                sys.__excepthook__(type(error), error, error.__traceback__)
                team.revoke(f"its handler raised {type(error).__name__}: {error}")

        self._native = _native.Handler(team, id, call)
        self._installed.add(self)

    def close(self) -> None:
        """Removes the handler, and waits for a call of it that is under way. Later messages wait for the next one."""
        self._native.close()
        self._installed.discard(self)


class Messages:
    """The messages of `Team`. They do not count as collectives, so any thread may send and receive at any time."""

    _native: _native.Team

    def send(
        self, data: Buffer, to: int, tag: int = 0, *, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """Sends a message. It ends when `data` is no longer needed, which for a long one may take a receive.

        Messages from one rank to another match receives in the order of sending.
        """
        return requested(_native.send(self._native, data, to, tag, False, (wait, timeout)))

    def ssend(
        self, data: Buffer, to: int, tag: int = 0, *, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """As `send`, but it ends only once a receive has matched the message."""
        return requested(_native.send(self._native, data, to, tag, True, (wait, timeout)))

    def send_object(
        self, value: object, to: int, tag: int = 0, *, wait: bool = True, timeout: float | None = None
    ) -> Request[None]:
        """Pickles an object and sends it as one message. The object may be changed as soon as this returns."""
        return self.send(_pickling.pack(value), to, tag, wait=wait, timeout=timeout)

    @overload
    def recv(
        self, out: Buffer, source: int | None = None, tag: int | None = None, *,
        wait: Literal[True] = True, timeout: float | None = None,
    ) -> Status: ...
    @overload
    def recv(
        self, out: Buffer, source: int | None = None, tag: int | None = None, *,
        wait: Literal[False], timeout: float | None = None,
    ) -> Request[Status]: ...
    def recv(
        self, out: Buffer, source: int | None = None, tag: int | None = None, *,
        wait: bool = True, timeout: float | None = None,
    ) -> Status | Request[Status]:
        """Receives a message into the start of `out`. None stands for any source, or any tag.

        A message that is too long is discarded, with `Truncated`.
        """
        if out is None:
            raise InvalidArgument("`out` is None; recv_bytes receives into new memory")
        return _received(_native.recv(self._native, out, source, tag, (wait, timeout)), Status._make, wait)

    @overload
    def recv_bytes(
        self, source: int | None = None, tag: int | None = None, *,
        wait: Literal[True] = True, timeout: float | None = None,
    ) -> tuple[memoryview, Status]: ...
    @overload
    def recv_bytes(
        self, source: int | None = None, tag: int | None = None, *, wait: Literal[False], timeout: float | None = None
    ) -> Request[tuple[memoryview, Status]]: ...
    def recv_bytes(
        self, source: int | None = None, tag: int | None = None, *, wait: bool = True, timeout: float | None = None
    ) -> tuple[memoryview, Status] | Request[tuple[memoryview, Status]]:
        """Receives a message of any length into new memory."""
        return _received(_native.recv(self._native, None, source, tag, (wait, timeout)), _bytes_and_status, wait)

    @overload
    def probe(
        self, source: int | None = None, tag: int | None = None, *,
        wait: Literal[True] = True, timeout: float | None = None,
    ) -> Status: ...
    @overload
    def probe(
        self, source: int | None = None, tag: int | None = None, *, wait: Literal[False], timeout: float | None = None
    ) -> Request[Status]: ...
    def probe(
        self, source: int | None = None, tag: int | None = None, *, wait: bool = True, timeout: float | None = None
    ) -> Status | Request[Status]:
        """Waits for a message that a receive would take, and leaves it for one."""
        return _received(_native.probe(self._native, source, tag, (wait, timeout)), Status._make, wait)

    @overload
    def sendrecv(
        self, data: Buffer, to: int, out: Buffer, source: int | None = None, tag: int = 0, *,
        wait: Literal[True] = True, timeout: float | None = None,
    ) -> Status: ...
    @overload
    def sendrecv(
        self, data: Buffer, to: int, out: Buffer, source: int | None = None, tag: int = 0, *,
        wait: Literal[False], timeout: float | None = None,
    ) -> Request[Status]: ...
    def sendrecv(
        self, data: Buffer, to: int, out: Buffer, source: int | None = None, tag: int = 0, *,
        wait: bool = True, timeout: float | None = None,
    ) -> Status | Request[Status]:
        """Sends and receives at once, so that ranks can pass long messages around a ring."""
        outcome = _native.sendrecv(self._native, data, to, out, source, tag, (wait, timeout))
        return _received(outcome, Status._make, wait)

    def recv_object(
        self, source: int | None = None, tag: int | None = None, *, wait: bool = True, timeout: float | None = None
    ) -> Any:
        """Returns the object of a `send_object`, or with `wait=False` a request for it.

        Unpickling runs whatever code the sender chooses, so receive objects only from ranks that you trust.
        """
        return _received(_native.recv(self._native, None, source, tag, (wait, timeout)), _object, wait)

    def try_probe(self, source: int | None = None, tag: int | None = None) -> Status | None:
        """As `probe`, but returns None at once if no such message has come yet."""
        found = _native.try_probe(self._native, source, tag)
        return None if found is None else Status._make(found)

    def send_active(
        self, payload: Buffer, to: int, id: int, header: Buffer = b"", *,
        wait: bool = True, timeout: float | None = None,
    ) -> Request[None]:
        """Sends an active message: a payload and a header, of any size, for the handler with this id on a rank."""
        return requested(_native.send_active(self._native, header, payload, to, id, (wait, timeout)))

    def on_message(self, id: int, function: Callable[[int, bytes, bytes], object]) -> Handler:
        """Calls `function(source, header, payload)` for each active message with this id, earlier ones too."""
        return Handler(self._native, operator.index(id), function)

    def on_departure(self, function: Callable[[int, bool], object]) -> Handler:
        """Calls `function(rank, failed)` once for each rank that closes its context or, if `failed`, dies."""
        return Handler(self._native, None, function)

    def progress(self) -> int:
        """Runs the handlers that are due on this thread, and returns how many ran. They also run without this."""
        return self._native.progress()
