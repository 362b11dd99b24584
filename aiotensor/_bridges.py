"""Reaches an asyncio, uvloop or trio loop from a finished latch, or from another thread."""

import asyncio
import contextlib
import contextvars
import importlib
import os
import sys
import threading
import types
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, Literal, Protocol

from aiotensor._core import Latch, Mailbox, adopt_thread
from aiotensor._dispatch import dispatcher
from aiotensor._fairness import Fairness
from aiotensor._process import after_fork
from aiotensor._threads import logger

# anyio would load this on first use, and stall the loop for some 20 ms.
with contextlib.suppress(ImportError):
    importlib.import_module("anyio._backends._asyncio")


class Alarm(Protocol):
    """What a task sleeps on: an asyncio future, or its like."""

    def __await__(self) -> Generator[Any, None, Any]: ...
    def done(self) -> bool: ...
    def cancel(self) -> object: ...
    def cancelled(self) -> bool: ...
    def set_result(self, result: Any, /) -> None: ...


class Bridge(ABC):
    """Wakes the sleeping tasks of one loop, in one of two ways.

    The dispatcher's thread can call the loop's `call_soon_threadsafe`. That works everywhere, but
    needs the GIL, which a busy loop can keep from it for seconds. So where it can, the loop watches
    a mailbox's descriptor instead, which a native waiter signals without the GIL.
    """

    new_alarm: Callable[[], Alarm]

    def __init__(self, call_soon_threadsafe: Callable[[Callable[[], None]], object]) -> None:
        self._call_soon_threadsafe = call_soon_threadsafe
        self._alarms: dict[int, tuple[Alarm, Latch]] = {}
        self._posted: deque[Callable[[], None]] = deque()
        self._scheduled = False
        self.fairness = Fairness()
        if threading.current_thread().daemon:  # the exit may find it inside one of our torch calls
            adopt_thread()
        self._mailbox: Mailbox | None = None
        if _wants_descriptor():
            # It fails if the platform or the loop has no descriptors, or the process has run out.
            with contextlib.suppress(RuntimeError):
                mailbox = Mailbox(watchable=True)
                contextvars.Context().run(self._watch, mailbox)  # keeps no task's context alive
                self._mailbox = mailbox

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]: ...

    @abstractmethod
    def _watch(self, mailbox: Mailbox) -> None:
        """Has the loop call `_collect` whenever the mailbox is readable."""

    @abstractmethod
    def call_later(self, delay: float, fn: Callable[[], None]) -> Callable[[], object]:
        """Returns what cancels the call."""

    @abstractmethod
    def is_running(self) -> bool: ...

    def enlist(self, latch: Latch, token: int, on_threads: bool) -> Alarm:
        alarm = self.new_alarm()
        self._alarms[token] = alarm, latch
        if on_threads:
            self.fairness.add(latch, self.call_later)
        self._subscribe(latch, token)
        return alarm

    def withdraw(self, latch: Latch, token: int) -> None:
        self.fairness.waits.pop(latch, None)
        if self._alarms.pop(token, None) is None:
            return
        if self._mailbox is None:
            dispatcher().remove(latch, token)
        else:
            latch.forget(token)

    def _subscribe(self, latch: Latch, token: int) -> None:
        if self._mailbox is None:
            ring = partial(self._collect, [token].copy)
            dispatcher().add(latch, token, partial(self.call_soon, ring))
        else:
            latch.notify(self._mailbox, token)

    def _collect(self, take: Callable[[], list[int]]) -> None:
        for token in take():
            sleeper = self._alarms.pop(token, None)
            if sleeper and not sleeper[0].done():  # done: cancelled, but not yet withdrawn
                sleeper[0].set_result(None)

    def call_soon(self, fn: Callable[[], None]) -> None:
        """From any thread. It calls the loop once for a whole burst."""
        self._posted.append(fn)
        if not self._scheduled:
            self._scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._call_soon_threadsafe(self.run_posted)

    def run_posted(self) -> None:
        self._scheduled = False  # first, so that a call that we miss below schedules another
        for _ in range(len(self._posted)):
            try:
                self._posted.popleft()()
            except Exception:
                logger.exception("could not deliver a result to the loop")


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`, less a frame."""
    yield


class _AsyncioBridge(Bridge):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self.new_alarm = loop, loop.create_future
        super().__init__(loop.call_soon_threadsafe)

    def checkpoint(self) -> Awaitable[None]:
        return _next_turn()

    def _watch(self, mailbox: Mailbox) -> None:
        self._loop.add_reader(mailbox.fileno(), self._collect, mailbox.take)

    def is_running(self) -> bool:
        return self._loop.is_running()

    def call_later(self, delay: float, fn: Callable[[], None]) -> Callable[[], object]:
        return self._loop.call_later(delay, fn, context=contextvars.Context()).cancel


class _TrioAlarm:
    def __init__(self) -> None:
        self._event: Any = sys.modules["trio"].Event()
        self._result, self._cancelled = None, False

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._event.wait().__await__()
        return self._result

    def done(self) -> bool:
        return self._cancelled or self._event.is_set()

    def cancel(self) -> None:
        self._cancelled = True

    def cancelled(self) -> bool:
        return self._cancelled

    def set_result(self, result: Any, /) -> None:
        self._result = result
        self._event.set()


class _TrioBridge(Bridge):
    def __init__(self, token: Any) -> None:
        self._trio: Any = sys.modules["trio"]
        self.new_alarm = _TrioAlarm
        super().__init__(token.run_sync_soon)

    def checkpoint(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()  # type: ignore[no-any-return]

    def _watch(self, mailbox: Mailbox) -> None:
        self._trio.lowlevel.spawn_system_task(self._read, mailbox, name="aiotensor")

    async def _read(self, mailbox: Mailbox) -> None:
        try:
            while True:
                await self._trio.lowlevel.wait_readable(mailbox.fileno())
                self._collect(mailbox.take)
        finally:  # the run is ending, but shielded clean-up may still be waiting
            self._mailbox = None
            for token, (_, latch) in self._alarms.items():
                latch.forget(token)
                self._subscribe(latch, token)

    def is_running(self) -> bool:
        try:
            self._call_soon_threadsafe(self.run_posted)
        except RuntimeError:
            return False
        return True

    def call_later(self, delay: float, fn: Callable[[], None]) -> Callable[[], object]:
        async def later() -> None:
            with scope:
                await self._trio.sleep(delay)
                fn()

        scope = self._trio.CancelScope()
        with contextlib.suppress(RuntimeError):  # the run is ending
            self._trio.lowlevel.spawn_system_task(later, name="aiotensor")
        return scope.cancel  # type: ignore[no-any-return]


def _wants_descriptor() -> bool:
    wanted = os.environ.get("AIOTENSOR_WAKE") or "descriptor"
    if wanted not in ("descriptor", "callback"):
        raise ValueError(f"AIOTENSOR_WAKE must be descriptor or callback, not {wanted!r}")
    return wanted == "descriptor"


# By the id of the loop, which its bridge keeps alive. The loop's reader keeps the bridge alive in
# turn, so closing the loop releases the descriptor, and any tasks that it left asleep.
_bridges: dict[int, weakref.ref[Bridge]] = {}
after_fork(_bridges.clear)


def _trio_token(loop: asyncio.AbstractEventLoop | None) -> Any:
    # trio can run as a guest of an asyncio loop, and then there is no asyncio task.
    if (trio := sys.modules.get("trio")) and (loop is None or asyncio.current_task(loop) is None):
        with contextlib.suppress(RuntimeError, AttributeError):  # another thread is importing it
            return trio.lowlevel.current_trio_token()
    return None


def running_on() -> Literal["asyncio", "trio"] | None:
    loop = asyncio._get_running_loop()
    return "trio" if _trio_token(loop) else None if loop is None else "asyncio"


def loop_bridge() -> Bridge:
    loop = asyncio._get_running_loop()
    token = "trio" in sys.modules and _trio_token(loop)
    if (known := _bridges.get(key := id(token or loop))) and (bridge := known()):
        return bridge
    if token:
        bridge = _TrioBridge(token)
    elif loop is not None:
        bridge = _AsyncioBridge(loop)
    else:
        raise RuntimeError("no asyncio or trio loop is running: in sync code, use fence(x).wait()")
    _bridges[key] = weakref.ref(bridge, partial(_bridges.pop, key))
    return bridge
