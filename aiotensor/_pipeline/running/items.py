"""`Items`: one run of a pipeline, which is what `with` and `async with` give."""

import contextlib
from functools import partial
from typing import Any, Generic, Self, TypeVar

from aiotensor import backends
from aiotensor._base.process import this_process
from aiotensor._pipeline.describing.stages import Run, To, all_stages
from aiotensor._pipeline.guards.draws import can_repeat
from aiotensor._pipeline.planning.cursor import Cursor
from aiotensor._pipeline.planning.plan import Plan
from aiotensor._pipeline.running.channel import MISSING, Stopped
from aiotensor._pipeline.running.line import Line
from aiotensor._pipeline.running.stage_worker import StageWorker
from aiotensor._pipeline.running.stats import PipelineStats, StageStats
from aiotensor._reporting.registry import GroupCounter, register_group
from aiotensor._reporting.series import Metric
from aiotensor._trees.nest import Nest
from aiotensor._waiting.torch_state import TorchState
from aiotensor._workers.block import Block
from aiotensor._workers.private_loop import PrivateLoop
from aiotensor.backends._stream_use import record_stream_in_nest

T_co = TypeVar("T_co", covariant=True)

_ITEMS = Metric("aiotensor.pipeline.items", "total", "{item}", "Items that a stage has handed on")
_TIME = Metric("aiotensor.pipeline.time", "total", "s", "A stage's time, averaged over its workers")


class Items(Block, Generic[T_co]):
    """What entering a pipeline gives. Read it with `for` after `with`, or else with `async for`.

    Several threads or tasks may share it, and a read that is cancelled loses nothing. The block may
    be inside an async generator, such as a streaming response. An error in a stage's clean-up is
    raised as the block ends, or logged if it is ending with another error.

    Raises:
        Exception: Whatever a stage raised, in the place of its item. The items then end. A
            stage's `StopIteration` becomes a `RuntimeError`. `SystemExit` or `KeyboardInterrupt`
            in an async stage does not wait for its item's turn.
        ClosedError: It is read after its block, or a read is still waiting as the block ends.

    Example:
        async with aiotensor.pipeline(range(8)).batch(4) as batches:
            async for batch in batches:
                print(batch)
    """

    __module__ = "aiotensor"
    _KIND = "pipeline"
    _USAGE = "async with pipeline(source) as items:"

    def __init__(self, plan: Plan, loop: PrivateLoop | None) -> None:
        """A sync block has a private `loop`."""
        super().__init__()
        self._cursor = Cursor(plan)
        self._line = line = Line(self._cursor, TorchState.current())
        self._supervisor, last = line.supervisor, line.channels[-1]
        if loop is not None and can_repeat(plan.stages):
            line.pace([(last, None)])
        self._consumer = StageWorker("consumer", last, line.channels[0], threaded=bool(loop))
        self._cursor.items_read = partial(getattr, self._consumer, "items")
        self._checks = self._cursor.checks
        self._loop = loop
        self._counters = register_group(self._stage_counters())
        self._uses_device = any(isinstance(stage, (To, Run)) for stage in all_stages(plan.stages))
        self._streams = backends.current_streams() if self._uses_device else []

    async def _start(self) -> None:
        self._open()
        if self._loop is not None:
            self._supervisor.state.select_streams()  # this is the private loop's thread
        self._consumer.switch("busy")
        try:
            await self._line.start()
        except BaseException as error:
            await self._close(type(error), error.__traceback__)
            raise

    def _stop_accepting(self) -> None:
        self._cursor.is_open = False
        self._consumer.switch("done")
        self._counters.cancel()

    async def _abort(self, *, failing: bool, may_wait: bool) -> None:
        await self._line.close(failing=failing, may_wait=may_wait)

    def __iter__(self) -> Self:
        if self._loop is None:
            raise TypeError("after `async with`, read the items with `async for`, not `for`")
        return self

    def __next__(self) -> T_co:
        if self._loop is None or self._process is not this_process():
            iter(self)
            self._require_open()
        try:
            item: T_co = self._consumer.next_item()
        except Stopped:
            pass
        else:
            if item is MISSING:
                self._note_the_end()
                raise StopIteration
            if self._checks and self._consumer.items:
                self._make_checks()
            self._consumer.items += 1
            if self._uses_device:
                self._follow_the_consumer(item)
            return item
        assert self._loop is not None
        self._loop.leave(None)  # which raises an async stage's exit request
        raise self._closed_error()

    def __aiter__(self) -> Self:
        if self._loop is not None:
            raise TypeError("after `with`, read the items with `for`, not `async for`")
        return self

    async def __anext__(self) -> T_co:
        if self._loop is not None or self._process is not this_process():
            aiter(self)
            self._require_open()
        try:
            item: T_co = await self._consumer.__anext__()
        except Stopped:
            pass
        except StopAsyncIteration:
            self._note_the_end()
            raise
        else:
            if self._checks and self._consumer.items:
                self._make_checks()
            self._consumer.items += 1
            if self._uses_device:
                self._follow_the_consumer(item)
            return item
        self._supervisor.raise_exit_request()
        raise self._closed_error()

    def state_dict(self) -> dict[str, Any]:
        """The consumer's position, for a later run to resume at. It works after the block too.

        It is plain JSON data, but for what a source's own `state_dict` adds.

        Example:
            async with aiotensor.pipeline(range(8)).epoch(0) as items:
                await anext(items)
                state = items.state_dict()
        """
        return self._cursor.state().to_dict()

    def stats(self) -> PipelineStats:
        """Each stage's items and times so far. It works after the block too.

        Example:
            async with aiotensor.pipeline(range(8)).map(str) as items:
                texts = [text async for text in items]
            print(items.stats())
        """
        return PipelineStats((*self._line.stats(), StageStats.of("consumer", [self._consumer])))

    def __repr__(self) -> str:
        state = "closed" if self._supervisor.stopping else "open"
        return f"<items of a pipeline, {state}, {self._consumer.items:,} read>"

    def _note_the_end(self) -> None:
        with contextlib.suppress(Stopped):
            if self._consumer.inbox.ending()[1] is not None:
                return  # the items ended with an error
            self._cursor.is_exhausted = True
            self._make_checks()

    def _make_checks(self) -> None:
        while self._checks:
            self._checks.pop()()

    def _follow_the_consumer(self, item: object) -> None:
        self._supervisor.follow_num_threads()
        # The stages made the item safe for the stream that was current at entry, and no other.
        for stream in backends.current_streams():
            if stream not in self._streams:
                record_stream_in_nest(Nest(item, passive=True), stream)

    def _stage_counters(self) -> list[GroupCounter]:
        counters, named = [], [*self._line.named_workers(), ("consumer", [self._consumer])]
        for index, (name, workers) in enumerate(named):
            kind, _, _ = name.partition("(")
            stage = f"{index}_{kind}"
            for field in ("items", "busy", "starved", "blocked"):
                key, read = f"aiotensor.pipeline.{stage}.{field}", partial(_read, workers, field)
                if field == "items":
                    counters.append(GroupCounter(key, _ITEMS, {"stage": stage}, read))
                else:
                    counters.append(
                        GroupCounter(key, _TIME, {"stage": stage, "state": field}, read)
                    )
        return counters


def _read(workers: list[StageWorker], field: str) -> float:
    value: float = getattr(StageStats.of("", list(workers)), field)
    return value
