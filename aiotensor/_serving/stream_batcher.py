"""`StreamBatcher`: checks its arguments, and queues each stream or session that is entered."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import perf_counter
from typing import Any, Generic, NoReturn

import torch
from typing_extensions import TypeVar

from aiotensor._base.arguments import (
    name_of,
    require_cost,
    require_count,
    require_max_cost,
    require_number,
    require_plain_function,
    require_seconds,
)
from aiotensor._base.process import this_process
from aiotensor._completion.loops import LoopWaker, loop_waker
from aiotensor._serving.base import (
    BatcherBase,
    require_batch_function,
    require_quick_function,
    require_timeout,
)
from aiotensor._serving.calling import CallOptions
from aiotensor._serving.request import Request
from aiotensor._serving.selection import Limits
from aiotensor._serving.sequences import StreamSequence
from aiotensor._serving.sessions import Session, SessionBuffer
from aiotensor._serving.stream_outputs import OutputBuffer, Outputs
from aiotensor._serving.stream_runner import StreamOptions, StreamRunner
from aiotensor._waiting.ready import checkpoint_if_cancelled
from aiotensor._workers.block import AsyncOnly

T = TypeVar("T")
Given = TypeVar("Given")
R = TypeVar("R", default=Any)


class StreamBatcher(BatcherBase, AsyncOnly, Generic[T, R]):
    """Continuous batching: calls `step(sequences)` over and over, while streams join and leave.

    The next step is launched before the outputs of this one reach the host. A normal exit finishes
    the streams that were accepted, and any other fails them with `ClosedError`. It can then be
    entered again. Unlike a `Batcher`, it takes only `async with`.

    Streams get their slots by priority, and then by age. One whose cost does not fit yet holds up
    those behind it, so cheap ones cannot starve it.

    Args:
        step: Gets the running `StreamSequence`s in the order of their admission, and returns an
            output for each, in any form that a `Batcher`'s function may. An output of None is
            passed over, which serves a prefill in chunks. It runs on a thread, in inference mode.
        start: Takes the place of `step` for each sequence's first step, and gets only newcomers.
            Calls of the two alternate. If `start` raises, it is tried again with each half of the
            newcomers, with `state` and `finish` reset, so that a bad one fails alone.
        max_size: The most sequences that run at once, and so the number of slots.
        max_new: The most that join in one step. By default there is no limit.
        max_new_cost: The most for the sum of their costs. A costlier one joins alone.
        max_queue: How many streams and sessions may wait for a slot. Each waits at least until the
            next step, so allow for a burst.
        in_flight: How many steps may be launched and not read.
        max_buffer: How many outputs a reader may fall behind, and how many inputs a session may
            have waiting.
        done: `done(sequence, output)` sees each output but None, in order, on the step's thread,
            and returns true to make it the last. For it, a sequence keeps up to `in_flight` states.
        release: `release(sequence)` runs once for each sequence that got a slot, however it ends,
            on the step's thread. That is after the launch of its last step and its last `done`, and
            before its slot is reused. An error in it is logged.
        cost: Gives an item's size, such as the cache that it needs.
        max_total_cost: The most for the sum of the running sequences' costs. A costlier item raises
            `ValueError`.
        device: Where to move the tensors of each item, and of each input of a session.
        to_host: Whether to move outputs to the CPU.
        name: What its counters and spans are called.

    Raises:
        TypeError, ValueError: An argument is of the wrong kind, or out of range.
        RuntimeError: It is entered while it is open.

    Example:
        def start(sequences):
            return [sequence.item for sequence in sequences]

        def count(sequences):
            return [sequence.item + sequence.steps for sequence in sequences]

        async with aiotensor.StreamBatcher(count, start=start) as batcher:
            async with batcher.stream(10, max_steps=3) as outputs:
                assert [output async for output in outputs] == [10, 11, 12]
    """

    __module__ = "aiotensor"
    _KIND = "StreamBatcher"
    _USAGE = "async with StreamBatcher(step) as batcher:"

    def __init__(
        self,
        step: Callable[[list[StreamSequence[T]]], Any],
        *,
        start: Callable[[list[StreamSequence[T]]], Any] | None = None,
        max_size: int = 32,
        max_new: int | None = None,
        max_new_cost: float | None = None,
        max_queue: int = 1024,
        in_flight: int = 2,
        max_buffer: int = 1024,
        done: Callable[[StreamSequence[T], R], object] | None = None,
        release: Callable[[StreamSequence[T]], object] | None = None,
        cost: Callable[[T], float] | None = None,
        max_total_cost: float | None = None,
        device: torch.device | str | int | None = None,
        to_host: bool = True,
        name: str | None = None,
    ) -> None:
        for label, function in (("step", step), ("start", step if start is None else start)):
            require_plain_function(function, label, "await in the task that enters the stream")
            require_batch_function(function, label)
        for label, hook in (("done", done), ("release", release)):
            if hook is not None:
                require_plain_function(hook, label, "await in the task that reads the stream")
        require_quick_function(cost, "cost")
        if (cost is None) != (max_total_cost is None and max_new_cost is None):
            raise TypeError(
                "pass both cost and a limit, max_total_cost or max_new_cost, as in cost=len, "
                "or neither"
            )
        max_size = require_count(max_size, "max_size")
        self._stream_options = StreamOptions(
            step=step,
            start=start,
            max_size=max_size,
            max_new=max_size if max_new is None else require_count(max_new, "max_new"),
            max_new_cost=_cost_limit(max_new_cost, "max_new_cost"),
            max_buffer=require_count(max_buffer, "max_buffer"),
            max_total_cost=_cost_limit(max_total_cost, "max_total_cost"),
            done=done,
            release=release,
        )
        self._cost = cost
        limits = Limits(max_size, max_queue=require_count(max_queue, "max_queue"))
        options = CallOptions(True, require_count(in_flight, "in_flight"), device, to_host, name)
        super().__init__(name_of(step), options, limits)

    def stream(
        self, item: T, *, max_steps: int | None, priority: float = 0, timeout: float | None = None
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        """Enter it with `async with` to queue `item`, and read its outputs with `async for`.

        Leaving the block ends the sequence, and so does dropping the outputs.

        Only a reader's own lag counts towards `max_buffer`: the steps pause while its whole loop is
        32 steps behind, or `max_buffer` if that is less. They do not pause for a loop that has
        stopped, or that has been blocked for a second while other loops have streams.

        Args:
            item: What the sequence's `item` will be.
            max_steps: The most steps that it may be in, or None for no limit. Put a hard limit such
                as the context's length here, since `done` sees an output only after later steps
                have been launched.
            priority: A higher one gets a slot first.
            timeout: The most seconds for the whole stream, in the queue and running together.
                It is a timer on the reader's loop, so it does not fire while that loop is stopped.

        Raises:
            OverloadedError: At entry, the queue is full. Or the reader fell `max_buffer` behind.
            TimeoutError: The time ran out.
            ClosedError: The batcher's block has ended.
            DeviceError: The device faulted.
            BatchError: `step` raised, with other sequences in it.
            Exception: What `start`, `step` or `done` raised or returned for this sequence alone.

        Example:
            async with aiotensor.StreamBatcher(lambda s: [1] * len(s)) as batcher:
                async with batcher.stream(x, max_steps=8, timeout=5) as outputs:
                    async for output in outputs:
                        print(output)
        """
        if max_steps is not None:
            max_steps = require_count(max_steps, "max_steps")
        priority = require_number(priority, "priority")
        timeout = None if timeout is None else require_timeout(timeout)
        return _StreamBlock(self, partial(self._open_stream, item, max_steps, priority, timeout))

    def session(
        self, item: T | None = None, *, idle_timeout: float | None = 60
    ) -> AbstractAsyncContextManager[Session[R]]:
        """Enter it with `async with` for a sequence that keeps receiving input, such as speech.

        `await session.submit(chunk)` has one step see `chunk` as `sequence.input`, and returns that
        step's output. Between its inputs the session keeps its slot and `state`, and is in no step.
        Streams and sessions may share a batcher.

        Cancelling a `submit` withdraws its input, unless that has been launched. With `max_buffer`
        inputs waiting, another raises `OverloadedError`, and the session goes on. What would end a
        stream with an error is raised by one `submit`. Once the session has ended in any way, the
        others raise `ClosedError`. A normal exit of the batcher first finishes submitted inputs.

        Args:
            item: What the sequence's `item` will be. The session's cost is `cost(item)`.
            idle_timeout: Seconds with no input after which it is released, or None for no limit.

        Raises:
            OverloadedError: At entry, the queue is full.
            ClosedError: The batcher's block has ended.

        Example:
            def add(sequences):
                for sequence in sequences:
                    sequence.state = (sequence.state or 0) + sequence.input
                return [sequence.state for sequence in sequences]

            async with aiotensor.StreamBatcher(add) as batcher, batcher.session() as session:
                assert [await session.submit(chunk) for chunk in (1, 2)] == [1, 3]
        """
        if idle_timeout is not None:
            idle_timeout = require_seconds(idle_timeout, "idle_timeout")
        return _SessionBlock(self, partial(self._open_session, item, idle_timeout))

    def _make_runner(self, options: CallOptions) -> StreamRunner:
        self._steps = StreamRunner(options, self._stream_options, self._requests, self._supervisor)
        return self._steps

    def _stop_accepting(self) -> None:
        super()._stop_accepting()
        self._steps.wake()  # which is not waiting for the queue if every slot is taken

    def _deliver_the_rest(self, waker: LoopWaker) -> None:
        super()._deliver_the_rest(waker)
        self._steps.feeds.flush(waker)

    def _time_out(self, request: Request) -> None:
        assert isinstance(request.future, OutputBuffer)
        if not request.future.is_computed:
            self._give_up([request])

    def _open_stream(
        self, item: T, max_steps: int | None, priority: float, timeout: float | None
    ) -> tuple[Request, Outputs[R]]:
        self._require_open()
        waker, streams = loop_waker(), self._other_streams()
        buffer = OutputBuffer(waker, max_steps)
        request = self._enqueue(item, buffer, priority, timeout, bool(streams))
        buffer.expect_work()
        if timeout is not None:
            buffer.cancel_timer = waker.call_later(timeout, partial(self._time_out, request))
        on_drop = partial(self._withdraw, [request], in_a_finalizer=True)
        return request, Outputs(buffer, streams, on_drop)

    def _open_session(self, item: Any, idle_timeout: float | None) -> tuple[Request, Session[R]]:
        self._require_open()
        waker, requests = loop_waker(), self._requests
        buffer = SessionBuffer(waker, self._steps.roster.stir)
        request = self._enqueue(item, buffer, 0, None, bool(self._other_streams()))

        def release() -> None:
            if not buffer.has_ended:
                buffer.reason = f"it was idle for {idle_timeout:g} s, which is its idle_timeout"
                requests.stats.expired += 1
                requests.withdraw([request])
                buffer.set_result(None)

        def start_idle_timer() -> Callable[[], object] | None:
            return None if idle_timeout is None else waker.call_later(idle_timeout, release)

        def before_input() -> list[torch.Stream]:
            if requests.is_closed:
                raise self._closed_error()
            return self._other_streams()

        max_inputs = self._stream_options.max_buffer
        return request, Session(buffer, max_inputs, before_input, start_idle_timer)

    def _enqueue(
        self,
        item: T,
        buffer: OutputBuffer,
        priority: float,
        timeout: float | None,
        on_other_streams: bool,
    ) -> Request:
        self._supervisor.follow_num_threads()
        limit = self._stream_options.max_total_cost
        cost = 1 if self._cost is None else require_cost(self._cost(item), limit, "max_total_cost")
        request = Request(item, None, cost, priority, perf_counter(), timeout, buffer.waker, buffer)
        # Given a waker, it would keep that loop's timer running for as long as a session is open.
        self._add([request], None, on_other_streams)
        return request


def _cost_limit(limit: float | None, name: str) -> float:
    return math.inf if limit is None else require_max_cost(limit, name)


class _RequestBlock(AsyncOnly, Generic[Given]):
    """Entering queues a request, and can be done once. The block does not keep what it gives."""

    def __init__(
        self, batcher: StreamBatcher[Any, Any], opener: Callable[[], tuple[Request, Given]]
    ) -> None:
        self._batcher = batcher
        self._unopened = [opener]

    async def __aenter__(self) -> Given:
        await checkpoint_if_cancelled()
        if not self._unopened:
            raise RuntimeError(f"a {self._KIND} is entered once: call {self._KIND}() again")
        self._request, given = self._unopened.pop()()
        return given


class _StreamBlock(_RequestBlock[AsyncIterator[R]]):
    _KIND = "stream"

    def __aiter__(self) -> AsyncIterator[R]:
        raise TypeError("enter the stream first: `async with batcher.stream(...) as outputs:`")

    async def __aexit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        buffer = self._request.future
        assert isinstance(buffer, OutputBuffer)
        buffer.is_closed = True
        self._batcher._withdraw([self._request], in_a_finalizer=exc_type is GeneratorExit)
        buffer.outputs.clear()
        buffer.failure = None


class _SessionBlock(_RequestBlock[Session[R]]):
    _KIND = "session"

    def submit(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("enter the session first: `async with batcher.session() as session:`")

    async def __aexit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        batcher, buffer = self._batcher, self._request.future
        assert isinstance(buffer, SessionBuffer)
        if not buffer.has_ended:
            buffer.reason = "use it inside its `async with` block"
        if exc_type is None and batcher._process is this_process() and loop_waker() is buffer.waker:
            batcher._give_up([self._request], None)  # which is how a session completes
        else:
            batcher._withdraw([self._request], in_a_finalizer=exc_type is GeneratorExit)
