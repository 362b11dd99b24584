"""Random tasks, on random streams and in random modes, get the values that blocking calls give."""

import contextlib
import random
from functools import partial

import anyio
import pytest
import torch

import aiotensor
from aiotensor.backends._stream_use import as_cuda_stream
from tests.helpers import full
from tests.workers.modes import BLOCKS
from tests.workers.modes import observe as observe_modes

pytestmark = pytest.mark.anyio

TASKS, ROUNDS = 12, 6
MODES = [BLOCKS[name] for name in ("no_grad", "inference", "set_grad", "hooks", "offload")]


def observe():
    if torch.__version__ < "2.10":  # which goes on using a weight that it cast under `no_grad`
        torch.clear_autocast_cache()
    return observe_modes()


def state():
    return observe(), torch.cuda.current_stream().stream_id


def copy_and_observe(tensor):
    return tensor.clone(), observe()


class Blocking:
    """What a program without aiotensor would write. Its tasks run one after another."""

    async def ready(self, tensor):
        torch.cuda.synchronize()
        return tensor.tolist()

    tolist = to_host = download = fence = submit = ready

    async def call(self, tensor):
        torch.cuda.synchronize()
        copy, modes = copy_and_observe(tensor)
        return copy.tolist(), modes

    side_call = call


class Awaited:
    def __init__(self, worker, batcher, reader):
        self.worker, self.batcher, self.reader = worker, batcher, reader

    def read(self, tensor):
        """On a stream that follows no other, so a wait that ends early gives a wrong value."""
        with torch.cuda.stream(self.reader):
            return tensor.tolist()

    async def ready(self, tensor):
        return self.read(await aiotensor.ready(tensor))

    async def fence(self, tensor):
        return self.read((await aiotensor.fence({"t": tensor}))["t"])

    async def tolist(self, tensor):
        return await aiotensor.tolist(tensor)

    async def to_host(self, tensor):
        return (await aiotensor.to_host([tensor]))[0].tolist()

    async def download(self, tensor):
        return (await aiotensor.download(tensor)).tolist()

    async def submit(self, tensor):
        return self.read(await self.batcher.submit(tensor))

    async def call(self, tensor):
        copy, modes = await aiotensor.run_in_worker(copy_and_observe, tensor)
        return self.read(copy), modes

    async def side_call(self, tensor):
        copy, modes = await self.worker.run(copy_and_observe, tensor)
        return self.read(copy), modes


WAITS = ["ready", "fence", "tolist", "to_host", "download"]
CALLS = ["submit", "call", "side_call"]


async def task(seed, calls, streams, log):
    async def nested(depth):
        stream = chance.choice(streams)
        anew = partial(as_cuda_stream, stream)  # `with stream:` keeps state in the object
        blocks = [*modes, *[lambda: torch.cuda.stream(stream), anew] * 2]
        if chance.random() < 0.3:
            with contextlib.ExitStack() as stack:
                for block in chance.sample(blocks, 2):
                    stack.enter_context(block())
                await inside(depth)
        else:
            with chance.choice(blocks)():
                await inside(depth)

    async def inside(depth):
        if depth:
            await nested(depth - 1)
        name = chance.choice(WAITS + CALLS)
        # As in plain torch, a call does not follow the default stream from another one.
        writers = streams if name in WAITS else [*streams[1:], torch.cuda.current_stream()]
        with torch.cuda.stream(chance.choice(writers)):
            tensor = full(-1)
            torch.cuda._sleep(chance.randrange(500_000))
            tensor.fill_(chance.randrange(1000))
        log.append((name, await getattr(calls, name)(tensor), state()))

    chance = random.Random(seed)
    # One dtype a task: within nested blocks, torch itself reuses a weight of the other.
    modes = [*MODES, torch.enable_grad, BLOCKS[chance.choice(["half", "bfloat16"])]]
    for _ in range(ROUNDS):
        depth = chance.randrange(3)
        await (nested(depth) if chance.random() < 0.7 else inside(0))


@pytest.mark.parametrize("seed", range(3))
async def test_every_value_equals_that_of_blocking_calls(seed, route):
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(3))]
    seeds = range(seed * TASKS, (seed + 1) * TASKS)
    expected, logs = {each: [] for each in seeds}, {each: [] for each in seeds}
    before = state()
    for each in seeds:
        await task(each, Blocking(), streams, expected[each])

    async with (
        aiotensor.Worker(stream=torch.cuda.Stream()) as worker,
        aiotensor.Batcher(lambda items: [t.clone() for t in items], to_host=False) as batcher,
        anyio.create_task_group() as group,
    ):
        calls = Awaited(worker, batcher, torch.cuda.Stream())
        for each in seeds:
            group.start_soon(task, each, calls, streams, logs[each])
    pairs = [pair for each in seeds for pair in zip(logs[each], expected[each], strict=True)]
    assert [(got, wanted) for got, wanted in pairs if got != wanted] == []
    assert state() == before
