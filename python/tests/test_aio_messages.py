"""Each kind of message between two endpoints, and its cancellation."""

import asyncio
import contextlib
import functools
import random
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import numpy as np
import pytest

import allhands
from allhands import aio
from loops import on_loop, pair, transport  # noqa: F401

KIB, MIB = 1 << 10, 1 << 20
SIZES = [0, 1, 97, 16 * KIB - 1, 16 * KIB, 32 * KIB + 1, 256 * KIB, MIB + 3, 16 * MIB]


@functools.cache
def data(size: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size)


async def receive_plain(endpoint: aio.Endpoint) -> bytes:
    buffer = bytearray(MIB)
    return bytes(buffer[: await endpoint.recv(buffer)])


async def receive_multi(endpoint: aio.Endpoint) -> bytes:
    first, second = await endpoint.recv_multi()
    assert first == second
    return bytes(first)


async def receive_object(endpoint: aio.Endpoint) -> bytes:
    return bytes(await endpoint.recv_object())


async def receive_active(endpoint: aio.Endpoint) -> bytes:
    header, payload = await endpoint.recv_active()
    assert header == payload[:5]
    return bytes(payload)


async def receive_bytes(endpoint: aio.Endpoint) -> bytes:
    return bytes(await endpoint.recv_bytes())


Send = Callable[[aio.Endpoint, bytes], Coroutine[Any, Any, None]]
Receive = Callable[[aio.Endpoint], Coroutine[Any, Any, bytes]]
KINDS: dict[str, tuple[Send, Receive]] = {
    "bytes": (aio.Endpoint.send, receive_bytes),
    "multi": (lambda endpoint, it: endpoint.send_multi([it, it]), receive_multi),
    "object": (lambda endpoint, it: endpoint.send_object(np.frombuffer(it, np.uint8)), receive_object),
    "active": (lambda endpoint, it: endpoint.send_active(it, header=it[:5]), receive_active),
}


@pytest.mark.parametrize("kind", KINDS)
@on_loop
async def test_every_size_arrives_in_both_directions(kind: str) -> None:
    send, receive = KINDS[kind]
    one, other = await pair()
    for size in SIZES:
        _, received = await asyncio.gather(send(one, data(size)), receive(other))
        assert received == data(size)
        one, other = other, one


@on_loop
async def test_a_receive_fills_the_start_of_an_array() -> None:
    client, server = await pair()
    for size in SIZES:
        out = np.full(size + 1, 7, np.uint8)
        _, length = await asyncio.gather(client.send(data(size)), server.recv(out))
        assert (length, out.tobytes()) == (size, data(size) + b"\7")


@on_loop
async def test_the_endpoint_names_its_transport(transport: str) -> None:  # noqa: F811
    for endpoint in await pair():
        assert (endpoint.transport == "shm") == (transport == "shm")


@on_loop
async def test_a_message_that_does_not_fit_is_an_error_and_the_next_arrives() -> None:
    client, server = await pair()
    await client.send(b"too long")
    await client.send(b"fits")
    with pytest.raises(allhands.Truncated) as caught:
        await server.recv(bytearray(4))
    assert (caught.value.sent, caught.value.room) == (8, 4)
    assert await server.recv_bytes() == b"fits"


@on_loop
async def test_tags_kinds_and_connections_do_not_mix() -> None:
    (client, server), (second_client, second_server) = await pair(), await pair()
    tags: list[aio.Tag] = [0, 2**60 - 1, "0", "other", b"\0"]
    for tag in tags:
        await second_client.send(b"second", tag)
        await client.send_object(("object", tag), tag)
        await client.send_multi([repr(tag).encode()], tag)
        await client.send_active(repr(tag).encode(), tag, b"header")
        await client.send(repr(tag).encode(), tag)
    for tag in reversed(tags):
        assert await server.recv_bytes(tag) == repr(tag).encode()
        assert await server.recv_active(tag) == (b"header", repr(tag).encode())
        assert await server.recv_multi(tag) == [repr(tag).encode()]
        assert await server.recv_object(tag) == ("object", tag)
        assert await second_server.recv_bytes(tag) == b"second"


@on_loop
async def test_a_probe_leaves_the_message() -> None:
    client, server = await pair()
    assert server.try_probe("a") is None
    probe = asyncio.create_task(server.probe("a"))
    send = asyncio.create_task(client.send(data(MIB), "a"))
    assert (await probe, server.try_probe("a"), server.try_probe("b")) == (MIB, MIB, None)
    assert await server.recv_bytes("a") == data(MIB)
    await send
    assert server.try_probe("a") is None


@on_loop
async def test_many_buffers_of_mixed_sizes_go_to_the_allocators_buffers() -> None:
    client, server = await pair()
    many = [data(size, seed) for seed in range(40) for size in (0, 5, 20 * KIB, 9 * KIB)]
    for buffers in [], [np.arange(12.0).reshape(3, 4), np.empty((0, 2))], many:
        client.send_multi_nowait(buffers)
        received = await server.recv_multi(allocator=lambda length: np.empty(length, np.uint8))
        assert [array.tobytes() for array in received] == [bytes(buffer) for buffer in buffers]


@on_loop
async def test_received_arrays_keep_their_shape_and_can_be_written() -> None:
    client, server = await pair()
    square = np.arange(250_000.0).reshape(500, 500)
    arrays = {"rows": square, "columns": square.T, "strided": square[::2, ::3], "short": square[0, :3]}
    _, received = await asyncio.gather(client.send_object(arrays), server.recv_object())
    for name, array in arrays.items():
        assert np.array_equal(received[name], array) and received[name].flags.writeable and received[name].flags.aligned


@on_loop
async def test_tasks_that_share_an_endpoint_get_whole_messages() -> None:
    client, server = await pair()
    messages = [[data(40 * KIB, seed), bytes([seed]), data(20 * KIB + seed, seed)] for seed in range(50)]
    receives = asyncio.gather(*(server.recv_multi() for _ in messages))
    await asyncio.gather(*map(client.send_multi, messages))
    assert await receives == messages


@pytest.mark.parametrize("kind", [*KINDS, "plain"])
@pytest.mark.parametrize("spin", [0, 1])
@on_loop
async def test_receives_that_are_cancelled_at_any_moment_lose_nothing(kind: str, spin: int) -> None:
    send, receive = KINDS.get(kind, (aio.Endpoint.send, receive_plain))
    client, server = await pair()
    server.spin = spin
    chance = random.Random(1)
    messages = [data(chance.choice([10, 20 * KIB, MIB]), seed % 7) for seed in range(40)]

    async def send_all() -> None:
        for message in messages:
            await send(client, message)
            await asyncio.sleep(chance.random() / 2000)

    sender = asyncio.create_task(send_all())
    for message in messages:
        # Each attempt may take one more turn of the event loop than the one before.
        for turns in range(10_000):
            attempt = asyncio.create_task(receive(server))
            for _ in range(turns):
                await asyncio.sleep(turns // 8 / 10_000)
            attempt.cancel()
            await asyncio.wait([attempt])
            if not attempt.cancelled():
                break
        assert attempt.result() == message
    await sender
    await client.close()
    await server.wait_closed()
    assert server.at_eof()


@on_loop
async def test_a_cancelled_send_goes_on() -> None:
    client, server = await pair()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.send_multi([bytearray(data(16 * MIB)), b"end"]), 0.01)
    assert await server.recv_multi() == [data(16 * MIB), b"end"]


@on_loop
async def test_a_failing_allocator_loses_nothing() -> None:
    def refuse_long(length: int) -> bytearray:
        if length >= MIB:
            raise MemoryError
        return bytearray(length)

    client, server = await pair()
    client.send_multi_nowait([data(20 * KIB), data(MIB)])
    with pytest.raises(MemoryError):
        await server.recv_multi(allocator=refuse_long)
    for allocator in bytes, lambda length: bytearray(length - 1):
        with pytest.raises(allhands.InvalidArgument, match="allocator"):
            await server.recv_multi(allocator=allocator)
    assert await server.recv_multi() == [data(20 * KIB), data(MIB)]


@on_loop
async def test_a_refused_send_sends_nothing() -> None:
    client, server = await pair()
    refusals: list[tuple[Awaitable[None], type[Exception], str]] = [
        (client.send_multi([data(MIB), np.arange(9)[::2]]), allhands.InvalidArgument, "contiguous"),
        (client.send_multi([np.array([None])]), allhands.InvalidArgument, "objects"),
        (client.send_multi(["text"]), TypeError, "str"),
        (client.send_multi([], -1), allhands.InvalidArgument, "tag"),
        (client.send_multi([], 2**60), allhands.InvalidArgument, "tag"),
        (client.send_object(number for number in [1]), TypeError, "pickle"),
    ]
    for call, error, cause in refusals:
        with pytest.raises(error, match=cause):
            await call
    await client.close()
    await server.wait_closed()
    assert server.at_eof()


@on_loop
async def test_a_handler_gets_earlier_and_later_messages_in_order_until_it_is_removed() -> None:
    client, server = await pair()

    async def reply(header: bytearray, payload: bytearray) -> None:
        await server.send(header + payload[:1])

    await client.send_active(b"a", "echo", b"0")
    handler = server.on_message("echo", reply)
    await asyncio.gather(client.send_active(b"b" * MIB, "echo", b"1"), client.send_active(b"c", "echo", b"2"))
    assert [await client.recv_bytes() for _ in range(3)] == [b"0a", b"1b", b"2c"]
    handler.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await handler

    await client.send_active(b"d", "echo", b"3")
    await client.close()
    seen = []
    await server.on_message("echo", lambda header, payload: seen.append(header + payload))
    assert seen == [b"3d"]
