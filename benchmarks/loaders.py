"""One job, done by each data loader: map on four workers, batch, and perhaps run a model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiostream
import torch
from spdl.pipeline import PipelineBuilder
from torchdata import nodes

import aiotensor

WORKERS = 4


@dataclass(frozen=True)
class Job:
    items: Sequence[Any]
    decode: Callable[[Any], Any] | None  # None is a no-op, of the kind that suits each loader
    batch_size: int
    collate: Callable[[list[Any]], Any] | None = None
    model: Callable[[Any], Any] | None = None  # of (names, tensor) to (names, tensor)
    device: str = "cpu"

    def step(self, batch: Any) -> int:
        """What a loader with no device stages leaves to its user. Returns the number of items."""
        if self.model is None:
            return len(batch)
        names, inputs = batch
        return len(self.model((names, inputs.to(self.device, non_blocking=True)))[1].cpu())


def same(item: Any) -> Any:
    return item


async def same_async(item: Any) -> Any:
    return item


async def ours(job: Job) -> int:
    p: Any = aiotensor.pipeline(job.items).map(job.decode or same, concurrency=WORKERS)
    p = p.batch(job.batch_size, collate=job.collate)
    if job.model is not None:
        p = p.to(job.device).run(job.model).to("cpu")
    async with p as batches:
        return sum([len(batch if job.model is None else batch[1]) async for batch in batches])


async def with_aiostream(job: Job) -> int:
    async def decode(item: Any, *_: Any) -> Any:
        return item if job.decode is None else await asyncio.to_thread(job.decode, item)

    items = aiostream.stream.map(aiostream.stream.iterate(job.items), decode, task_limit=WORKERS)
    count = 0
    async with aiostream.stream.chunks(items, job.batch_size).stream() as batches:
        async for batch in batches:
            if job.collate is None:
                count += len(batch)
            else:
                count += await asyncio.to_thread(job.step, job.collate(batch))
    return count


def with_spdl(job: Job) -> Iterable[Any]:
    builder: Any = PipelineBuilder().add_source(job.items)
    builder = builder.pipe(job.decode or same_async, concurrency=WORKERS, output_order="input")
    builder = builder.aggregate(job.batch_size)
    if job.collate is not None:
        builder = builder.pipe(job.collate)
    built = builder.add_sink(3).build(num_threads=WORKERS + 1)
    with built.auto_stop():
        yield from built


def with_nodes(prebatch: int | None, job: Job) -> Iterable[Any]:
    node = nodes.IterableWrapper(job.items)
    node = nodes.ParallelMapper(node, job.decode or same, WORKERS, prebatch=prebatch)
    node = nodes.Batcher(node, job.batch_size, drop_last=False)
    if job.collate is not None:
        node = nodes.Prefetcher(nodes.Mapper(node, job.collate), 2)
    yield from nodes.Loader(node)


class Decoded(torch.utils.data.Dataset[Any]):
    def __init__(self, job: Job) -> None:
        self.items, self.decode = job.items, job.decode or same

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.decode(self.items[index])


def with_data_loader(workers: int, job: Job) -> Iterable[Any]:
    return torch.utils.data.DataLoader(
        Decoded(job),
        job.batch_size,
        num_workers=workers,
        collate_fn=job.collate or same,
        pin_memory=job.device != "cpu",
    )


def on_a_thread(load: Callable[[Job], Iterable[Any]]) -> Callable[[Job], Awaitable[int]]:
    """The cheapest way to use a sync loader beside a loop: its whole epoch on one thread."""
    return lambda job: asyncio.to_thread(lambda: sum(map(job.step, load(job))))


def loaders(prebatches: Sequence[int | None]) -> dict[str, Callable[[Job], Awaitable[int]]]:
    sync: dict[str, Callable[[Job], Iterable[Any]]] = {"SPDL": with_spdl}
    sync |= {f"torchdata.nodes, prebatch={n}": partial(with_nodes, n) for n in prebatches}
    sync |= {f"DataLoader, {n} workers": partial(with_data_loader, n) for n in (2, WORKERS)}
    peers = {name: on_a_thread(load) for name, load in sync.items()}
    return {"aiotensor": ours, **peers, "aiostream": with_aiostream}
