"""The threads and tasks of one `async with` block."""

import asyncio
import atexit
import contextlib
import contextvars
import sys
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, cast

import anyio

from aiotensor import _core
from aiotensor._bridges import running_on
from aiotensor._dispatch import block
from aiotensor._loops import blocking_until, drive, wait
from aiotensor._markers import Marker, join
from aiotensor._modes import Modes
from aiotensor._process import per_process
from aiotensor._threads import EXIT_GRACE, adopted, logger

Work = Callable[[], Coroutine[Any, Any, None]]


class Crew:
    """Unlike a task group, it puts no cancel scope around the block.

    So a member can never cancel the block's body, and the block may yield from a generator, and be
    left by another task. Members must catch their own errors. They have the context variables, the
    device and the streams of whoever made the crew.
    """

    def __init__(self, name: str, on_stop: Callable[[], object]) -> None:
        self.stopping = False
        self.stopped = Marker()  # finishes as `stopping` is set
        self._name, self._on_stop = f"aiotensor-{name}", on_stop
        self._modes, self._context = Modes(), contextvars.copy_context()
        self._on_trio = running_on() == "trio"
        self._threads: list[tuple[threading.Thread, Marker]] = []
        self._tasks: list[tuple[object, Marker]] = []  # asyncio holds tasks only weakly
        self._interrupts: set[Callable[[], object]] = set()
        self._errors: list[BaseException] = []
        _crews().add(self)

    def thread(self, work: Work) -> None:
        """The waits in `work` block, and are cancelled when the crew stops."""
        done, boxed = Marker(), [work]

        def main() -> None:
            try:
                with adopted(), blocking_until(self.stopped):
                    self._modes.select_streams()
                    self._context.copy().run(drive, boxed.pop()())
            finally:
                done.finish()

        thread = threading.Thread(target=main, name=self._name, daemon=True)
        thread.start()
        self._threads.append((thread, done))

    def task(self, work: Work) -> None:
        done, context = Marker(), self._context.copy()

        async def main() -> None:
            try:
                await work()
            finally:
                done.finish()

        def check_started(_: object) -> None:
            if done.latch.status == _core.PENDING:  # someone cancelled it before its first step
                done.finish()
                self.stop()

        if self._on_trio:
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            task = spawn(main, name=self._name, context=context)
        else:
            task = asyncio.get_running_loop().create_task(main(), name=self._name, context=context)
            task.add_done_callback(check_started)
        self._tasks.append((task, done))

    def interruptible(self) -> "_Interruptible":
        """The part of a task that `close` cancels, until the function that it gives is called.

        It cancels in the loop's own way, which is what the user's `finally` blocks are written for.
        Look at `stopping` on entering it: the interruption may have come and gone.
        """
        return _Interruptible(self._interrupts, self._on_trio)

    def block(self, marker: Marker) -> bool:
        """For threads. Returns False if the crew is stopping."""
        if marker.latch.status == _core.PENDING:
            block([marker.latch, self.stopped.latch])
        return not self.stopping

    def report(self, error: BaseException) -> None:
        """An error from a member's clean-up, for `close` to raise."""
        self._errors.append(error)

    def stop(self) -> None:
        """Tells the members to end. Any thread may call it."""
        self.stopping = True
        self.stopped.finish()
        self._on_stop()

    async def finished(self) -> None:
        """Waits for the members to end."""
        while pending := self._pending([*self._tasks, *self._threads]):
            await wait(join(pending), None, on_threads=bool(self._threads))

    async def close(self, *, failing: bool, may_wait: bool) -> None:
        """Stops the members and waits for them. Only a second `Task.cancel()` cuts that short."""
        self.stop()
        self._interrupt()
        if not may_wait or running_on() is None:
            return
        cancelled = None
        with anyio.CancelScope(shield=True):
            while True:
                try:
                    with anyio.move_on_after(EXIT_GRACE):
                        await self.finished()
                        break
                    self._interrupt()  # asyncio lets a task swallow a cancellation
                except asyncio.CancelledError as error:
                    if cancelled is not None:
                        raise
                    cancelled = error
        for thread, _ in self._threads:
            thread.join()  # it has only a few instructions left
        self._tasks.clear()
        self._on_stop()  # for whatever they made meanwhile
        first = cancelled or (self._errors.pop(0) if self._errors and not failing else None)
        while self._errors:
            logger.error("an error in clean-up could not be raised", exc_info=self._errors.pop(0))
        if first is not None:
            raise first

    def _interrupt(self) -> None:
        for interrupt in list(self._interrupts):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                interrupt()

    @staticmethod
    def _pending(members: list[tuple[Any, Marker]]) -> list[Marker]:
        return [done for _, done in members if done.latch.status == _core.PENDING]


class _Interruptible:
    def __init__(self, interrupts: set[Callable[[], object]], on_trio: bool) -> None:
        self._interrupts = interrupts
        self._scopes: list[Any] = [sys.modules["trio"].CancelScope() for _ in range(2 * on_trio)]
        target = self._scopes[0] if on_trio else asyncio.current_task()
        self._interrupt = cast(Any, target).cancel

    def __enter__(self) -> Callable[[], None]:
        for scope in self._scopes:
            scope.__enter__()
        self._interrupts.add(self._interrupt)
        return self._spare

    def _spare(self) -> None:
        self._interrupts.discard(self._interrupt)
        for inner in self._scopes[1:]:
            inner.shield = True

    def __exit__(self, *exc_info: Any) -> None:
        self._interrupts.discard(self._interrupt)
        for scope in reversed(self._scopes):
            scope.__exit__(None, None, None)  # so that it does not swallow its cancellation


_crews = per_process(weakref.WeakSet[Crew])


@atexit.register
def _stop_open_crews() -> None:
    """The wait is bounded, because a source may be stuck in a read that never ends."""
    crews, deadline = list(_crews()), time.monotonic() + EXIT_GRACE
    for crew in crews:
        crew.stop()
    for crew in crews:
        block([join(crew._pending(crew._threads)).latch], deadline - time.monotonic())
