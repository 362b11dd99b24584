"""The requests that wait for a batch, and the choice of each batch."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from aiotensor._bridges import Alarm, Bridge
from aiotensor._core import DONE, Latch
from aiotensor._errors import ClosedError, OverloadedError
from aiotensor._serving.stats import BatcherStats

LIKE = 2  # in a batch, the costliest item is at most this many times the cheapest


class Group:
    """Stands for equal keys, so that the batcher's thread never runs their code."""


@dataclass(slots=True, eq=False)
class Request:
    """Only its own loop settles it, by setting `alarm`. So that happens once, without a lock."""

    item: Any
    key: Group | None
    cost: float
    priority: float
    arrived: float
    timeout: float | None
    bridge: Bridge
    alarm: Alarm


Batch = list[Request]


@dataclass(frozen=True)
class Limits:
    max_size: int
    max_wait: float
    max_cost: float
    max_queue: int
    by_key: bool
    by_cost: bool


class Backlog:
    """Any thread may call anything."""

    def __init__(self, limits: Limits) -> None:
        self.stats = BatcherStats(limits.max_size)
        self._limits = limits
        self._lock = threading.RLock()  # a collected task withdraws its request wherever it falls
        self._queued: dict[float, dict[Request, None]] = {}  # by priority, oldest first
        self._held: set[Request] = set()  # queued, but their items are not written yet
        self._groups: weakref.WeakValueDictionary[Hashable, Group] = weakref.WeakValueDictionary()
        self._taken: dict[int, Batch] = {}  # by id, until each is done
        self._sleepers: set[Callable[[], object]] = set()
        # The kinds that may now fill a batch, oldest first.
        self._untried: dict[tuple[Group | None, float], None] = {}
        self._drained: Latch | None = None
        self._closed = False

    def group_of(self, key: Hashable) -> Group:
        with self._lock:
            return self._groups.setdefault(key, Group())

    def add(self, request: Request, held: bool) -> Latch:
        """Returns what finishes when there is next no work, for a loop that steps aside.

        A `held` request has its place, but is in no batch until `release`, and holds up no other.
        """
        stats = self.stats
        with self._lock:
            if self._closed:
                raise ClosedError("this Batcher is closed: use it inside its `async with` block")
            if stats.queued >= self._limits.max_queue:
                stats.rejected += 1
                raise OverloadedError(
                    f"{stats.queued} requests are queued, which is max_queue: try again later"
                )
            stats.queued += 1
            if held:
                self._held.add(request)
            else:
                self._enqueue(request)
            if self._drained is None:
                self._drained = Latch()
            return self._drained

    def release(self, request: Request) -> None:
        with self._lock:
            if request in self._held:
                self._held.remove(request)
                self._enqueue(request)

    def withdraw(self, request: Request) -> None:
        with self._lock:
            self.release(request)
            self._dequeue([request])
            self._check_drained()

    def take(self, wake: Callable[[], object]) -> Batch | float | None:
        """The next batch, or None when there will be no more.

        Or else the seconds after which to ask again, unless `wake` is called first.
        """
        with self._lock:
            wait = math.inf
            if self._queued:
                first = next(iter(self._queued[max(self._queued)]))
                batch, full = self._around(first.key, first.cost)
                wait = 0 if full else self._patience()
                if wait and (other := self._full_batch()):
                    batch, wait = other, 0
                if not wait:
                    self._taken[id(batch)] = batch
                    self._dequeue(batch)
                    self.stats.dequeued += len(batch)
                    arrivals = sum([request.arrived for request in batch])
                    self.stats.queue_time += len(batch) * perf_counter() - arrivals
                    return batch
            elif self._closed and not self._held:
                return None
            self._sleepers.add(wake)
            return wait

    def forget(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._sleepers.discard(wake)

    def divide(self, batch: Batch, *parts: Batch) -> None:
        """Puts `parts` in the place of a batch that was taken. With none, it is done."""
        with self._lock:
            if self._taken.pop(id(batch), None):
                self._taken.update((id(part), part) for part in parts)
            self._check_drained()

    def close(self) -> None:
        """Accepts no more. `take` gives what is left, without waiting for company."""
        with self._lock:
            self._closed = True
            self._wake()

    def abort(self) -> Batch:
        """Closes, and gives up every request that is not done."""
        with self._lock:
            self.close()
            for request in list(self._held):
                self.release(request)
            queued = list(self._in_order())
            self._dequeue(queued)
            taken, self._taken = list(self._taken.values()), {}
            return [*itertools.chain(*taken), *queued]

    def _in_order(self, most: int | None = None) -> Iterator[Request]:
        """A copy, of at `most` so many from each priority."""
        levels = sorted(self._queued.items(), reverse=True)
        return itertools.chain.from_iterable(
            [list(itertools.islice(level, most)) for _, level in levels]
        )

    def _around(self, key: Group | None, cost: float) -> tuple[Batch, bool]:
        """A batch of this key and about this cost, and whether it is full.

        The oldest request of the highest priority always goes, so grouping starves nobody.
        """
        limits = self._limits
        peers = self._in_order(None if limits.by_key or limits.by_cost else limits.max_size)
        if limits.by_key:
            peers = (request for request in peers if request.key is key)
        if not limits.by_cost:
            batch = list(itertools.islice(peers, limits.max_size))
            return batch, len(batch) == limits.max_size
        batch, least, most = [], cost, cost
        for request in sorted(peers, key=lambda r: (-r.priority, abs(r.cost - cost))):
            low, high = min(least, request.cost), max(most, request.cost)
            if high <= LIKE * low and (len(batch) + 1) * high <= limits.max_cost:
                batch.append(request)
                least, most = low, high
                if len(batch) == limits.max_size or (len(batch) + 1) * most > limits.max_cost:
                    return batch, True
        return batch, False

    def _patience(self) -> float:
        """Seconds until some request has waited for `max_wait`."""
        if self._closed or not self._limits.max_wait:
            return 0
        oldest = min([next(iter(level)).arrived for level in self._queued.values()], default=0)
        return max(0, oldest + self._limits.max_wait - perf_counter())

    def _full_batch(self) -> Batch | None:
        """One that need not wait behind the most urgent request, while that waits for company."""
        for kind in list(self._untried):
            batch, full = self._around(*kind)
            if full:
                return batch
            self._untried.pop(kind, None)
        return None

    def _enqueue(self, request: Request) -> None:
        self._queued.setdefault(request.priority, {})[request] = None
        if self._limits.max_wait:
            self._untried.pop(kind := (request.key, request.cost), None)
            self._untried[kind] = None
            if len(self._untried) > self._limits.max_queue:
                del self._untried[next(iter(self._untried))]
        if self._sleepers:
            self._wake()

    def _dequeue(self, requests: Batch) -> None:
        queued, count = self._queued, 0
        for request in requests:
            if (level := queued.get(request.priority)) and level.pop(request, True) is None:
                count += 1
                if not level:
                    del queued[request.priority]
        self.stats.queued -= count

    def _check_drained(self) -> None:
        if self._drained is not None and not (self._queued or self._held or self._taken):
            self._drained.finish(DONE)
            self._drained = None

    def _wake(self) -> None:
        while self._sleepers:
            self._sleepers.pop()()
