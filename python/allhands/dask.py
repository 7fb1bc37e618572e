"""The Dask comm backend `allhands://`. Dask finds it by its entry point, so nothing need import it.

    cluster = LocalCluster(protocol="allhands")
"""

import atexit
import logging
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

import dask
from dask.utils import parse_bytes
from distributed.comm import core
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.tcp import BaseTCPBackend
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview, nbytes

from . import BootstrapError, SettingsError, aio
from ._context import on_exit

__all__ = ["Backend"]

PREFIX = "allhands://"

logger = logging.getLogger(__name__)

# Dask's exit handlers close its clients and clusters, which needs their connections. So our contexts must close after
# those handlers have run. Dask arranges for finalizers to run then.
atexit.unregister(on_exit)
weakref.finalize(aio, on_exit)


class Comm(core.Comm):
    """A connection that carries each of Dask's messages as one message of several buffers."""

    def __init__(self, endpoint: aio.Endpoint, local_address: str, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        # Polling would take the GIL and a core from the worker's tasks.
        endpoint.spin = 0
        self._endpoint = endpoint
        # Dask's `connect` reads these two by name.
        self._local_addr = local_address
        self._peer_addr = peer_address
        self._shard_size = parse_bytes(dask.config.get("distributed.comm.shard"))

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def same_host(self) -> bool:
        return self._endpoint.transport == "shm"

    @property
    def extra_info(self) -> dict[str, str]:
        return {"transport": self._endpoint.transport}

    def handshake_info(self) -> dict[str, Any]:
        # This is how a listener learns its client's address.
        return {**super().handshake_info(), "origin": self.local_address}

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._endpoint.recv_multi(allocator=host_array)
        except aio.ConnectionClosed as error:
            self.abort()
            raise core.CommClosedError(f"in {self}: {error}") from error
        except BaseException:
            # Dask reuses a comm that is open, and its next user must not get the reply that was awaited here.
            self.abort()
            raise
        return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)

    async def write(self, msg: Any, serializers: Any = None, on_error: str | None = "message") -> int:
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **self.handshake_options},
            frame_split_size=self._shard_size,
        )
        try:
            # As with `tcp://`, a write does not wait for the peer to read.
            self._endpoint.send_multi_nowait(map(ensure_memoryview, frames))
        except aio.ConnectionClosed as error:
            self.abort()
            raise core.CommClosedError(f"in {self}: {error}") from error
        return sum(map(nbytes, frames))

    async def close(self) -> None:
        await self._endpoint.close()

    def abort(self) -> None:
        # A server that stops aborts its comms just after it has written the last replies, which must arrive.
        self._endpoint.close_nowait()

    def closed(self) -> bool:
        return self._endpoint.at_eof()


class Connector(core.Connector):
    """Connects to a `Listener`."""

    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Comm:
        _refuse_encryption(address, connection_args)
        try:
            endpoint = await aio.connect(*parse_host_port(address))
        except BootstrapError as error:
            raise core.CommClosedError(str(error)) from error
        except SettingsError as error:
            # Dask does not retry this one.
            raise core.FatalCommClosedError(str(error)) from error
        # A client has no port of its own, but Dask parses one.
        local_address = f"{PREFIX}{Backend().get_local_address_for(address)}:0"
        return Comm(endpoint, local_address, PREFIX + address, deserialize)


class Listener(core.BaseListener):
    """Hands each client to Dask, after Dask's handshake."""

    # Dask's worker reads this by name.
    prefix = PREFIX
    _listener: aio.Listener

    def __init__(
        self,
        address: str,
        comm_handler: Callable[[Comm], Awaitable[None]],
        deserialize: bool = True,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        _refuse_encryption(address, connection_args)
        self.ip, self.port = parse_host_port(address, default_port)
        self._comm_handler = comm_handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host

    async def start(self) -> None:
        self._listener = aio.listen(self._serve, self.ip or "0.0.0.0", self.port)

    def stop(self) -> None:
        self._listener.close()

    def get_host_port(self) -> tuple[str, int]:
        return self._listener.host, self._listener.port

    @property
    def listen_address(self) -> str:
        return f"{PREFIX}{unparse_host_port(*self.get_host_port())}"

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return f"{PREFIX}{unparse_host_port(ensure_concrete_host(host, self._default_host), port)}"

    async def _serve(self, endpoint: aio.Endpoint) -> None:
        if self._listener.closed:
            # Dask has aborted the handshakes that it knows of, and this client would wait for ever.
            return endpoint.close_nowait()
        comm = Comm(endpoint, self.contact_address, PREFIX, self._deserialize)
        comm.allow_offload = self._allow_offload
        try:
            await self.on_connection(comm)
        except core.CommClosedError:
            logger.info("A connection to %s was closed before its handshake", self.listen_address)
            return
        comm._peer_addr = comm.remote_info["address"] = comm.remote_info["origin"]
        await self._comm_handler(comm)


class Backend(BaseTCPBackend):
    """Addresses are `host:port`, as with `tcp://`."""

    _connector_class = Connector
    _listener_class = Listener


def _refuse_encryption(address: str, connection_args: dict[str, Any]) -> None:
    if connection_args.get("require_encryption"):
        raise RuntimeError(f"Dask's configuration requires encryption, which {PREFIX}{address} does not have")
