"""Reads one of `interleave`'s shards, on this thread or in a worker process."""

import contextlib
import itertools
import multiprocessing.connection
import sys
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any, Self

from aiotensor._base.arguments import refuse_coroutine
from aiotensor._base.errors import add_note
from aiotensor._completion import pausing
from aiotensor._pipeline.describing.source_kinds import is_in_memory, is_indexable, is_readable
from aiotensor._pipeline.describing.stages import Interleave, Map
from aiotensor._pipeline.guards.buffers import BufferGuard
from aiotensor._pipeline.guards.hugging_face import own_stream
from aiotensor._pipeline.planning.saved_state import too_few_items
from aiotensor._pipeline.planning.seeds import ItemSeeds
from aiotensor._pipeline.processes import pool
from aiotensor._pipeline.processes.worker import VALUE, Briefing
from aiotensor._pipeline.running.channel import Stopped
from aiotensor._pipeline.running.stage_run import StageRun
from aiotensor._pipeline.running.weight import Bases, weigh

Read = Callable[[Any], Any]

_SKIPPED_AT_ONCE = 1024  # records
_CHUNK_SECONDS = 0.02
_CHUNK_BYTES = 4 << 20
_MAX_CHUNK = 1024  # records


def records_of(
    read: Read, item: object, skipped: int, check: Callable[[], object]
) -> Iterator[Any]:
    """Yields the records after the first `skipped`. During a long skip, `check` may raise."""
    records: Any = None
    try:
        shard = own_stream(_checked(read(item)))
        if is_indexable(shard) and (skipped or not isinstance(shard, Iterable)):
            if len(shard) < skipped:
                raise too_few_items(len(shard), skipped)
            records = map(shard.__getitem__, range(skipped, len(shard)))
        else:
            records = iter(shard)
            _skip(records, skipped, check)
        if is_in_memory(shard):
            yield from records
        else:
            yield from BufferGuard(records, by_block=not is_indexable(shard)).over(records)
    except Exception as error:
        add_note(error, f"while reading {_short(item)}")
        raise
    finally:
        if hasattr(records, "close"):
            records.close()


def _short(item: object) -> str:
    return f"{item!r:.200}"


def _checked(shard: Any) -> Any:
    refuse_coroutine(shard, "read")
    if isinstance(shard, (str, bytes, AsyncIterable)) or not is_readable(shard):
        raise TypeError(
            f"interleave's function returned a {type(shard).__name__}: return a plain iterable of "
            "records, or yield them"
        )
    return shard


def _skip(records: Iterator[Any], count: int, check: Callable[[], object]) -> None:
    done = 0
    while done < count:
        check()
        found = sum(1 for _ in itertools.islice(records, min(count - done, _SKIPPED_AT_ONCE)))
        if not found:
            raise too_few_items(done, count)
        done += found


class _Chunker:
    """What a worker process calls. It gives a shard's records in lists, and then an empty one."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._records: Iterator[Any] = iter(())
        self._errors: list[Exception] = []  # one that must wait for the records before it

    def __call__(self, order: tuple[object, int] | None) -> list[Any]:
        """An order opens a shard, and None asks for more of it."""
        if order is not None:
            self._records = records_of(self._read, *order, check=tuple)
        if self._errors:
            raise self._errors.pop()
        chunk: list[Any] = []
        most, deadline = _MAX_CHUNK, time.perf_counter() + _CHUNK_SECONDS
        try:
            for record in self._records:
                if not chunk:
                    most = min(most, _CHUNK_BYTES // weigh(record, Bases()))
                chunk.append(record)
                if len(chunk) >= most or time.perf_counter() > deadline:
                    break
        except Exception as error:
            if not chunk:
                raise
            self._errors.append(error)
        return chunk


class ShardProcess:
    """One slot's worker process. Only that slot's thread uses it."""

    def __init__(self, stage: Interleave, run: StageRun) -> None:
        self._stage = stage
        self._run = run
        # It says that it is the only worker, or a dataset would give it only a share of a shard.
        seeds = ItemSeeds(stage.seed, range(sys.maxsize))
        self._briefing: Briefing | None = Briefing(0, 1, seeds, None, makes_rows=False)

    def __enter__(self) -> Self:
        try:
            share = pool.MAX_SHARED // self._stage.concurrency
            self._pool = pool.Pool(Map(_Chunker(self._stage.read)), share)
            self._run.supervisor.call_at_stop(self._pool.ask_to_stop)
            try:
                self._pool.wait_until_started()
            except BaseException:
                self.__exit__()
                raise
        finally:
            self._run.started.finish()
        return self

    def __exit__(self, *exc_info: object) -> None:
        pausing.rest()
        self._pool.end(wait=True)

    def records_of(self, number: int, item: object, skipped: int) -> Iterator[Any]:
        """The worker's generators are seeded from the shard's `number`, as it opens that."""
        self._ask((item, skipped), number)
        while chunk := self._receive(item):
            self._ask(None, None)  # so that it reads on while this chunk is passed on
            chunk.reverse()
            while chunk:
                yield chunk.pop()

    def _ask(self, order: object, seed_position: int | None) -> None:
        [process] = self._pool.processes
        request = self._briefing, [(0, seed_position, process.link.encode(order))]
        self._briefing = None
        with contextlib.suppress(OSError):  # it has died, which `_receive` reports
            process.link.send(request)

    def _receive(self, item: object) -> list[Any]:
        [process] = self._pool.processes
        pausing.rest()
        try:
            if process.handles[0] not in multiprocessing.connection.wait(process.handles):
                raise EOFError
            [(kind, encoded)], _, _ = process.link.receive()
        except (EOFError, OSError, ValueError):  # the last is for a reply with no result
            if self._run.supervisor.stopping:
                raise Stopped from None
            death = process.describe_death()
            raise RuntimeError(f"a worker process {death} while it read {_short(item)}") from None
        finally:
            pausing.go_on()
        value = process.link.decode(encoded)
        if kind != VALUE:
            raise value
        return value  # type: ignore[no-any-return]
