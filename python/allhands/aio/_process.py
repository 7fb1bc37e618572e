"""The contexts and settings that all listeners and endpoints of a process share."""

import os
import threading
from typing import Any, Literal

from .. import Context, InvalidArgument
from .._request import POLL_SECONDS

# A context cannot connect to itself. With one for each role, a process can be its own client.
Role = Literal["listener", "client"]

spin_seconds = POLL_SECONDS
_settings: dict[str, Any] = {}
_contexts: dict[Role, Context] = {}
_lock = threading.Lock()


def context(role: Role) -> Context:
    """The context of this role, which is made at its first use."""
    with _lock:
        if role not in _contexts:
            _contexts[role] = Context(oob=None, **_settings)
        return _contexts[role]


def init(*, spin: float = POLL_SECONDS, **settings: Any) -> None:
    """Sets this process's settings, such as `window="16 MiB"`. It is optional, and comes before any other call.

    A wait keeps the event loop turning for `spin` seconds before it lets it sleep. The other settings are those
    of `allhands.Context`, and win over the `ALLHANDS_*` variables.
    """
    global _settings, spin_seconds
    if not spin >= 0:
        raise InvalidArgument(f"spin is {spin}, but must be 0 or more seconds")
    with _lock:
        if _contexts:
            raise InvalidArgument("allhands.aio is in use already; call init first, or after reset")
        _contexts["client"] = Context(oob=None, **settings)
        _settings, spin_seconds = settings, spin


def settings() -> dict[str, str]:
    """The settings in force, by the names of their variables."""
    return context("client").settings()


def reset() -> None:
    """Ends all connections of this process, and forgets the settings of `init`. Close the listeners first."""
    global _settings, spin_seconds
    with _lock:
        _settings, spin_seconds = {}, POLL_SECONDS
        while _contexts:
            _contexts.popitem()[1].close()


def _forget_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _contexts.clear()


os.register_at_fork(after_in_child=_forget_parent)
