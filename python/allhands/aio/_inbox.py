"""Receiving from whoever has an address."""

import asyncio
import contextlib
import secrets
from typing import Any, Self

from .. import Closed
from ._endpoint import ConnectionClosed, Endpoint
from ._listener import LOOPBACK, listen
from ._wire import PLAIN, Tag, tag_of


class Inbox:
    """Receives from any process that has connected to its `address`, which holds a token of its own.

    A receive looks at every client. With very many, a listener with a task for each is faster.
    """

    def __init__(self, host: str = LOOPBACK) -> None:
        # In the order in which they were last received from, so that a busy client cannot starve the others.
        self._clients: dict[Endpoint, None] = {}
        self._changed = asyncio.Event()
        self._listener = listen(self._add, host, token=secrets.token_hex(16))
        self.address: str = self._listener.address
        """What senders pass to `connect`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def recv(self, buffer: Any, tag: Tag = 0) -> tuple[Endpoint, int]:
        """As `Endpoint.recv`, from any client. Returns that client's endpoint and the number of bytes."""
        sender, _ = await self.probe(tag)
        del self._clients[sender]
        self._clients[sender] = None
        return sender, await sender.recv(buffer, tag)

    async def probe(self, tag: Tag = 0) -> tuple[Endpoint, int]:
        """As `Endpoint.probe`, from any client. Returns that client's endpoint and the message's length."""
        tag_of(PLAIN, tag)
        while not self._listener.closed:
            silent = []
            for client in list(self._clients):
                try:
                    if (length := client.try_probe(tag)) is not None:
                        return client, length
                    silent.append(client)
                except ConnectionClosed:
                    if client.at_eof():
                        del self._clients[client]
            waits = [asyncio.create_task(_probe(client, tag)) for client in silent]
            waits.append(asyncio.create_task(self._changed.wait()))
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for wait in waits:
                    wait.cancel()
        raise Closed("this inbox is closed")

    async def close(self) -> None:
        """Admits nobody else, and closes every client's endpoint."""
        self._listener.close()
        await self._listener.wait_closed()
        self._announce_change()
        clients, self._clients = self._clients, {}
        await asyncio.gather(*(client.close() for client in clients))

    def _add(self, client: Endpoint) -> None:
        self._clients[client] = None
        self._announce_change()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


async def _probe(client: Endpoint, tag: Tag) -> object:
    with contextlib.suppress(ConnectionClosed):
        return await client.probe(tag)
    return None
