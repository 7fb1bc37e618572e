"""Connections between processes that were started apart, under asyncio.

    async def echo(endpoint: aio.Endpoint) -> None:
        await endpoint.send_object(await endpoint.recv_object())

    async with aio.listen(echo) as listener, await aio.connect(listener.address) as endpoint:
        await endpoint.send_object("hello")
        print(await endpoint.recv_object())

Messages go through shared memory within a host, and over the network otherwise.
"""

from ._endpoint import ConnectionClosed, Endpoint
from ._inbox import Inbox
from ._listener import Listener, connect, listen
from ._process import init, reset, settings
from ._wire import Tag

__all__ = ["ConnectionClosed", "Endpoint", "Inbox", "Listener", "Tag", "connect", "init", "listen", "reset", "settings"]
