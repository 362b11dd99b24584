"""What a process is doing when it is ended. Each goes on for good, and gives `step` its results.

Inputs are made on `device`, so with "cuda" there is no upload, and no memory crosses streams.
"""

import contextlib
import itertools
import os
import threading
from functools import partial

import anyio
import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations.transfers import Sample
from tests.soak.operations.workers import Echo

FAULTS = (aiotensor.DeviceError, torch.AcceleratorError)


def compute(tensor):
    torch.cuda._sleep(200_000)
    return tensor.clone()


async def wait(step, device):
    async def client():
        while True:
            tensor = await aiotensor.to_device(full(1, device=device), "cuda")
            await aiotensor.ready(await aiotensor.run_in_worker(compute, tensor))
            await step(await aiotensor.to_host(tensor))

    await _several(client)


async def pipeline(step, device):
    loader = aiotensor.pipeline(itertools.repeat(1)).map(
        partial(full, device=device), concurrency=2
    )
    async with loader.to("cuda").run(compute).to("cpu") as tensors:
        async for tensor in tensors:
            await step(tensor)


async def batcher(step, device):
    async def client():
        while True:
            await step(await batcher.submit(full(1, device=device)))

    model = partial(_each, compute)
    async with aiotensor.Batcher(model, max_size=2, device="cuda") as batcher:
        await _several(client)


async def streams(step, device):
    async def client():
        while True:
            async with batcher.stream(full(1, device=device), max_steps=3) as outputs:
                async for output in outputs:
                    await step(output)

    model = partial(_each, lambda sequence: compute(sequence.item))
    async with aiotensor.StreamBatcher(model, max_size=2, device="cuda") as batcher:
        await _several(client)


async def graphs(step, device):
    """Objects go through a graph on a worker's own stream, from inside torch's blocks."""

    async def client():
        while True:
            with torch.no_grad(), torch.cuda.stream(side):
                sample = await aiotensor.to_device(Sample("", full(1, device=device), {}), "cuda")
                tensor = await worker.run(graph, sample.pixels)
                sample = await aiotensor.to_host(Sample("", tensor, {"view": tensor[::2]}))
            await step(sample.pixels)

    graph, side = Echo(), torch.cuda.Stream()
    async with aiotensor.Worker(stream=torch.cuda.Stream() if device == "cpu" else None) as worker:
        await worker.run(graph, full(0))  # its first call must be alone
        await _several(client)


async def composing(step, device):
    """Its worker processes, which print their ids, must not outlive this one."""

    def source():
        shards = aiotensor.pipeline(range(4))
        return shards.map(_in_a_worker, processes=True, persistent=True).interleave(_read).repeat()

    rows = aiotensor.mix([source(), source()]).pack(4, window=8).batch(2, cost=len, window=4)
    loader = rows.map(lambda _: full(1, device=device)).to("cuda").run(compute).to("cpu")
    while True:
        async with loader.take(12) as tensors:
            async for tensor in tensors:
                await step(tensor)


def _in_a_worker(shard):
    os.write(1, b"worker %d\n" % os.getpid())
    return shard


def _read(shard):
    return [[shard] * length for length in (1, 2, 3)]


async def threads(step, device):
    """A plain `with`, a thread that blocks in `call`, and a function that is always changing."""

    def call():
        with contextlib.suppress(aiotensor.ClosedError, *FAULTS):
            while True:
                batcher.call(full(1, device=device))

    async def client():
        while True:
            await batcher.replace(partial(_each, compute))
            for tensor in await batcher.submit_many([full(1, device=device)] * 3):
                await step(tensor)

    options = {"sizes": (2, 4), "warm_up": full(1, device=device), "device": "cuda"}
    collate = torch.stack if device == "cpu" else list  # the simulator cannot stack
    with aiotensor.Batcher(partial(_each, compute), collate=collate, **options) as batcher:
        threading.Thread(target=call, daemon=True).start()
        await _several(client)


async def sessions(step, device):
    async def client():
        while True:
            async with batcher.session() as session:
                for _ in range(3):
                    await step(await session.submit(full(1, device=device)))

    model = partial(_each, lambda sequence: compute(sequence.input))
    async with aiotensor.StreamBatcher(model, start=model, max_size=4, device="cuda") as batcher:
        await _several(client)


def _each(fn, items):
    return list(map(fn, items))


async def _several(client):
    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(client)


ACTIVITIES = {
    activity.__name__: activity
    for activity in (wait, pipeline, batcher, streams, graphs, composing, threads, sessions)
}
