"""Runs a test on several ranks, under a watchdog.

`@threads(3)` and `@processes(3)` turn `def test_x(world)` into a test. Threads start far sooner, so processes are for
what needs them. `run` gives a job's status and output, for tests in which it fails.
"""

import faulthandler
import functools
import importlib
import inspect
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import allhands

# In seconds. pyproject.toml gives pytest's own watchdog a little longer, so that a job is cleaned up first.
LIMIT = 100

Test = Callable[..., None]


def _without_world(function: Test, test: Test) -> Test:
    """Lets pytest see the function's name, marks and further parameters."""
    functools.update_wrapper(test, function)
    test.__signature__ = inspect.Signature(list(inspect.signature(function).parameters.values())[1:])
    return test


def threads(ranks: int, **settings: object) -> Callable[[Test], Test]:
    """Runs the test on this many threads, with these settings."""

    def decorate(function: Test) -> Test:
        def test(**arguments: Any) -> None:
            allhands.threads(ranks, functools.partial(function, **arguments), **settings)

        return _without_world(function, test)

    return decorate


def processes(ranks: int, *options: str, **variables: str) -> Callable[[Test], Test]:
    """Runs the test in this many processes, as `run` does, and expects success."""

    def decorate(function: Test) -> Test:
        def test(**arguments: Any) -> None:
            job = run(ranks, functools.partial(function, **arguments), *options, **variables)
            assert job.returncode == 0, job.stdout

        return _without_world(function, test)

    return decorate


def run(ranks: int, function: Test, *options: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs `function(world)` under `allhands run` with these options and environment variables.

    The function is at the top level of its module, or a `partial` of such a one with literals as keyword arguments.
    The result's `stdout` has stderr too.
    """
    partial = functools.partial(function)
    target = [inspect.getfile(partial.func), partial.func.__name__, repr(partial.keywords)]
    return execute(["allhands", "run", "-n", str(ranks), *options, sys.executable, __file__, *target], **variables)


def execute(command: list[str], **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs a command, and ends it with all that it has started if it hangs."""
    environment = {**os.environ, "UCX_NET_DEVICES": "lo", "OPENBLAS_NUM_THREADS": "1", **variables}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=LIMIT + 10)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, job.returncode, output)


if __name__ == "__main__":
    import ast

    faulthandler.enable()
    # Not dump_traceback_later, whose thread a forked child would wait for at its exit.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(LIMIT)
    file, name, keywords = Path(sys.argv[1]), sys.argv[2], ast.literal_eval(sys.argv[3])
    sys.path.insert(0, str(file.parent))
    inspect.unwrap(getattr(importlib.import_module(file.stem), name))(allhands.world(), **keywords)
