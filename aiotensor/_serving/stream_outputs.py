"""Takes each step's outputs to the streams' readers.

The step's thread puts each in its stream's `OutputBuffer`, and tells the `Feed` of its loop.
The loop then *delivers* it, which lets the reader take it through `Outputs`.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any, Generic, Self, TypeVar

import torch

from aiotensor._base._core import Latch, finalizer
from aiotensor._base.errors import ClosedError, OverloadedError
from aiotensor._base.process import inherited, this_process
from aiotensor._completion.completion import READY
from aiotensor._completion.loops import LoopFuture, LoopWaker, loop_waker
from aiotensor._serving.failures import Failure
from aiotensor._serving.request import Batch
from aiotensor._serving.request_queue import RequestQueue
from aiotensor._trees.nest import Nest
from aiotensor._waiting.ready import ambient_of, wait
from aiotensor.backends._stream_use import adopt_results

R = TypeVar("R")

_LONGEST_TURN = 0.001  # seconds for which a reader that is behind may keep the loop


class OutputBuffer:
    """The `Recipient` of a stream's request. Its result is the stream's end: None or a `Failure`.

    Only its loop changes it, except where a comment says otherwise. Any thread may cancel it.
    """

    def __init__(self, waker: LoopWaker, max_steps: int | None) -> None:
        self.waker = waker
        self.max_steps = max_steps
        self.undelivered: deque[Any] = deque()  # the step's thread appends to it
        self.is_computed = False  # the step's thread sets it, when only delivering is left
        self.work = Latch()  # for `expect_work`; the step's thread finishes it at that time too
        self.outputs: deque[Any] = deque()
        self.readers: list[LoopFuture] = []  # each removes itself when its task runs again
        self.has_ended = False
        self.is_closed = False  # its block has been left
        self.failure: Failure | None = None
        self.cancel_timer: Callable[[], object] | None = None

    def expect_work(self) -> None:
        """Has the loop, when it is busy, step aside for the step's thread. That takes a timer."""
        self.waker.gil_yielder.add(self.work, self.waker.call_later)

    def expect_no_work(self) -> None:
        self.waker.gil_yielder.discard(self.work)

    def done(self) -> bool:
        return self.has_ended

    def cancelled(self) -> bool:
        return False  # it is cancelled only by the one who counts that

    def cancel(self) -> None:
        self.has_ended = True
        self.waker.call_soon(self._announce_end)

    def set_result(self, result: object, /) -> None:
        self.has_ended = True
        while self.undelivered:  # a time-out or an abort has overtaken them
            self.outputs.append(self.undelivered.popleft())
        self.failure = result if isinstance(result, Failure) else None
        self._announce_end()

    def deliver(self, max_buffer: float) -> bool:
        """Lets the reader have the next output. Returns False if the reader is too far behind."""
        if not self.readers and len(self.outputs) >= max_buffer:
            self.undelivered = deque(maxlen=0)  # which drops any that follow
            return False
        self.outputs.append(self.undelivered.popleft())
        self.wake_readers()
        return True

    def wake_readers(self) -> None:
        for reader in self.readers:
            if not reader.done():
                reader.set_result(None)

    def _announce_end(self) -> None:
        if self.cancel_timer is not None:
            self.cancel_timer()
            self.cancel_timer = None
        self.expect_no_work()
        self.undelivered.clear()
        self.wake_readers()


class Outputs(Generic[R]):
    """What entering a stream gives. The batcher does not refer to it, so it can be dropped."""

    def __init__(
        self, buffer: OutputBuffer, streams: list[torch.Stream], on_drop: Callable[[], None]
    ) -> None:
        self._buffer = buffer
        self._streams = streams  # the reader's, where they are not the batcher's
        self._on_drop = on_drop
        self._process = this_process()
        self._thread = get_ident()
        self._ambient = ambient_of(buffer.waker)
        self._awake_since: float | None = None  # its first read that found an output waiting

    @finalizer
    def __del__(self) -> None:
        if not self._buffer.has_ended:
            self._on_drop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        buffer = self._buffer
        if buffer.outputs and self._has_had_its_turn():
            await wait(READY, None)
        while not buffer.outputs:
            self._awake_since = None
            # Asking for the thread is much quicker than asking for the loop, and is seldom wrong.
            is_elsewhere = get_ident() != self._thread and loop_waker() is not buffer.waker
            if buffer.has_ended or is_elsewhere or self._process is not this_process():
                raise self._reason_to_stop()
            reader = buffer.waker.new_future()
            buffer.readers.append(reader)
            try:
                await self._ambient.sleep(reader)
            finally:
                buffer.readers.remove(reader)
        output: R = buffer.outputs.popleft()
        for stream in self._streams:
            adopt_results(Nest(output, passive=True), stream, READY.latch)
        return output

    def _has_had_its_turn(self) -> bool:
        now = perf_counter()
        if self._awake_since is None:
            self._awake_since = now
        elif now - self._awake_since > _LONGEST_TURN:
            self._awake_since = None
            return True
        return False

    def _reason_to_stop(self) -> BaseException:
        buffer = self._buffer
        if self._process is not this_process():
            return inherited("stream")
        if buffer.is_closed:
            return ClosedError("this stream is closed: read it inside its `async with` block")
        if not buffer.has_ended:
            return RuntimeError("read a stream on the event loop that entered it")
        failure, buffer.failure = buffer.failure, None  # as with a generator, the end comes next
        return StopAsyncIteration() if failure is None else failure.take()


@dataclass(slots=True)
class Delivery:
    """What one step has for one loop."""

    with_output: Batch = field(default_factory=list)
    ended: Batch = field(default_factory=list)
    outcomes: list[object] = field(default_factory=list)  # of those that ended


class Feed:
    """One loop's deliveries. It makes one a turn, so that a reader gets a turn for each output.

    The waker makes one call of `_take_turn`, however often that has been posted since the last.
    """

    def __init__(
        self,
        waker: LoopWaker,
        requests: RequestQueue,
        max_buffer: int,
        on_progress: Callable[[], None],
    ) -> None:
        self.waker = waker
        self.backlog: deque[Delivery] = deque()
        self.last_turn = perf_counter()  # or when its backlog began, if that is later
        self._requests = requests
        self._max_buffer = max_buffer
        self._on_progress = on_progress

    def post(self, delivery: Delivery) -> None:
        if not self.backlog:
            self.last_turn = perf_counter()
        self.backlog.append(delivery)
        self.waker.call_soon(self._take_turn)

    def flush(self) -> None:
        """On the loop, once no more will be posted. Readers get no turn, so none is behind."""
        while self.backlog:
            self._deliver(self.backlog.popleft(), max_buffer=float("inf"))

    def _take_turn(self) -> None:
        self.last_turn = perf_counter()
        try:
            if self.backlog:
                self._deliver(self.backlog.popleft(), self._max_buffer)
        finally:
            if self.backlog:
                self.waker.call_soon(self._take_turn)
            self._on_progress()

    def _deliver(self, delivery: Delivery, max_buffer: float) -> None:
        for request in delivery.with_output:
            buffer: Any = request.future
            if not (buffer.has_ended or buffer.deliver(max_buffer)):
                self._requests.settle([request], [fell_behind(self._max_buffer)])
        self._requests.settle(delivery.ended, delivery.outcomes)


def fell_behind(max_buffer: int) -> OverloadedError:
    return OverloadedError(
        f"the reader fell {max_buffer} outputs behind, which is max_buffer, so the stream has ended"
    )
