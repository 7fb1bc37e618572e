"""Dask over `allhands://`. Nothing here registers the backend: Dask has to find it by its entry point."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, Scheduler, Worker, wait
from distributed.comm import Comm, CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import Serialized, to_serialize

from loops import WATCHDOG, on_loop, transport  # noqa: F401

ANY_PORT = "allhands://127.0.0.1:0"


@pytest.fixture(autouse=True)
def long_timeouts() -> Iterator[None]:
    """On a busy machine Dask would give up on a connection, or on a worker whose replacement starts slowly."""
    names = "comm.timeouts.connect", "deploy.lost-worker-timeout"
    with dask.config.set({f"distributed.{name}": f"{WATCHDOG}s" for name in names}):
        yield


async def comms(**options: Any) -> tuple[Comm, Comm]:
    """Both ends of a new connection: the client's, and the listener's."""
    accepted: asyncio.Queue[Comm] = asyncio.Queue()
    async with listen(ANY_PORT, accepted.put, **options) as listener:
        return await connect(listener.contact_address), await accepted.get()


@on_loop
async def test_writes_do_not_wait_for_reads_and_come_before_the_close() -> None:
    client, server = await comms()
    assert (client.peer_address, server.peer_address) == (server.local_address, client.local_address)
    arrays = [np.arange(count) for count in (0, 10, 100_000, 10_000_000)]
    for array in arrays:
        assert await client.write({"array": to_serialize(array), "empty": b""}) > array.nbytes
    client.abort()
    for array in arrays:
        assert not server.closed()
        message = await server.read()
        assert np.array_equal(message["array"], array) and message["array"].flags.writeable and message["empty"] == b""
    for comm in client, server:
        for call in comm.read(), comm.write(1):
            with pytest.raises(CommClosedError):
                await call
        assert comm.closed()


@on_loop
async def test_a_listener_can_leave_data_serialized() -> None:
    client, server = await comms(deserialize=False)
    await client.write({"data": to_serialize([1, 2])})
    assert isinstance((await server.read())["data"], Serialized)


@on_loop
async def test_a_cancelled_read_closes_the_comm() -> None:
    client, server = await comms()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.read(), 0.01)
    assert client.closed()
    with pytest.raises(CommClosedError):
        await server.read()


@on_loop
async def test_a_connect_is_retried_unless_that_cannot_help(monkeypatch: pytest.MonkeyPatch) -> None:
    async with listen(ANY_PORT, Comm.close) as listener:
        address = listener.contact_address
        with pytest.raises(RuntimeError, match="encryption"):
            await connect(address, require_encryption=True)
        with monkeypatch.context() as patch, pytest.raises(FatalCommClosedError, match="token"):
            patch.setenv("ALLHANDS_TOKEN", "wrong")
            await connect(address)
    with pytest.raises(OSError, match="Timed out"):
        await connect(address, timeout=0.1)
    with pytest.raises(RuntimeError, match="encryption"):
        listen(ANY_PORT, Comm.close, require_encryption=True)


@on_loop
async def test_a_cluster_in_one_process() -> None:
    async with (
        Scheduler(protocol="allhands", host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
        Worker(scheduler.address, host="127.0.0.1") as first,
        Worker(scheduler.address, host="127.0.0.1") as second,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        array = client.submit(np.arange, 1_000_000, workers=[first.address])
        assert await client.submit(np.sum, array, workers=[second.address]) == np.arange(1_000_000).sum()
        assert second.address.startswith("allhands://") and len(second.transfer_incoming_log) == 1


def test_a_program_may_exit_with_its_cluster_open() -> None:
    program = """
from distributed import Client, LocalCluster
client = Client(LocalCluster(protocol="allhands", n_workers=1, dashboard_address="127.0.0.1:0"))
print(client.submit(sum, [20, 22]).result())
"""
    job = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=WATCHDOG, check=False)
    assert (job.returncode, job.stdout) == (0, "42\n"), job.stderr
    assert "Traceback" not in job.stderr, job.stderr


@pytest.fixture
def client(transport: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[Client]:  # noqa: F811
    monkeypatch.setenv("ALLHANDS_SHM", "on" if transport == "shm" else "off")
    options: dict[str, Any] = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(protocol="allhands", **options) as cluster, Client(cluster) as client:
        yield client


def die_once(part: pd.DataFrame, marker: str) -> pd.DataFrame:
    """Kills the first worker that gets here."""
    try:
        os.mkdir(marker)
    except FileExistsError:
        return part
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError


def test_worker_processes_die_and_join(client: Client, transport: str, tmp_path: Path) -> None:  # noqa: F811
    def pids() -> set[int]:
        return set(client.run(os.getpid).values())

    def check_transpose() -> None:
        square = np.arange(4_000_000).reshape(2000, 2000)
        blocks = da.arange(square.size, chunks=1_000_000).reshape(square.shape).rechunk(500)
        assert np.array_equal(client.compute(blocks + blocks.T).result(WATCHDOG), square + square.T)

    transports = client.run(lambda dask_worker: dask_worker.batched_stream.comm.extra_info["transport"])
    assert [name == "shm" for name in transports.values()] == [transport == "shm"] * 2
    check_transpose()
    first_pids = pids()

    # A worker dies in the middle of a shuffle, and its nanny starts another.
    table = pd.DataFrame({"key": np.arange(400_000) % 1000, "value": np.arange(400_000)})
    with dask.config.set({"dataframe.shuffle.method": "p2p"}):
        shuffled = dd.from_pandas(table, npartitions=8).shuffle("key")
        result = client.compute(shuffled.map_partitions(die_once, str(tmp_path / "died"), meta=table[:0]))
    assert result.result(WATCHDOG).sort_values("value").equals(table)
    client.wait_for_workers(2, timeout=WATCHDOG)
    assert len(pids() & first_pids) == 1

    # One joins and takes over the data of the others, which retire.
    kept = client.map(np.full, [500_000] * 4, range(4))
    wait(kept, timeout=WATCHDOG)
    old = list(client.run(os.getpid))
    client.cluster.scale(3)
    client.wait_for_workers(3, timeout=WATCHDOG)
    check_transpose()
    assert sorted(client.retire_workers(old)) == sorted(old)
    assert [array.sum() for array in client.gather(kept)] == [500_000 * value for value in range(4)]
