"""The batcher that a user would write: first come, first served, with no limits and no guards."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from types import SimpleNamespace
from typing import Any


@contextlib.asynccontextmanager
async def first_come(run: Callable[[list[Any]], Awaitable[Any]], size: int) -> AsyncIterator[Any]:
    """Gives an object with `submit`. `run` gives a result for each item of a batch."""
    queue: asyncio.Queue[tuple[Any, asyncio.Future[Any]]] = asyncio.Queue()

    async def submit(item: Any) -> Any:
        queue.put_nowait((item, future := asyncio.get_running_loop().create_future()))
        return await future

    async def serve() -> None:
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(size - 1, queue.qsize()))]
            results = await run([item for item, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)

    server = asyncio.create_task(serve())
    try:
        yield SimpleNamespace(submit=submit)
    finally:
        server.cancel()
