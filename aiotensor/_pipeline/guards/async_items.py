"""Puts a `BufferGuard` on an async source or a `pipe`."""

import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Hashable
from functools import partial
from typing import Any, Self

from aiotensor._pipeline.guards import parts
from aiotensor._pipeline.guards.buffers import BufferGuard
from aiotensor._pipeline.running.channel import MISSING
from aiotensor._pipeline.running.stage_worker import StageWorker

_RECENT_INPUTS = 4096  # parts


class GuardedAsyncItems:
    """The items of an async source or of a `pipe`, with values of their own."""

    def __init__(self, items: AsyncIterator[Any]) -> None:
        self._items = items
        self._guard = BufferGuard(items, by_block=True)
        self._has_ended = False
        # The parts of a `pipe`'s inputs. They are kept alive, or a buffer could get an old address.
        self._inputs: dict[Hashable, Any] = {}
        self._next_sweep = 0  # when there are this many

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        box = [await anext(self._items)]
        return await self._guard.own(box, self._inputs)

    async def write_rest(self, worker: StageWorker) -> None:
        # A `pipe` reads its inbox itself. What it only passes on must not be copied.
        inbox: Any = worker.inbox
        get = inbox.get
        inbox.get = partial(self._get_and_note, get)
        try:
            async with contextlib.aclosing(self._while_guarded()) as items:
                await worker.write_async(items)
        finally:
            inbox.get = get
            self._inputs.clear()
        if not self._has_ended:
            await worker.write_async(self._items)

    async def _while_guarded(self) -> AsyncGenerator[Any, None]:
        while self._guard.is_needed:
            box = [await anext(self, MISSING)]
            if box[0] is MISSING:
                self._has_ended = True
                return
            yield box.pop()

    def _get_and_note(self, get: Callable[[int, Any], Any], number: int, default: object) -> Any:
        if len(self._inputs) >= self._next_sweep:
            self._sweep()
        item = get(number, default)
        self._inputs |= parts.memory_in(item)
        return item

    def _sweep(self) -> None:
        """Forgets the oldest inputs past the limit, and those that nothing else refers to."""
        excess = len(self._inputs) - _RECENT_INPUTS
        for number, memory in enumerate(list(self._inputs)):
            if number < excess or sys.getrefcount(self._inputs[memory]) <= 2:
                del self._inputs[memory]  # and its members, which come later, lose a reference
        self._next_sweep = len(self._inputs) * 5 // 4
