"""The team behind a process group: how its ranks meet, and how it ends."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

import allhands

if TYPE_CHECKING:
    from ._call import Call

NAME = "allhands"
DEVICES = ("cpu", "cuda")
ZERO = timedelta(0)
# How many callbacks of futures may block at a time. Their threads start as they are needed.
_MOST_CALLBACKS = 256


def seconds(timeout: timedelta | None) -> float | None:
    """PyTorch says "no timeout" with 0 in a wait, and with -1 ms in a call's options."""
    return None if timeout is None or timeout <= ZERO else timeout.total_seconds()


def listed(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class _SharedContext:
    """The context of all groups that one thread creates, which closes with the last of them.

    Sharing it saves a progress thread and a shared-memory segment for each group. Other threads get their own, since
    they may be other ranks.
    """

    _of_thread = threading.local()

    def __init__(self) -> None:
        self.context = allhands.Context(oob=None)
        self.process = os.getpid()
        self.users = 0
        self.threads = ThreadPoolExecutor(_MOST_CALLBACKS, "allhands-futures")

    @classmethod
    def current(cls) -> _SharedContext:
        shared: _SharedContext | None = getattr(cls._of_thread, "shared", None)
        if shared is None or not shared.users or shared.process != os.getpid():
            shared = cls._of_thread.shared = cls()
        return shared

    def acquire(self) -> None:
        self.users += 1

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            try:
                self.context.close()
            except allhands.Error as error:
                # An exception would leave PyTorch's tables of groups half cleared.
                warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _meet(context: allhands.Context, store: dist.Store, rank: int, size: int, timeout: timedelta) -> allhands.Team:
    """Makes a team of the contexts whose addresses the ranks put in the store."""
    keys = [f"{NAME}/{peer}" for peer in range(size)]
    store.set(keys[rank], context.address)
    try:
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            if missing := [peer for peer, key in enumerate(keys) if not store.check([key])]:
                complaint = f"{listed(missing)} of {size} did not join the group within {timeout}, or gave up first"
                raise allhands.BootstrapError(complaint) from error
        team = context.team_from_addresses(store.multi_get(keys))
    finally:
        # Group names are used again after a restart, and the store may outlive it.
        with contextlib.suppress(RuntimeError):
            store.delete_key(keys[rank])
    team.set_timeout(seconds(timeout))
    # No rank goes on, and perhaps to a new group of this name, while an old address is in the store.
    team.barrier()
    return team


class Group:
    """A team, with what its process group has under way."""

    def __init__(
        self, shared: _SharedContext, team: allhands.Team, timeout: timedelta, global_ranks: Sequence[int]
    ) -> None:
        shared.acquire()
        self._shared, self._is_open = shared, True
        self.team, self.rank, self.size = team, team.rank, team.size
        self.global_ranks = list(global_ranks or range(self.size))
        self.set_timeout(timeout)
        self.collectives = 0
        # Asynchronous collectives that were not seen to end, the oldest first.
        self.running = deque["Call"]()
        self.receives = weakref.WeakSet["Call"]()

    @classmethod
    def join(cls, store: dist.Store, rank: int, size: int, timeout: timedelta, global_ranks: Sequence[int]) -> Group:
        shared = _SharedContext.current()
        shared.acquire()
        try:
            return cls(shared, _meet(shared.context, store, rank, size, timeout), timeout, global_ranks)
        finally:
            shared.release()

    def subset(self, ranks: Sequence[int], timeout: timedelta) -> Group:
        """The group of these ranks. It sends nothing, so the others may be dead."""
        return Group(self._shared, self.team.subset(ranks), timeout, [self.global_ranks[rank] for rank in ranks])

    def in_background(self, callback: Callable[[], None]) -> None:
        """Runs it on a thread that it may block. DDP's PowerSGD hook waits for one future in the callback of another."""
        try:
            self._shared.threads.submit(callback)
        except RuntimeError:
            callback()  # The main thread has ended, and Python starts no further threads.

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.team.set_timeout(seconds(timeout))

    def explain(self, error: allhands.PeerFailed) -> None:
        """Adds the global rank of a failed peer to its error, which has its rank in this group."""
        note = f"Rank {error.rank} of this process group is global rank {self.global_ranks[error.rank]}."
        if self.global_ranks[error.rank] != error.rank and note not in getattr(error, "__notes__", ()):
            error.add_note(note)

    def abort(self, reason: str) -> None:
        """Fails the group's running and later operations on all its ranks."""
        if self._is_open:
            self.team.revoke(reason)
            self.receives.clear()  # They fail with that reason, and need not be withdrawn.
            self.close()

    def close(self) -> None:
        """Leaves the team. Collectives and sends that are under way run on."""
        if self._is_open:
            self._is_open = False
            for receive in list(self.receives):
                receive.cancel()
            self.team.close()
            self._shared.release()
