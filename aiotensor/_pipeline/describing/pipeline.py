"""`pipeline`, and the description that it returns. Each method checks and adds one stage."""

import dataclasses
import importlib
import inspect
import os
import sys
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
)
from concurrent.futures import Executor
from typing import Any, Literal, TypeVar, overload

import torch

from aiotensor._base.arguments import (
    is_async,
    require_count,
    require_function,
    require_max_cost,
    require_plain_function,
    require_seconds,
)
from aiotensor._pipeline.describing import nested, stages
from aiotensor._pipeline.describing.runnable import Runnable
from aiotensor._pipeline.describing.stages import OnError, Stage
from aiotensor._pipeline.operators.source import describe_source, is_one_shot
from aiotensor._pipeline.planning.plan import Epoch
from aiotensor._pipeline.planning.saved_state import read_state
from aiotensor._transfers.api import check_device

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)


def pipeline(
    source: Iterable[T]
    | AsyncIterable[T]
    | torch.utils.data.Dataset[T]
    | Callable[[], Iterable[T] | AsyncIterable[T] | Awaitable[Iterable[T] | AsyncIterable[T]]],
) -> "Pipeline[T]":
    """Describes a pipeline over `source`. Add stages, and run it with `async with` or `for`.

    Args:
        source: An iterable or a dataset, which is read on a thread, or an async iterable, which is
            read on the loop. An iterator can be used once, unless its `__iter__` rewinds it. A
            function that makes any of these is called anew for each run.

    Raises:
        TypeError: `source` is none of these, or is a string.

    Example:
        rows = [torch.ones(4), torch.zeros(4)]
        loader = aiotensor.pipeline(rows).batch(2, collate=torch.stack).to(device)
        async with loader as batches:
            async for batch in batches:
                y = model(batch)
    """
    if isinstance(source, Pipeline):
        raise TypeError("this is already a pipeline: add stages to it, as in `p.map(fn)`")
    return Pipeline((describe_source(source),))


class Pipeline(Runnable[T_co]):
    """What `pipeline` returns. Each stage's method gives a new one, and each run is a new epoch.

    Enter it with `async with` or `with`, or loop over it with `for`. A `with` block settles its
    epoch as it is entered, and a `for` loop at its first item. Both run async stages on a private
    loop. On a thread with a running loop, as in a notebook, they block that loop, and refuse async
    stages with `RuntimeError`. A `for` that you abandon ends its run as its iterator is dropped.

    `len` gives a whole epoch's number of items on this rank, even for a run that resumes. It raises
    `TypeError` where that is not certain, as after `filter`. A pipeline is always true.

    A method raises `TypeError` or `ValueError` at once for a wrong argument. What a stage raises
    while it runs reaches the consumer in the place of its item.

    Example:
        squares: aiotensor.Pipeline[int] = aiotensor.pipeline(range(8)).map(lambda n: n * n)
    """

    __module__ = "aiotensor"

    def _then(self, stage: Stage) -> "Pipeline[Any]":
        is_in_step = any(isinstance(earlier, stages.Lockstep) for earlier in self._stages)
        if is_in_step and not isinstance(stage, stages.Skip):
            raise ValueError(f"lockstep() must be the last stage: put {stage.name} before it")
        stage = dataclasses.replace(stage, number=len(self._stages))
        return Pipeline((*self._stages, stage), self._epochs.fixed)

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
        processes: bool = False,
        persistent: bool = False,
        seed: int | None = None,
    ) -> "Pipeline[U]": ...
    def map(
        self,
        fn: Callable[[T_co], Any],
        *,
        concurrency: int = 1,
        ordered: bool = True,
        on_error: OnError | None = None,
        executor: Executor | None = None,
        processes: bool = False,
        persistent: bool = False,
        seed: int | None = None,
    ) -> "Pipeline[Any]":
        """Gives `fn(item)` for each item.

        Args:
            fn: A plain function, which runs on threads, or an async one, which runs on the loop.
            concurrency: How many items are mapped at once.
            ordered: If false, results go on as they finish.
            on_error: Called as `on_error(error, item)` for an item that raises, which is skipped.
                It runs in this process, and may be async if `fn` is. It gets pickling errors too,
                but not those of an earlier stage, or of a broken or shut-down executor.
            executor: Where a plain `fn` runs, still `concurrency` at a time, so set that to at
                least its number of workers. Its processes are seeded as `processes` are.
            processes: Whether a plain `fn` runs in `concurrency` processes that the run owns. An
                item goes to whichever is free. `get_worker_info()` has a new seed in each epoch.
            persistent: With `processes`, whether they stay for the next run, until the pipeline is
                dropped. They hear of each epoch through the dataset's `set_epoch`.
            seed: With `processes`, what the global generators are seeded from for each item.
                Without it, each run draws one from torch.

        Example:
            texts = aiotensor.pipeline(range(8)).map(str, concurrency=4)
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
        if not isinstance(processes, bool):
            raise TypeError("processes must be True or False: concurrency= says how many")
        if processes:
            require_plain_function(fn, "fn", "leave out processes=")
            if executor is not None:
                raise ValueError("processes=True starts its own workers: leave out executor=")
        if persistent and not processes:
            raise ValueError("only worker processes persist, so persistent= needs processes=True")
        if seed is not None:
            seed = require_count(seed, "seed", least=None)
            if not processes:
                raise ValueError("threads share their generators, so seed= needs processes=True")
        prefetch = max(2, concurrency)
        stage = stages.Map(
            fn, concurrency, ordered, on_error, executor, processes, seed, prefetch=prefetch
        )
        if persistent:
            stage = dataclasses.replace(stage, persistence=stages.Persistence())
        return self._then(stage)

    def filter(self, fn: Callable[[T_co], object]) -> "Pipeline[T_co]":
        """Keeps the items for which `fn` is true.

        Args:
            fn: A plain function, which runs on a thread, or an async one.

        Example:
            odd = aiotensor.pipeline(range(8)).filter(lambda n: n % 2)
        """
        require_function(fn, "fn")
        return self._then(stages.Filter(fn))

    def shuffle(self, buffer: int | None = None, *, seed: int | None = None) -> "Pipeline[T_co]":
        """Mixes the items.

        Args:
            buffer: How many items to hold in a pool. By default all are shuffled, and held too,
                unless the stage before is a source that can be indexed.
            seed: One seed gives one order for each epoch. Without it, each run draws one from
                torch.

        Example:
            mixed = aiotensor.pipeline(range(100)).shuffle(seed=0)
        """
        buffer = None if buffer is None else require_count(buffer, "buffer")
        seed = None if seed is None else require_count(seed, "seed", least=None)
        return self._then(stages.Shuffle(buffer, seed))

    def pipe(self, fn: Callable[[AsyncIterator[T_co]], AsyncIterable[U]], /) -> "Pipeline[U]":
        """Runs an async generator over the items, on the loop.

        Args:
            fn: An `async def` that takes the items, and yields any number of its own.

        Example:
            async def twice(items):
                async for item in items:
                    yield item
                    yield item

            doubled = aiotensor.pipeline(range(8)).pipe(twice)
        """
        require_function(fn, "fn")
        if inspect.isgeneratorfunction(fn) or is_async(fn):
            raise TypeError("pipe takes an async generator function: an `async def` that yields")
        return self._then(stages.Pipe(fn))

    @overload
    def batch(
        self,
        size: int,
        *,
        collate: None = None,
        drop_last: bool = False,
        timeout: float | None = None,
        cost: Callable[[T_co], float] | None = None,
        max_cost: float | None = None,
        window: int | None = None,
    ) -> "Pipeline[list[T_co]]": ...
    @overload
    def batch(
        self,
        size: int,
        *,
        collate: Callable[[list[T_co]], U],
        drop_last: bool = False,
        timeout: float | None = None,
        cost: Callable[[T_co], float] | None = None,
        max_cost: float | None = None,
        window: int | None = None,
    ) -> "Pipeline[U]": ...
    def batch(
        self,
        size: int,
        *,
        collate: Callable[[list[T_co]], Any] | None = None,
        drop_last: bool = False,
        timeout: float | None = None,
        cost: Callable[[T_co], float] | None = None,
        max_cost: float | None = None,
        window: int | None = None,
    ) -> "Pipeline[Any]":
        """Gathers the items into lists. The last may be short.

        Args:
            size: The most items in a list.
            collate: A plain function that turns each list into a batch, on a thread.
            drop_last: Whether to drop a last list that has room for more.
            timeout: Seconds after its first item at which a short list goes on.
            cost: A plain function that gives an item's size, such as its tokens.
            max_cost: The most for `len(batch) * max(costs)`. An item that costs more is an error.
            window: How many items to sort by `cost` at a time, so that a batch has little padding.
                A window's batches come in a seeded order. Without `max_cost`, it is rounded up to
                whole batches, so an epoch has one short batch at most.

        Raises:
            ValueError: `timeout` is given with `drop_last` or `window`.
            TypeError: `cost` is given without `max_cost` or `window`, or one of those without it.

        Example:
            rows = [torch.ones(4), torch.zeros(4)]
            batches = aiotensor.pipeline(rows).batch(2, collate=torch.stack)
        """
        size = require_count(size, "size")
        if collate is not None:
            require_plain_function(collate, "collate", "follow batch() with map()")
        if timeout is not None:
            timeout = require_seconds(timeout, "timeout")
            if drop_last:
                raise ValueError("timeout= makes short batches and drop_last= drops them: pick one")
            if window is not None:
                raise ValueError("a window waits until it is full, and timeout= does not: pick one")
        if (cost is None) != (max_cost is None and window is None):
            raise TypeError(
                "pass both cost and max_cost or window, as in cost=len, max_cost=512, or neither"
            )
        if cost is not None:
            require_plain_function(cost, "cost", "work it out in a map() before batch()")
        max_cost = None if max_cost is None else require_max_cost(max_cost)
        window = None if window is None else require_count(window, "window")
        stage = stages.Batch(size, collate, bool(drop_last), timeout, cost, max_cost, window)
        return self._then(stage)

    @overload
    def pack(
        self,
        max_cost: float,
        *,
        cost: Callable[[T_co], float] = ...,
        window: int = 1000,
        split: bool = False,
        collate: None = None,
    ) -> "Pipeline[list[T_co]]": ...
    @overload
    def pack(
        self,
        max_cost: float,
        *,
        cost: Callable[[T_co], float] = ...,
        window: int = 1000,
        split: bool = False,
        collate: Callable[[list[T_co]], U],
    ) -> "Pipeline[U]": ...
    def pack(
        self,
        max_cost: float,
        *,
        cost: Callable[[Any], float] = len,
        window: int = 1000,
        split: bool = False,
        collate: Callable[[list[T_co]], Any] | None = None,
    ) -> "Pipeline[Any]":
        """Gives lists of items whose costs add up to at most `max_cost`.

        Args:
            max_cost: The most for a list. Without `split`, an item that costs more is an error.
            cost: A plain function that gives an item's size, such as its tokens.
            window: How many items to fit at a time. A window's lists come in a seeded order.
            split: Whether to keep the order instead, and to cut items by slicing, so that every
                list but the last is exactly full.
            collate: A plain function that turns each list into one item, on a thread.

        Example:
            texts = [[1] * length for length in (5, 3, 2, 6)]
            packs = aiotensor.pipeline(texts).pack(8)
        """
        if split:
            require_count(max_cost, "with split=True, max_cost")
        require_plain_function(cost, "cost", "work it out in a map() before pack()")
        if collate is not None:
            require_plain_function(collate, "collate", "follow pack() with map()")
        limit, window = require_max_cost(max_cost), require_count(window, "window")
        return self._then(stages.Pack(limit, cost, window, bool(split), collate))

    def interleave(
        self, read: Callable[[T_co], Iterable[U]], *, concurrency: int = 4, processes: bool = False
    ) -> "Pipeline[U]":
        """Reads several shards at once, and takes one record from each in turn.

        A resume reopens the shards that were open and passes over the records that were read, by
        index if `read` returns a sequence. An error in `read` ends the run.

        Args:
            read: A plain function or a generator, which gives the records for one item.
            concurrency: How many shards are open. The next takes the turn of one that has ended.
            processes: Whether each is read ahead by a process, and not by a thread. Its records
                must then be picklable, and its global generators are seeded for each shard.

        Example:
            numbers = aiotensor.pipeline([3, 5, 2]).interleave(range, concurrency=2)
        """
        require_plain_function(read, "read", "use pipe()")
        if not isinstance(processes, bool):
            raise TypeError("processes must be True or False: concurrency= says how many")
        concurrency = require_count(concurrency, "concurrency")
        return self._then(stages.Interleave(read, concurrency, processes))

    def repeat(self, times: int | None = None) -> "Pipeline[T_co]":
        """Runs the stages so far again and again, each pass with new seeds.

        Each pass has its own epoch number, which reaches the source's `set_epoch`. In epoch 0 they
        are 0, 1, 2 and so on. Error messages number the later stages from this one.

        Args:
            times: How many passes. By default there is no end, unless a pass is empty.

        Raises:
            ValueError: A source is an iterator, which has only one pass.

        Example:
            steps = aiotensor.pipeline(range(10)).shuffle(seed=0).repeat().take(25)
        """
        times = None if times is None else require_count(times, "times", least=0)
        for source in stages.all_sources(self._stages) if times not in (0, 1) else ():
            if is_one_shot(source.value):
                raise ValueError(
                    f"cannot repeat a {type(source.value).__name__}, which has only one pass: pass "
                    "a list, or a function that makes a new one each time"
                )
        source = nested.Repeat(inner=(self._as_nested("repeat"),), times=times)
        return Pipeline((source,), self._epochs.fixed)

    def _as_nested(self, name: str) -> stages.Chain:
        if any(isinstance(stage, stages.Lockstep) for stage in self._stages):
            raise ValueError(f"lockstep() must be the last stage: put {name}() before it")
        if (fixed := self._epochs.fixed) and (fixed.saved or fixed.is_over):
            raise ValueError(f"resume the whole pipeline, after {name}(), and not a part of it")
        return self._stages

    def unbatch(self) -> "Pipeline[Any]":
        """Gives a list's items, or the rows of a tensor, or of a tuple or mapping of tensors.

        Example:
            rows = aiotensor.pipeline([torch.ones(4, 2)]).unbatch()
        """
        return self._then(stages.Unbatch())

    def shard(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        uneven: Literal["drop", "pad", "keep"] = stages.PAD_BY_DEFAULT,
    ) -> "Pipeline[T_co]":
        """Keeps every `world_size`-th item, from `rank` on.

        A resumed run that may have to pad also makes the epoch's first few items again. If the
        source is an iterator, that means everything.

        Args:
            rank: This process's number. By default it is torch.distributed's, at entry.
            world_size: The number of processes. Give both or neither.
            uneven: Whether an incomplete last round is padded with the first items, dropped, or
                kept. Evaluation wants "keep", which counts every item once.

        Raises:
            ValueError: When it runs, if the ranks would not all deal out the same items: after
                an unseeded `shuffle` or sampler, `on_error`, an order that depends on timing, a
                `set`, or a sampler that has sharded already. If ranks of a process group differ in
                their seeds, items or first named epoch, the later one raises at its second item.

        Example:
            mine = aiotensor.pipeline(range(100)).shard(rank=0, world_size=2)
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
        caller = sys._getframe(1)
        written_at = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        return self._then(stages.Shard(rank or 0, world_size or 0, uneven, written_at))

    def skip(self, count: int) -> "Pipeline[T_co]":
        """Leaves out the first items of each run. As in a resume, most stages never see them.

        It has no saved state to check or to start from, so a stage that replays does so from the
        start. After `set_epoch`, it raises if it leaves nothing of a pipeline with no length.

        Args:
            count: How many to leave out.

        Example:
            the_rest = aiotensor.pipeline(range(100)).batch(10).skip(3)
        """
        return self._then(stages.Skip(require_count(count, "count", least=0)))

    def take(self, count: int) -> "Pipeline[T_co]":
        """Ends each run after its first items.

        Args:
            count: How many to give.

        Example:
            a_few = aiotensor.pipeline(range(100)).take(3)
        """
        return self._then(stages.Take(require_count(count, "count", least=0)))

    def lockstep(self, group: "torch.distributed.ProcessGroup | None" = None) -> "Pipeline[T_co]":
        """Ends every rank's items when the first rank's end. Only `skip` may follow it.

        A stage's error on one rank is raised at the same item on all. It drops the other ranks'
        surplus, so it is not for evaluation. Without torch.distributed it changes nothing. The
        ranks agree through the group's store, so it never interleaves with your collectives.

        Args:
            group: The ranks that go in step. By default it is all of them.

        Raises:
            RuntimeError: When it runs, if another rank has failed, or has left its block early.
            ValueError: At the first item, if another rank resumes at another item.
            TimeoutError: A rank has not arrived within the time-out of the group's store.

        Example:
            even = aiotensor.pipeline(range(100)).shard().filter(bool).lockstep()
        """
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"group must be a process group that has this rank, not {group!r}")
        return self._then(stages.Lockstep(group))

    def to(self, device: torch.device | str | int) -> "Pipeline[T_co]":
        """Gives `to_device(item, device)` for each item, ahead of need.

        Args:
            device: Where to move the items' tensors. It may be the CPU.

        Raises:
            ValueError: torch sees no such device.

        Example:
            uploaded = aiotensor.pipeline([x, x]).to(device)
        """
        check_device(device)
        return self._then(stages.To(device))

    def run(self, fn: Callable[[T_co], U]) -> "Pipeline[U]":
        """Gives `fn(item)` as a worker would, in the entering task's modes, two at a time.

        Like every stage it runs ahead of the consumer, so it is no place for an optimizer's step.
        Autocast's weight cache is off, and torch's thread count follows the consumer's.

        Args:
            fn: A plain function or a module.

        Example:
            outputs = aiotensor.pipeline([x, x]).to(device).run(model)
        """
        require_plain_function(fn, "fn", "use map()")
        return self._then(stages.Run(fn))

    def prefetch(self, n: int) -> "Pipeline[T_co]":
        """Lets the stage before this run further ahead.

        By default two finished items may wait after a stage. A concurrent `map` holds up to twice
        its `concurrency`, or four chunks of about 20 ms of work for each worker process.

        Args:
            n: How many items it may keep ready, at the least.

        Example:
            ahead = aiotensor.pipeline(range(100)).map(str).prefetch(16)
        """
        chain = list(self._stages)
        last = next(stage for stage in reversed(chain) if not isinstance(stage, stages.Skip))
        prefetch = max(last.prefetch, require_count(n, "n"))
        chain[last.number] = dataclasses.replace(last, prefetch=prefetch)
        return Pipeline(tuple(chain), self._epochs.fixed)

    def progress(self, total: int | None = None) -> "Pipeline[T_co]":
        """Shows a tqdm bar of the items that pass here.

        Args:
            total: How many to expect. By default it is worked out, where that can be done.

        Raises:
            ImportError: tqdm is not installed.

        Example:
            counted = aiotensor.pipeline(range(100)).progress()
        """
        total = None if total is None else require_count(total, "total", least=0)
        try:
            importlib.import_module("tqdm")
        except ImportError as error:
            raise ImportError("progress() needs tqdm: pip install 'aiotensor[progress]'") from error
        return self._then(stages.Progress(total))

    def epoch(self, n: int, *, resume: Mapping[str, Any] | None = None) -> "Pipeline[T_co]":
        """The same stages, of which every run is epoch `n`.

        Args:
            n: The epoch's number. Each has its own seeds, and reaches the source's `set_epoch`.
            resume: What `state_dict` gave. A run then has only the items that were still to come.
                A state from an earlier epoch is ignored.

        Raises:
            ValueError: The state is damaged, or from a later epoch. At entry, or in the place of
                the first item: it is from another job, or this one cannot be resumed.

        Example:
            loader = aiotensor.pipeline(range(100)).shuffle(seed=0).batch(10)
            async with loader.epoch(3) as batches:
                await anext(batches)
                state = batches.state_dict()
            the_rest = loader.epoch(3, resume=state)
        """
        n = require_count(n, "n", least=0)
        state = None if resume is None else read_state(resume)
        return Pipeline(self._stages, Epoch.resumed(n, state))
