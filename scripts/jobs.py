"""What the scripts that run MPI jobs share: a watchdog, checks, and mpi4py's tests."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
YARDSTICK = PROJECT / "benches/yardstick"
CACHE = Path.home() / ".cache"
MPI4PY = "4.1.2"

Word = str | Path | int


class Failed(Exception):
    """A check that did not hold."""


def require(fact: object, complaint: str, output: str = "") -> None:
    if not fact:
        lines = output.splitlines()
        expectations = [line for line in lines[:-60] if " expected " in line or line.startswith("FAILED")]
        raise Failed("\n".join([*expectations[:20], *lines[-60:], complaint]))


def attempt(*words: Word, env: dict[str, str] | None = None, seconds: int = 600) -> tuple[int, str]:
    """Runs a command under a watchdog, and returns its status and all its output."""
    command = [str(word) for word in words]
    inherited = {name: value for name, value in os.environ.items() if not re.match(r"ALLHANDS_|(\w+_)?UC[CX]_", name)}
    with subprocess.Popen(
        command,
        env=inherited | {"UCC_CONFIG_FILE": ""} | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except BaseException as reason:
            # A launcher ends its ranks on SIGTERM.
            for ending in signal.SIGTERM, signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(5)
            if isinstance(reason, subprocess.TimeoutExpired):
                output = (reason.output or b"").decode(errors="replace")
                require(False, f"no end after {seconds} s: {shlex.join(command)}", output)
            raise
    return process.returncode, output


def run(*words: Word, env: dict[str, str] | None = None, seconds: int = 600) -> str:
    status, output = attempt(*words, env=env, seconds=seconds)
    require(status == 0, f"status {status}: {shlex.join(map(str, words))}", output)
    return output


def peers() -> Path:
    """The folder with Open MPI 5, MPICH and Intel MPI, which are installed if need be."""
    return Path(subprocess.run([YARDSTICK / "peers"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip())


def install(prefix: Path, built: str | None) -> None:
    """Installs allhands, from the folder `built` or else from a release build."""
    env = os.environ | {"BUILT": built or "", "DESTDIR": ""}
    subprocess.run([PROJECT / "scripts/install", prefix], env=env, check=True, stdout=subprocess.DEVNULL)


def mpi4py() -> tuple[Path, Path]:
    """A Python that has mpi4py, and the program that runs its tests. They are installed if need be."""
    home = CACHE / f"mpi4py-{MPI4PY}"
    tests = home / f"mpi4py-{MPI4PY}/test"
    if not tests.exists():
        run(sys.executable, "-m", "venv", home)
        run(home / "bin/pip", "install", "--only-binary", ":all:", f"mpi4py=={MPI4PY}", "numpy")
        run(home / "bin/pip", "download", "--no-deps", "--no-binary", "mpi4py", "--dest", home, f"mpi4py=={MPI4PY}")
        run("tar", "-xf", home / f"mpi4py-{MPI4PY}.tar.gz", "-C", home)
    return home / "bin/python", tests / "main.py"


def provide_cuda(folder: Path) -> str:
    """Builds the stand-in for the CUDA driver in a folder, and returns its path. With GPU=real, that is empty."""
    if os.environ.get("GPU") == "real":
        return ""
    run(PROJECT / "crates/cuda/tests/standin/build", folder)
    return str(folder / "libcuda.so.1")
