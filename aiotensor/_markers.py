"""Markers: what a back end returns for the work that it was asked about."""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Protocol

import torch

from aiotensor._core import DONE, INHERITED, PENDING, Latch, leak
from aiotensor._dispatch import dispatcher, new_token
from aiotensor._errors import DeviceError
from aiotensor._process import after_fork, inherited

FAILED = 1  # the status of a latch whose error is kept on the Python side


class Marker:
    """Finishes once, with or without an error. Any thread may finish it, or wait on its latch.

    Callbacks on markers with equal `queue` run in order.
    """

    __slots__ = ("_error", "latch", "parts", "queue")

    def __init__(self, queue: Hashable = None, latch: Latch | None = None) -> None:
        self.latch = latch or Latch()
        self.queue = queue
        self.parts: Sequence[Marker] = ()
        self._error: BaseException | None = None

    def finish(self, error: BaseException | None = None) -> None:
        self._error = error
        self.latch.finish(DONE if error is None else FAILED)

    def follow(self, parts: Sequence["Marker"]) -> None:
        """Instead of `finish`: finishes when all of `parts` have, or when one of them fails."""
        self.parts = parts
        self.latch.follow([part.latch for part in parts])

    def poll(self) -> None:
        """Asks the device now, in case its waiter has not woken yet."""
        for part in self.parts:
            part.poll()

    def error(self) -> BaseException | None:
        status = self.latch.status
        if status in (DONE, PENDING):
            return None
        if status == INHERITED:
            return inherited("wait")
        return self._failure(status)

    def _failure(self, status: int) -> BaseException | None:
        errors = (marker.error() for marker in self.parts)
        return next((error for error in errors if error is not None), self._error)


READY = Marker()
READY.finish()


class Marked:
    """Something that has its marker already, which is to say a `Fence`."""

    __slots__ = ()

    def _own_marker(self) -> Marker:
        raise NotImplementedError


class _Joined(Marker):
    __slots__ = ()


def join(markers: Sequence[Marker]) -> Marker:
    """One marker for several."""
    if len(markers) > 1:
        markers = [marker for marker in markers if marker is not READY]
    if len(markers) < 2:
        return markers[0] if markers else READY
    parts: list[Marker] = []
    for marker in markers:  # kept flat, so that a long chain of fences cannot overflow the stack
        parts += marker.parts if isinstance(marker, _Joined) else [marker]
    queues = frozenset(part.queue for part in parts) - {None}
    joined = _Joined(queues if len(queues) > 1 else next(iter(queues), None))
    joined.follow([part for part in dict.fromkeys(parts) if part.latch.status != DONE])
    return joined


class DeviceQueue(Hashable, Protocol):
    def poll(self) -> None: ...
    def describe(self, status: int) -> str: ...


class DeviceMarker(Marker):
    """A point in a device's queue. It keeps `held` alive until the device has passed that point."""

    __slots__ = ("_held",)
    queue: DeviceQueue

    def __init__(self, latch: Latch, queue: DeviceQueue, held: Iterable[object]) -> None:
        self.latch = latch
        self.queue = queue
        self.parts = ()
        self._held = held

    def poll(self) -> None:
        self.queue.poll()

    def _failure(self, status: int) -> BaseException:
        _let_go(self.latch, self._held)
        return DeviceError(self.queue.describe(status))

    # A finalizer is the only thing that sees every way of abandoning a wait: a coroutine that is
    # cancelled before its first step runs no `finally`, and nor does one whose loop was closed.
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if finalizing() or (status := self.latch.status) == DONE:
            return
        let_go = partial(_let_go, self.latch, self._held)
        if status != PENDING:
            let_go()
            return
        try:
            dispatcher().add(self.latch, new_token(), let_go)
        except RuntimeError:  # no thread to be had
            leak(let_go)


_fragile: set[weakref.ref[torch.UntypedStorage]] = set()


def mark_fragile(tensor: torch.Tensor) -> None:
    """Says that we made torch track this memory across streams.

    torch then records an event when it frees the memory, and aborts the process if the device has
    faulted or this is a forked child. So from then on, such memory is never freed.
    """
    _fragile.add(weakref.ref(tensor.untyped_storage(), _fragile.discard))


def _let_go(latch: Latch, held: Iterable[object]) -> None:
    if latch.status != DONE:
        leak(list(held))
        _keep_fragile()


def _keep_fragile() -> None:
    leak([ref() for ref in _fragile.copy()])
    _fragile.clear()


after_fork(_keep_fragile)
