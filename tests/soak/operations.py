"""What the churn does. Each operation checks its own outcome, and `number` is its alone."""

import collections
import contextlib
from functools import partial

import anyio
import torch

import aiotensor
from tests.helpers import full

LARGE = 300_000  # floats: enough to go through a thread

calls = collections.defaultdict(list)  # by number: +1 for each call that is due, -1 for each made
computed = collections.defaultdict(list)


class Refused(Exception):
    """What the model says of every 17th request."""


def launch(chance):
    """Device work. The event fires when it ends."""
    torch.cuda._sleep(chance.choice([0, 0, 1000, 30_000]))
    return torch.cuda.current_stream().record_event()


def size(chance):
    return LARGE if chance.random() < 0.005 else chance.choice([1, 64, 2000])


def check(tensor, number):
    assert tensor[0] == tensor[-1] == number, f"{number} came back as {tensor}"


async def wait(number, chance, place):
    stream = chance.choice(place.streams)
    with torch.cuda.stream(stream):
        event = launch(chance)
        x = chance.choice([place.tensor, [place.tensor, number], stream, event])
        waiting = aiotensor.ready(x)
    assert await waiting is x
    assert event.query(), "a wait ended early"


async def share_a_fence(number, chance, place):
    """Other loops wait for the same one."""
    if chance.random() < 0.2 or not place.shared:
        event = launch(chance)
        place.shared.append((event, aiotensor.fence(place.tensor)))
    event, fence = place.shared[-1]
    await fence
    assert event.query(), "a shared fence ended early"


async def call_back(number, chance, place):
    def callback(_):
        calls[number].append(-1 if event.query() else "early")

    event = launch(chance)
    calls[number].append(+1)
    handle = aiotensor.on_ready_callback(place.tensor, callback)
    try:
        await aiotensor.ready(place.tensor)
    finally:
        if chance.random() < 0.5 and handle.cancel():
            calls[number].append(-1)


async def download(number, chance, place):
    with torch.cuda.stream(chance.choice(place.streams)):
        launch(chance)
        tensor = full(number, size(chance))
        copy = aiotensor.to_host(tensor)
        tensor.fill_(-1)
    del tensor
    check(await copy, number)


async def upload(number, chance, place):
    host = full(number, size(chance), "cpu")
    tensor = await aiotensor.to_device(host, "cuda")
    host.fill_(-1)
    launch(chance)
    tensor = tensor.clone()  # which drops the upload while the device has yet to read it
    check(await aiotensor.to_host(tensor), number)


async def call_a_worker(number, chance, place):
    def work(tensor):
        computed[number].append(None)
        return tensor.clone(), launch(chance)

    run = chance.choice([aiotensor.run_in_worker, place.worker.run])
    tensor, event = await run(work, full(number))
    assert event.query(), "a call ended early"
    assert await aiotensor.item(tensor[-1]) == number


def model(items):
    for number in items:
        computed[number].append(None)
    torch.cuda._sleep(50_000)
    return [Refused(number) if number % 17 == 0 else full(number) for number in items]


async def async_model(items):
    await anyio.lowlevel.checkpoint()
    return model(items)


async def request(number, chance, place):
    timeout = chance.choice([None, None, None, chance.random() / 50])
    submit = partial(chance.choice(place.batchers).submit, number, priority=chance.randrange(2))
    try:
        with contextlib.suppress(aiotensor.OverloadedError):
            check(await submit(timeout=timeout), number)
            assert number % 17, "a refused request got a result"
    except Refused as error:
        assert error.args == (number,), "a request got another's error"
    except TimeoutError:
        assert timeout is not None


async def request_many(number, chance, place):
    items = [(number, index) for index in range(chance.randrange(9))]
    assert await place.echo.submit_many(items) == items, "requests got others' results"


def step(sequences):
    torch.cuda._sleep(20_000)
    for sequence in sequences:
        if sequence.steps == 0:
            calls[sequence.item].append(+1)  # its release is due
            sequence.state = full(sequence.item)
    return [Refused(s.item) if s.item % 17 == 0 else (s.state, s.steps) for s in sequences]


def release(sequence):
    calls[sequence.item].append(-1)


async def stream(number, chance, place):
    timeout = chance.choice([None, None, None, chance.random() / 50])
    steps, stop, seen = chance.randrange(1, 4), chance.randrange(1, 6), 0
    try:
        async with place.streamer.stream(number, max_steps=steps, timeout=timeout) as outputs:
            async for tensor, count in outputs:
                check(tensor, number)
                assert count == seen, "a stream's outputs are out of order"
                if (seen := seen + 1) == stop:
                    break
        assert seen == min(steps, stop), "a stream lost outputs"
    except Refused as error:
        assert error.args == (number,), "a stream got another's error"
    except TimeoutError:
        assert timeout is not None


async def run_a_pipeline(number, chance, place):
    stop, seen = chance.randrange(1, 12), 0
    loader = aiotensor.pipeline(range(8)).map(partial(full, device="cpu"), concurrency=2)
    async with loader.to("cuda").run(torch.clone).to("cpu") as tensors:
        async for tensor in tensors:
            check(tensor, seen)
            if (seen := seen + 1) == stop:
                break
    assert seen == min(stop, 8), "a pipeline lost items"


WEIGHTS = {
    wait: 400,
    share_a_fence: 70,
    call_back: 70,
    download: 90,
    upload: 50,
    call_a_worker: 40,
    request: 229,
    request_many: 20,
    stream: 30,
    run_a_pipeline: 1,
}
