"""Turns a finished latch into a Python call, or into the return of a blocking wait."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence

from aiotensor._core import PENDING, Latch, Mailbox
from aiotensor._process import per_process
from aiotensor._threads import Serial, logger

new_token = itertools.count(1).__next__

_NUDGE = 0  # a token with no action
_SIGNAL_INTERVAL = 0.1  # seconds between chances for Ctrl-C in a blocking wait


class Dispatcher:
    """Runs actions on one thread, in the order in which their latches finish.

    Every stream shares that thread, so an action must be quick, and is never the user's code.
    """

    def __init__(self) -> None:
        self._mailbox = Mailbox(watchable=False)
        self._actions: dict[int, Callable[[], object]] = {}
        self._thread = Serial("dispatch")
        self._pumping = False  # a second `_pump` in the queue does no harm

    def add(self, latch: Latch, token: int, action: Callable[[], object]) -> None:
        """Never runs `action` inline. Takes no lock, so finalizers may call it."""
        self._actions[token] = action
        latch.notify(self._mailbox, token)
        if not self._pumping:
            try:
                self._thread.submit(self._pump)
            except BaseException:
                self.remove(latch, token)
                raise

    def remove(self, latch: Latch, token: int) -> None:
        """The action may still run if its latch has just finished."""
        latch.forget(token)
        if self._actions.pop(token, None) and not self._actions:
            self._mailbox.post(_NUDGE)  # lets the thread retire

    def _pump(self) -> None:
        while self._actions:
            self._pumping = True
            while self._actions:
                self._mailbox.wait(None)
                for token in self._mailbox.take():
                    self._run(token)
            self._pumping = False  # and then look again, as in `Serial`

    def _run(self, token: int) -> None:
        if action := self._actions.pop(token, None):
            try:
                action()
            except Exception:
                logger.exception("could not deliver a finished wait")


dispatcher = per_process(Dispatcher)


def block(latches: Sequence[Latch], timeout: float | None = None) -> bool:
    """Sleeps without the GIL until one of `latches` finishes. Returns False if time ran out."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    # Python runs signal handlers on the main thread only, and only between native calls.
    nap = _SIGNAL_INTERVAL if threading.current_thread() is threading.main_thread() else 3600.0
    mailbox, token = Mailbox(watchable=False), new_token()
    try:
        for latch in latches:
            latch.notify(mailbox, token)
        while all(latch.status == PENDING for latch in latches):
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            mailbox.wait(min(left, nap))
        return True
    finally:
        for latch in latches:
            latch.forget(token)
