"""One end of a connection."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, overload

from .. import Cancelled, Closed, Error, PeerFailed, Request, Revoked, Status, Team, _native, _pickling
from . import _process, _wire
from ._wire import ACTIVE, FOLLOWS, MULTI, NEVER_SENT, OBJECT, PLAIN, Tag, tag_of

T = TypeVar("T")

# The errors after which a connection carries nothing more.
_FATAL_ERRORS = (PeerFailed, Revoked, Closed)
# The event loop holds tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


class ConnectionClosed(Error, ConnectionError):
    """The connection has ended. `orderly` is true if either side closed it, and false after an abort or a death."""

    def __init__(self, message: str, orderly: bool = False) -> None:
        super().__init__(message)
        self.orderly = orderly


def spawn(coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Starts a task that nobody need keep or await."""
    task = asyncio.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


async def call_back(endpoint: "Endpoint", callback: Callable[..., object], *arguments: object) -> None:
    """Runs a function or coroutine function. If it raises, the peer gets an error, and the event loop logs it."""
    try:
        if inspect.isawaitable(result := callback(*arguments)):
            await result
    except Exception as error:  # noqa: BLE001
        if not (isinstance(error, ConnectionClosed) and endpoint.closed):
            endpoint.abort(f"a callback raised {type(error).__name__}")
            report = {"message": f"allhands.aio: the callback {callback!r} failed", "exception": error}
            asyncio.get_running_loop().call_exception_handler(report)


@dataclass
class _Reader:
    """The state of receiving messages of several buffers with one tag. After a cancel, the next call resumes it."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    calls: int = 0
    head: memoryview | None = None
    buffers: list[Any] | None = None
    # Fills the long buffers, and gives the error if that fails.
    filling: asyncio.Task[Error | None] | None = None


class Endpoint:
    """One end of a connection, from `connect` or a listener. Any number of tasks of one event loop may use it.

    Messages of one kind and tag arrive in the order of sending. A cancelled receive leaves its message for the next
    one. A cancelled send goes on, so its buffers must stay unchanged.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._peer = 1 - team.rank
        self._ending: ConnectionClosed | None = None
        self._sends: set[Request[None]] = set()
        self._receives: set[Request[Any]] = set()
        self._readers: dict[int, _Reader] = {}
        self.transport: str = team.transport(self._peer)
        """How the peer is reached: "shm", "tcp" or "ucx"."""
        self.spin: float = _process.spin_seconds
        """For how many seconds a wait keeps the event loop turning before it lets it sleep."""

    def __repr__(self) -> str:
        return f"<allhands.aio.Endpoint by {self.transport}{', closed' if self.closed else ''}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
        else:
            self.close_nowait()

    async def send(self, buffer: Any, tag: Tag = 0) -> None:
        """Sends a buffer, and returns once it may be changed. A long one may wait for the peer's receive."""
        await self._finish_sends(self._start_sends([(buffer, tag_of(PLAIN, tag))]))

    async def recv(self, buffer: Any, tag: Tag = 0) -> int:
        """Receives into the start of a buffer, and returns the number of bytes.

        A message that does not fit is discarded, with `allhands.Truncated`.
        """
        status: Status = await self._receive(self._team.recv, tag_of(PLAIN, tag), buffer)
        return status.bytes

    async def recv_bytes(self, tag: Tag = 0) -> memoryview:
        """Receives what `send` has sent, at any length."""
        received: tuple[memoryview, Status] = await self._receive(self._team.recv_bytes, tag_of(PLAIN, tag))
        return received[0]

    async def probe(self, tag: Tag = 0) -> int:
        """Waits for a message that `recv` would take, and returns its length in bytes. The message stays."""
        status: Status = await self._receive(self._team.probe, tag_of(PLAIN, tag))
        return status.bytes

    def try_probe(self, tag: Tag = 0) -> int | None:
        """As `probe`, but gives None at once if no such message has come."""
        try:
            status = self._team.try_probe(self._peer, tag_of(PLAIN, tag))
        except _FATAL_ERRORS as error:
            raise self._closed_by(error) from None
        return None if status is None else status.bytes

    async def send_multi(self, buffers: Iterable[Any], tag: Tag = 0) -> None:
        """Sends any number of buffers as one message."""
        await self._finish_sends(self._start_multi(buffers, tag_of(MULTI, tag)))

    def send_multi_nowait(self, buffers: Iterable[Any], tag: Tag = 0) -> None:
        """Starts a `send_multi`, which goes on by itself. The buffers must stay unchanged."""
        self._leave_running(self._start_multi(buffers, tag_of(MULTI, tag)))

    @overload
    async def recv_multi(self, tag: Tag = 0) -> list[bytearray]: ...
    @overload
    async def recv_multi(self, tag: Tag = 0, *, allocator: Callable[[int], T]) -> list[T]: ...
    async def recv_multi(self, tag: Tag = 0, *, allocator: Callable[[int], Any] = bytearray) -> list[Any]:
        """Receives the buffers of a `send_multi`. `allocator` makes a buffer of so many bytes.

        If this continues a cancelled call, the buffers may be from that call's allocator.
        """
        return await self._receive_multi(tag_of(MULTI, tag), allocator)

    async def send_object(self, value: object, tag: Tag = 0) -> None:
        """Sends anything that can be pickled. The data of large arrays is not copied."""
        await self._finish_sends(self._start_multi(_pickling.dumps(value), tag_of(OBJECT, tag)))

    async def recv_object(self, tag: Tag = 0) -> Any:
        """Receives an object. Unpickling can run any code, so the peer must be trusted."""
        parts = await self._receive_multi(tag_of(OBJECT, tag), lambda length: memoryview(_native.Memory(length)))
        return _pickling.loads(parts)

    async def send_active(self, payload: Any, id: Tag = 0, header: Any = b"") -> None:
        """Sends an active message, for the peer's `on_message` or `recv_active` with this id."""
        await self._finish_sends(self._start_multi([header, payload], tag_of(ACTIVE, id)))

    async def recv_active(self, id: Tag = 0) -> tuple[bytearray, bytearray]:
        """Receives an active message, as its header and its payload."""
        header, payload = await self._receive_multi(tag_of(ACTIVE, id), bytearray)
        return header, payload

    def on_message(self, id: Tag, handler: Callable[[bytearray, bytearray], object]) -> asyncio.Task[None]:
        """Calls `handler(header, payload)` for each active message with this id, one at a time.

        It may be a coroutine function. The task ends with the connection; cancel it to remove the handler.
        """
        tag = tag_of(ACTIVE, id)

        async def handle_all() -> None:
            while True:
                await call_back(self, handler, *await self._receive_multi(tag, bytearray))

        return spawn(call_back(self, handle_all))

    @property
    def closed(self) -> bool:
        """Whether either side is known to have closed, aborted or died. The peer's last messages may still wait."""
        return self._cannot_receive(NEVER_SENT)

    def at_eof(self) -> bool:
        """Whether the connection has ended, and no message is left to receive."""
        is_reading = any(reader.head is not None for reader in self._readers.values())
        return self._ending is not None or not is_reading and self._cannot_receive(None)

    async def wait_closed(self) -> None:
        """Waits until either side has closed, aborted or died."""
        with contextlib.suppress(ConnectionClosed):
            await self._receive(self._team.probe, NEVER_SENT)

    def on_close(self, callback: Callable[[], object]) -> asyncio.Task[None]:
        """Calls a function or coroutine function once `wait_closed` would return. Cancel the task to remove it."""

        async def watch() -> None:
            await self.wait_closed()
            await call_back(self, callback)

        return spawn(watch())

    async def close(self) -> None:
        """Closes the connection, and waits until every send has ended. The peer can receive all that was sent."""
        self.close_nowait()
        for request in self._sends.copy():
            with contextlib.suppress(Error):
                await request

    def close_nowait(self) -> None:
        """As `close`, without the wait: the sends go on while the process lives."""
        self._ending = self._ending or ConnectionClosed("this endpoint is closed", orderly=True)
        for request in self._receives.copy():
            request.cancel()
        self._team.close()

    def abort(self, reason: str = "the connection was aborted") -> None:
        """Fails all calls on both sides at once, with this reason. Messages that were not received are lost."""
        if self._ending is None:
            self._ending = ConnectionClosed(f"this endpoint was aborted: {reason}")
            self._team.revoke(reason)
            self.close_nowait()

    def _closed_by(self, error: Error) -> ConnectionClosed:
        if self._ending is not None:
            return ConnectionClosed(str(self._ending), self._ending.orderly)
        if isinstance(error, PeerFailed) and not self._team.failed():
            return ConnectionClosed("the peer has closed the connection", orderly=True)
        return ConnectionClosed(f"the connection is lost: {error}")

    def _cannot_receive(self, tag: int | None) -> bool:
        try:
            self._team.try_probe(self._peer, tag)
        except _FATAL_ERRORS:
            return True
        return False

    async def _wait(self, request: Request[T]) -> T:
        try:
            return await request._awaited(self.spin)
        except (*_FATAL_ERRORS, Cancelled) as error:
            raise self._closed_by(error) from None

    def _start_sends(self, messages: Iterable[tuple[Any, int]]) -> list[Request[None]]:
        try:
            requests = [self._team.send(buffer, self._peer, tag, wait=False) for buffer, tag in messages]
            requests = [request for request in requests if not request.test()]
        except _FATAL_ERRORS as error:
            raise self._closed_by(error) from None
        self._sends.update(requests)
        return requests

    def _start_multi(self, buffers: Iterable[Any], tag: int) -> list[Request[None]]:
        """Starts all parts without yielding, so that those of other tasks cannot come between them."""
        head, long = _wire.pack(buffers)
        return self._start_sends([(head, tag), *((view, tag | FOLLOWS) for view in long)])

    async def _finish_sends(self, requests: list[Request[None]]) -> None:
        try:
            for request in requests:
                await self._wait(request)
        except BaseException:
            self._leave_running(requests)
            raise
        self._sends.difference_update(requests)

    def _leave_running(self, requests: list[Request[None]]) -> None:
        for request in requests:
            request.add_done_callback(self._sends.discard)

    def _start_receive(self, start: Callable[..., Any], tag: int, *buffer: Any) -> Request[Any]:
        try:
            request: Request[Any] = start(*buffer, self._peer, tag, wait=False)
        except _FATAL_ERRORS as error:
            raise self._closed_by(error) from None
        self._receives.add(request)
        return request

    async def _receive(self, start: Callable[..., Any], tag: int, *buffer: Any) -> Any:
        request = self._start_receive(start, tag, *buffer)
        try:
            return await self._wait(request)
        except asyncio.CancelledError:
            if buffer:
                # A long message that is under way passes through the caller's buffer, on to the next receive.
                with contextlib.suppress(Error):
                    await request
            raise
        finally:
            self._receives.discard(request)

    async def _receive_multi(self, tag: int, allocator: Callable[[int], Any]) -> list[Any]:
        reader = self._readers.get(tag) or self._readers.setdefault(tag, _Reader())
        reader.calls += 1
        try:
            async with reader.lock:
                if reader.head is None:
                    reader.head, _ = await self._receive(self._team.recv_bytes, tag)
                if reader.buffers is None:
                    reader.buffers, reader.filling = self._start_filling(reader.head, tag, allocator)
                error = await asyncio.shield(reader.filling) if reader.filling else None
                buffers, reader.head, reader.buffers = reader.buffers, None, None
        finally:
            reader.calls -= 1
            if not reader.calls and reader.head is None:
                del self._readers[tag]
        if error:
            raise error
        return buffers

    def _start_filling(
        self, head: memoryview, tag: int, allocator: Callable[[int], Any]
    ) -> tuple[list[Any], asyncio.Task[Error | None] | None]:
        """Makes all buffers before it receives into any, so that a failing allocator loses nothing."""
        buffers, long = [], []
        for part in _wire.unpack(head):
            buffer, view = _wire.allocate(allocator, part if isinstance(part, int) else len(part))
            buffers.append(buffer)
            if isinstance(part, int):
                long.append(view)
            else:
                view[:] = part
        requests = [self._start_receive(self._team.recv, tag | FOLLOWS, view) for view in long]
        return buffers, asyncio.create_task(self._fill(requests)) if requests else None

    async def _fill(self, requests: list[Request[Any]]) -> Error | None:
        try:
            for request in requests:
                await self._wait(request)
        except Error as error:
            return error
        finally:
            self._receives.difference_update(requests)
        return None
