"""Resumes a task when a marker finishes, or on a thread of ours, blocks until then."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Coroutine, Iterator
from types import FrameType
from typing import Any, TypeVar

from aiotensor._bridges import Bridge, loop_bridge, running_on
from aiotensor._core import DONE, PENDING, Latch
from aiotensor._dispatch import block, new_token
from aiotensor._markers import Marker
from aiotensor._tracing import hooks

T = TypeVar("T")


async def wait(marker: Marker, value: T, on_threads: bool = False) -> T:
    """Yields to the loop at least once, then returns `value` or raises the marker's error.

    `on_threads` says that the marker waits for a thread of ours, which a busy loop could starve.
    """
    try:
        latch, blocking = marker.latch, _blocking.bridge
        # The user's function may run a loop of its own on a thread of ours.
        bridge = loop_bridge() if blocking is None or running_on() else blocking
        if latch.status == PENDING:
            token, end = new_token(), None
            if hooks.wanted() and isinstance(bridge, Bridge):
                end = hooks.begin("task_resumed", "await")
            try:
                await bridge.enlist(latch, token, on_threads)
            except BaseException:
                bridge.withdraw(latch, token)
                raise
            finally:
                if end is not None:
                    end()
        else:
            await bridge.checkpoint()
        if latch.status != DONE and (error := marker.error()) is not None:
            raise error
        return value
    finally:
        marker = value = error = None  # type: ignore[assignment]  # a traceback keeps this frame


wait.__qualname__ = "aiotensor.ready"  # what the warning about a forgotten `await` says


class _Blocking:
    """Stands in for the bridge on a thread that has no loop."""

    def __init__(self, until: Marker) -> None:
        self._until = until

    async def checkpoint(self) -> None:
        pass

    async def enlist(self, latch: Latch, token: int, on_threads: bool) -> None:
        block([latch, self._until.latch])
        if latch.status == PENDING:
            raise asyncio.CancelledError

    def withdraw(self, latch: Latch, token: int) -> None:
        pass


class _ThreadState(threading.local):
    bridge: _Blocking | None = None


_blocking = _ThreadState()


@contextlib.contextmanager
def blocking_until(until: Marker) -> Iterator[None]:
    """Inside, this thread's waits block, and `until` cancels them."""
    previous, _blocking.bridge = _blocking.bridge, _Blocking(until)
    try:
        yield
    finally:
        _blocking.bridge = previous


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one of our coroutines on a thread, where it never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a coroutine was suspended on a thread")


def exit_may_wait(exc_type: object, frame: FrameType) -> bool:
    """For an `__aexit__` called from `frame`. A generator that is being closed may wait, and a
    coroutine may not."""
    if exc_type is not GeneratorExit:
        return True
    while frame.f_back and "__aexit__" in (frame.f_code.co_name, frame.f_back.f_code.co_name):
        frame = frame.f_back  # an exit stack or context manager, which acts for its caller
    return bool(frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR) and running_on() is not None
