"""How one thread or task of a stage reads, writes and waits."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from time import perf_counter
from typing import Any, NoReturn, Self

from aiotensor._dispatch import block
from aiotensor._errors import add_note
from aiotensor._loops import drive, wait
from aiotensor._markers import READY, Marker
from aiotensor._pipeline.channel import MISSING, Channel
from aiotensor._pipeline.stats import Meter, State

SKIPPED: Any = object()  # keeps the number of an item that `on_error` took

_TURN = 0.0002  # seconds for which a task may go on without yielding to the loop
_PAST_THE_END = sys.maxsize
_SIGNALS = (StopIteration, StopAsyncIteration, GeneratorExit, asyncio.CancelledError)
_PEP_479 = re.compile(r"(async generator|generator|coroutine) raised Stop\w+")


class Port(Meter):
    """The coroutines here never suspend on a thread, so one body serves threads and tasks."""

    def __init__(self, name: str, inbox: Channel, outbox: Channel, *, threaded: bool) -> None:
        super().__init__(name)
        self.inbox, self.outbox, self.threaded = inbox, outbox, threaded
        self._cursor = 0
        self._yield_at = 0.0

    async def arrival(self, number: int, deadline: float | None = None) -> bool:
        """Waits until `get` is worth another try. False means the end, or the deadline."""
        marker = self.inbox.arrival(number)
        if marker is None or (deadline is not None and perf_counter() >= deadline):
            return False
        await self._sleep(marker, "starved", deadline)
        return True

    async def room(self) -> None:
        outbox = self.outbox
        while (marker := outbox.room()) is not None:
            outbox.adapt(outbox.chunk, await self._sleep(marker, "blocked"))

    async def pace(self) -> None:
        """Gives the loop a turn if one is due. Items that are always there must not starve it."""
        if perf_counter() >= self._yield_at:
            await self._sleep(READY, "starved")

    def read(self, deadline: float | None = None) -> Iterator[Any]:
        """The inbox in order, on a thread. It raises the error of an earlier stage."""
        get, passing = self.inbox.get, []
        while True:
            item = get(self._cursor, MISSING)
            if item is not MISSING:
                self._cursor += 1
                if item is not SKIPPED:
                    passing.append(item)
                    del item
                    yield passing.pop()  # a suspended generator must not keep the item alive
            elif not drive(self.arrival(self._cursor, deadline)):
                self._raise_at_end()
                return

    def take(self, limit: int) -> list[Any]:
        """The next items that are there already. It may be mixed with `read`."""
        items = self.inbox.take(self._cursor, limit, SKIPPED)
        self._cursor += len(items)
        return items

    def __iter__(self) -> NoReturn:
        raise TypeError("read a pipe's items with `async for`, in an `async def` that yields")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """`read` for tasks. Several may share it, and one that is cancelled has taken nothing."""
        if perf_counter() >= self._yield_at:
            await self._sleep(READY, "starved")
        while True:
            item = self.inbox.get(self._cursor, MISSING)
            if item is not MISSING:
                self._cursor += 1
                if item is not SKIPPED:
                    return item
            elif not await self.arrival(self._cursor):
                self._raise_at_end()
                raise StopAsyncIteration

    async def aclose(self) -> None:
        """For `aclosing` in a piped generator. The earlier stages end with the block."""

    def write(self, items: Iterable[Any]) -> None:
        put, is_full = self.outbox.put, self.outbox.is_full
        for item in items:
            full = put(self.items, item) and is_full(item)
            self.items += 1
            del item
            if full:
                drive(self.room())

    async def write_async(self, items: AsyncIterator[Any]) -> None:
        while (item := await anext(items, MISSING)) is not MISSING:
            full = self.outbox.put(self.items, item) and self.outbox.is_full(item)
            self.items += 1
            del item
            await (self.room() if full else self.pace())

    def blame(self, error: BaseException, number: int | None = None) -> BaseException:
        """Names this stage on an error of its own, and disarms one that would pass for a signal."""
        if self.inbox.carries(error):
            return error
        if type(error) is RuntimeError and isinstance(error.__cause__, _SIGNALS):
            # Python's own replacement names a generator of ours.
            error = error.__cause__ if _PEP_479.fullmatch(str(error)) else error
        if isinstance(error, _SIGNALS):
            cause, error = error, RuntimeError(f"{self.name} raised {type(error).__name__}")
            error.__cause__ = cause
        add_note(
            error, f"in pipeline {self.name}" + ("" if number is None else f", on item {number}")
        )
        return error

    def _raise_at_end(self) -> None:
        end, error = self.inbox.ending()
        if end <= self._cursor < _PAST_THE_END and error is not None:
            self._cursor = _PAST_THE_END  # as with a generator, only the end comes after an error
            try:
                raise error
            finally:
                del error  # its traceback keeps this frame

    async def _sleep(self, marker: Marker, state: State, deadline: float | None = None) -> float:
        self.switch(state)
        try:
            if self.threaded:
                block([marker.latch], None if deadline is None else deadline - perf_counter())
            else:
                await wait(marker, None, on_threads=True)
                self._yield_at = perf_counter() + _TURN
        finally:
            slept = self.switch("busy")
        return slept
