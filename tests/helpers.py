import contextlib
import functools
import gc
import threading
import time
from pathlib import Path

import anyio
import torch
import uvloop

import aiotensor
from aiotensor._transfers.buffers import pool
from aiotensor.backends.cuda import CudaBackend

PATIENCE = 20  # seconds for something that must happen; only a failing test waits that long
LOOPS = ["asyncio", "uvloop", "trio"]


def run(loop, main):
    return uvloop.run(main()) if loop == "uvloop" else anyio.run(main, backend=loop)


class Task:
    """A task whose outcome can be looked at, on any loop."""

    def __init__(self, group, awaitable):
        self._scope, self._finished = anyio.CancelScope(), anyio.Event()
        self._value = self._error = None
        group.start_soon(self._run, [awaitable])

    async def _run(self, boxed):
        try:
            with self._scope:
                self._value = await boxed.pop()
        except Exception as error:
            self._error = error
        self._finished.set()

    @property
    def done(self):
        return self._finished.is_set()

    async def cancel(self):
        self._scope.cancel()
        await self._finished.wait()
        assert self._scope.cancelled_caught

    async def result(self):
        with anyio.fail_after(PATIENCE):
            await self._finished.wait()
        if self._error is not None:
            raise self._error
        return self._value

    def __await__(self):
        return self.result().__await__()


async def turns(count=10):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


@functools.cache
def spare_stream():
    """A stream that is in none of torch's pools, so no test can have gated it."""
    return CudaBackend()._new_stream(0)


def pin_buffer(nbytes):
    """Makes sure that a small transfer of this size finds a free buffer."""
    eventually(lambda: pool().borrow(nbytes) is not None)


def side_stream(purpose, index=0):
    """The one that the library uses for uploads, downloads, and so on."""
    return aiotensor.backends.accelerator().side_stream(index, purpose)


def other_work():
    """A fence behind a few milliseconds of work: by then, a wait that ends early has ended."""
    with torch.cuda.stream(spare_stream()):
        torch.cuda._sleep(3_000_000)
    return aiotensor.fence(spare_stream())


async def still_waiting(*tasks):
    await turns()
    if torch.cuda.is_available():
        await other_work()
    else:  # a thread's round trip has to do
        await anyio.to_thread.run_sync(int)
    await turns()
    return not any(task.done for task in tasks)


def eventually(condition, pause=0.002):
    """For what a background thread does in its own time, and tells nobody of."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


async def soon(condition):
    """`eventually`, with the loop running."""
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.002)


@contextlib.contextmanager
def no_gc():
    """Inside, only reference counts free things."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def native_threads(name=""):
    count = 0
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            count += (thread / "comm").read_text().startswith(name)
    return count


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def full(value, size=4, device="cuda"):
    return torch.full((size,), float(value), device=device)


async def collect(pipeline):
    async with pipeline as items:
        return [item async for item in items]


async def counting(stop):
    for number in range(stop):
        await anyio.lowlevel.checkpoint()
        yield number


class Model:
    """A batch function, sync or async, that waits to be let through and records its batches."""

    BLOCKER = "blocker"

    def __init__(self, kind):
        self.fn = self._sync if kind == "sync" else self._async
        self.batches, self.blocker, self._blocked = [], None, False
        self._compute, self._passes = list, threading.Semaphore(0)

    def allow_one(self):
        self._passes.release()

    def release(self, compute=list):
        self._compute = compute
        self._passes.release(100)

    async def queue_up(self, batcher, spawn, items, **options):
        """Tasks whose requests are queued in this order, behind a batch that is held."""
        if self.blocker is None:
            self.blocker = spawn(batcher.submit(self.BLOCKER))
            await soon(lambda: self._blocked)
        tasks = []
        for item in items:
            tasks.append(spawn(batcher.submit(item, **options)))
            await turns(2)
        return tasks

    def _sync(self, items):
        self._begin(items)
        assert self._passes.acquire(timeout=PATIENCE)
        return self._end(items)

    async def _async(self, items):
        self._begin(items)
        await soon(lambda: self._passes.acquire(blocking=False))
        return self._end(items)

    def _begin(self, items):
        if items[0] is self.BLOCKER:
            self._blocked = True
        else:
            self.batches.append(list(items))

    def _end(self, items):
        return items if items[0] is self.BLOCKER else self._compute(items)


# These import transformers late, so that a machine without it loses only the tests that need it.
def batch_encoding(*args, **kwargs):
    from transformers import BatchEncoding

    return BatchEncoding(*args, **kwargs)


def model_output(*args):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(*args)
