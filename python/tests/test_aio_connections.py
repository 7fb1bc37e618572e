"""Listeners and their clients, and each way in which a connection ends."""

import asyncio
import contextlib
import gc
import os
import signal

import pytest

import allhands
from allhands import aio
from loops import on_loop, pair, peer, transport  # noqa: F401

LONG = bytes(range(256)) * (32 << 10)

either_side = pytest.mark.parametrize("side", [1, -1], ids=["client", "server"])


async def echo(endpoint: aio.Endpoint) -> None:
    while True:
        await endpoint.send_object(await endpoint.recv_object())


async def ask_all(addresses: list[str], clients: int) -> None:
    """Has so many clients talk to each of these echo servers, all at once."""

    async def ask(address: str, client: int) -> None:
        async with await aio.connect(address) as endpoint:
            for size in 0, 100_000:
                question = (os.getpid(), address, client, bytearray(LONG[client : client + size]))
                await endpoint.send_object(question)
                assert await endpoint.recv_object() == question

    await asyncio.gather(*(ask(address, client) for address in addresses for client in range(clients)))


async def serve_and_ask(address: str) -> None:
    async with aio.listen(echo) as first, aio.listen(echo) as second, await aio.connect(address) as leader:
        await leader.send_object([first.address, second.address])
        await ask_all(await leader.recv_object(), 5)
        await leader.send(b"done")
        await leader.wait_closed()


@on_loop
async def test_many_servers_with_many_clients_in_several_processes() -> None:
    async with aio.listen() as listener, contextlib.AsyncExitStack() as stack:
        processes = [await stack.enter_async_context(peer(serve_and_ask, listener.address)) for _ in range(2)]
        endpoints = [await listener.accept() for _ in processes]
        addresses = [address for endpoint in endpoints for address in await endpoint.recv_object()]
        for endpoint in endpoints:
            await endpoint.send_object(addresses)
        await ask_all(addresses, 10)
        assert [await endpoint.recv_bytes() for endpoint in endpoints] == [b"done"] * 2
        await asyncio.gather(*(endpoint.close() for endpoint in endpoints))
        assert [await process.wait() for process in processes] == [0] * 2


@on_loop
async def test_a_listener_counts_its_clients_and_frees_its_port() -> None:
    listener = aio.listen(echo)
    clients = [await aio.connect(listener.host, listener.port), await aio.connect("localhost", listener.port)]
    for client in clients:
        await client.send_object(1)
        await client.recv_object()
    assert listener.active_clients == 2
    listener.close()
    with pytest.raises(allhands.BootstrapError, match=str(listener.port)):
        await aio.connect(listener.address)
    aio.listen(port=listener.port).close()
    for client in clients:
        await client.send_object("still served")
        assert await client.recv_object() == "still served"
        await client.close()
    await listener.wait_closed()
    assert listener.closed and listener.active_clients == 0


@on_loop
async def test_only_clients_with_the_token_are_admitted(monkeypatch: pytest.MonkeyPatch) -> None:
    async with aio.listen(token="right@:") as listener:
        for token in "wrong", None:
            with pytest.raises(allhands.SettingsError, match="token"):
                await aio.connect(listener.host, listener.port, token=token)
        await (await aio.connect(listener.address)).send(b"by address")
        assert await (await listener.accept()).recv_bytes() == b"by address"
        monkeypatch.setenv("ALLHANDS_TOKEN", "right@:")
        await (await aio.connect(listener.host, listener.port)).send(b"by variable")
        assert await (await listener.accept()).recv_bytes() == b"by variable"
        assert "right" not in repr(listener)


@on_loop
async def test_mistakes_in_listening_and_connecting_are_named() -> None:
    async with aio.listen(echo) as listener:
        with pytest.raises(allhands.Error, match="in use"):
            aio.listen(port=listener.port)
        with pytest.raises(allhands.InvalidArgument, match="callback"):
            await listener.accept()
        with pytest.raises(allhands.InvalidArgument, match="not a listener's address"):
            await aio.connect(listener.host)
        with pytest.raises(allhands.Error, match="70000"):
            await aio.connect(listener.host, 70_000)


@on_loop
async def test_a_cancelled_accept_loses_no_client_and_a_close_ends_it() -> None:
    listener = aio.listen()
    for turns in range(10):
        accept = asyncio.create_task(listener.accept())
        await asyncio.sleep(0)
        client = await aio.connect(listener.address)
        for _ in range(turns):
            await asyncio.sleep(0)
        server = await (listener.accept() if accept.cancel() else accept)
        await client.send_object(turns)
        assert await server.recv_object() == turns
    accept = asyncio.create_task(listener.accept())
    await asyncio.sleep(0)
    listener.close()
    with pytest.raises(allhands.Closed):
        await accept


@either_side
@on_loop
async def test_what_was_sent_before_a_close_arrives_and_then_comes_the_end(side: int) -> None:
    closing, other = (await pair())[::side]
    messages = [[b"short"], [LONG, LONG], *[[LONG[:9000]]] * 600, [b"last"]]
    for message in messages:
        closing.send_multi_nowait(message)
    close = asyncio.create_task(closing.close())
    for message in messages:
        assert not other.at_eof()
        assert await other.recv_multi() == message
    await close
    for endpoint in closing, other:
        for call in endpoint.recv_multi(), endpoint.recv(bytearray(1)), endpoint.send(b""), endpoint.probe():
            with pytest.raises(aio.ConnectionClosed) as caught:
                await call
            assert caught.value.orderly
        assert endpoint.closed and endpoint.at_eof()


@either_side
@pytest.mark.parametrize("orderly", [True, False], ids=["close", "abort"])
@on_loop
async def test_the_end_wakes_all_who_wait_and_calls_back_once(side: int, orderly: bool) -> None:
    endpoints = (await pair())[::side]
    called: list[aio.Endpoint] = []
    callbacks = [endpoint.on_close(lambda endpoint=endpoint: called.append(endpoint)) for endpoint in endpoints]
    calls = [call for it in endpoints for call in (it.recv_bytes(), it.recv_object(), it.recv_object(), it.probe())]
    waiting = asyncio.gather(*calls, endpoints[1].send(LONG, "unwanted"), return_exceptions=True)
    await endpoints[0].probe("unwanted")
    assert not called and not any(endpoint.closed for endpoint in endpoints)
    if orderly:
        await endpoints[0].close()
    else:
        endpoints[0].abort("the reason")
    for error in await waiting:
        assert isinstance(error, aio.ConnectionClosed) and error.orderly == orderly
        assert orderly or "the reason" in str(error)
    await asyncio.gather(*callbacks, *(endpoint.close() for endpoint in endpoints))
    assert sorted(map(id, called)) == sorted(map(id, endpoints))


@on_loop
async def test_both_sides_can_close_with_long_sends_that_nobody_receives() -> None:
    endpoints = await pair()
    for endpoint in endpoints:
        endpoint.send_multi_nowait([LONG, LONG])
    await asyncio.gather(*(endpoint.close() for endpoint in endpoints))
    assert all(endpoint.at_eof() for endpoint in endpoints)


@on_loop
async def test_an_endpoint_that_nobody_keeps_is_closed() -> None:
    async with aio.listen(lambda endpoint: endpoint.send(b"bye")) as listener:
        client = await aio.connect(listener.address)
        assert await client.recv_bytes() == b"bye"
        with pytest.raises(aio.ConnectionClosed, match="peer has closed"):
            await client.recv_bytes()


@on_loop
async def test_a_failing_callback_is_logged_and_ends_only_its_own_client() -> None:
    async def divide(endpoint: aio.Endpoint) -> None:
        await endpoint.send_object(1 / await endpoint.recv_object())

    logged: asyncio.Queue[object] = asyncio.Queue()
    asyncio.get_running_loop().set_exception_handler(lambda _, report: logged.put_nowait(report["exception"]))
    async with aio.listen(divide) as listener:
        bad, good = await aio.connect(listener.address), await aio.connect(listener.address)
        await bad.send_object(0)
        with pytest.raises(aio.ConnectionClosed, match="ZeroDivisionError"):
            await bad.recv_object()
        await good.send_object(4)
        assert await good.recv_object() == 0.25
    assert isinstance(logged.get_nowait(), ZeroDivisionError) and logged.empty()


async def send_and_hang(address: str) -> None:
    endpoint = await aio.connect(address)
    # A text tag must map to the same number in both processes.
    await endpoint.send(b"first", "a text tag")
    await endpoint.send(b"ready")
    await asyncio.Event().wait()


@on_loop
async def test_a_killed_peer_fails_its_own_connection_alone() -> None:
    client, server = await pair()
    async with aio.listen() as listener, peer(send_and_hang, listener.address) as process:
        victim = await listener.accept()
        assert await victim.recv_bytes() == b"ready"
        waiting = asyncio.gather(victim.recv_object(), victim.send(LONG), return_exceptions=True)
        called = asyncio.Event()
        victim.on_close(called.set)
        await asyncio.sleep(0)
        process.send_signal(signal.SIGKILL)
        for error in await waiting:
            assert isinstance(error, aio.ConnectionClosed) and not error.orderly
        await called.wait()
        assert await victim.recv_bytes("a text tag") == b"first"
        assert victim.at_eof()
    await client.send(b"unharmed")
    assert await server.recv_bytes() == b"unharmed"


async def send_and_exit(address: str) -> None:
    await (await aio.connect(address)).send_object(os.getpid())


@on_loop
async def test_a_peer_that_exits_has_closed_in_order() -> None:
    async with aio.listen() as listener, peer(send_and_exit, listener.address) as process:
        endpoint = await listener.accept()
        assert await process.wait() == 0
        assert await endpoint.recv_object() == process.pid
        with pytest.raises(aio.ConnectionClosed) as caught:
            await endpoint.recv_object()
        assert caught.value.orderly


@on_loop
async def test_clients_that_have_gone_leave_nothing_behind() -> None:
    async def leftovers_after(clients: int) -> tuple[int, int]:
        async with aio.listen(echo) as listener:
            await ask_all([listener.address], clients)
        await listener.wait_closed()
        gc.collect()
        return len(asyncio.all_tasks()), sum(isinstance(it, aio.Endpoint) for it in gc.get_objects())

    assert await leftovers_after(1) == await leftovers_after(100)


@on_loop
async def test_an_inbox_receives_from_whoever_has_its_address() -> None:
    async def greet(name: bytes) -> bytes:
        async with await aio.connect(inbox.address) as endpoint:
            await endpoint.send(name, "hello")
            return bytes(await endpoint.recv_bytes())

    async with aio.Inbox() as inbox:
        buffer = bytearray(10)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(inbox.recv(buffer, "hello"), 0.01)
        names = [str(number).encode() for number in range(12)]
        answers = asyncio.gather(*map(greet, names))
        for _ in names:
            sender, length = await inbox.recv(buffer, "hello")
            await sender.send(b"hello " + buffer[:length])
        assert await answers == [b"hello " + name for name in names]
        unanswered = asyncio.create_task(inbox.recv(buffer))
        await asyncio.sleep(0)
    with pytest.raises(allhands.Closed):
        await unanswered
    with pytest.raises(allhands.BootstrapError):
        await aio.connect(inbox.address)


@on_loop
async def test_settings_hold_from_init_until_reset(transport: str) -> None:  # noqa: F811
    endpoints = await pair()
    waiting = asyncio.gather(*(endpoint.recv_bytes() for endpoint in endpoints), return_exceptions=True)
    await asyncio.sleep(0)
    with pytest.raises(allhands.InvalidArgument, match="in use already"):
        aio.init()
    aio.reset()
    assert [type(error) for error in await waiting] == [aio.ConnectionClosed] * 2
    with pytest.raises(allhands.SettingsError, match="(?i)windoww"):
        aio.init(windoww=1)
    aio.init(devices="lo", shm=transport == "shm", window="8 MiB", spin=0.5)
    assert aio.settings()["ALLHANDS_WINDOW"] == "8 MiB"
    assert [endpoint.spin for endpoint in await pair()] == [0.5, 0.5]
