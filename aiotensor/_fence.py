"""`ready`, and the fence that it stands for."""

import math
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Generic, Self, TypeVar

import torch

from aiotensor import backends
from aiotensor._callbacks import check_callback, register
from aiotensor._core import DONE, PENDING
from aiotensor._dispatch import block
from aiotensor._handle import Handle
from aiotensor._loops import wait
from aiotensor._markers import Marked, Marker
from aiotensor._process import inherited, this_process

T = TypeVar("T")


def ready(x: T, /, *, stream: torch.Stream | None = None) -> Coroutine[Any, Any, T]:
    """Waits for the device work queued so far for `x`, and gives back `x` itself.

    `x` is a tensor, stream, event, fence or torch future, or any nest of them. For a tensor, the
    wait covers the current stream of its device, or `stream`, as of this call and not of the
    `await`. Cancelling stops the wait but not the device. A device fault raises `DeviceError`.
    """
    return wait(backends.place(x, stream), x)


def fence(x: T, /, *, stream: torch.Stream | None = None) -> "Fence[T]":
    """Like `ready`, but needs no event loop, and can be waited for many times, from anywhere."""
    return Fence._make(backends.place(x, stream), x)


class Fence(Marked, Generic[T]):
    """A point in the device's queue, made by `fence(x)`. Awaiting it gives `x`."""

    __module__ = "aiotensor"
    __slots__ = ("__weakref__", "_marker", "_process", "_value")
    _marker: Marker
    _process: object
    _value: T

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a Fence with aiotensor.fence(x)")

    @classmethod
    def _make(cls, marker: Marker, value: T) -> Self:
        self = object.__new__(cls)
        self._marker, self._value, self._process = marker, value, this_process()
        return self

    def _own_marker(self) -> Marker:
        if self._process is not this_process():
            raise inherited("Fence")
        return self._marker

    def __await__(self) -> Generator[Any, None, T]:
        return wait(self._own_marker(), self._value).__await__()

    def done(self) -> bool:
        """Whether a wait would end at once, with the value or with an error."""
        marker = self._own_marker()
        if marker.latch.status == PENDING:
            marker.poll()
        return marker.latch.status != PENDING

    def wait(self, timeout: float | None = None) -> T:
        """Blocks this thread, without the GIL. Raises `TimeoutError` after `timeout` seconds."""
        if timeout is not None:
            if not isinstance(timeout, (int, float)):
                raise TypeError(f"timeout must be seconds or None, not {type(timeout).__name__}")
            if math.isnan(timeout):
                raise ValueError("timeout must be seconds or None, not NaN")
        if not self.done() and not block([self._marker.latch], timeout):
            raise TimeoutError(f"the work did not finish within {timeout} s")
        if (error := self._marker.error()) is not None:
            raise error
        return self._value

    def add_done_callback(self, fn: Callable[[Self], object]) -> Handle:
        """Calls `fn(self)` as `on_ready_callback` would, and after a failure too."""
        check_callback(fn, "fn")
        return register(self._own_marker(), self, fn, lambda error: fn(self))

    def __repr__(self) -> str:
        state = {PENDING: "pending", DONE: "done"}.get(self._marker.latch.status, "failed")
        return f"<Fence of {type(self._value).__name__}, {state}>"  # a tensor's repr would block
