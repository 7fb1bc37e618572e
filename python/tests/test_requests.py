"""Waiting, awaiting, callbacks and cancellation."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allhands
from jobs import threads


@threads(1)
def test_a_wait_that_gives_up_leaves_the_request_running(world):
    request = world.recv_object(wait=False)
    assert not request.test() and not request.done()
    with pytest.raises(TimeoutError):
        request.wait(0.01)
    world.send_object([1], 0)
    assert request.wait() == [1] and request.wait() is request.wait() and request.test()


@threads(1)
def test_a_failed_request_raises_its_error_every_time(world):
    request = world.recv_bytes(wait=False)
    world.revoke("enough")
    for look in (request.wait, request.test):
        with pytest.raises(allhands.Revoked, match="enough"):
            look()
    assert request.done()


@threads(1)
def test_threads_tasks_and_callbacks_share_a_request(world):
    async def awaited(request):
        return await request

    with ThreadPoolExecutor(4) as pool:
        for number in range(20):
            request, called = world.recv_object(wait=False), queue.Queue()
            request.add_done_callback(lambda it, called=called: called.put((it.wait(), threading.current_thread())))
            waits = [pool.submit(request.wait) for _ in range(number % 3)]
            waits += [pool.submit(asyncio.run, awaited(request)) for _ in range(2)]
            with pytest.raises(TimeoutError):
                request.wait(0.001 * (number % 5))
            world.send_object(number, 0)
            assert {wait.result() for wait in waits} == {number}
            value, thread = called.get()
            assert (value, thread.name) == (number, "allhands-callbacks")


@threads(2)
def test_a_callback_runs_with_nobody_waiting_and_outlives_its_request(world):
    data, called = np.ones(200_000), queue.Queue()
    world.allreduce(data, wait=False).add_done_callback(lambda _: called.put(data.sum()))
    assert called.get() == 400_000


@threads(2)
def test_an_await_lets_the_loop_run(world):
    async def main():
        if world.rank == 0:
            receive = asyncio.ensure_future(world.recv_object(wait=False))
            await asyncio.sleep(0.01)
            await world.send_object("question", 1, wait=False)
            assert await receive == "answer"
        else:
            assert await world.recv_object(wait=False) == "question"
            world.send_object("answer", 0)
        data = [np.full(length, world.rank + 1) for length in (100_000, 1, 3000)]
        await asyncio.gather(*(world.allreduce(it, wait=False) for it in data))
        assert all((it == 3).all() for it in data)
        assert (await world.split(world.rank, wait=False)).size == 1
        assert await world.agree(world.rank == 0, wait=False) is False

    asyncio.run(main())


@threads(1)
def test_a_cancelled_receive_leaves_its_message_to_the_next(world):
    request = world.recv_object(wait=False)
    world.send_object("first", 0)
    assert request.cancel()
    with pytest.raises(allhands.Cancelled):
        request.wait()
    assert world.recv_object() == "first"

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(world.recv_object(wait=False), 0.01)
        for turns in range(1, 5):
            task = asyncio.ensure_future(world.recv_object(wait=False))
            await asyncio.sleep(0.002)
            world.send_object(turns, 0)
            for _ in range(turns - 1):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert (world.recv_object() if task.cancelled() else task.result()) == turns

    asyncio.run(main())
    assert not world.barrier(wait=False).cancel()


@threads(1)
def test_waiting_for_several(world):
    requests = [world.recv_object(tag=tag, wait=False) for tag in range(3)]
    threading.Timer(0.01, world.send_object, ["b", 0, 1]).start()
    assert allhands.wait_any(requests) is requests[1]
    world.send_object("c", 0, 2)
    world.send_object("a", 0, 0)
    assert allhands.wait_all(requests) == ["a", "b", "c"]
