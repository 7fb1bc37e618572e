"""How ranks meet, and an exception for each kind of error."""

import os
import pickle
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allhands
from jobs import LIMIT, run, threads


def test_without_a_launcher_the_world_is_this_process():
    world = allhands.world()
    assert (world.rank, world.size, world.allreduce_object(3)) == (0, 1, 3)
    assert allhands.world() is world


def test_settings_are_keywords():
    with allhands.Context(window="3 MiB", shm=False, timeout=90, tune=None) as context:
        settings = context.settings()
        assert [settings[f"ALLHANDS_{name}"] for name in ("WINDOW", "SHM", "TIMEOUT")] == ["3 MiB", "false", "90"]
        context.world.allreduce(np.ones(3))
        assert context.statistics()["plans_built"] == 1
    with pytest.raises(allhands.Closed):
        context.world.barrier()
    with pytest.raises(allhands.SettingsError, match="WINDOW"):
        allhands.Context(windw=1)


def test_a_team_from_addresses():
    with allhands.Context(None, devices="lo") as one, allhands.Context(None, devices="lo") as two:
        addresses = [one.address, two.address]
        with ThreadPoolExecutor() as pool:
            sums = pool.map(lambda it: it.team_from_addresses(addresses).allreduce_object(2), [one, two])
            assert list(sums) == [4, 4]


def test_ranks_meet_at_a_rendezvous():
    def rank(number):
        with allhands.Context(allhands.rendezvous(address, number, 2, token="a secret of this test")) as context:
            return context.world.allgather_object(number)

    # The port stays reserved, but is free for a listener.
    with socket.socket() as reserved, ThreadPoolExecutor() as pool:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert list(pool.map(rank, range(2))) == [[0, 1]] * 2
        with pytest.raises(allhands.BootstrapError):
            allhands.Context(allhands.rendezvous(address, 1, 2), bootstrap_timeout=0.05)


def test_a_listener_hands_out_pairs():
    with allhands.Context(None, devices="lo") as server, allhands.Context(None, devices="lo") as client:
        with server.listen("127.0.0.1:0", "right") as listener:
            with pytest.raises(allhands.SettingsError, match="token"):
                client.connect(listener.address, "wrong")
            assert listener.accept(wait=False).cancel()
            ours = client.connect(listener.address, "right")
            ours.send_object("hello", 0)
            assert listener.accept().recv_object() == "hello"
            pending = listener.accept(wait=False)
        with pytest.raises(allhands.Closed):
            pending.wait()


@threads(2, devices="lo")
def test_a_team_grows(world):
    def newcomer(address):
        with allhands.Context(None, devices="lo") as context:
            return context.join(address).allgather_object("new")

    if world.rank == 0:
        assert world.grow().allgather_object(0) == [0, 1, "new"]
    else:
        with world.context.listen("127.0.0.1:0") as listener, ThreadPoolExecutor() as pool:
            joined = pool.submit(newcomer, listener.address)
            assert world.grow(listener).allgather_object(1) == joined.result() == [0, 1, "new"]


def lose_a_rank_and_admit_its_replacement(team):
    respawn = allhands.Respawn.from_env()
    if respawn.replaces is not None:
        team = team.context.join(respawn.address, respawn.token)
    elif team.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        with pytest.raises(allhands.PeerFailed):
            team.barrier()
        team = team.grow(team.context.listen(respawn.address, respawn.token), timeout=LIMIT)
    print(team.allgather_object(respawn.replaces))


def test_a_dead_rank_is_respawned():
    assert allhands.Respawn.from_env() is None
    job = run(2, lose_a_rank_and_admit_its_replacement, "--respawn", ALLHANDS_DEVICES="lo")
    assert job.stdout.count("[None, 1]") == 2, job.stdout


@threads(3)
def test_a_farm_outlives_a_member(world):
    with world.farm() as farm:
        if world.rank == 0:
            with pytest.raises(allhands.PeerFailed):
                farm.recv_bytes(2)
            farm.send_object("work", 1)
        elif world.rank == 1:
            assert farm.recv_object(0) == "work"


@threads(2)
def test_each_failure_has_its_class(world):
    late, different, tuned = world.duplicate(), world.duplicate(), world.reproducible().tuned("allreduce:@ring")
    with pytest.raises(allhands.Timeout):
        late.barrier(timeout=0.01) if world.rank == 0 else late.recv_bytes()
    with pytest.raises(allhands.Mismatch):
        different.allreduce(np.ones(4), op=["sum", "max"][world.rank])
    with pytest.raises(allhands.Unsupported):
        tuned.allreduce(np.ones(4))
    assert late.shrink().allreduce_object(1) == 2


def test_exceptions_survive_pickling():
    error = pickle.loads(pickle.dumps(allhands.PeerFailed("rank 3 died", 3)))
    assert (type(error), str(error), error.rank) == (allhands.PeerFailed, "rank 3 died", 3)


def test_a_job_of_threads_raises_the_cause_and_not_its_consequences():
    seen = []

    def body(world):
        if world.rank == 1:
            raise KeyError("missing")
        try:
            world.barrier()
        except allhands.PeerFailed as error:
            seen.append((error.rank, "rank 1 raised KeyError: 'missing'" in str(error)))
            raise

    with pytest.raises(KeyError):
        allhands.threads(3, body)
    assert seen == [(1, True)] * 2
