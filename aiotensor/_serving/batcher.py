"""`Batcher`: checks its arguments, and takes each request from its caller to the queue."""

import contextlib
import math
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from functools import partial
from time import perf_counter
from typing import Any, Generic, Literal, Self, TypedDict, Unpack, overload

import torch
from typing_extensions import TypeVar

from aiotensor._base.arguments import (
    is_async,
    name_of,
    require_cost,
    require_count,
    require_max_cost,
    require_number,
    require_plain_function,
    require_seconds,
)
from aiotensor._base.errors import ClosedError
from aiotensor._base.process import this_process
from aiotensor._completion.completion import READY
from aiotensor._completion.loops import LoopFuture, LoopWaker, loop_waker, running_on
from aiotensor._reporting import hooks
from aiotensor._serving.base import (
    BatcherBase,
    require_batch_function,
    require_quick_function,
    require_timeout,
)
from aiotensor._serving.calling import BatchFunction, CallOptions
from aiotensor._serving.failures import Failure
from aiotensor._serving.recipients import Gathering, Share, ThreadFuture
from aiotensor._serving.request import Batch, Group, Request
from aiotensor._serving.runner import BatchOptions, BatchRunner, WarmUp
from aiotensor._serving.selection import Limits
from aiotensor._trees.nest import Nest
from aiotensor._waiting.ready import ambient_of, checkpoint_if_cancelled, wait
from aiotensor._waiting.torch_state import TorchState, never, watch_place
from aiotensor._workers.private_loop import PrivateLoop
from aiotensor.backends._stream_use import adopt_results

T = TypeVar("T")
R = TypeVar("R", default=Any)

_DEFAULT_SIZE = 32
_LOOK_AGAIN = 1.0  # seconds between a caller's looks at whether the function's loop still runs


class _Options(TypedDict, Generic[T], total=False):
    """For type checkers, which take an item's type from `collate`, or else from `fn`."""

    max_size: int | None
    max_wait: float
    cost: Callable[[T], float] | None
    max_cost: float | None
    key: Callable[[T], Hashable] | None
    sizes: Iterable[int] | None
    warm_up: T | None
    max_queue: int
    in_flight: int | None
    device: torch.device | str | int | None
    to_host: bool
    split_on_error: bool | None
    name: str | None


class Batcher(BatcherBase, Generic[T, R]):
    """Gathers requests into calls of `fn(items)`, inside an `async with` or `with` block.

    The next batch is launched while the device runs this one. A normal exit finishes the requests
    that were accepted, and any other fails them with `ClosedError`. It can then be entered again,
    on any loop. For type checkers, `Batcher[T, R]` takes items of type `T` and gives results of
    type `R`.

    `fn` has the device, streams and context variables of whoever entered, and the modes and streams
    that one call sets do not reach the next. A sync `fn` has its callers' torch thread count, and
    autocast's weight cache off. `SystemExit` or `KeyboardInterrupt` in an async `fn` ends the
    program: asyncio's loop stops, and trio raises it in a `submit` or at the exit. From a sync `fn`
    it reaches a caller as the cause of a `RuntimeError`.

    Args:
        fn: Returns a list with a result or an exception for each item, or a tensor, or a tuple or
            mapping of tensors, with a row for each. A sync function runs on a thread in inference
            mode, and an async one on the loop that entered. Any stream may read its argument.
        max_size: The most items in a batch: 32 by default, or else the largest of `sizes`.
        max_wait: Seconds for which a request may wait for a fuller batch.
        cost: Gives an item's size, such as its tokens. Only items of like cost share a batch.
        max_cost: The most for a batch's padded size times its highest cost. An item that cannot fit
            raises `ValueError`.
        key: Only items with equal keys share a batch.
        collate: Makes `fn`'s argument, which may be any nest, from the list of items. It runs on a
            thread. `torch.stack` and `default_collate` are the quickest.
        sizes: The only batch sizes that `fn` sees. Copies of a batch's last item fill it up.
        warm_up: An item that entering runs through `fn`, once at each of `sizes` that `max_cost`
            allows, or else alone.
        max_queue: How many requests may wait for a batch.
        in_flight: How many batches may be launched and not finished, which is 2 by default. Only if
            it is given does an async function have several calls inside it at once.
        device: Where to move the tensors in `fn`'s argument. It is a sync `fn`'s current device.
        to_host: Whether to move results to the CPU.
        split_on_error: Whether to halve and retry a batch that raises, until one request fails.
            By default that is done for a sync function, and not for an async one, which may be
            calling a service that is down.
        name: What its counters and spans are called. By default it is `fn`'s name.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind, or out of range.
        RuntimeError: It is entered while it is open.
        Exception: At entry, what `fn` raised for `warm_up`.

    Example:
        async with aiotensor.Batcher(model, collate=torch.stack) as batcher:
            y = await batcher.submit(x)
    """

    __module__ = "aiotensor"
    _KIND = "Batcher"
    _USAGE = "async with Batcher(fn) as batcher:"

    @overload
    def __init__(
        self, fn: Callable[[list[T]], Any], *, collate: None = None, **options: Unpack[_Options[T]]
    ) -> None: ...
    @overload
    def __init__(
        self,
        fn: Callable[[Any], Any],
        *,
        collate: Callable[[list[T]], Any] | None,
        **options: Unpack[_Options[T]],
    ) -> None: ...
    def __init__(
        self,
        fn: Callable[[Any], Any],
        *,
        max_size: int | None = None,
        max_wait: float = 0.0,
        cost: Callable[[T], float] | None = None,
        max_cost: float | None = None,
        key: Callable[[T], Hashable] | None = None,
        collate: Callable[[list[T]], Any] | None = None,
        sizes: Iterable[int] | None = None,
        warm_up: T | None = None,
        max_queue: int = 1024,
        in_flight: int | None = None,
        device: torch.device | str | int | None = None,
        to_host: bool = True,
        split_on_error: bool | None = None,
        name: str | None = None,
    ) -> None:
        require_batch_function(fn, "fn")
        require_quick_function(cost, "cost")
        require_quick_function(key, "key")
        if collate is not None:
            require_plain_function(collate, "collate", "await before making the request")
        if max_cost is not None and cost is None:
            raise TypeError("max_cost needs cost=, such as cost=len")
        sizes = _checked_sizes(sizes)
        limits = Limits(
            max_size=_checked_max_size(max_size, sizes),
            max_queue=require_count(max_queue, "max_queue"),
            max_wait=require_seconds(max_wait, "max_wait"),
            max_cost=math.inf if max_cost is None else require_max_cost(max_cost),
            by_key=key is not None,
            by_cost=cost is not None,
            sizes=sizes,
        )
        threaded = not is_async(fn)
        splits = threaded if split_on_error is None else split_on_error
        self._batch_options = BatchOptions(limits, collate, splits, takes_turns=in_flight is None)
        in_flight = 2 if in_flight is None else require_count(in_flight, "in_flight")
        super().__init__(
            name_of(fn), CallOptions(threaded, in_flight, device, to_host, name), limits
        )
        self._function = BatchFunction(fn)
        self._cost = cost
        self._key = key
        self._groups_items = key is not None or cost is not None
        self._warm_up_item = warm_up
        self._home: LoopWaker | None = None  # of the loop on which an async function runs

    def __enter__(self) -> Self:
        """For code that has no loop, and uses `call`. An async function gets a loop of its own."""
        if running_on():
            if not self._options.threaded:
                raise RuntimeError(
                    "the function is async, and `with` would block this thread's running loop: "
                    "use `async with`"
                )
            hooks.report_blocking(sys._getframe(1), "batcher")
        state = TorchState.current()

        async def start() -> None:
            state.replace(TorchState.current())  # for an async function's tasks to take over
            await self._start()

        self._set_up()
        self._private_loop = PrivateLoop()
        self._private_loop.enter(start, self._close, self._supervisor.stop)
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        self._private_loop.leave(exc_type)

    async def submit(self, item: T, *, priority: float = 0, timeout: float | None = None) -> R:  # noqa: ASYNC109
        """Returns the result for `item`. Any task on any loop may call it.

        A request that is cancelled or expires while it is queued is never computed. Closing a
        loop does not cancel its requests, so cancel its tasks first, as `asyncio.run` does.

        If the caller is on another stream than the batcher, the request joins no batch until that
        stream has written the item, and the result is safe to use on that stream. If a third stream
        allocated the item, the whole batch waits for that stream.

        Args:
            item: What `fn` will get in its list.
            priority: A higher one goes first, and can starve a lower one.
            timeout: The most seconds to wait, in the queue and for the batch together.

        Raises:
            OverloadedError: The queue is full. It is raised at once.
            TimeoutError: The time ran out.
            ClosedError: The block has ended.
            DeviceError: The device faulted.
            BatchError: `fn` raised for a batch that others shared, and that was not split.
            Exception: Whatever `fn` raised or returned for this item.

        Example:
            async with aiotensor.Batcher(list) as batcher:
                y = await batcher.submit(x, priority=1, timeout=5)
        """
        if self._state != "open" or self._process is not this_process():
            self._require_open()
        if type(priority) is not int:
            priority = require_number(priority, "priority")
        if timeout is not None:
            timeout = require_timeout(timeout)
        group, cost = self._group_and_cost(item) if self._groups_items else (None, 1)
        streams = () if self._is_like_the_last_caller() else self._meet_caller()
        if self._limits.max_wait or not self._requests.stats.queued:  # it may start a batch at once
            await self._before_a_batch()
        waker = loop_waker()
        future = waker.new_future()
        arrived = perf_counter()
        requests = [Request(item, group, cost, priority, arrived, timeout, waker, future)]
        del item  # a traceback keeps this frame
        self._add(requests, waker, bool(streams))
        try:
            outcome = await self._sleep(waker, future, requests, timeout)
        except BaseException as error:
            self._withdraw(requests, in_a_finalizer=isinstance(error, GeneratorExit))
            raise
        finally:
            del requests, future
        is_plain = not streams and type(outcome) is not Failure
        return outcome if is_plain else self._unwrap(outcome, streams)  # type: ignore[no-any-return]

    def call(self, item: T, *, priority: float = 0, timeout: float | None = None) -> R:
        """`submit`, for a thread that has no loop. It blocks until the result has come.

        The item is read after the work that this thread's stream has queued, and the result is safe
        to use on that stream. Both `call` and `submit` work after either kind of entry. For `check`
        and `replace`, a thread uses `asyncio.run`.

        Args:
            item: What `fn` will get in its list.
            priority: A higher one goes first.
            timeout: The most seconds to wait, in the queue and for the batch together.

        Raises:
            RuntimeError: This thread is the one that would have to run the function.
            Exception: What `submit` would raise.

        Example:
            with aiotensor.Batcher(list) as batcher:
                y = batcher.call(x, timeout=5)
        """
        self._require_service()
        if self._supervisor.owns_this_thread():
            raise RuntimeError("a batch function would wait for ever for its own batcher")
        if running_on():
            if loop_waker() is self._home:
                raise RuntimeError("call() would block the function's own loop: await submit()")
            hooks.report_blocking(sys._getframe(1), "batcher")
        if type(priority) is not int:
            priority = require_number(priority, "priority")
        timeout = None if timeout is None else require_timeout(timeout)
        group, cost = self._group_and_cost(item) if self._groups_items else (None, 1)
        streams = self._other_streams()
        waker, arrived = self._threads, perf_counter()
        future = ThreadFuture(waker)
        requests = [Request(item, group, cost, priority, arrived, timeout, waker, future)]
        del item  # a traceback keeps this frame
        try:
            self._add(requests, None, bool(streams))
        except Exception:  # which has queued nothing
            del requests
            raise
        try:
            self._block(future, requests, math.inf if timeout is None else arrived + timeout)
        except BaseException:  # Ctrl-C
            waker.call_soon(partial(self._withdraw, requests, in_a_finalizer=False))
            future.take()
            raise
        finally:
            del requests
        return self._unwrap(future.take(), streams)  # type: ignore[no-any-return]

    @overload
    async def submit_many(
        self,
        items: Iterable[T],
        *,
        priority: float = 0,
        timeout: float | None = None,  # noqa: ASYNC109
        return_exceptions: Literal[False] = False,
    ) -> list[R]: ...
    @overload
    async def submit_many(
        self,
        items: Iterable[T],
        *,
        priority: float = 0,
        timeout: float | None = None,  # noqa: ASYNC109
        return_exceptions: bool,
    ) -> list[R | Exception]: ...
    async def submit_many(
        self,
        items: Iterable[T],
        *,
        priority: float = 0,
        timeout: float | None = None,  # noqa: ASYNC109
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Returns the results for `items`, in their order. It is accepted or refused as a whole.

        At most `max_size` of the items are in the queue at once, so they take turns with other
        requests. When the call raises or is cancelled, the rest are withdrawn, and count as
        `cancelled`.

        Args:
            items: Any number of what `submit` takes.
            priority: A higher one goes first.
            timeout: The most seconds to wait for all of them.
            return_exceptions: Whether an item's error takes its place in the list. A full queue,
                the time-out, `ClosedError` and `DeviceError` are raised even so.

        Raises:
            Exception: What `submit` would raise, for the first item that fails. A note has its
                index.

        Example:
            async with aiotensor.Batcher(list) as batcher:
                assert await batcher.submit_many(range(100)) == list(range(100))
        """
        self._require_open()
        if isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
            raise TypeError(f"items must be a list, not {type(items).__name__}: submit() takes one")
        priority = require_number(priority, "priority")
        timeout = None if timeout is None else require_timeout(timeout)
        items = list(items)
        streams = self._other_streams()
        self._supervisor.follow_num_threads()
        await self._before_a_batch()
        waker = loop_waker()
        gathering = Gathering(len(items), waker.new_future(), return_exceptions)
        requests = self._requests_for(items, priority, timeout, gathering)
        if not requests:
            return gathering.results
        window = min(self._limits.max_size, self._limits.max_queue)
        rest = deque(requests[window:])
        for request in requests:
            request.rest, request.fails_alone = rest, return_exceptions
        is_closing = False
        try:
            self._add(requests[:window], waker, bool(streams))
        except BaseException:
            rest.clear()  # which is a cycle
            raise
        try:
            outcome = await self._sleep(waker, gathering.future, requests, timeout)
        except GeneratorExit:
            is_closing = True
            raise
        finally:
            self._withdraw(requests, in_a_finalizer=is_closing)
            del items, requests, request, gathering  # a traceback keeps this frame
        return self._unwrap(outcome, streams)  # type: ignore[no-any-return]

    async def replace(self, fn: Callable[[Any], Any]) -> None:
        """Warms `fn` up, and has it run the batches from then on. No request is lost.

        The warm-up calls take turns with the old function's batches, so requests wait while one of
        them compiles, and both models are in memory. When this returns, no batch is using the old
        function, and the batcher has let go of it. The counters and the name stay.

        Args:
            fn: The new function. It is async if the old one is.

        Raises:
            ClosedError: The block has ended.
            Exception: What `fn` raised for the `warm_up` item. The old function then stays.

        Example:
            async with aiotensor.Batcher(list, warm_up=0) as batcher:
                await batcher.replace(lambda items: [item + 1 for item in items])
                assert await batcher.submit(1) == 2
        """
        require_batch_function(fn, "fn")
        if is_async(fn) == self._options.threaded:
            kind = "a sync" if self._options.threaded else "an async"
            raise TypeError(f"this batcher has {kind} function, so the new one must be {kind} one")
        await checkpoint_if_cancelled()
        self._require_service()
        function = BatchFunction(fn)
        await self._warm_up(function)
        self._require_service()
        assert isinstance(self._runner, BatchRunner)
        self._function = function
        await wait(self._runner.switch_to(function), None, on_threads=self._options.threaded)

    def _make_runner(self, options: CallOptions) -> BatchRunner:
        requests, supervisor = self._requests, self._supervisor
        runner = BatchRunner(self._function, options, self._batch_options, requests, supervisor)
        self._threads = runner.threads
        self._is_like_the_last_caller: Callable[[], bool] = never
        return runner

    async def _start(self) -> None:
        self._home = None if self._options.threaded else loop_waker()
        await super()._start()

    async def _abort(self, *, failing: bool, may_wait: bool) -> None:
        self._home = None
        await super()._abort(failing=failing, may_wait=may_wait)

    async def _warm_up(self, function: BatchFunction | None = None) -> None:
        """It runs where the batches will: cuBLAS and CUDA graphs keep state for each thread."""
        if (item := self._warm_up_item) is None:
            return
        waker, (_, cost) = loop_waker(), self._group_and_cost(item)
        for size in self._limits.sizes or [1]:
            if size * cost > self._limits.max_cost:
                break
            future = waker.new_future()
            request = WarmUp(item, None, cost, 0, perf_counter(), None, waker, future)
            request.function, request.size = function or self._function, size
            self._requests.add_ahead([request])
            try:
                outcome = await self._sleep(waker, future, [request], None)
            finally:
                self._cancel(request)
            if type(outcome) is Failure:
                outcome.add_note(f"for the warm_up item, in a batch of {size}")
            self._unwrap(outcome, ())

    def _meet_caller(self) -> list[torch.Stream]:
        """Returns the streams to wait for. If it has none, the next caller may be found alike."""
        self._supervisor.follow_num_threads()
        self._is_like_the_last_caller = never
        if not (streams := self._other_streams()):
            self._is_like_the_last_caller = watch_place()
        return streams

    def _require_service(self) -> None:
        super()._require_service()
        if self._home_has_stopped():
            raise _stopped_loop()

    def _home_has_stopped(self) -> bool:
        return (home := self._home) is not None and not home.is_running()

    def _sleep(
        self, waker: LoopWaker, future: LoopFuture, requests: Batch, timeout: float | None
    ) -> Awaitable[Any]:
        if timeout is None and (self._home is None or self._home is waker):  # the usual case
            return ambient_of(waker).sleep(future)
        return self._sleep_with_timers(waker, future, requests, timeout)

    async def _sleep_with_timers(
        self, waker: LoopWaker, future: LoopFuture, requests: Batch, seconds: float | None
    ) -> Any:
        cancels: dict[str, Callable[[], object]] = {}
        if seconds is not None:
            cancels["timeout"] = waker.call_later(seconds, partial(self._give_up, requests))
        if self._home not in (None, waker):
            self._watch_home(waker, requests, cancels)
        try:
            return await ambient_of(waker).sleep(future)
        finally:
            for cancel in cancels.values():
                cancel()
            del requests, future, cancels  # a traceback keeps this frame

    def _watch_home(
        self, waker: LoopWaker, requests: Batch, cancels: dict[str, Callable[[], object]]
    ) -> None:
        """Nothing tells us that another loop has stopped, so we look from time to time."""
        if self._home_has_stopped():
            self._give_up(requests, _stopped_loop())
        else:
            look = partial(self._watch_home, waker, requests, cancels)
            cancels["home"] = waker.call_later(_LOOK_AGAIN, look)

    def _block(self, future: ThreadFuture, requests: Batch, deadline: float) -> None:
        """`_sleep`, for a thread. Giving up settles the request, unless it has been settled."""
        while not future.wait(max(0, min(deadline - perf_counter(), _LOOK_AGAIN))):
            if perf_counter() >= deadline:
                requests[0].waker.call_soon(partial(self._give_up, requests))
            elif self._home_has_stopped():
                requests[0].waker.call_soon(partial(self._give_up, requests, _stopped_loop()))

    def _unwrap(self, outcome: object, streams: Iterable[torch.Stream]) -> Any:
        """Raises a failure, or returns a result that is safe to use on the caller's `streams`."""
        if type(outcome) is Failure:
            self._supervisor.raise_exit_request()
            raise outcome.take()
        for stream in streams:
            adopt_results(Nest(outcome, passive=True), stream, READY.latch)
        return outcome

    def _cancel(self, request: Request) -> None:
        # On a closed loop, cancelling would only free the task, which would then try to close the
        # coroutine that we are in.
        if not request.future.done() and not request.waker.is_closed():
            with contextlib.suppress(RuntimeError):  # the loop has closed since
                request.future.cancel()

    async def _before_a_batch(self) -> None:
        await checkpoint_if_cancelled()
        self._supervisor.raise_exit_request()

    def _group_and_cost(self, item: T) -> tuple[Group | None, float]:
        group = None if self._key is None else self._requests.group_of(_hashable(self._key(item)))
        if self._cost is None:
            return group, 1
        least = self._limits.padded(1)
        limit_name = "max_cost" if least == 1 else f"max_cost over the smallest size, {least},"
        return group, require_cost(self._cost(item), self._limits.max_cost / least, limit_name)

    def _requests_for(
        self, items: list[T], priority: float, timeout: float | None, gathering: Gathering
    ) -> Batch:
        """Returns them by key and then by cost, so that those in the queue can share a batch."""
        waker, arrived = loop_waker(), perf_counter()
        by_group: dict[Group | None, Batch] = {}
        for index, item in enumerate(items):
            share = Share(gathering, index)
            try:
                group, cost = self._group_and_cost(item)
            except Exception as error:
                if not gathering.keeps_errors:
                    raise
                gathering.keep(index, error)
                continue
            request = Request(item, group, cost, priority, arrived, timeout, waker, share)
            by_group.setdefault(group, []).append(request)
        requests = []
        for alike in by_group.values():
            requests += sorted(alike, key=lambda request: request.cost)
        return requests


def _checked_sizes(sizes: object) -> tuple[int, ...]:
    if sizes is None:
        return ()
    if not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be a tuple such as (1, 4, 16), not {type(sizes).__name__}")
    checked = sorted({require_count(size, "each of sizes") for size in sizes})
    if not checked:
        raise ValueError("sizes is empty: give some, such as (1, 4, 16), or leave it out")
    return tuple(checked)


def _checked_max_size(max_size: object, sizes: tuple[int, ...]) -> int:
    if max_size is None:
        return sizes[-1] if sizes else _DEFAULT_SIZE
    size = require_count(max_size, "max_size")
    if sizes and size != sizes[-1]:
        raise ValueError(
            f"max_size is {size}, but the largest of sizes is {sizes[-1]}: leave it out"
        )
    return size


def _hashable(key: object) -> Hashable:
    if isinstance(key, torch.Tensor) or not isinstance(key, Hashable):
        raise TypeError(f"key gave a {type(key).__name__}: give a number, string or tuple")
    return key


def _stopped_loop() -> ClosedError:
    return ClosedError(
        "the async function runs on the loop that entered the batcher, and that loop has stopped: "
        "enter the batcher on the loop that uses it, or with a plain `with`"
    )
