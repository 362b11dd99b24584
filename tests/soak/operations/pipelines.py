"""Pipelines. Each run may be left early, and the churn may cancel it anywhere."""

import json
import os
from functools import partial

import torch

import aiotensor
from tests.helpers import collect, full
from tests.soak.operations.common import check, on_a_thread

LINES = 5  # in each shard
SOURCES = {"web": ([0, 1, 2], 1), "code": ([3], 2)}  # their shards, and their passes


async def run_a_pipeline(number, chance, place):
    stop, seen = chance.randrange(1, 12), 0
    loader = aiotensor.pipeline(range(8)).map(partial(full, device="cpu"), concurrency=2)
    async with loader.to("cuda").run(torch.clone).to("cpu") as tensors:
        async for tensor in tensors:
            check(tensor, seen)
            if (seen := seen + 1) == stop:
                break
    assert seen == min(stop, 8), "a pipeline lost items"


def read(number, shard):
    """A shard's documents. Each token says whose it is, and where it belongs."""
    for line in range(LINES):
        yield [(number, shard, line, index) for index in range((shard + line) % 4 + 1)]


def join(documents):
    return [token for document in documents for token in document]


# Stages that make rows of tokens, and the most that a row may have.
ROWS = [
    (lambda p: p.pack(8, window=6, collate=join), 8),
    (lambda p: p.pack(5, split=True, collate=join), 5),
    (lambda p: p.batch(4, cost=len, max_cost=9, window=8, collate=join), 9),
    (lambda p: p.shuffle(4, seed=0).batch(2, collate=join), 8),
]


def composed(number, chance):
    """A pipeline of rows, and a function that checks all the rows of an epoch."""

    def source(shards, passes):
        names = aiotensor.pipeline(shards).shuffle(seed=number)
        return names.interleave(partial(read, number), concurrency=2).repeat(passes)

    def check_epoch(rows):
        shards = join(shards * passes for shards, passes in SOURCES.values())
        tokens = join(join(read(number, shard) for shard in shards))
        assert sorted(join(rows)) == sorted(tokens), "tokens were lost, repeated or another's"
        assert all(0 < len(row) <= longest for row in rows), "a row is empty or too long"

    sources = {name: source(*arguments) for name, arguments in SOURCES.items()}
    texts = aiotensor.mix(sources, {"web": 3, "code": 1}, seed=number, until="all")
    make_rows, longest = chance.choice(ROWS)
    return make_rows(texts), check_epoch


async def compose(number, chance, place):
    """`take` ends a run whose threads are all busy."""
    rows, check_epoch = composed(number, chance)
    check_epoch(whole := await collect(rows.epoch(0)))
    count = chance.randrange(1, len(whole) + 2)
    cut = rows.take(count)

    def check_cut(got):
        assert got == whole[:count], "the order depends on timing"

    if chance.random() < 0.5:
        check_cut(await collect(cut))
    else:
        await on_a_thread(place, lambda: check_cut(list(cut)))


async def resume(number, chance, place):
    rows, check_epoch = composed(number, chance)
    epoch, seen = chance.randrange(3), []
    async with rows.epoch(epoch) as items:
        for _ in range(chance.randrange(6)):  # an epoch has more
            seen.append(await anext(items))
        state = json.loads(json.dumps(items.state_dict()))
    check_epoch(seen + await collect(rows.epoch(epoch, resume=state)))


class Dataset:
    """An item tells its epoch, so a result that is left over from another run shows."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return full(self.epoch + index / 8, 20_000 if index % 2 else 4, "cpu"), os.getpid()


def in_processes():
    """All loops share its workers. A run that finds them busy forks its own."""
    options = {"concurrency": 2, "processes": True, "persistent": True}
    return aiotensor.pipeline(range(8)).map(Dataset().__getitem__, **options)


async def load_in_processes(number, chance, place):
    stop, seen = chance.randrange(1, 12), []
    async with place.loader.epoch(number) as items:
        async for tensor, process in items:
            assert process != os.getpid()
            seen.append(tensor)
            if len(seen) == stop:
                break
    assert len(seen) == min(stop, 8), "a pipeline lost items"
    for index, tensor in enumerate(seen):  # by now, the workers may be serving another run
        check(tensor, number + index / 8)
