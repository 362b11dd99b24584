"""The ways to wait for the current stream that the benchmark compares."""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from unittest import mock

import torch

import aiotensor
from aiotensor import backends

Wait = Callable[[torch.Tensor], Awaitable[object]]
Way = Callable[[], contextlib.AbstractContextManager[Wait]]

BLOCKING = "stream.synchronize(), which blocks the loop"
BASELINE = "to_thread, blocking event"
OURS = "aiotensor"
CALLBACK = "aiotensor, callback wake-up"
PORTABLE = "aiotensor, accelerator back end"


def _recorded(blocking: bool) -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=blocking)
    event.record()
    return event


async def _synchronize(stream: torch.cuda.Stream, t: torch.Tensor) -> None:
    stream.synchronize()


async def _to_thread(t: torch.Tensor, blocking: bool) -> None:
    await asyncio.to_thread(_recorded(blocking).synchronize)


async def _poll(t: torch.Tensor, pause: float) -> None:
    event = _recorded(blocking=False)
    while not event.query():  # noqa: ASYNC110
        await asyncio.sleep(pause)


@contextlib.contextmanager
def _waiter_thread() -> Iterator[Wait]:
    jobs: queue.SimpleQueue[tuple[torch.cuda.Event, asyncio.Future[None]] | None]
    jobs = queue.SimpleQueue()

    def serve() -> None:
        while job := jobs.get():
            event, future = job
            event.synchronize()
            future.get_loop().call_soon_threadsafe(future.set_result, None)

    def wait(t: torch.Tensor) -> asyncio.Future[None]:
        future = asyncio.get_running_loop().create_future()
        jobs.put((_recorded(blocking=True), future))
        return future

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield wait
    finally:
        jobs.put(None)
        thread.join()


@contextlib.contextmanager
def _ours(backend: str, wake: str) -> Iterator[Wait]:
    backends.choose_again()
    with mock.patch.dict(os.environ, AIOTENSOR_BACKEND=backend, AIOTENSOR_WAKE=wake):
        yield aiotensor.ready


def _plain(wait: Wait) -> Way:
    return lambda: contextlib.nullcontext(wait)


WAYS: dict[str, Way] = {
    BLOCKING: lambda: contextlib.nullcontext(partial(_synchronize, torch.cuda.current_stream())),
    "to_thread, default event": _plain(partial(_to_thread, blocking=False)),
    BASELINE: _plain(partial(_to_thread, blocking=True)),
    "query() and sleep(0)": _plain(partial(_poll, pause=0)),
    "query() and sleep(0.001)": _plain(partial(_poll, pause=0.001)),
    "Python waiter thread": _waiter_thread,
    OURS: partial(_ours, "cuda", "descriptor"),
    CALLBACK: partial(_ours, "cuda", "callback"),
    PORTABLE: partial(_ours, "accelerator", "descriptor"),
}
