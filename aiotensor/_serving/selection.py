"""Chooses which of the waiting requests make the next batch. There are no locks or threads here.

Choosing looks at a few times `max_size` requests, however many are waiting.
"""

import bisect
import itertools
import math
from collections import OrderedDict
from dataclasses import dataclass

from aiotensor._serving.request import Batch, Group, Request

MAX_COST_RATIO = 2  # in a batch, the costliest item is at most this many times the cheapest
_CREEP = 1.01  # for each batch that fits, so the limit doubles in 70

Kind = tuple[Group | None, float]  # a group and a cost, around which a batch is built


@dataclass(frozen=True)
class Limits:
    max_size: int
    max_queue: int
    max_wait: float = 0
    max_cost: float = math.inf
    by_key: bool = False
    by_cost: bool = False
    sizes: tuple[int, ...] = ()  # rising; if there are any, a batch is padded to one of them

    def padded(self, count: int) -> int:
        """The size of a batch of `count` requests. It may be asked about one too many."""
        index = bisect.bisect_left(self.sizes, count)
        return self.sizes[index] if index < len(self.sizes) else count


class MemoryLimit:
    """The padded cost that a batch may have, as learned from running out of memory.

    Only `torch.OutOfMemoryError` and `MemoryError` count, and not the plain `RuntimeError` of
    torch's CPU allocator.

    It is only an estimate, so it has no lock: a lost update costs one more failed batch.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.forget()

    def forget(self) -> None:
        self.most = math.inf
        self._before_this_batch = math.inf
        self._has_fitted = False  # since the last failure

    def allows(self, count: int, cost: float) -> bool:
        """The smallest size is always allowed, since nothing is gained by sending fewer."""
        size = self._limits.padded(count)
        return size * cost <= min(self.most, self._limits.max_cost) or self._is_smallest(size)

    def note_new_batch(self) -> None:
        """For one that is no retry."""
        self._before_this_batch = self.most

    def note_success(self) -> None:
        self.most *= _CREEP
        self._has_fitted = True

    def note_failure(self, count: int, cost: float) -> None:
        size = self._limits.padded(count)
        if self._is_smallest(size):  # so the item was to blame, and not the size of its batch
            self.most = self._before_this_batch
        elif cost:
            self.most = min(self.most, size * cost * (0.75 if self._has_fitted else 0.5))
            self._has_fitted = False

    def _is_smallest(self, size: int) -> bool:
        return size == self._limits.padded(1)


class _ByUrgency:
    """Requests by priority, and then by age."""

    def __init__(self) -> None:
        self.levels: dict[float, dict[Request, None]] = {}  # each is oldest first
        self._priorities: list[float] = []  # lowest first

    def add(self, request: Request) -> None:
        level = self.levels.get(request.priority)
        if level is None:
            level = self.levels[request.priority] = {}
            bisect.insort(self._priorities, request.priority)
        level[request] = None

    def remove(self, requests: Batch) -> Batch:
        """Returns those that were here."""
        levels, removed = self.levels, []
        for request in requests:
            level = levels.get(request.priority)
            if level is not None and request in level:
                del level[request]
                removed.append(request)
                if not level:
                    del levels[request.priority]
                    del self._priorities[bisect.bisect_left(self._priorities, request.priority)]
        return removed

    def first(self, count: int | None) -> Batch:
        levels = map(self.levels.__getitem__, reversed(self._priorities))
        return list(itertools.islice(itertools.chain.from_iterable(levels), count))


class _ByCost:
    """Requests by cost, then by priority, and then by age."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._entries: dict[Request, tuple[float, float, int, Request]] = {}
        self._sorted: list[tuple[float, float, int, Request]] = []

    def add(self, request: Request) -> None:
        entry = request.cost, -request.priority, next(self._numbers), request
        self._entries[request] = entry
        bisect.insort(self._sorted, entry)

    def remove(self, request: Request) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, self._entries.pop(request))]

    def nearest(self, cost: float, count: int) -> Batch:
        """Up to `count` on each side of `cost`."""
        middle = bisect.bisect_left(self._sorted, (cost,))
        return [entry[-1] for entry in self._sorted[max(0, middle - count) : middle + count]]


class Selector:
    """The requests that are free to go in a batch."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.memory = MemoryLimit(limits)
        self._all = _ByUrgency()
        self.most_urgent = self._all.first
        # The other views are kept only if the options need them.
        self._is_plain = not (limits.by_key or limits.by_cost or limits.max_wait)
        self.add = self._all.add if self._is_plain else self._add_to_every_view
        self._groups: dict[Group | None, tuple[_ByUrgency, _ByCost]] = {}
        self._by_age: OrderedDict[Request, None] = OrderedDict()
        self._untried: OrderedDict[Kind, None] = OrderedDict()  # kinds that may now fill a batch

    def __bool__(self) -> bool:
        return bool(self._all.levels)

    def _add_to_every_view(self, request: Request) -> None:
        self._all.add(request)
        if request.group not in self._groups:
            self._groups[request.group] = _ByUrgency(), _ByCost()
        by_urgency, by_cost = self._groups[request.group]
        by_urgency.add(request)
        if self._limits.by_cost:
            by_cost.add(request)
        if self._limits.max_wait:
            self._by_age[request] = None
            kind = request.group, request.cost
            self._untried[kind] = None
            self._untried.move_to_end(kind)
            if len(self._untried) > self._limits.max_queue:
                self._untried.popitem(last=False)

    def remove(self, requests: Batch) -> int:
        """Returns how many of them were here."""
        removed = self._all.remove(requests)
        for request in () if self._is_plain else removed:
            by_urgency, by_cost = self._groups[request.group]
            by_urgency.remove([request])
            if self._limits.by_cost:
                by_cost.remove(request)
            if not by_urgency.levels:
                del self._groups[request.group]
            self._by_age.pop(request, None)
        return len(removed)

    def time_left(self, now: float) -> float:
        """Seconds until some request has waited for `max_wait`."""
        if not self._by_age:
            return 0
        return max(0, next(iter(self._by_age)).arrived + self._limits.max_wait - now)

    def choose(self, *, only_full: bool) -> Batch:
        """The next batch, which is not removed. It is empty if `only_full`, and none is full.

        The batch is built around the oldest request of the highest priority, so grouping starves
        nobody. While that one waits for company, a full batch of another kind may go ahead of it.
        """
        if self._is_plain:
            return self._all.first(self._most_of_unit_cost())
        [first] = self._all.first(1)
        batch, is_full = self._around(first.group, first.cost)
        if is_full or not only_full:
            return batch
        while self._untried:
            batch, is_full = self._around(*next(iter(self._untried)))
            if is_full:
                return batch
            self._untried.popitem(last=False)
        return []

    def _most_of_unit_cost(self) -> int:
        count = self._limits.max_size
        while not self.memory.allows(count, 1):
            count -= 1
        return count

    def _around(self, group: Group | None, cost: float) -> tuple[Batch, bool]:
        """A batch of this group and of about this cost, and whether it is full."""
        limits = self._limits
        if group not in self._groups:
            return [], False
        by_urgency, by_cost = self._groups[group]
        if not limits.by_cost:
            batch = by_urgency.first(most_requests := self._most_of_unit_cost())
            return batch, len(batch) == most_requests

        batch, allows = [], self.memory.allows
        least = most = cost
        urgent = by_urgency.first(limits.max_size)
        peers = dict.fromkeys(urgent + by_cost.nearest(cost, limits.max_size))
        for request in sorted(peers, key=lambda r: (-r.priority, abs(r.cost - cost))):
            low, high = min(least, request.cost), max(most, request.cost)
            if high <= MAX_COST_RATIO * low and allows(len(batch) + 1, high):
                batch.append(request)
                least, most = low, high
                if len(batch) == limits.max_size or not allows(len(batch) + 1, most):
                    return batch, True
        return batch, False
