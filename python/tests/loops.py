"""What the tests of `allhands.aio` share. As a program, it runs a test module's coroutine function as a peer."""

import asyncio
import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, ParamSpec

import pytest

from allhands import aio

P = ParamSpec("P")

WATCHDOG = 100
TRANSPORTS: dict[str, dict[str, Any]] = {"shm": {}, "network": {"shm": False}}


@pytest.fixture(params=TRANSPORTS, autouse=True)
def transport(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """Runs each test of a module that imports it on each transport, with new contexts."""
    settings = {"devices": "lo", **TRANSPORTS[request.param]}
    aio.init(**settings)
    monkeypatch.setenv("PEER_SETTINGS", json.dumps(settings))
    yield request.param
    aio.reset()


def on_loop(test: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Runs a test under a watchdog. It also fails if the event loop would have logged an error."""

    @functools.wraps(test)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        logged = []
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda _, report: logged.append(report))
            runner.run(asyncio.wait_for(test(*args, **kwargs), WATCHDOG))
        assert not logged

    return run


async def pair() -> tuple[aio.Endpoint, aio.Endpoint]:
    """Both ends of a new connection: the client's, and the listener's."""
    async with aio.listen() as listener:
        return await aio.connect(listener.address), await listener.accept()


@contextlib.asynccontextmanager
async def peer(function: Callable[[str], object], address: str) -> AsyncIterator[asyncio.subprocess.Process]:
    """Runs `function(address)` in a new process, which is killed at the end if it still runs."""
    words = [__file__, sys.modules[function.__module__].__file__ or "", function.__name__, address]
    process = await asyncio.create_subprocess_exec(sys.executable, *words)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


if __name__ == "__main__":
    _, path, name, address = sys.argv
    folder, file = os.path.split(path)
    sys.path.append(folder)
    aio.init(**json.loads(os.environ["PEER_SETTINGS"]))
    on_loop(getattr(importlib.import_module(file.removesuffix(".py")), name))(address)
