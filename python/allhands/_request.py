"""Requests: waiting for them, awaiting them, and callbacks."""

from __future__ import annotations

import itertools
import os
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, MutableMapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

from . import _native
from ._errors import Error

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R", bound="Request[Any]")

# How long an await polls between the loop's other work, before it sleeps. Waking from sleep takes about half of this.
POLL_SECONDS = 100e-6


class Request(Generic[T_co]):
    """An operation that runs in the background, as `wait=False` gives. Wait for it, or await it.

    It advances whether or not anybody looks, and any threads may share it. Leave its buffers alone until it has ended.
    If it is dropped before then, it runs on and keeps them alive; only a receive is withdrawn.
    """

    __slots__ = ("__weakref__", "_cancellable", "_convert", "_error", "_lock", "_native", "_value")

    def __init__(
        self, native: _native.Request | None, convert: Callable[[Any], T_co] | None = None, *, cancellable: bool = False
    ) -> None:
        self._native = native  # None once the result has been taken
        self._convert = convert
        self._cancellable = cancellable
        self._lock = threading.RLock()
        self._value: Any = None
        self._error: Error | None = None

    def done(self) -> bool:
        """Whether it has ended, in success or failure. This does not block."""
        native = self._native
        return native is None or native.test()

    def test(self) -> bool:
        """As `done`, but raises the operation's error if it has failed."""
        if not self.done():
            return False
        self._result()
        return True

    def wait(self, timeout: float | None = None) -> T_co:
        """Blocks until it has ended, and returns its value or raises its error. It can be called again.

        After `timeout` seconds this raises `TimeoutError`. Then, as after Ctrl-C, the operation runs on.
        """
        native = self._native
        if native is not None and not native.wait(timeout):
            raise TimeoutError(f"the request has not ended within {timeout} s, and runs on")
        return self._result()

    def cancel(self) -> bool:
        """Withdraws a receive or a probe that has not been seen to end, and returns whether it did.

        Its message goes to the next receive, and the request soon ends with `Cancelled`. A collective or a send
        cannot be cancelled, because other ranks count on it: revoke the team instead.
        """
        native = self._native
        return self._cancellable and native is not None and native.cancel()

    def add_done_callback(self, function: Callable[[Self], object]) -> None:
        """Calls `function(request)` when it has ended: at once if it has, and otherwise on a thread of this package's.

        Callbacks run one at a time, so one must not wait for what only another would do.
        """
        if self.done():
            function(self)
        else:
            _callbacks.add(self, function)

    def __await__(self) -> Generator[Any, None, T_co]:
        """Waits under asyncio. If the awaiting task is cancelled, so is the request, where it can be."""
        return self._awaited(POLL_SECONDS).__await__()

    async def _awaited(self, poll_seconds: float) -> T_co:
        import asyncio

        try:
            if not self.done():
                loop, until = asyncio.get_running_loop(), time.perf_counter() + poll_seconds
                while time.perf_counter() < until and not self.done():
                    await asyncio.sleep(0)
                # Only this task looks for the end, so a message is never taken for a task that is being cancelled.
                while (woken := _Sleepers.of(loop).add(self)) is not None:
                    await woken
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self._result()

    def __repr__(self) -> str:
        return f"<allhands.Request, {'ended' if self._native is None else 'started'}>"

    def _watch(self, notifier: _native.Notifier, token: int) -> bool:
        """Whether it has ended. If not, the notifier gets the token when it is worth asking again."""
        native = self._native
        return native is None or native.watch(notifier, token)

    def _result(self) -> T_co:
        with self._lock:
            if self._native is not None:
                try:
                    self._value = self._native.take()
                except Error as error:
                    self._error, self._convert = error, None
                self._native = None
            if self._convert is not None:
                self._value, self._convert = self._convert(self._value), None
        if self._error is not None:
            raise self._error
        return cast(T_co, self._value)


# What a blocking call without a value returns.
ENDED: Request[None] = Request(None)


def requested(started: _native.Request | None) -> Request[None]:
    """The request of a native call without a value, which gives None if it has waited."""
    return ENDED if started is None else Request(started)


def waited(request: Request[T], wait: bool) -> T | Request[T]:
    """What a call with the argument `wait` returns."""
    if not wait:
        return request
    try:
        return request.wait()
    finally:
        # After Ctrl-C a traceback may keep the request alive.
        request.cancel()


def wait_all(requests: Iterable[Request[T]]) -> list[T]:
    """Blocks until all the requests have ended, and returns their values or raises the first of their errors."""
    requests = list(requests)
    for request in requests:
        if (native := request._native) is not None:
            native.wait(None)
    return [request.wait() for request in requests]


def wait_any(requests: Iterable[R]) -> R:
    """Blocks until one of the requests has ended, and returns it."""
    requests = list(requests)
    if not requests:
        raise ValueError("there are no requests to wait for")
    for request in requests:
        if request.done():
            return request
    notifier = _native.Notifier()
    due: Iterable[int] = range(len(requests))
    while True:
        for index in due:
            if requests[index]._watch(notifier, index):
                return requests[index]
        due = _sleep_on(notifier)


def _sleep_on(notifier: _native.Notifier) -> list[int]:
    """Sleeps until tokens are due, and returns them."""
    descriptors = select.poll()
    descriptors.register(notifier, select.POLLIN)
    descriptors.poll()
    return notifier.drain()


class _Sleepers:
    """The tasks of one event loop that sleep on requests. The loop's reader owns it, so it ends with the loop."""

    _all: ClassVar[MutableMapping[asyncio.AbstractEventLoop, weakref.ref[_Sleepers]]] = weakref.WeakKeyDictionary()

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._notifier = _native.Notifier()
        self._tokens = itertools.count()
        self._futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._notifier.fileno(), self._wake)

    @classmethod
    def of(cls, loop: asyncio.AbstractEventLoop) -> _Sleepers:
        sleepers = cls._all[loop]() if loop in cls._all else None
        if sleepers is None:
            sleepers = cls(loop)
            cls._all[loop] = weakref.ref(sleepers)
        return sleepers

    def add(self, request: Request[Any]) -> asyncio.Future[None] | None:
        """A future that is done when it is worth looking again; or None, if the request has ended."""
        token = next(self._tokens)
        if request._watch(self._notifier, token):
            return None
        future = self._futures[token] = self._loop.create_future()
        future.add_done_callback(lambda _: self._futures.pop(token))
        return future

    def _wake(self) -> None:
        for token in self._notifier.drain():
            future = self._futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


class _Callbacks:
    """The thread that runs callbacks, which starts with the first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets everything, as a forked child must."""
        self._lock = threading.Lock()
        self._tokens = itertools.count()
        self._waiting: dict[int, tuple[Request[Any], Callable[[Any], object]]] = {}
        self._thread: threading.Thread | None = None

    def add(self, request: R, function: Callable[[R], object]) -> None:
        with self._lock:
            if self._thread is None:
                self._notifier, self._stopping = _native.Notifier(), False
                self._thread = threading.Thread(target=self._run, name="allhands-callbacks", daemon=True)
                self._thread.start()
            token = next(self._tokens)
            self._waiting[token] = (request, function)
            self._notifier.post(token)

    def stop(self) -> None:
        """Lets the callback that runs return, and drops the others."""
        if self._thread is not None:
            self._stopping = True
            self._notifier.post(next(self._tokens))
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping:
            for token in _sleep_on(self._notifier):
                self._call_if_ended(token)

    def _call_if_ended(self, token: int) -> None:
        if token in self._waiting and not self._stopping and self._waiting[token][0]._watch(self._notifier, token):
            request, function = self._waiting.pop(token)
            try:
                function(request)
            except Exception as error:  # noqa: BLE001
                print(f"Exception in a request's callback {function!r}:", file=sys.stderr)
                sys.__excepthook__(type(error), error, error.__traceback__)


_callbacks = _Callbacks()
os.register_at_fork(after_in_child=_callbacks.reset)
stop_callbacks = _callbacks.stop
