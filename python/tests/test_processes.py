"""Signals, uncaught exceptions, deaths, exit and fork."""

import multiprocessing
import os
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import allhands
from jobs import execute, processes, run


def interrupt_soon(number=signal.SIGINT):
    """Sends a signal from another thread, which can only run if the wait has released the interpreter's lock."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setswitchinterval(1000)
    calling = threading.Lock()
    calling.acquire()

    def interrupt():
        calling.acquire()
        os.kill(os.getpid(), number)

    threading.Thread(target=interrupt).start()
    calling.release()


@processes(2)
def test_ctrl_c_ends_any_wait(world):
    team = world.duplicate()
    if world.rank == 0:
        request = team.recv_object(tag=1, wait=False)
        for wait in (request.wait, lambda: allhands.wait_any([request]), lambda: team.recv_object(tag=2)):
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                wait()
        world.barrier()
        assert (team.recv_object(tag=2), request.wait()) == ("two", "one")
        data = bytearray(8)
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            team.allreduce(data)
        data.clear()
    else:
        world.barrier()
        team.send_object("one", 0, 1)
        team.send_object("two", 0, 2)
        with pytest.raises(allhands.Revoked, match="rank 0 .* interrupted by KeyboardInterrupt"):
            team.recv_bytes()
    world.barrier()


@processes(2)
def test_a_signal_handler_that_returns_lets_the_wait_go_on(world):
    signals = world.duplicate()
    if world.rank == 0:
        signal.signal(signal.SIGUSR1, lambda *_: signals.barrier())
        interrupt_soon(signal.SIGUSR1)
    else:
        signals.barrier()
    assert world.allreduce_object(1) == 2


def raises(world):
    if world.rank == 1:
        # The interpreter joins this thread before it runs any exit handler.
        threading.Thread(target=world.recv_bytes).start()
        raise ValueError("no such input")
    try:
        world.barrier()
    except allhands.PeerFailed as error:
        print(f"seen {error.rank}: {error}", flush=True)


def test_an_uncaught_exception_ends_the_others_with_an_error_that_names_it():
    job = run(2, raises, "--keep-going")
    assert "ValueError: no such input" in job.stdout
    assert any("seen 1:" in line and "rank 1 raised ValueError: no such" in line for line in job.stdout.splitlines())


def exits(world):
    if world.rank == 1:
        sys.exit(3)
    threading.Event().wait()


def test_an_exit_with_a_failure_does_not_wait_for_the_others():
    assert run(2, exits, "--grace", "0.1").returncode == 3


def dies(world):
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(allhands.PeerFailed) as caught:
        world.allreduce(np.ones(10))
    survivors = world.shrink()
    print(f"lost {caught.value.rank}, left {survivors.allgather_object(world.rank)}", flush=True)


def test_survivors_shrink_and_go_on():
    assert run(3, dies, "--keep-going").stdout.count("lost 1, left [0, 2]") == 2


@processes(2)
def test_exit_with_everything_still_under_way(world):
    global kept_until_exit
    other, signals = 1 - world.rank, world.duplicate()
    window = world.window(100)
    kept_until_exit = [world.recv_bytes(tag=1, wait=False), window, window.local.view(), world.alloc(1 << 20)]
    kept_until_exit[0].add_done_callback(print)
    world.on_message(1, lambda source, *_: world.send_active(b"", source, 1))
    world.send_active(b"", other, 1)
    threading.Thread(target=world.recv_bytes, args=[other, 2], daemon=True).start()
    world.allreduce(np.ones(500_000), op=allhands.Custom(np.add, "f8"), wait=False)
    signals.barrier()


def in_child(_):
    with allhands.Context(None, devices="lo") as context:
        called = threading.Event()
        context.world.recv_bytes(wait=False).add_done_callback(lambda _: called.set())
        context.world.send(b"", 0)
        return called.wait()


@processes(2)
def test_forked_children_leave_the_job_alone(world):
    request = world.recv_object(wait=False)
    request.add_done_callback(lambda _: None)
    threading.Thread(target=request.wait).start()
    window = world.window(1 << 16)
    views = [window.local.view(), world.alloc(1 << 16)]
    for view in views:
        view[-1] = 7

    child = os.fork()
    if child == 0:
        for call in (world.barrier, request.wait, lambda: window[0].put(0, b"x")):
            with pytest.raises(allhands.Closed, match="forked"):
                call()
        assert [view[-1] for view in views] == [7, 7]
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0

    with multiprocessing.get_context(["fork", "spawn"][world.rank]).Pool(1) as pool:
        assert pool.map(in_child, [0]) == [True]
    world.send_object("still here", 1 - world.rank)
    assert request.wait() == "still here"


def programs(page):
    return re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / page).read_text())


def test_the_programs_of_the_manual():
    program = "\n".join([programs("README.md")[0], *programs("docs/python.md")])
    job = execute(["allhands", "run", "-n", "3", sys.executable, "-c", program])
    assert (job.returncode, job.stdout.count("[3. 3. 3. 3.]")) == (0, 3), job.stdout
