"""What the tests that run under torchrun share. Every rank runs pytest, and so the same tests in the same order."""

import warnings
from collections.abc import Iterator
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

if torch.__version__ < (2, 14):
    import allhands.torch  # noqa: F401  (later versions must find the entry point)


@pytest.fixture(scope="session")
def world() -> Iterator[dist.ProcessGroup]:
    """The default group, on allhands."""
    torch.set_num_threads(1)
    dist.init_process_group("allhands", timeout=timedelta(minutes=2))
    yield dist.group.WORLD
    with warnings.catch_warnings(action="error"):
        dist.destroy_process_group()


@pytest.fixture(scope="session")
def gloo(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks on Gloo."""
    return dist.new_group(backend="gloo", timeout=timedelta(minutes=2))
