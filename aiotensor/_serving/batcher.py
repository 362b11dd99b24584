"""`Batcher`."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Hashable
from functools import partial
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

import torch
from anyio.lowlevel import checkpoint_if_cancelled

from aiotensor import backends
from aiotensor._bridges import loop_bridge
from aiotensor._core import DONE
from aiotensor._dispatch import dispatcher, new_token
from aiotensor._errors import (
    AsyncOnly,
    ClosedError,
    is_async,
    name_of,
    require_count,
    require_function,
    require_seconds,
)
from aiotensor._handle import Handle
from aiotensor._loops import exit_may_wait
from aiotensor._markers import Marker
from aiotensor._nest import ATOMS, Nest
from aiotensor._process import inherited, this_process
from aiotensor._serving.answers import EXPIRED, Answers, Failure
from aiotensor._serving.backlog import Backlog, Limits, Request
from aiotensor._serving.engine import Engine
from aiotensor._serving.stats import BatcherStats
from aiotensor._tracing.registry import register_group
from aiotensor._transfer import check_device
from aiotensor.backends._streams import hand_over_nest

T = TypeVar("T")


class Batcher(AsyncOnly, Generic[T]):
    """Gathers requests into calls of `fn(items)`, for the length of an `async with` block.

    `fn` returns a list with a result or an exception for each item, or a tensor, or a tuple or
    mapping of tensors, with a row for each. A sync `fn` runs on a thread in inference mode, and an
    async one on the loop. The next batch is launched while the device runs this one.

    A normal exit finishes the requests that were accepted. Any other fails them with `ClosedError`.

    Args:
        max_size: The most items in a batch.
        max_wait: Seconds for which a request may wait for a fuller batch.
        cost: Gives an item's size, such as its tokens. Only items of like cost share a batch.
        max_cost: The most for `len(batch) * max(costs)`.
        key: Only items with equal keys share a batch.
        max_queue: How many requests may wait for a batch.
        in_flight: How many batches may be launched and not finished.
        device: Where to move the items' tensors before `fn` gets them.
        to_host: Whether to move results to the CPU.
        split_on_error: Whether to halve and retry a batch that raises, until one request fails.
    """

    __module__ = "aiotensor"

    def __init__(
        self,
        fn: Callable[[list[T]], Any],
        *,
        max_size: int = 32,
        max_wait: float = 0.0,
        cost: Callable[[T], float] | None = None,
        max_cost: float | None = None,
        key: Callable[[T], Hashable] | None = None,
        max_queue: int = 1024,
        in_flight: int = 2,
        device: torch.device | str | int | None = None,
        to_host: bool = True,
        split_on_error: bool = False,
    ) -> None:
        require_function(fn, "fn")
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise TypeError("fn must return its results, not yield them: make a list")
        for name, function in (("cost", cost), ("key", key)):
            if function is not None:
                require_function(function, name)
                if is_async(function):
                    raise TypeError(f"{name} must be a plain function: await before `submit`")
        max_wait = require_seconds(max_wait, "max_wait")
        if max_cost is not None:
            if cost is None:
                raise TypeError("max_cost needs cost=, such as cost=len")
            if not _number(max_cost, "max_cost") > 0:
                raise ValueError(f"max_cost must be more than 0, not {max_cost}")
        if device is not None:
            check_device(device)
        self._limits = Limits(
            max_size=require_count(max_size, "max_size"),
            max_wait=max_wait,
            max_cost=math.inf if max_cost is None else max_cost,
            max_queue=require_count(max_queue, "max_queue"),
            by_key=key is not None,
            by_cost=cost is not None,
        )
        self._fn, self._cost, self._key, self._threaded = fn, cost, key, not is_async(fn)
        self._in_flight = require_count(in_flight, "in_flight")
        self._device, self._to_host, self._split_on_error = device, to_host, split_on_error
        self._backlog = Backlog(self._limits)
        self._answers = Answers(self._backlog)
        self._engine: Engine | None = None
        self._counters = Handle(bool)
        self._streams: dict[int, int | None] = {}  # the id of its own, on each device
        self._process: object = None  # the one that entered it

    async def __aenter__(self) -> Self:
        if self._engine is not None:
            raise RuntimeError("this Batcher is in use already: enter it once, and share it")
        if self._process is not None:
            raise ClosedError("this Batcher is closed: make a new one")
        device = None if self._device is None else check_device(self._device)
        self._process = this_process()
        # An async function has the loop's streams. A side stream that is current now may be only
        # the entering task's, so then every caller's is taken for another.
        self._streams = {
            s.device_index: s.stream_id if self._threaded or not s.stream_id else None
            for s in backends.current_streams()
        }
        self._engine = Engine(
            self._fn,
            self._backlog,
            self._answers,
            self._in_flight,
            device,
            self._to_host,
            self._split_on_error,
        )
        stats = self._backlog.stats
        names = [field.name for field in dataclasses.fields(stats)] + ["fill", "padding_waste"]
        self._counters = register_group(
            f"batcher.{name_of(self._fn).strip('<>')}",
            {name: partial(getattr, stats, name) for name in names},
        )
        try:
            self._engine.start()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        return self

    async def __aexit__(self, exc_type: object, exc: object, traceback: object) -> None:
        engine, self._engine = self._engine, None
        if engine is None or self._process is not this_process():
            return
        self._backlog.close()
        may_wait = exit_may_wait(exc_type, sys._getframe(1))
        try:
            if exc_type is None:
                await engine.crew.finished()
        except BaseException as error:
            may_wait = not isinstance(error, GeneratorExit)
            raise
        finally:
            self._counters.cancel()
            await engine.crew.close(failing=True, may_wait=may_wait)
            if may_wait:
                loop_bridge().run_posted()  # so that the counts are final

    async def submit(self, item: T, *, priority: float = 0, timeout: float | None = None) -> Any:  # noqa: ASYNC109
        """The result for `item`. A higher `priority` goes first.

        Raises `OverloadedError` at once if the queue is full, and `TimeoutError` after `timeout`
        seconds. A request that is cancelled or expires while it is queued is never computed.
        """
        if self._process is not this_process():
            if self._process is None:
                raise RuntimeError("enter the Batcher first: `async with Batcher(fn) as batcher:`")
            raise inherited("Batcher")
        if type(priority) is not int:
            priority = _number(priority, "priority")
        if timeout is not None:
            missed = isinstance(timeout, (int, float)) and timeout < 0  # a deadline that has passed
            timeout = 0 if missed else require_seconds(timeout, "timeout")
        key = None if self._key is None else self._backlog.group_of(_hashable(self._key(item)))
        cost = 1 if self._cost is None else self._checked_cost(self._cost(item))
        streams = self._other_streams() if type(item) not in ATOMS or not self._to_host else ()
        if self._limits.max_wait or not self._backlog.stats.queued:  # it may start a batch at once
            await checkpoint_if_cancelled()
        written = backends.place_leaves(Nest(item, passive=True).tensors) if streams else None
        held = written is not None and written.latch.status != DONE
        bridge = loop_bridge()
        alarm = bridge.new_alarm()
        request = Request(item, key, cost, priority, perf_counter(), timeout, bridge, alarm)
        del item  # a traceback keeps this frame
        drained = self._backlog.add(request, held)
        try:
            if written is not None and held:
                release = partial(self._release, request, written)
                dispatcher().add(written.latch, new_token(), release)
                del release
            if (self._threaded or held) and drained not in bridge.fairness.waits:
                bridge.fairness.add(drained, bridge.call_later)
            outcome = await (alarm if timeout is None else self._until_timeout(request, timeout))
        except BaseException:
            self._withdraw(request)
            raise
        finally:
            del request, alarm, written
        if type(outcome) is Failure:
            raise outcome.errors.pop()
        for stream in streams:
            hand_over_nest(outcome, stream)
        return outcome

    def _other_streams(self) -> list[torch.Stream]:
        """The caller's current streams that are not the batcher's."""
        own = self._streams
        return [s for s in backends.current_streams() if s.stream_id != own.get(s.device_index, 0)]

    def _release(self, request: Request, written: Marker) -> None:
        """On the dispatcher's thread, once the caller's stream has passed the request."""
        if (error := written.error()) is None:
            self._backlog.release(request)
        else:
            self._answers.send([request], [error])
            self._backlog.withdraw(request)

    async def _until_timeout(self, request: Request, timeout: float) -> Any:  # noqa: ASYNC109
        def expire() -> None:
            self._backlog.withdraw(request)
            self._answers.settle([request], [EXPIRED])

        cancel = request.bridge.call_later(timeout, expire)
        try:
            return await request.alarm
        finally:
            cancel()

    def _withdraw(self, request: Request) -> None:
        if self._process is not this_process():
            return
        self._backlog.withdraw(request)
        if not request.alarm.done() or request.alarm.cancelled():
            self._backlog.stats.cancelled += 1
            with contextlib.suppress(RuntimeError):  # its loop has closed
                request.alarm.cancel()

    def stats(self) -> BatcherStats:
        """A snapshot of counts and times. It works after the block too."""
        return dataclasses.replace(self._backlog.stats)

    def __repr__(self) -> str:
        state = "not entered" if self._process is None else "open" if self._engine else "closed"
        return f"<Batcher of {name_of(self._fn)}, {state}, {self._backlog.stats.queued} queued>"

    def _checked_cost(self, value: object) -> float:
        cost = value if type(value) is int else _number(value, "an item's cost")
        if not 0 <= cost < math.inf:
            raise ValueError(f"an item's cost must be finite and at least 0, not {cost}")
        if cost > self._limits.max_cost:
            raise ValueError(f"this item costs {cost:g}, and max_cost is {self._limits.max_cost}")
        return cost


def _hashable(key: object) -> Hashable:
    if isinstance(key, torch.Tensor) or not isinstance(key, Hashable):
        raise TypeError(f"key gave a {type(key).__name__}: give a number, string or tuple")
    return key


def _number(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN")
    return float(value)
