"""Sessions: sequences that keep receiving input, and are in a step only when they have some.

A session is one request to its batcher, as a stream is. Its inputs bypass the queue: the loop puts
each in the session's `SessionBuffer`, and the step's thread takes it from there.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from aiotensor import backends
from aiotensor._base._core import PENDING
from aiotensor._base.errors import ClosedError, DeviceError, OverloadedError
from aiotensor._base.process import inherited, this_process
from aiotensor._completion.completion import READY, Completion
from aiotensor._completion.dispatch import dispatcher, new_token
from aiotensor._completion.loops import LoopFuture, LoopWaker, loop_waker
from aiotensor._serving.failures import Failure
from aiotensor._serving.stream_outputs import OutputBuffer
from aiotensor._trees.nest import Nest
from aiotensor._waiting.ready import ambient_of, checkpoint_if_cancelled
from aiotensor.backends._stream_use import adopt_results

R = TypeVar("R")


@dataclass(slots=True, eq=False)
class Input:
    """One `submit`. Its `future` gets the step's output, or a `Failure`."""

    value: object
    written: Completion  # finishes when the caller's stream has written the value
    future: LoopFuture


class SessionBuffer(OutputBuffer):
    """The `Recipient` of a session's request. Each of its `undelivered` is an input and an output.

    An input leaves `inputs` by one atomic step: either the thread or its cancelled caller removes
    it. So it is either launched or withdrawn, and never both.
    """

    def __init__(self, waker: LoopWaker, stir: Callable[["SessionBuffer"], None]) -> None:
        super().__init__(waker, max_steps=None)
        self.inputs: list[Input] = []  # not yet launched, oldest first
        self.unanswered: dict[Input, None] = {}  # oldest first, launched or not
        self.reason = "it has ended"  # why a later `submit` fails
        self._stir = stir

    def stir_thread(self) -> None:
        """Has the thread look at this session, which it does not while that is idle."""
        self._stir(self)

    def has_input(self) -> bool:
        """On the thread."""
        try:
            return self.inputs[0].written.latch.status != PENDING
        except IndexError:
            return False

    def take_input(self) -> Input | None:
        """On the thread. It passes over an input whose caller has been cancelled."""
        while True:
            try:
                first = self.inputs[0]
                if first.written.latch.status == PENDING:
                    return None
                self.inputs.remove(first)
            except IndexError:
                return None
            except ValueError:  # it has just been withdrawn
                continue
            if not first.future.done():
                return first

    def cancel(self) -> None:
        super().cancel()
        self.stir_thread()  # from here, since its loop may have closed

    def deliver(self, max_buffer: float) -> bool:
        self._answer(*self.undelivered.popleft())
        return True

    def set_result(self, result: object, /) -> None:
        self.has_ended = True
        while self.undelivered:  # an abort has overtaken them
            self.deliver(0)
        self.failure = result if isinstance(result, Failure) else None
        self._announce_end()

    def error(self) -> BaseException:
        """Once it has ended. The first to ask gets its failure, and the rest hear of that."""
        if (failure := self.failure) is None:
            return ClosedError(f"this session is closed: {self.reason}")
        self.failure, error = None, failure.take()
        is_ours = isinstance(error, (ClosedError, DeviceError))
        self.reason = str(error) if is_ours else f"it has failed with {type(error).__name__}"
        return error

    def _announce_end(self) -> None:
        super()._announce_end()
        self.inputs.clear()
        for waiting in list(self.unanswered):
            if not waiting.future.done():
                self._answer(waiting, Failure(self.error()))
        self.stir_thread()

    def _answer(self, answered: Input, outcome: object) -> None:
        if not answered.future.done():
            answered.future.set_result(outcome)


class Session(Generic[R]):
    """What entering `StreamBatcher.session` gives."""

    def __init__(
        self,
        buffer: SessionBuffer,
        max_inputs: int,
        other_streams: Callable[[], list[torch.Stream]],
        start_idle_timer: Callable[[], Callable[[], object] | None],
    ) -> None:
        self._buffer = buffer
        self._max_inputs = max_inputs
        self._other_streams = other_streams
        self._start_idle_timer = start_idle_timer
        self._process = this_process()
        buffer.cancel_timer = start_idle_timer()

    async def submit(self, chunk: object) -> R:
        """Has a step see `chunk` as `sequence.input`, and returns that step's output.

        Inputs go into steps one at a time, in the order of their submission. Cancelling withdraws
        an input that has not been launched.

        Raises:
            ClosedError: The session has ended, or was released for being idle.
            OverloadedError: It has `max_buffer` inputs waiting already.
            Exception: What ended the session, as for a stream.
        """
        await checkpoint_if_cancelled()
        self._require_room()
        streams = self._other_streams()
        submitted = self._add(chunk, bool(streams))
        del chunk  # a traceback keeps this frame
        try:
            outcome = await ambient_of(self._buffer.waker).sleep(submitted.future)
        finally:
            self._remove(submitted)
            del submitted
        if type(outcome) is Failure:
            raise outcome.take()
        for stream in streams:
            adopt_results(Nest(outcome, passive=True), stream, READY.latch)
        return outcome  # type: ignore[no-any-return]

    def _require_room(self) -> None:
        buffer = self._buffer
        if self._process is not this_process():
            raise inherited("session")
        if buffer.has_ended:
            raise buffer.error()
        if loop_waker() is not buffer.waker:
            raise RuntimeError("use a session on the event loop that entered it")
        if len(buffer.unanswered) >= self._max_inputs:
            raise OverloadedError(
                f"this session has {self._max_inputs} inputs waiting, which is max_buffer: await "
                "their outputs first"
            )

    def _add(self, chunk: object, on_other_streams: bool) -> Input:
        buffer, written = self._buffer, READY
        if on_other_streams:
            written = backends.place_on_current_streams(Nest(chunk, passive=True).tensors)
            dispatcher().add(written.latch, new_token(), buffer.stir_thread)
        if buffer.cancel_timer is not None:
            buffer.cancel_timer()
            buffer.cancel_timer = None
        submitted = Input(chunk, written, buffer.waker.new_future())
        buffer.unanswered[submitted] = None
        buffer.inputs.append(submitted)
        buffer.expect_work()
        buffer.stir_thread()
        return submitted

    def _remove(self, submitted: Input) -> None:
        buffer = self._buffer
        del buffer.unanswered[submitted]
        with contextlib.suppress(ValueError):  # it has been launched
            buffer.inputs.remove(submitted)
            buffer.stir_thread()  # since it may have held up the next
        if not (buffer.unanswered or buffer.has_ended or buffer.waker.is_closed()):
            buffer.expect_no_work()
            buffer.cancel_timer = self._start_idle_timer()
