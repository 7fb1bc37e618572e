"""Contexts: how ranks meet, and what becomes of them when the program ends."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, TypeVar, overload

from . import _native
from ._errors import BootstrapError, InvalidArgument, PeerFailed
from ._messages import Handler
from ._request import Request, stop_callbacks, waited
from ._team import Team
from ._types import Closable

T = TypeVar("T")

_contexts: weakref.WeakSet[Context] = weakref.WeakSet()
_world: Team | None = None
_world_lock = threading.Lock()


class Context:
    """A rank's connection to the others. Threads may share it.

    `oob` says how the ranks meet: through the "launcher", on a `rendezvous`, or with None not at all, to make teams
    from addresses later. `settings` are those that `allhands info` lists, as in `window="16 MiB"` or `timeout=60`,
    and win over the ALLHANDS_* variables.

    It closes with `close`, at the end of a `with` block, when it and its teams are collected, or when the program ends.
    An exception that leaves that block, or that nobody catches, first fails its teams on all ranks.
    """

    def __init__(self, oob: Literal["launcher"] | _native.Channel | None = "launcher", **settings: object) -> None:
        channel = oob if isinstance(oob, _native.Channel) else None
        if channel is None and oob not in ("launcher", None):
            raise InvalidArgument(f'oob is {oob!r}, but must be "launcher", None, or the result of allhands.rendezvous')
        overrides = [(name, _text_of(value)) for name, value in settings.items() if value is not None]
        creation = _native.Context.create(overrides, channel, oob == "launcher")
        self._native: _native.Context = Request[_native.Context](creation).wait()
        _contexts.add(self)

    @property
    def world(self) -> Team:
        """The team of all ranks of the job. Without an out-of-band channel, that is this rank alone."""
        return Team(self._native.world(), self)

    @property
    def address(self) -> bytes:
        """What other contexts need to form a team with this one. Carry it to them by any means."""
        return self._native.address()

    @overload
    def team_from_addresses(self, addresses: Iterable[bytes], *, wait: Literal[True] = True) -> Team: ...
    @overload
    def team_from_addresses(self, addresses: Iterable[bytes], *, wait: Literal[False]) -> Request[Team]: ...
    def team_from_addresses(self, addresses: Iterable[bytes], *, wait: bool = True) -> Team | Request[Team]:
        """The team of the contexts with these addresses, in this order. All of them call it with the same list."""
        return waited(Request(self._native.team_from_addresses(list(addresses)), self._team), wait)

    def listen(self, address: str, token: str = "") -> Listener:
        """Listens at "host:port" for contexts that know the token. Port 0 means any that is free.

        The token is a long random secret, and is never sent. It may be empty only on the loopback interface.
        """
        return Listener(_native.Listener(self._native, address, token), self)

    @overload
    def connect(self, address: str, token: str = "", *, wait: Literal[True] = True) -> Team: ...
    @overload
    def connect(self, address: str, token: str = "", *, wait: Literal[False]) -> Request[Team]: ...
    def connect(self, address: str, token: str = "", *, wait: bool = True) -> Team | Request[Team]:
        """The team of the context that listens at `address`, which is rank 0, and this one."""
        return waited(Request(_native.connect(self._native, address, token), self._team, cancellable=True), wait)

    @overload
    def join(self, address: str, token: str = "", *, wait: Literal[True] = True) -> Team: ...
    @overload
    def join(self, address: str, token: str = "", *, wait: Literal[False]) -> Request[Team]: ...
    def join(self, address: str, token: str = "", *, wait: bool = True) -> Team | Request[Team]:
        """Waits until a team grows with the listener at `address`, and returns the new team."""
        return waited(Request(self._native.join(address, token), self._team, cancellable=True), wait)

    def settings(self) -> dict[str, str]:
        """The value of each setting, by the name of its variable."""
        return dict(self._native.settings())

    def statistics(self) -> dict[str, int]:
        """Counts of what it has done so far."""
        return dict(self._native.statistics())

    def revoke(self, reason: str) -> None:
        """Revokes every team of this context, on all their ranks."""
        self._native.revoke(reason)

    def close(self, *, wait: bool = True) -> Request[None]:
        """Closes it, together with the other ranks if they met out of band. Later calls raise `Closed`.

        It is closed even after an error, which is one that no call has reported.
        """
        request: Request[None] = Request(self._native.close())
        if wait:
            request.wait()
        return request

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, SystemExit) and not error.code:
            self.close()
        else:
            self._abandon(error)
            self._native.release()

    def _abandon(self, error: BaseException) -> None:
        """Makes the other ranks' calls fail with an error that names this rank and its exception."""
        text = str(error).partition("\n")[0][:200]
        self._native.abandon(f"raised {type(error).__name__}{': ' if text else ''}{text}")

    def _team(self, native: _native.Team) -> Team:
        return Team(native, self)


class Listener(Closable):
    """A port at which other contexts connect or join, from `Context.listen`. They name it by its `address`."""

    def __init__(self, native: _native.Listener, context: Context) -> None:
        self._native, self._context = native, context
        self.address = f"[{native.host}]:{native.port}" if ":" in native.host else f"{native.host}:{native.port}"

    @overload
    def accept(self, *, wait: Literal[True] = True) -> Team: ...
    @overload
    def accept(self, *, wait: Literal[False]) -> Request[Team]: ...
    def accept(self, *, wait: bool = True) -> Team | Request[Team]:
        """The team of this context, which is rank 0, and the next one that connects."""
        return waited(Request(self._native.accept(), self._context._team, cancellable=True), wait)

    def close(self) -> None:
        """Frees the port. Accepts that wait raise `Closed`, and accepted teams go on."""
        self._native.close()


class Respawn(NamedTuple):
    """Where the ranks of `allhands run --respawn` meet again.

    One survivor listens at `address` with `token`, and all call `Team.grow`. A process that `replaces` a rank calls
    `Context.join` with the same two.
    """

    address: str
    token: str
    replaces: int | None

    @classmethod
    def from_env(cls) -> Respawn | None:
        """None unless the process was started so."""
        found = _native.respawn()
        return None if found is None else cls(*found)


def _text_of(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def world() -> Team:
    """The team of all ranks of the job that this process was started in. Every call returns the same one.

    It knows `allhands run`, mpirun, mpiexec, srun and torchrun. Without a launcher, the process is a job of one rank.
    """
    global _world
    with _world_lock:
        if _world is None:
            _world = Context().world
        return _world


def rendezvous(address: str, rank: int, size: int, *, token: str = "") -> _native.Channel:
    """An `oob` for ranks without a launcher. They meet at `address`: "host:port", where the host is rank 0's.

    All ranks give the same `token`, a long random secret. It may be left out on the loopback interface.
    """
    return _native.Channel.rendezvous(address, rank, size, token)


def threads(ranks: int, function: Callable[[Team], T], **settings: object) -> list[T]:
    """Runs `function(world)` as a job whose ranks are threads of this process, and returns their values in rank order.

    If ranks fail, this raises the exception of one that did not just lose a peer.
    """
    if ranks < 1:
        raise InvalidArgument(f"a job of {ranks} threads was asked for; it needs at least one")
    values: list[Any] = [None] * ranks
    errors: list[BaseException] = []
    contexts: list[Context] = []

    def run(rank: int, channel: _native.Channel) -> None:
        try:
            with Context(channel, **settings) as context:
                contexts.append(context)
                values[rank] = function(context.world)
        except BaseException as error:  # noqa: BLE001
            errors.append(error)

    started = [
        threading.Thread(target=run, args=pair, name=f"rank {pair[0]}", daemon=True)
        for pair in enumerate(_native.Channel.threads(ranks))
    ]
    try:
        for thread in started:
            thread.start()
        for thread in started:
            thread.join()
    except BaseException as error:
        for context in contexts:
            context._abandon(error)
        raise
    if errors:
        raise min(errors, key=lambda error: isinstance(error, (PeerFailed, BootstrapError)))
    return values


def _on_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    try:
        _earlier_hook(kind, error, traceback)
    finally:
        # At an interactive prompt the program goes on.
        if not hasattr(sys, "ps1") and not sys.flags.inspect:
            for context in list(_contexts):
                context._abandon(error)


@atexit.register
def on_exit() -> None:
    """Stops all that could call Python from the library's threads, while the interpreter still works."""
    stop_callbacks()
    for handler in list(Handler._installed):
        handler.close()
    for context in list(_contexts):
        context._native.release()


def _after_fork() -> None:
    global _world_lock
    _world_lock = threading.Lock()


_earlier_hook, sys.excepthook = sys.excepthook, _on_uncaught
os.register_at_fork(after_in_child=_after_fork)
