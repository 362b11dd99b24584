"""What a stage is, and those that are no more than a generator."""

import itertools
import os
import random
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import torch

from aiotensor._crew import Crew
from aiotensor._errors import add_note, refuse_coroutine
from aiotensor._pipeline.channel import Channel, Stopped
from aiotensor._pipeline.port import Port
from aiotensor._split import split

Body = Callable[[Port], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Stage:
    name: str
    start: Callable[["Post"], None]  # called on the loop, at entry
    floor: int = 2  # the least that its outbox holds
    length: Callable[[int], int | None] = lambda count: None  # of its output, from its input's
    repeatable: bool = True  # whether it gives the same items in the same order each time


@dataclass
class Post:
    """One stage's place in one run."""

    name: str
    crew: Crew
    inbox: Channel
    outbox: Channel
    length: Callable[[], int | None]  # of its input, if known; it may be slow
    repeatable: bool  # whether its input is
    ports: list[Port] = field(default_factory=list)

    def spawn(self, body: Body, *, threaded: bool, closes: bool = True) -> None:
        """Starts a thread or task. If it `closes` the outbox, its error follows its items."""
        port = Port(self.name, self.inbox, self.outbox, threaded=threaded)
        self.ports.append(port)

        async def run() -> None:
            try:
                port.switch("busy")
                await body(port)
                if closes:
                    port.outbox.close(port.items)
            except Stopped:
                pass
            except BaseException as error:
                if not self.crew.stopping:
                    port.outbox.close(port.items, port.blame(error))
            finally:
                port.switch("done")

        (self.crew.thread if threaded else self.crew.task)(run)

    def generate(self, make: Callable[[Port], Iterator[Any]]) -> None:
        async def body(port: Port) -> None:
            self.drain(port, make(port))

        self.spawn(body, threaded=True)

    def drain(self, port: Port, items: Iterator[Any]) -> None:
        """Writes `items` and closes them."""
        try:
            port.write(items)
        finally:
            try:
                getattr(items, "close", tuple)()
            except Exception as error:
                self.crew.report(port.blame(error))

    async def drain_async(self, port: Port, source: AsyncIterable[Any]) -> None:
        items = aiter(source)
        # It is closed in here, because on trio its own cancel scopes are nested in ours.
        with self.crew.interruptible() as spare:
            try:
                if not self.crew.stopping:
                    await port.write_async(items)
            except Exception as error:
                if not self.crew.stopping:
                    raise
                self.crew.report(port.blame(error))  # from its clean-up, when we interrupted it
            finally:
                spare()
                try:
                    if hasattr(items, "aclose"):
                        await items.aclose()
                except Exception as error:
                    self.crew.report(port.blame(error))


def piped(fn: Callable[[AsyncIterator[Any]], AsyncIterable[Any]], post: Post) -> None:
    async def body(port: Port) -> None:
        items = fn(port)
        if not isinstance(items, AsyncIterable):
            getattr(items, "close", tuple)()
            raise TypeError(
                f"pipe's function returned a {type(items).__name__}: write an `async def` that "
                "takes the items and yields"
            )
        await post.drain_async(port, items)

    post.spawn(body, threaded=False)


def filtered(fn: Callable[[Any], object], port: Port) -> Iterator[Any]:
    for item in port.read():
        keep = fn(item)
        if keep is not True and keep is not False:
            refuse_coroutine(keep, "filter's function")
        if keep:
            yield item


async def filtered_async(fn: Callable[[Any], Any], items: AsyncIterator[Any]) -> AsyncIterator[Any]:
    async for item in items:
        if await fn(item):
            yield item


def start_shuffle(size: int, seed: int | None, post: Post) -> None:
    if seed is None:  # so that torch.manual_seed covers it, as it does a DataLoader
        seed = int(torch.randint(1 << 62, (), device="cpu"))
    post.generate(partial(_shuffled, size, seed))


def _shuffled(size: int, seed: int, port: Port) -> Iterator[Any]:
    items, chance = port.read(), random.Random(seed)
    pool = list(itertools.islice(items, size))
    for item in items:
        slot = chance.randrange(size + 1)
        if slot < size:
            item, pool[slot] = pool[slot], item
        yield item
    chance.shuffle(pool)
    while pool:
        yield pool.pop()


def batched(
    size: int,
    collate: Callable[[list[Any]], Any] | None,
    drop_last: bool,
    timeout: float | None,
    port: Port,
) -> Iterator[Any]:
    items = port.read()
    while batch := port.take(size) or list(itertools.islice(items, 1)):
        if len(batch) < size:
            rest = items if timeout is None else port.read(perf_counter() + timeout)
            batch += itertools.islice(rest, size - len(batch))
        if drop_last and len(batch) < size:
            return
        yield batch if collate is None else _collated(collate, batch)
        del batch


def _collated(collate: Callable[[list[Any]], Any], batch: list[Any]) -> Any:
    try:
        result = collate(batch)
    except Exception as error:
        kinds = dict.fromkeys(
            f"{type(item).__name__}{list(item.shape) if hasattr(item, 'shape') else ''}"
            for item in batch
        )
        add_note(error, f"while collating {len(batch)} items: {', '.join(list(kinds)[:5])}")
        raise
    refuse_coroutine(result, "collate")
    return result


def unbatched(port: Port) -> Iterator[Any]:
    for batch in port.read():
        yield from split(batch)
        del batch


def start_shard(rank: int | None, world_size: int | None, uneven: str, post: Post) -> None:
    if rank is None or world_size is None:
        rank, world_size = _distributed_rank()
    if world_size > 1 and not post.repeatable:
        raise ValueError(
            "ranks would get overlapping shards, because an earlier stage orders items by chance: "
            "call shard() first, or give shuffle() a seed"
        )
    post.generate(lambda port: _sharded(rank, world_size, uneven, port.read()))


def _distributed_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise RuntimeError(
            "WORLD_SIZE is set, but torch.distributed is not initialized: call "
            "init_process_group() before entering the pipeline, or pass rank and world_size"
        )
    return 0, 1


def _sharded(rank: int, world_size: int, uneven: str, items: Iterator[Any]) -> Iterator[Any]:
    first: list[Any] = []
    count, mine = 0, []
    for count, item in enumerate(items, 1):
        if uneven == "pad" and count <= rank:
            first.append(item)
        if (count - 1) % world_size == rank:
            mine.append(item)
        # A rank can only tell that its item is not one too many when the round is complete.
        if mine and (uneven != "drop" or count % world_size == 0):
            yield mine.pop()
    if uneven == "pad" and 0 < count % world_size <= rank:
        yield first[(rank - count % world_size) % count]


def start_progress(tqdm: Any, total: int | None, post: Post) -> None:
    def counted(port: Port) -> Iterator[Any]:
        bar = type("Bar", (tqdm,), {"monitor_interval": 0})  # its monitor is a thread that stays
        with bar(total=post.length() if total is None else total, miniters=1) as progress:
            for item in port.read():
                progress.update()
                yield item
                del item

    post.generate(counted)
