"""Listening for clients, and connecting to a listener."""

import asyncio
import contextlib
import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Self

from .. import BootstrapError, Closed, InvalidArgument
from . import _process
from ._endpoint import Endpoint, call_back, spawn

LOOPBACK = "127.0.0.1"


class Listener:
    """A port at which clients connect, from `listen`. Closing it leaves their connections open."""

    def __init__(self, callback: Callable[[Endpoint], object] | None, host: str, port: int, token: str) -> None:
        self._listener = _process.context("listener").listen(_join(host, port), token)
        _, host, port = _split(self._listener.address)
        self._token = token
        self._callbacks: set[asyncio.Task[None]] = set()
        self.host: str = host
        """The IP address that it is bound to."""
        self.port: int = port
        """The port that it is bound to."""
        self.closed = False
        self._serving = spawn(self._serve(callback)) if callback else None

    def __repr__(self) -> str:
        return f"<allhands.aio.Listener at {_join(self.host, self.port)}{', closed' if self.closed else ''}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """All that `connect` needs, the token included. It names this host if the listener is on all interfaces."""
        host = socket.gethostname() if ipaddress.ip_address(self.host).is_unspecified else self.host
        return (f"{self._token}@" if self._token else "") + _join(host, self.port)

    @property
    def active_clients(self) -> int:
        """How many calls of the callback have not returned yet."""
        return len(self._callbacks)

    async def accept(self) -> Endpoint:
        """Waits for the next client of a listener that has no callback. Raises `allhands.Closed` once it is closed."""
        if self._serving:
            raise InvalidArgument("this listener hands its clients to its callback; make one without to use accept")
        return await self._accept()

    def close(self) -> None:
        """Frees the port."""
        self.closed = True
        self._listener.close()

    async def wait_closed(self) -> None:
        """Waits until a listener that has a callback is closed, and all calls of the callback have returned."""
        if self._serving:
            await asyncio.wait([self._serving])
        if self._callbacks:
            await asyncio.wait(self._callbacks)

    async def _accept(self) -> Endpoint:
        return Endpoint(await self._listener.accept(wait=False))

    async def _serve(self, callback: Callable[[Endpoint], object]) -> None:
        with contextlib.closing(self), contextlib.suppress(Closed):
            while True:
                self._start_callback(callback, await self._accept())

    def _start_callback(self, callback: Callable[[Endpoint], object], endpoint: Endpoint) -> None:
        task = spawn(call_back(endpoint, callback, endpoint))
        self._callbacks.add(task)
        task.add_done_callback(self._callbacks.discard)


def listen(
    callback: Callable[[Endpoint], object] | None = None,
    host: str = LOOPBACK,
    port: int = 0,
    *,
    token: str | None = None,
) -> Listener:
    """Listens at a port, or at a free one, and calls `callback(endpoint)` in a new task for each client.

    The callback may be a coroutine function. Without one, use `Listener.accept`. Clients must know the token, which
    is `ALLHANDS_TOKEN` unless given, and may be empty only on loopback.
    """
    return Listener(callback, host, port, _token(token))


async def connect(host: str, port: int | None = None, *, token: str | None = None) -> Endpoint:
    """Connects to the listener at a host and port, or at a `Listener.address` that is given alone.

    Raises `allhands.BootstrapError` if nobody listens there, and `allhands.SettingsError` if the token is wrong.
    """
    if port is None:
        token_in_address, host, port = _split(host)
        token = token_in_address if token is None else token
    context = _process.context("client")
    errors = []
    for ip in await _resolve(host):
        try:
            return Endpoint(await context.connect(_join(ip, port), _token(token), wait=False))
        except BootstrapError as error:
            errors.append(str(error))
    raise BootstrapError("; ".join(errors))


def _token(given: str | None) -> str:
    return os.environ.get("ALLHANDS_TOKEN", "") if given is None else given


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _split(address: str) -> tuple[str | None, str, int]:
    token, has_token, place = address.rpartition("@")
    host, _, port = place.rpartition(":")
    if not (host and port.isdecimal()):
        raise InvalidArgument(f"{place!r} is not a listener's address; pass one, or a host and a port")
    return token if has_token else None, host.strip("[]"), int(port)


async def _resolve(host: str) -> list[str]:
    """A host's IP addresses. A name is looked up without blocking the event loop."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise BootstrapError(f"the host {host!r} cannot be found: {error}") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))
