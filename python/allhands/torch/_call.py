"""One call of a process group, from its start to the end of its last request."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

import allhands

from ._group import Group
from ._staging import Staging


class Call(Staging):
    """The requests and buffers of one call."""

    def __init__(self, group: Group, *, blocks: bool, timeout: float | None = None, reduces: bool = False) -> None:
        super().__init__(reduces=reduces)
        self.group, self.blocks, self._timeout = group, blocks, timeout
        self._requests: list[allhands.Request[Any]] = []
        self._earlier: list[Call] = []
        self._ending = threading.Lock()
        # What the last request returned: for a receive, its status.
        self.outcome: Any = None

    def start(self, operation: Callable[..., Any], *arguments: object, **options: object) -> None:
        """Starts an operation of the team, and waits for it if the call blocks."""
        if self._timeout is not None:
            options["timeout"] = self._timeout
        try:
            request = operation(*arguments, wait=self.blocks, **options)
        except allhands.PeerFailed as error:
            self.group.explain(error)
            raise
        if not self.blocks:
            self._requests.append(request)

    def follow(self, earlier: Call) -> None:
        """Makes this call end only after an earlier one."""
        self._requests += earlier._requests
        self._earlier.append(earlier)

    def is_done(self) -> bool:
        """Whether it has ended, well or not. If it has ended well, its outputs are in place."""
        if not all(request.done() for request in self._requests):
            return False
        try:
            self.wait()
        except allhands.Error:
            pass  # Each later wait raises it again.
        return True

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the outputs are in place. If the timeout passes first, the call runs on."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            for request in self._requests:
                self.outcome = request.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
        except allhands.PeerFailed as error:
            self.group.explain(error)
            raise
        except allhands.Error:
            raise
        except TimeoutError:
            raise allhands.Timeout(f"the wait timed out after {timeout} s, and the operation runs on") from None
        with self._ending:
            for earlier in self._earlier:
                earlier.wait()
            self.copy_out()
            # The group remembers this call for a while, which must not keep its tensors alive.
            self._requests, self._earlier = [], []

    def when_done(self, callback: Callable[[], None]) -> None:
        """Runs the callback once all requests have ended: at once if they have, and otherwise on another thread."""
        requests = iter(self._requests)

        def go_on(ended: object = None) -> None:
            waiting = next((request for request in requests if not request.done()), None)
            if waiting is not None:
                waiting.add_done_callback(go_on)
            elif ended is None:
                callback()
            else:
                self.group.in_background(callback)

        go_on()

    def cancel(self) -> None:
        """Withdraws a receive."""
        for request in self._requests:
            request.cancel()
