"""The first stage, which reads the user's iterable, dataset or function."""

import contextlib
import inspect
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from typing import Any

from aiotensor._base import _torch
from aiotensor._completion.completion import Completion
from aiotensor._pipeline.describing.source_kinds import (
    is_in_memory,
    is_indexable,
    is_readable,
    rewinds,
)
from aiotensor._pipeline.describing.stages import Shard, Source
from aiotensor._pipeline.guards import sources
from aiotensor._pipeline.guards.async_items import GuardedAsyncItems
from aiotensor._pipeline.guards.datasets import OwnDatasets
from aiotensor._pipeline.guards.draws import Pacer
from aiotensor._pipeline.guards.hugging_face import own_stream
from aiotensor._pipeline.guards.positions import Reading, position_keepers, read_twice
from aiotensor._pipeline.guards.training import refuse_prepared_loader
from aiotensor._pipeline.planning.cursor import Cursor
from aiotensor._pipeline.planning.seeds import shuffled_indices
from aiotensor._pipeline.running.stage_run import StageRun
from aiotensor._pipeline.running.stage_worker import StageWorker
from aiotensor._waiting.ready import wait


def describe_source(value: object) -> Source:
    """Raises TypeError if `value` cannot be a source."""
    is_function = callable(value) and not is_readable(value)
    return Source(value if is_function else _checked(value), is_function)


def is_one_shot(source: object) -> bool:
    return isinstance(source, (Iterator, AsyncIterator)) and not rewinds(source)


class SourceReader:
    """Opens the source, and reads it on a thread or in a task, as it demands."""

    def __init__(self, stage: Source, run: StageRun, cursor: Cursor) -> None:
        self._stage = stage
        self._run = run
        self._cursor = cursor
        self._called = Completion()  # see `_call`
        self._for_loop: list[object] = []

    def start(self) -> None:
        source = self._stage.value
        if is_one_shot(source):
            _refuse_finished(source)
            try:
                self._stage.unused.pop()
            except IndexError:
                raise _used_up(source) from None
        if not self._stage.is_function:
            self._start_reading(source)
        elif self._stage.needs_a_loop:
            self._run.start_worker(partial(self._open, source), threaded=False, closes=False)
        else:
            self._run.start_worker(self._call, threaded=True, closes=False)
            self._run.start_worker(self._stand_by, threaded=False, closes=False)

    def _prepared(self, source: Any) -> Any:
        source = own_stream(source)
        if self._cursor.is_read_twice(source) and (keepers := position_keepers(source)):
            raise read_twice(keepers[0])
        self._cursor.prepare(source)
        return source

    def _reading(self, source: Any, worker: StageWorker) -> Reading:
        return Reading(source, self._cursor.run_number, partial(_end, worker, self._run.pacer))

    def _start_reading(self, source: Any) -> None:
        source = self._prepared(source)
        if isinstance(source, AsyncIterable):
            self._run.start_worker(partial(self._read_async, source), threaded=False)
        else:
            self._run.start_worker(partial(self._read, source), threaded=True)

    async def _open(self, make: Callable[[], Any], worker: StageWorker) -> None:
        """Calls the source's function on the loop."""
        supervisor = self._run.supervisor
        with supervisor.interruptible():
            source = make()
            if inspect.isawaitable(source) and not is_readable(source):
                if supervisor.stopping:
                    if hasattr(source, "close"):  # a coroutine, which would warn if it were dropped
                        source.close()
                    return
                source = await source
        _refuse_finished(_checked(source))
        self._start_reading(source)
        self._run.workers.remove(worker)  # so that the stage's times are those of its reader

    async def _call(self, worker: StageWorker) -> None:
        """A plain function may block, so a thread calls it. A task awaits any async result."""
        try:
            source = self._stage.value()
            if isinstance(source, AsyncIterable) or inspect.isawaitable(source):
                self._for_loop.append(source)
                self._run.workers.remove(worker)
                return
        finally:
            self._called.finish()
        source = self._prepared(_checked(source))
        await self._read(source, worker)  # on this thread, as sqlite demands
        worker.outbox.close(worker.items)

    async def _stand_by(self, worker: StageWorker) -> None:
        self._run.workers.remove(worker)
        await wait(self._called, None, on_threads=True)
        if self._for_loop:
            self._run.workers.append(worker)
            await self._open(self._for_loop.pop, worker)

    async def _read(self, source: Any, worker: StageWorker) -> None:
        with self._reading(source, worker) as reading, OwnDatasets(is_only_thread=True) as datasets:
            if all(map(self._run.supervisor.block, reading.take_over())):
                self._cursor.tell_epoch(source)
                self._write_all(source, datasets.of(source), worker)

    def _write_all(self, source: Any, own: Any, worker: StageWorker) -> None:
        """`own` is this thread's copy of `source`."""
        cursor = self._cursor
        # Any other source is iterated if it can be, since its `len` may be slow or may raise.
        is_fused = self._stage.shuffle_seed is not None or self._stage.shard is not None
        must_index = is_fused or cursor.skip > 0 or not isinstance(source, Iterable)
        by_index = is_indexable(source) and (must_index or is_in_memory(source))
        with cursor.opening():
            cursor.restore(source)
            items = self._index(own) if by_index else iter(own)
        _refuse_finished(items)
        guarded = sources.guarded(source, items, worker, self._run.pacer)
        try:
            if not by_index:
                cursor.begin(items)
                worker.write(cursor.watch(guarded, worker))
            if not cursor.has_ended:
                worker.write(guarded)
        finally:
            with contextlib.suppress(Exception):  # the error of an item that nobody has asked for
                cursor.release(items)
            if not rewinds(items):
                self._run.close_iterator(worker, items)
            _torch.stop_loader(items)

    def _index(self, source: Any) -> Iterator[Any]:
        """Starts at the cursor, without reading the items before it."""
        length, start = len(source), self._cursor.skip
        seed, shard = self._stage.shuffle_seed, self._stage.shard
        share = length if shard is None else -(-max(length - shard.origin, 0) // shard.world_size)
        self._cursor.check_indexable(source, length, share)
        if shard is not None:
            indices = _sharded_indices(shard, seed, length, start)
        elif seed is not None:
            indices = shuffled_indices(seed, length, start)
        elif start == 0 and isinstance(source, Iterable):
            return iter(source)
        else:
            indices = iter(range(start, length))  # a dataset need not raise IndexError at its end
        return (source[index] for index in indices)

    async def _read_async(self, source: Any, worker: StageWorker) -> None:
        async def write(items: AsyncIterator[Any]) -> None:
            guarded = GuardedAsyncItems(items)
            self._cursor.begin(items)
            async with contextlib.aclosing(self._cursor.watch_async(guarded, worker)) as watched:
                await worker.write_async(watched)
            if not self._cursor.has_ended:
                await guarded.write_rest(worker)

        supervisor = self._run.supervisor
        with self._reading(source, worker) as reading:
            for older in reading.take_over():
                with supervisor.interruptible():
                    if not supervisor.stopping:
                        await wait(older, None, on_threads=True)
                if supervisor.stopping:
                    return
            self._cursor.tell_epoch(source)
            self._cursor.restore(source)
            await self._run.write_all_async(worker, source, write)


def _end(worker: StageWorker, pacer: Pacer | None, error: Exception) -> None:
    """Makes a reader stop at its next item, from any thread."""
    worker.outbox.close(worker.items, error)
    if pacer is not None:
        pacer.freed.finish()


def _sharded_indices(shard: Shard, seed: int | None, length: int, start: int) -> Iterator[int]:
    """The same as `shard` would keep of the indices, after a shuffle if there is a `seed`."""

    def from_place(place: int) -> Iterator[int]:
        if seed is None:
            return iter(range(place, length, step))
        return itertools.islice(shuffled_indices(seed, length, place), 0, None, step)

    step, count = shard.world_size, shard.length_after(length)
    first = shard.origin + shard.rank
    padding = [] if count == 0 else from_place((first + (count - 1) * step) % length)
    indices = itertools.chain(from_place(first + start * step), padding)
    return itertools.islice(indices, max(count - start, 0))


def _checked(source: Any) -> Any:
    if isinstance(source, (str, bytes)) or not is_readable(source):
        raise TypeError(
            "a pipeline's source must be an iterable of items, an async iterable, or a function "
            f"that makes one, not {type(source).__name__}"
        )
    refuse_prepared_loader(source)
    return source


def _refuse_finished(items: object) -> None:
    """A generator that has finished has no frame."""
    if getattr(items, "gi_frame", True) is None or getattr(items, "ag_frame", True) is None:
        raise _used_up(items)


def _used_up(items: object) -> RuntimeError:
    return RuntimeError(
        f"the pipeline's source, a {type(items).__name__}, is used up: pass a list, or a function "
        "that makes a new one each time"
    )
