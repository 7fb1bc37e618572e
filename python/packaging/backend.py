"""The build backend: maturin, with the `allhands` command and the preload library added to the wheel.

maturin builds one crate, and packs whatever lies in `allhands._native.data`. Installers put its `scripts` on the path,
and its `data` at the root of the environment, where the command looks for the library.
"""

import contextlib
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped]
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

DATA = Path("allhands._native.data")
PLACES = {"allhands": DATA / "scripts", "liballhands_preload.so": DATA / "data/lib/allhands"}


@contextlib.contextmanager
def staged(settings: dict[str, Any] | None) -> Iterator[None]:
    """Builds both, with the profile that maturin is asked for, and keeps them in `DATA` meanwhile."""
    if shutil.which("cargo") is None:
        raise SystemExit("Building allhands needs Rust 1.89 or later (https://rustup.rs); or install a wheel.")
    arguments = maturin.get_maturin_pep517_args(settings)
    profile = arguments[arguments.index("--profile") + 1] if "--profile" in arguments else "release"
    build = ["cargo", "build", "--locked", "--profile", profile, "-p", "allhands-cli", "-p", "allhands-preload"]
    messages = subprocess.check_output([*build, "--message-format", "json-render-diagnostics"], text=True)
    built = {Path(file).name: file for line in messages.splitlines() for file in json.loads(line).get("filenames", [])}
    try:
        for name, folder in PLACES.items():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(built[name], folder)
        yield
    finally:
        shutil.rmtree(DATA)


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    with staged(config_settings):
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    with staged(config_settings):
        return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))
