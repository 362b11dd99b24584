"""Each batcher that runs in process, as a context manager that gives an object with `submit`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from types import SimpleNamespace
from typing import Any

from async_batcher.batcher import AsyncBatcher
from batched.aio import AsyncBatchProcessor

from benchmarks.by_hand import first_come

Model = Callable[[list[Any]], Any]
Way = Callable[[Model], AbstractAsyncContextManager[Any]]


def by_hand(model: Model, size: int = 32) -> AbstractAsyncContextManager[Any]:
    return first_come(lambda items: asyncio.to_thread(model, items), size)


@contextlib.asynccontextmanager
async def with_async_batcher(model: Model, size: int = 32, at_once: int = 1) -> AsyncIterator[Any]:
    kind = type("Batcher", (AsyncBatcher,), {"process_batch": lambda _, batch: model(batch)})
    batcher = kind(max_batch_size=size, max_queue_time=0, concurrency=at_once)
    try:
        yield SimpleNamespace(submit=batcher.process)
    finally:
        await batcher.stop(force=True)


@contextlib.asynccontextmanager
async def with_batched(model: Model, size: int = 32, **options: Any) -> AsyncIterator[Any]:
    processor = AsyncBatchProcessor(model, batch_size=size, **options)

    async def submit(item: Any) -> Any:
        return (await processor([item]))[0]  # in a list, or an item that is one would be split

    try:
        yield SimpleNamespace(submit=submit)
    finally:
        if processor._task is not None:  # it has no public way to stop
            processor._task.cancel()
