"""`pipeline`, and the description that it returns."""

import dataclasses
import inspect
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Executor
from functools import partial
from types import FrameType
from typing import Any, Generic, Literal, NoReturn, TypeVar, overload

import anyio
import torch

from aiotensor._errors import (
    AsyncOnly,
    is_async,
    name_of,
    require_count,
    require_function,
    require_plain_function,
    require_seconds,
)
from aiotensor._loops import exit_may_wait
from aiotensor._pipeline import devices, stages
from aiotensor._pipeline.mapping import Mapper, OnError
from aiotensor._pipeline.port import Port
from aiotensor._pipeline.running import Items
from aiotensor._pipeline.source import Source
from aiotensor._pipeline.stages import Post, Stage
from aiotensor._transfer import check_device

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


def pipeline(
    source: Iterable[T]
    | AsyncIterable[T]
    | torch.utils.data.Dataset[T]
    | Callable[[], Iterable[T] | AsyncIterable[T] | Awaitable[Iterable[T] | AsyncIterable[T]]],
) -> "Pipeline[T]":
    """Describes a pipeline over `source`. Add stages, and run it with `async with` and `async for`.

    A sync source is read on a thread, and an async one on the loop. An iterator can be used once.
    A function is called anew for each run.
    """
    if isinstance(source, Pipeline):
        raise TypeError("this is already a pipeline: add stages to it, as in `p.map(fn)`")
    first = Source(source)
    return Pipeline(first, (Stage("source", first.start, length=_same),))


def _same(count: int) -> int:
    return count


def _name(method: str, fn: object) -> str:
    return f"{method}({name_of(fn)})"


def _generator(make: Callable[..., Any], *args: object) -> Callable[[Post], None]:
    bound: Callable[[Port], Any] = partial(make, *args)
    return lambda post: post.generate(bound)


class Pipeline(AsyncOnly, Generic[T_co]):
    """What `pipeline` returns. Each method gives a new one, and each `async with` is a new run."""

    def __init__(self, source: Source, steps: tuple[Stage, ...], uses_device: bool = False) -> None:
        self._source, self._stages, self._uses_device = source, steps, uses_device
        self._entries: list[tuple[object, int, Items[T_co]]] = []

    def _then(self, stage: Stage, uses_device: bool = False) -> "Pipeline[Any]":
        return Pipeline(self._source, (*self._stages, stage), self._uses_device or uses_device)

    @overload
    def map(
        self,
        fn: Callable[[T_co], Coroutine[Any, Any, U]],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: OnError | None = None,
    ) -> "Pipeline[U]": ...
    @overload
    def map(
        self,
        fn: Callable[[T_co], U],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: OnError | None = None,
        executor: Executor | None = None,
    ) -> "Pipeline[U]": ...
    def map(
        self,
        fn: Callable[[T_co], Any],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: OnError | None = None,
        executor: Executor | None = None,
    ) -> "Pipeline[Any]":
        """`fn(item)` for `concurrency` items at once: on threads, or on the loop if it is async.

        Unless `ordered`, results go on as they finish. With `on_error`, an item that raises is
        skipped after `on_error(error, item)`. With `executor`, the calls run there, still
        `concurrency` at a time.
        """
        require_function(fn, "fn")
        concurrency = require_count(concurrency, "concurrency")
        if inspect.isasyncgenfunction(fn):
            raise TypeError("map gives one result an item: use pipe() for an async generator")
        if executor is not None:
            if not isinstance(executor, Executor):
                raise TypeError(f"executor must be an Executor, not {type(executor).__name__}")
            require_plain_function(fn, "fn", "leave out executor=")
        if on_error is not None:
            require_function(on_error, "on_error")
            if not is_async(fn):
                require_plain_function(on_error, "on_error", "make it plain, as fn is")

        def start(post: Post) -> None:
            Mapper(post, fn, concurrency, ordered, on_error, executor)

        repeatable = ordered or concurrency == 1
        return self._then(Stage(_name("map", fn), start, max(2, concurrency), _same, repeatable))

    def filter(self, fn: Callable[[T_co], object]) -> "Pipeline[T_co]":
        """Keeps the items for which `fn`, sync or async, is true."""
        require_function(fn, "fn")
        start = _generator(stages.filtered, fn)
        if is_async(fn):
            start = partial(stages.piped, partial(stages.filtered_async, fn))
        return self._then(Stage(_name("filter", fn), start))

    def shuffle(self, buffer: int, *, seed: int | None = None) -> "Pipeline[T_co]":
        """Mixes items through a pool of `buffer`.

        One `seed` gives one order, in every run. Without it, each run draws one from torch.
        """
        buffer = require_count(buffer, "buffer")
        seed = None if seed is None else require_count(seed, "seed", least=None)
        start = partial(stages.start_shuffle, buffer, seed)
        return self._then(Stage(f"shuffle({buffer})", start, 2, _same, seed is not None))

    def pipe(self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]], /) -> "Pipeline[U]":
        """Runs the async generator `fn(items)` on the loop."""
        require_function(fn, "fn")
        if inspect.isgeneratorfunction(fn) or is_async(fn):
            raise TypeError("pipe takes an async generator function: an `async def` that yields")
        return self._then(Stage(_name("pipe", fn), partial(stages.piped, fn)))

    @overload
    def batch(
        self,
        size: int,
        *,
        collate: None = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> "Pipeline[list[T_co]]": ...
    @overload
    def batch(
        self,
        size: int,
        *,
        collate: Callable[[list[T_co]], U],
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> "Pipeline[U]": ...
    def batch(
        self,
        size: int,
        *,
        collate: Callable[[list[T_co]], Any] | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> "Pipeline[Any]":
        """Lists of `size` items, or `collate` of each, on a thread.

        The last may be short, and `drop_last` drops it if so. With `timeout`, a short batch goes on
        that many seconds after its first item.
        """
        size = require_count(size, "size")
        if collate is not None:
            require_plain_function(collate, "collate", "follow batch() with map()")
        if timeout is not None:
            timeout = require_seconds(timeout, "timeout")
            if drop_last:
                raise ValueError("timeout= makes short batches and drop_last= drops them: pick one")

        def length(count: int) -> int | None:
            return (count if drop_last else count + size - 1) // size if timeout is None else None

        start = _generator(stages.batched, size, collate, drop_last, timeout)
        return self._then(Stage(f"batch({size})", start, 2, length, timeout is None))

    def unbatch(self) -> "Pipeline[Any]":
        """A list's items, or the rows of a tensor, or of a tuple or mapping of tensors."""
        return self._then(Stage("unbatch()", _generator(stages.unbatched)))

    def shard(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        uneven: Literal["drop", "pad", "keep"] = "drop",
    ) -> "Pipeline[T_co]":
        """Every `world_size`-th item from `rank` on. The default is torch.distributed's, at entry.

        The last, incomplete round is dropped, padded with the first items, or kept.
        """
        if uneven not in ("drop", "pad", "keep"):
            raise ValueError(f"uneven must be 'drop', 'pad' or 'keep', not {uneven!r}")
        if (rank is None) != (world_size is None):
            raise TypeError("pass both rank and world_size, or neither")
        if rank is not None:
            rank = require_count(rank, "rank", least=0)
            world_size = require_count(world_size, "world_size")
            if rank >= world_size:
                raise ValueError(f"rank must be below world_size, {world_size}, not {rank}")
        return self._then(Stage("shard()", partial(stages.start_shard, rank, world_size, uneven)))

    def to(self, device: torch.device | str | int) -> "Pipeline[T_co]":
        """`to_device` of each item, ahead of need."""
        check_device(device)
        stage = Stage(f"to({device})", partial(devices.start_moving, device), 2, _same)
        return self._then(stage, uses_device=True)

    def run(self, fn: Callable[[T_co], U]) -> "Pipeline[U]":
        """`Worker.run` of each item, in the entering task's modes, with two calls in flight.

        Like every stage it runs ahead of the consumer, so it is no place for an optimizer's step.
        """
        require_plain_function(fn, "fn", "use map()")
        stage = Stage(_name("run", fn), partial(devices.start_running, fn), 2, _same)
        return self._then(stage, uses_device=True)

    def prefetch(self, n: int) -> "Pipeline[T_co]":
        """Lets the stage before this keep at least `n` items ready."""
        *earlier, last = self._stages
        last = dataclasses.replace(last, floor=max(last.floor, require_count(n, "n")))
        return Pipeline(self._source, (*earlier, last), self._uses_device)

    def progress(self, total: int | None = None) -> "Pipeline[T_co]":
        """A tqdm bar of the items that pass here. It works out `total` where it can."""
        total = None if total is None else require_count(total, "total", least=0)
        try:
            from tqdm import tqdm
        except ImportError as error:
            raise ImportError("progress() needs tqdm: pip install 'aiotensor[progress]'") from error
        start = partial(stages.start_progress, tqdm, total)
        return self._then(Stage("progress()", start, 2, _same))

    def __repr__(self) -> str:
        return f"<pipeline: {', '.join(stage.name for stage in self._stages)}>"

    def __aiter__(self) -> NoReturn:
        raise TypeError("enter the pipeline first: `async with p as items: async for x in items:`")

    def __iter__(self) -> NoReturn:
        self.__aiter__()

    # Python does not tell `__aexit__` which entry it ends, and one description may have many runs
    # open. Their owner does, even when another task closes it. Failing that, the task does.

    def __aenter__(self) -> Coroutine[Any, Any, Items[T_co]]:
        return self._enter(_owner(sys._getframe(1)))

    def __aexit__(self, kind: object, error: object, traceback: object) -> Awaitable[None]:
        owner, entries = _owner(frame := sys._getframe(1)), self._entries[::-1]
        own = [entry for entry in entries if entry[0] is owner]
        own = own or [entry for entry in entries if entry[1] == anyio.get_current_task().id]
        if not own and len(entries) != 1:
            raise RuntimeError(
                f"cannot tell which of this pipeline's {len(entries)} runs to leave: use `async "
                "with`, or an AsyncExitStack"
            )
        self._entries.remove(entry := (own or entries)[0])
        return entry[2]._close(kind, may_wait=exit_may_wait(kind, frame))

    async def _enter(self, owner: object) -> Items[T_co]:
        task = anyio.get_current_task().id
        items: Items[T_co] = Items(self._stages, self._source.length, self._uses_device)
        await items._start()
        self._entries.append((owner, task, items))
        return items


def _owner(frame: FrameType) -> object:
    """The frame of an `async with`, or the exit stack or context manager that acts for one."""
    if frame.f_code.co_name in ("enter_async_context", "__aenter__", "__aexit__"):
        owner = frame.f_locals.get("self", frame)
        return getattr(owner, "_exit_callbacks", owner)  # which `pop_all` gives to a new stack
    return frame
