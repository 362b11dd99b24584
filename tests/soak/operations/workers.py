"""Calls on the process's worker and on workers with streams of their own."""

from functools import partial

import torch

import aiotensor
from tests.helpers import full
from tests.soak.operations.common import check, computed, launch, size, together, torch_state


class Echo:
    """A CUDA graph that slowly copies its input. Every call returns the same static tensor."""

    def __init__(self):
        self._input, self._graph = full(0), torch.cuda.CUDAGraph()
        self._input.clone()  # a kernel cannot be loaded in a capture
        torch.cuda._sleep(1)
        with torch.cuda.graph(self._graph):
            torch.cuda._sleep(20_000)
            self._output = self._input.clone()

    def __call__(self, x):
        self._input.copy_(x)
        self._graph.replay()
        return self._output


def some_worker(chance, place):
    return chance.choice([aiotensor.run_in_worker, place.worker.run])


async def call_a_worker(number, chance, place):
    def work(tensor):
        computed[number].append(None)
        return tensor.clone(), launch(chance), torch_state()

    run, expected = some_worker(chance, place), torch_state()
    if run is not aiotensor.run_in_worker:
        expected["stream"] = place.workers_stream
    tensor, event, state = await run(work, full(number))
    assert event.query(), "a call ended early"
    assert state == expected, f"a call had {state}, and not {expected}"
    assert await aiotensor.item(tensor[-1]) == number


def slow_clone(tensor):
    torch.cuda._sleep(20_000)
    return tensor.clone()


async def call_with_a_side_streams_tensor(number, chance, place):
    """Each result is the next call's argument, and is dropped as that call ends."""
    with torch.cuda.stream(chance.choice(place.streams[1:])):
        launch(chance)
        tensor = full(number, size(chance))
    for _ in range(chance.randrange(1, 4)):
        tensor = await some_worker(chance, place)(slow_clone, tensor)
    check(await aiotensor.to_host(tensor), number)


async def step_a_generator(number, chance, place):
    """It is dropped inside its block, whose mode `call_a_worker` must never see."""

    def generate():
        with block():
            while True:
                yield full(number), torch.is_grad_enabled()

    block, run = chance.choice([torch.no_grad, torch.inference_mode]), some_worker(chance, place)
    steps = generate()
    for _ in range(chance.randrange(1, 4)):
        tensor, has_grad = await run(next, steps)
        assert not has_grad, "a generator lost its mode"
        check(await aiotensor.to_host(tensor), number)


async def replay_a_graph(number, chance, place):
    """Both workers use one graph, from any stream. Every other phase has no graph at all."""
    launch(chance)
    tensor = await some_worker(chance, place)(place.graph or slow_clone, full(number))
    check(await aiotensor.to_host(tensor), number)


async def open_a_worker(number, chance, place):
    async def call(value):
        tensor = await worker.run(place.graph or slow_clone, full(value))
        check(await aiotensor.to_host(tensor), value)

    async with aiotensor.Worker(stream=chance.choice([None, *place.streams])) as worker:
        await together(*(partial(call, number + index / 4) for index in range(3)))
