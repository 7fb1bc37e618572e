"""An exception class for each kind of error."""

from __future__ import annotations


class Error(RuntimeError):
    """The base of this package's exceptions. Each message names the call, the cause and what to do.

    After `InvalidArgument` and `Unsupported` no buffer was touched. After another failure of a collective its output
    is unspecified, it may have succeeded on other ranks, and its team is revoked.
    """

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class InvalidArgument(Error, ValueError):
    """The arguments do not make a valid call."""


class Unsupported(Error):
    """The call is valid, but these settings rule it out."""


class SettingsError(Error):
    """A setting is unknown, malformed, or differs between ranks that must agree on it."""


class BootstrapError(Error):
    """The ranks could not meet."""


class TransportError(Error):
    """There is no way to reach a peer, or the system lacks a resource."""


class PeerFailed(Error):
    """A rank that the operation depends on died, was cut off, or left. `rank` is that rank, in the team."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank


class Mismatch(Error):
    """Ranks made different calls."""


class Timeout(Error):
    """An operation's deadline passed, on this rank or another.

    A `Request.wait` that only gives up waiting raises the built-in `TimeoutError` instead.
    """


class Revoked(Error):
    """A rank revoked the team."""


class Truncated(Error):
    """A message of `sent` bytes did not fit a buffer of `room` bytes, and was discarded. The team is not revoked."""

    def __init__(self, message: str, sent: int, room: int) -> None:
        super().__init__(message, sent, room)
        self.sent = sent
        self.room = room


class Excluded(Error):
    """The other ranks have gone on without this one, or may have."""


class Closed(Error):
    """The context, team or region is closed, or belongs to the process that this one was forked from."""


class Cancelled(Error):
    """The request was cancelled."""
