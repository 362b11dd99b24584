"""Each way to have the library call a sync function, behind one interface."""

import contextlib

import anyio

from aiotensor import Batcher, Worker, pipeline, run_in_worker


@contextlib.asynccontextmanager
async def shared_worker(fn):
    yield lambda x: run_in_worker(fn, x)


@contextlib.asynccontextmanager
async def own_worker(fn):
    async with Worker() as worker:
        yield lambda x: worker.run(fn, x)


@contextlib.asynccontextmanager
async def batcher(fn):
    async with Batcher(lambda items: [fn(*items)], max_size=1, to_host=False) as entered:
        yield entered.submit


@contextlib.asynccontextmanager
async def run_stage(fn):
    async def call(x):
        send.send_nowait(x)
        async with one_at_a_time:  # so that each caller reads the result of its own item
            return await anext(items)

    send, receive = anyio.create_memory_object_stream(100)
    one_at_a_time = anyio.Lock()
    with send, receive:
        async with pipeline(receive).run(fn) as items:
            yield call


CALLERS = [shared_worker, own_worker, batcher, run_stage]
