"""A queue of jobs with a thread that exists only while it is needed."""

import atexit
import contextlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator

from aiotensor import _core
from aiotensor._process import per_process

LINGER = 1.0  # seconds for which an idle thread stays
EXIT_GRACE = 2.0  # seconds for which the exit waits for work that may never end

logger = logging.getLogger("aiotensor")

# Our threads are daemons, or an idle one would hold up the exit. The exit hooks in `_calls` and
# `_callbacks` wait for what must finish. This one runs after them, and covers what is left.
atexit.register(_core.park_adopted_threads)


_clocks = per_process(set[int])


@contextlib.contextmanager
def adopted() -> Iterator[None]:
    """Surrounds the life of each thread of ours."""
    _core.adopt_thread()
    find_clock, clocks = getattr(time, "pthread_getcpuclockid", None), _clocks()
    own = {find_clock(threading.get_ident())} if find_clock else set()
    clocks |= own
    try:
        yield
    finally:
        clocks -= own


def cpu_times() -> dict[int, float]:
    """The seconds that each of our threads has run for, where the platform can tell."""
    times = {}
    for clock in _clocks().copy():
        with contextlib.suppress(OSError):  # it has just ended
            times[clock] = time.clock_gettime(clock)
    return times


class Serial:
    """Runs jobs in order, one at a time. Nothing here blocks, so finalizers may submit."""

    def __init__(self, name: str, linger: float | None = LINGER) -> None:
        self._name = f"aiotensor-{name}"
        self._linger = linger
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # Holds the claim of whichever thread serves the queue. With a lock, Ctrl-C could come
        # between taking it and knowing that we had.
        self._staff: dict[None, list[None]] = {}
        self.thread: threading.Thread | None = None

    def submit(self, job: Callable[[], object], *, borrow: bool = False) -> None:
        """If no thread can be started, raises, or with `borrow` serves the queue on this one."""
        self._jobs.put(job)
        if self._staff:
            return
        claim = [None]  # whoever empties it must serve the queue, or give it up
        try:
            if not self._take_over(claim):
                return
            if sys.is_finalizing():
                raise RuntimeError("can't start a thread at interpreter shutdown")
            threading.Thread(None, self._begin, self._name, [claim], daemon=True).start()
        except BaseException as error:
            if borrow and isinstance(error, RuntimeError):
                self._serve(wait=False)
                return
            if self._staff.get(None) is claim and _redeem(claim):
                self._staff.clear()
            raise

    @property
    def busy(self) -> bool:
        """Whether a thread is serving the queue, or waiting for more."""
        return bool(self._staff)

    def retire(self) -> None:
        """Called by a job: from now on the thread ends as soon as the queue is empty."""
        self._linger = 0

    def _take_over(self, claim: list[None]) -> bool:
        return self._staff.setdefault(None, claim) is claim

    def _begin(self, claim: list[None]) -> None:
        if _redeem(claim):
            self.thread = threading.current_thread()
            with adopted():
                self._serve()

    def _serve(self, wait: bool = True) -> None:
        while True:
            try:
                job = self._jobs.get(wait, self._linger)
            except queue.Empty:
                # A submitter puts and then looks for staff; we leave and then look for jobs. So one
                # of us sees the other, and no job is stranded.
                self._staff.clear()
                if self._jobs.empty() or not self._take_over([]):
                    return
                continue
            try:
                job()
            except BaseException:
                logger.exception("a job on %s failed", self._name)
            del job


def _redeem(claim: list[None]) -> bool:
    try:
        claim.pop()
    except IndexError:
        return False
    return True
