"""Collective communication over shared memory, TCP and UCX: fast, and an error instead of a hang.

    import allhands, numpy

    world = allhands.world()
    values = numpy.full(4, world.rank, dtype=float)
    world.allreduce(values)

Start four copies of that program with `allhands run -n 4 python program.py`, or with mpirun, srun or torchrun.
`Team` has the collectives, messages and remote memory.
"""

from . import _native
from ._context import Context, Listener, Respawn, rendezvous, threads, world
from ._errors import (
    BootstrapError,
    Cancelled,
    Closed,
    Error,
    Excluded,
    InvalidArgument,
    Mismatch,
    PeerFailed,
    Revoked,
    SettingsError,
    Timeout,
    TransportError,
    Truncated,
    Unsupported,
)
from ._graph import NOBODY, Graph, Grid
from ._messages import Handler
from ._remote import Region, Remote, RemoteFile, Window
from ._request import Request, wait_all, wait_any
from ._team import Team
from ._types import Custom, Status

__version__ = _native.VERSION

__all__ = [
    "NOBODY",
    "BootstrapError",
    "Cancelled",
    "Closed",
    "Context",
    "Custom",
    "Error",
    "Excluded",
    "Graph",
    "Grid",
    "Handler",
    "InvalidArgument",
    "Listener",
    "Mismatch",
    "PeerFailed",
    "Region",
    "Remote",
    "RemoteFile",
    "Request",
    "Respawn",
    "Revoked",
    "SettingsError",
    "Status",
    "Team",
    "Timeout",
    "TransportError",
    "Truncated",
    "Unsupported",
    "Window",
    "rendezvous",
    "threads",
    "wait_all",
    "wait_any",
    "world",
]

# Tracebacks and help() then show the names that programs use.
for _name in __all__:
    globals()[_name].__module__ = __name__
