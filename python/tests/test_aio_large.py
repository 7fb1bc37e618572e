"""Messages whose length does not fit 31 bits."""

import asyncio

import numpy as np

from loops import on_loop, pair, transport  # noqa: F401


@on_loop
async def test_messages_past_2_gib() -> None:
    client, server = await pair()
    sent = np.arange((2 << 30) // 8 + 1001, dtype=np.uint64)
    received = np.empty_like(sent)
    _, length = await asyncio.gather(client.send(sent), server.recv(received))
    assert length == sent.nbytes and np.array_equal(received, sent)
    del received
    _, (name, received) = await asyncio.gather(server.send_object(("array", sent)), client.recv_object())
    assert name == "array" and np.array_equal(received, sent)
