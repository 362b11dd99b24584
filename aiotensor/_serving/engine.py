"""Takes batches from the backlog, runs them, and settles their requests."""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from time import perf_counter
from typing import Any

import anyio
import torch

from aiotensor import _torch, backends
from aiotensor._bridges import running_on
from aiotensor._crew import Crew, Work
from aiotensor._download import start_download
from aiotensor._errors import DeviceError, add_note, is_async, name_of
from aiotensor._loops import wait
from aiotensor._markers import READY, Marker
from aiotensor._nest import Nest
from aiotensor._serving.answers import EXPIRED, Answers
from aiotensor._serving.backlog import Backlog, Batch
from aiotensor._serving.results import Pending, secure, unread
from aiotensor._tracing import hooks
from aiotensor._upload import start_upload
from aiotensor._worker import UserJob


class Engine:
    """A sync function has a thread that launches batches, and one that waits for their results.

    Neither needs the loop, so a slow turn there does not idle the device. An async function has
    `in_flight` tasks, each of which does both.
    """

    def __init__(
        self,
        fn: Callable[[list[Any]], Any],
        backlog: Backlog,
        answers: Answers,
        in_flight: int,
        device: torch.device | None,
        to_host: bool,
        split_on_error: bool,
    ) -> None:
        self._fn, self._backlog, self._in_flight = fn, backlog, in_flight
        self._device, self._to_host, self._split_on_error = device, to_host, split_on_error
        self._answers = answers
        self._threaded = not is_async(fn)
        self._landing: list[Marker] = []
        self._retries: list[Batch] = []
        self._launched: queue.SimpleQueue[tuple[Batch, Pending, float, Marker] | None]
        self._launched = queue.SimpleQueue()
        self._device_free = 0.0  # when the last batch's results were ready
        self.crew = Crew("batcher", on_stop=answers.abort)

    def start(self) -> None:
        if self._threaded:
            self.crew.thread(self._guarded(self._launch_batches))
            self.crew.thread(self._guarded(self._finish_batches))
        else:
            for _ in range(self._in_flight):
                self.crew.task(self._guarded(self._run_batches))

    def _guarded(self, work: Work) -> Work:
        async def guarded() -> None:
            try:
                await work()
            except BaseException as error:  # such as a cancellation from outside
                self._answers.abort(None if self.crew.stopping else error)
                if isinstance(error, KeyboardInterrupt):
                    raise

        return guarded

    async def _run_batches(self) -> None:
        with self.crew.interruptible():
            while (batch := self._next((woken := Marker()).finish)) is not None:
                if not isinstance(batch, list):
                    with anyio.move_on_after(batch):
                        await wait(woken, None)
                    self._backlog.forget(woken.finish)
                elif pending := await self._launch(batch):
                    await self._finish(batch, pending, perf_counter())
                else:
                    await wait(READY, None)  # the function may never have let the loop run
                batch = pending = None

    async def _launch_batches(self) -> None:
        unfinished: deque[Marker] = deque()
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        ring = partial(bell.put, None)
        try:
            with torch.inference_mode():
                while (batch := self._next(ring)) is not None:
                    if not isinstance(batch, list):
                        with contextlib.suppress(queue.Empty):
                            bell.get(timeout=batch if batch < threading.TIMEOUT_MAX else None)
                    elif pending := await self._launch(batch):
                        unfinished.append(Marker())
                        self._launched.put((batch, pending, perf_counter(), unfinished[-1]))
                    batch = pending = None
                    if len(unfinished) == self._in_flight:
                        self.crew.block(unfinished.popleft())
        finally:
            self._launched.put(None)

    async def _finish_batches(self) -> None:
        while launched := self._launched.get():
            await self._finish(*launched[:3])
            launched[3].finish()
            del launched

    def _next(self, wake: Callable[[], object]) -> Batch | float | None:
        """`Backlog.take`, with retries first, and without the requests that nobody waits for."""
        while not self.crew.stopping:
            taken = self._retries.pop() if self._retries else self._backlog.take(wake)
            if not isinstance(taken, list):
                return taken
            now, batch, late = perf_counter(), [], []
            for request in taken:
                if request.timeout is not None and request.arrived + request.timeout <= now:
                    late.append(request)  # its loop may be slow to notice
                elif not request.alarm.done():
                    batch.append(request)
            if len(batch) == len(taken):
                return taken
            self._backlog.divide(taken, *filter(None, [batch]))
            self._answers.send(late, [EXPIRED] * len(late))
            if batch:
                return batch
        return None

    async def _launch(self, batch: Batch) -> Pending | None:
        """Settles the requests, or returns what will give their results."""
        stats, start = self._backlog.stats, perf_counter()
        cancellations = 0 if self._threaded else _cancellations()
        costs = [request.cost for request in batch]
        stats.batches += 1
        stats.batched += len(batch)
        stats.cost += sum(costs)
        stats.padded_cost += len(batch) * max(costs)
        try:
            try:
                with hooks.span("batch", "batch", size=len(batch)):
                    output = await self._call([request.item for request in batch])
            finally:
                stats.host_time += perf_counter() - start
            if (landing := unread(output)) is not None:
                self._landing.append(landing)
                try:
                    await wait(landing, None)
                finally:
                    self._landing.remove(landing)
            results = secure(output, len(batch), self._to_host)
        except BaseException as error:
            if self._is_from_outside(error, cancellations):
                raise
            add_note(
                error, f"in the batch function {name_of(self._fn)}, which gets a list of items"
            )
            self._fail(batch, error, may_retry=self._split_on_error)
            return None
        if not isinstance(results, list):
            return results
        self._answers.send(batch, results)
        return None

    async def _call(self, items: list[Any]) -> Any:
        if self._device is not None:
            items = await _moved(Nest(items, passive=True), self._device)
        if self._threaded:
            if self._device is not None and self._device.type != "cpu":
                _torch.select_device(self._device.index)
            if torch.is_grad_enabled():  # the last call left it on
                torch.set_grad_enabled(False)
        job: UserJob[Any] = UserJob(self._fn, (items,), None)
        if backends.accelerator() is None:
            return job.run() if self._threaded else await self._fn(items)
        if (readable := job.prepare()) is not READY:
            await wait(readable, None)
        while self._landing:  # an async function could overwrite that output
            await wait(self._landing[0], None)
        try:
            return job.run() if self._threaded else await self._fn(items)
        finally:
            job.settle(None)  # keeps the items for the work that was launched

    async def _finish(self, batch: Batch, pending: Pending, launched: float) -> None:
        cancellations = 0 if self._threaded else _cancellations()
        try:
            results = await pending
        except BaseException as error:
            if self._is_from_outside(error, cancellations):
                raise
            self._fail(batch, error, may_retry=False)
        else:
            start, self._device_free = max(launched, self._device_free), perf_counter()
            self._backlog.stats.device_time += self._device_free - start
            self._answers.send(batch, results)

    def _is_from_outside(self, error: BaseException, cancellations: int) -> bool:
        """Whether it is meant for our task, and is no failure of the batch."""
        if isinstance(error, asyncio.CancelledError):
            return _cancellations() > cancellations
        return isinstance(error, KeyboardInterrupt) and not self._threaded

    def _fail(self, batch: Batch, error: BaseException, may_retry: bool) -> None:
        if self.crew.stopping:
            return  # which settles everything
        error = _fault(error) or error
        if may_retry and len(batch) > 1 and not isinstance(error, DeviceError):
            halves = [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
            self._backlog.divide(batch, *halves)
            self._retries += halves
        else:
            self._answers.send(batch, [error] * len(batch))


def _cancellations() -> int:
    task = asyncio.current_task() if running_on() == "asyncio" else None
    return 0 if task is None else task.cancelling()


def _moved(items: Nest, device: torch.device) -> Coroutine[Any, Any, Any]:
    return start_download(items) if device.type == "cpu" else start_upload(items, device)


def _fault(error: BaseException) -> BaseException | None:
    """After a fault, torch and its libraries raise errors of many kinds. So ask the device."""
    backend = backends.accelerator()
    if backend is None or isinstance(error, DeviceError):
        return None
    try:
        marker = backends.place_leaves(backend.current_streams())
    except RuntimeError:  # the function was capturing a graph
        return None
    marker.poll()
    if (fault := marker.error()) is not None:
        fault.__cause__ = error
    return fault
