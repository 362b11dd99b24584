"""The bounded buffer between two stages."""

import sys
from operator import itemgetter
from typing import Any

from aiotensor._core import Shelf
from aiotensor._markers import READY, Marker
from aiotensor._pipeline.weight import HEAVY, Bases, weigh

MISSING: Any = object()

MAX_CHUNK = 4096  # items
_QUICK = 0.005  # seconds of the reader's work that a chunk may hold


class Stopped(BaseException):
    """Unwinds a stage that has no more to do."""


class Channel:
    """Items by their number, so that writers may finish, and readers start, in any order.

    An item can be read as soon as it is put. Waking a thread costs as much as passing on hundreds
    of cheap items, though, so a writer that has filled the channel sleeps until half a chunk has
    gone. The chunk grows while the reader is quick, and shrinks at once for a heavy item.

    There is no lock: with the GIL, a contended one would force a thread switch for each item. A
    sleeper lists itself and then looks for an ending; whoever ends the channel says so and then
    wakes the list. So one of the two sees the other.
    """

    def __init__(self, floor: int) -> None:
        self._shelf = shelf = Shelf()
        self.put, self.get, self.take = shelf.put, shelf.get, shelf.take
        self._floor = floor
        self._endings: list[tuple[int, BaseException | None]] = []
        self._bases = Bases()
        self._aborted = False
        self._resize(1)

    def is_full(self, item: object) -> bool:
        """For when `put(number, item)` returns True: whether the writer must wait for `room`."""
        shelf = self._shelf
        if (weight := weigh(item, self._bases)) > shelf.heaviest:
            shelf.heaviest = weight
            self._resize(min(self.chunk, HEAVY // weight))
        return len(shelf) >= shelf.full

    def arrival(self, number: int) -> Marker | None:
        """What to sleep on before trying `get` again, or None if that item will never come."""
        latch = self._shelf.arrival(number)
        if number >= self.ending()[0]:
            return None
        return READY if latch is None else Marker(latch=latch)

    def room(self) -> Marker | None:
        """What to sleep on before asking again, or None if there is room."""
        latch = self._shelf.room()
        if self._aborted:
            self._shelf.clear()
        if self._aborted or self._endings:
            raise Stopped
        return None if latch is None else Marker(latch=latch)

    def adapt(self, chunk: int, waited: float) -> None:
        """A writer slept for `waited` seconds while the chunk was `chunk`."""
        if chunk == self.chunk:  # of the writers that wake together, only the first counts
            fit, self._shelf.heaviest = HEAVY // (self._shelf.heaviest or HEAVY // chunk), 0
            self._resize(min(2 * chunk, int(chunk * _QUICK / (waited + 1e-9)), fit, MAX_CHUNK))

    def close(self, number: int, error: BaseException | None = None) -> None:
        """No item from `number` on will be read. The lowest number wins."""
        self._endings.append((number, error))
        if self._aborted:
            self._endings.clear()
        self._stop_writers()

    def ending(self) -> tuple[int, BaseException | None]:
        """The number after the last item, and the error that comes in its place."""
        ending = min(self._endings, key=itemgetter(0), default=(sys.maxsize, None))
        if self._aborted:
            raise Stopped
        return ending

    def carries(self, error: BaseException) -> bool:
        return any(error is own for _, own in self._endings)

    def abort(self) -> None:
        """Drops the items, and raises `Stopped` on both sides."""
        self._aborted = True
        self._shelf.clear()
        self._endings.clear()
        self._stop_writers()

    def _stop_writers(self) -> None:
        self._shelf.full = 0
        self._shelf.wake_all()

    def _resize(self, chunk: int) -> None:
        self.chunk = chunk = max(chunk, 1)
        self._shelf.low = self._floor + (chunk - 1) // 2
        self._shelf.full = self._floor + chunk - 1
        if self._aborted or self._endings:
            self._shelf.full = 0
