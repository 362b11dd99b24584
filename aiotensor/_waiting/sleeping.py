"""Keeps torch's modes from crossing our awaits.

torch keeps its modes for each thread, so all the tasks of a loop share them. We call those that
hold between two tasks' steps the *ambient* state. A `_Sleep` does this around a task's sleep:

1. Once the task's frames are suspended, it leaves the blocks that they have open, innermost first.
   That gives the state *outside* them, which is normally the ambient one.
2. Just before the task's next step, it enters the blocks again, each in the state that it came
   from. Then it restores the exact state in which the task fell asleep.
3. The ambient state may have changed meanwhile, as when another task is in a block during another
   library's await. If so, it puts that state back after the step.

A program with default modes has nothing to hide, and pays only for `Ambient.is_usual`, twice.
"""

import asyncio
import sys
import types
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, TypeVar

from aiotensor._base._core import finalizer
from aiotensor._waiting.open_blocks import Block, open_blocks
from aiotensor._waiting.torch_state import TorchState, never

T = TypeVar("T")


def was_collected(awaited: object) -> bool:
    """Whether the garbage collector has closed a coroutine before the one that awaits it."""
    return not getattr(awaited, "cr_suspended", True)


class Ambient:
    """What one loop knows of its ambient state. Only that loop's thread uses it.

    `is_usual()` says that the ambient state, when we last saw it, was `usual`, which has default
    modes, and that the thread is in that state now.
    """

    def __init__(self, on_trio: bool) -> None:
        self.usual: TorchState | None = None
        self.is_usual: Callable[[], bool] = never
        self._hooks = _TrioHooks() if on_trio else _AsyncioHooks()

    async def sleep(self, awaitable: Awaitable[T]) -> T:
        """Awaits one of the loop's own futures. `wait` has the same lines, to save this frame."""
        usual, is_usual = self.usual, self.is_usual
        if not is_usual():
            return await self.hiding_blocks(awaitable)
        try:
            return await awaitable
        finally:
            del awaitable  # a traceback keeps this frame
            if not is_usual():
                await self.return_to(usual)

    @types.coroutine
    def hiding_blocks(self, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
        """Awaits `awaitable` with a `_Sleep` around each sleep. It is cheap if there is none."""
        steps: Any = awaitable.__await__() if hasattr(awaitable, "__await__") else awaitable
        resume, message = steps.send, None
        try:
            while True:
                try:
                    request = resume(message)
                except StopIteration as stop:
                    return stop.value  # type: ignore[no-any-return]
                sleep = _Sleep(self)
                try:
                    resume, message = steps.send, (yield self._hooks.around(request, sleep))
                except BaseException as error:
                    resume, message = steps.throw, error
                    sleep.abandon()
                    if was_collected(awaitable):
                        raise
        finally:
            del awaitable, steps, resume, message  # a traceback keeps this frame
            request = None

    async def return_to(self, usual: TorchState | None) -> None:
        """For a task that slept without a `_Sleep`, and woke to find another ambient state.

        It sleeps for one more turn, since only a `_Sleep` can put that state back after its step.
        """
        if not isinstance(sys.exception(), GeneratorExit):
            await self._hooks.one_turn(_Sleep(self, usual))

    def note(self, state: TorchState) -> None:
        """Takes the thread's current state for the ambient one."""
        if state != self.usual or not self.is_usual():  # as when a device has started
            self.usual, self.is_usual = state, state.quick_test()


class _Sleep:
    def __init__(self, ambient: Ambient, wanted: TorchState | None = None) -> None:
        """The task will wake in the `wanted` state, or else in the one in which it falls asleep."""
        self._ambient = ambient
        self._inside = wanted
        self._hidden: list[tuple[Block, TorchState]] = []  # innermost first, with what is outside

    def begin(self, coroutine: object) -> None:
        """Step 1, for the coroutine of the task."""
        state = TorchState.current()
        if self._inside is None:
            self._inside = inside = state
            for block in reversed(open_blocks(coroutine)):
                if block.can_be_left():
                    block.leave()
                    state = TorchState.current()
                    self._hidden.append((block, state))
            inside.hand_cast_weights_to(state)
        self._ambient.note(state)

    def end(self) -> Callable[[], None] | None:
        """Step 2. Returns step 3, if there is need of it."""
        assert self._inside is not None
        state = ambient = TorchState.current()
        outside = self._hidden[-1][1] if self._hidden else self._inside
        ambient.hand_cast_weights_to(self._inside)
        while self._hidden:
            block, before = self._hidden.pop()
            before.replace(state)
            block.enter()
            state = TorchState.current()
        self._inside.replace(state)
        return None if ambient == outside else partial(self._put_back, ambient, outside)

    def abandon(self) -> None:
        """If the coroutine is closed in its sleep, it leaves its blocks, on any thread."""
        while self._hidden:
            self._hidden.pop()[0].enter()

    def _put_back(self, ambient: TorchState, outside: TorchState) -> None:
        state = TorchState.current()
        merged = ambient.after_changes(outside, state)
        state.switch_to(merged)
        self._ambient.note(merged)


class _AsyncioHooks:
    def around(self, future: "asyncio.Future[Any] | None", sleep: _Sleep) -> object:
        """What to yield to the task in the place of `future`. None asks for one turn."""
        return _OneTurn(_done_future(), sleep) if future is None else _StandIn(future, sleep)

    @types.coroutine
    def one_turn(self, sleep: _Sleep) -> Generator[Any, Any, None]:
        yield _StandIn(_done_future(), sleep)


def _done_future() -> "asyncio.Future[None]":
    future = asyncio.get_running_loop().create_future()
    future.set_result(None)
    return future


class _StandIn(asyncio.Future[Any]):
    """Stands in for the future on which a task sleeps.

    asyncio calls `add_done_callback` just after it has suspended the task. The callback that it
    passes takes the task's next step.
    """

    def __init__(self, future: "asyncio.Future[Any]", sleep: _Sleep) -> None:
        super().__init__(loop=future.get_loop())
        self._asyncio_future_blocking, future._asyncio_future_blocking = True, False
        self._future = future
        self._sleep = sleep

    def add_done_callback(self, take_step: Any, /, *, context: Any = None) -> None:
        self._future.add_done_callback(partial(_wake, self._sleep, take_step), context=context)
        self._begin()

    @finalizer  # so that asyncio gets a Ctrl-C only once the task is properly asleep
    def _begin(self) -> None:
        task = asyncio.current_task(self.get_loop())
        self._sleep.begin(task and task.get_coro())

    def cancel(self, msg: object = None) -> bool:
        return self._future.cancel(msg)

    def done(self) -> bool:
        return self._future.done()


class _OneTurn(_StandIn):
    def done(self) -> bool:
        return False  # anyio does not cancel a task whose future is done


def _wake(sleep: _Sleep, take_step: Callable[[Any], object], future: object) -> None:
    put_back = None
    try:
        put_back = sleep.end()
    finally:  # even after Ctrl-C, or the task could never end
        try:
            take_step(future)
        finally:
            if put_back is not None:
                put_back()


class _TrioHooks:
    """An instrument, which trio calls around every step. It is installed only while it has work."""

    def __init__(self) -> None:
        self._trio = sys.modules["trio"].lowlevel
        self._beginning: _Sleep | None = None  # of the task that is running
        self._asleep: dict[object, _Sleep] = {}
        self._put_back: Callable[[], None] | None = None

    def around(self, request: object, sleep: _Sleep) -> object:
        self._beginning = sleep
        self._trio.add_instrument(self)
        return request

    async def one_turn(self, sleep: _Sleep) -> None:
        self.around(None, sleep)
        await self._trio.cancel_shielded_checkpoint()

    def before_task_step(self, task: object) -> None:
        if (sleep := self._asleep.pop(task, None)) is not None:
            self._put_back = sleep.end()

    def after_task_step(self, task: Any) -> None:
        sleep, self._beginning = self._beginning, None
        put_back, self._put_back = self._put_back, None
        if sleep is not None:
            self._asleep[task] = sleep
            sleep.begin(task.coro)
        if put_back is not None:
            put_back()
        if not self._asleep:
            self._trio.remove_instrument(self)
