"""`map`: several threads or tasks that take turns at one inbox."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor
from functools import partial
from types import CoroutineType
from typing import Any

from aiotensor._crew import Crew
from aiotensor._errors import is_async, refuse_coroutine
from aiotensor._markers import Marker
from aiotensor._pipeline.channel import MISSING, Stopped
from aiotensor._pipeline.port import SKIPPED, Port
from aiotensor._pipeline.stages import Post

OnError = Callable[[Exception, Any], object]


class Mapper:
    def __init__(
        self,
        post: Post,
        fn: Callable[[Any], Any],
        concurrency: int = 1,
        ordered: bool = True,
        on_error: OnError | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._crew, self._on_error = post.crew, on_error
        self._fn = fn if executor is None else partial(_submit, post.crew, executor, fn)
        self._tickets = itertools.count()
        self._finishes = None if ordered else itertools.count()
        self._leaving = itertools.count(concurrency - 1, -1)
        for _ in range(concurrency):
            post.spawn(self._work, threaded=not is_async(fn), closes=False)

    async def _work(self, port: Port) -> None:
        with contextlib.nullcontext() if port.threaded else self._crew.interruptible():
            if self._crew.stopping:
                return
            await self._map(port)
        if self._finishes is None:
            port.outbox.close(*port.inbox.ending())
        elif next(self._leaving) == 0:
            port.outbox.close(next(self._finishes), port.inbox.ending()[1])

    async def _map(self, port: Port) -> None:
        """Returns at the end of the inbox.

        A ticket is drawn only when there is room, and is then seen through. So the item that the
        next stage needs is never the one that waits for room.
        """
        fn, get, put = self._fn, port.inbox.get, port.outbox.put
        finishes, threaded, is_full = self._finishes, port.threaded, port.outbox.is_full
        for ticket in self._tickets:
            while (item := get(ticket, MISSING)) is MISSING:
                if not await port.arrival(ticket):
                    return
            try:
                if item is not SKIPPED:
                    try:
                        item = fn(item) if threaded else await fn(item)
                    except Exception as error:
                        if self._on_error is None or isinstance(error, BrokenExecutor):
                            raise
                        item = await _skip(self._on_error(error, item), threaded)
                    else:
                        if type(item) is CoroutineType and threaded:
                            refuse_coroutine(item, "map's function")
                        port.items += 1
            except BaseException as error:
                if not self._crew.stopping:
                    number = ticket if finishes is None else next(finishes)
                    port.outbox.close(number, port.blame(error, ticket))
                elif not threaded and isinstance(error, Exception):
                    self._crew.report(port.blame(error, ticket))  # from its clean-up
                raise Stopped from None
            full = put(ticket if finishes is None else next(finishes), item) and is_full(item)
            del item
            if full:
                await port.room()
            if not threaded:
                await port.pace()


async def _skip(outcome: object, threaded: bool) -> object:
    if threaded:
        refuse_coroutine(outcome, "on_error")
    elif inspect.isawaitable(outcome):
        await outcome
    return SKIPPED


def _submit(crew: Crew, executor: Executor, fn: Callable[[Any], Any], item: object) -> Any:
    try:
        future = executor.submit(fn, item)
    except RuntimeError as error:  # it was shut down, which is no fault of this item
        raise BrokenExecutor(str(error)) from error
    done = Marker()
    future.add_done_callback(lambda _: done.finish())
    if not crew.block(done) and future.cancel():
        raise Stopped
    if future.cancelled():
        raise BrokenExecutor("the executor dropped the call, as it does when it is shut down")
    try:
        return future.result()
    finally:
        del future  # its error's traceback keeps this frame
