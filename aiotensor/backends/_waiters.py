"""Threads for work that can only be waited for by blocking."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial

from aiotensor._markers import Marker
from aiotensor._threads import Serial


def outcome_of(wait: Callable[[], object], marker: Marker | None = None) -> Marker:
    """Calls `wait` here, and finishes a marker as it ended."""
    marker = marker or Marker()
    try:
        wait()
    except BaseException as error:
        marker.finish(error)
    else:
        marker.finish()
    return marker


class Waiters:
    """A thread for each wait, so that none holds up another. Beyond `limit`, they queue."""

    def __init__(self, name: str, limit: int) -> None:
        self._name, self._limit = name, limit
        self._lock = threading.RLock()
        self._idle: list[Serial] = []
        self._queued: deque[Callable[[], object]] = deque()
        self._count = 0

    def start(self, wait: Callable[[], object], marker: Marker | None = None) -> Marker:
        marker = marker or Marker()
        with self._lock:
            self._queued.append(job := partial(outcome_of, wait, marker))
            if not self._idle and self._count < self._limit:
                self._count += 1
                self._idle.append(Serial(self._name))
            thread = self._idle.pop() if self._idle else None
        if thread is not None:
            try:
                thread.submit(partial(self._serve, thread))
            except RuntimeError as error:  # no thread to be had
                with self._lock:
                    self._count -= 1
                    if job in self._queued:
                        self._queued.remove(job)
                        marker.finish(error)
        return marker

    def _serve(self, thread: Serial) -> None:
        while True:
            with self._lock:
                if not self._queued:
                    self._idle.append(thread)
                    return
                job = self._queued.popleft()
            job()
            del job
