"""Other operations, inside torch's blocks. The churn checks that no other task sees a block."""

import contextlib
from functools import partial

import anyio
import anyio.lowlevel
import torch

import aiotensor
from tests.soak.operations import serving, streaming, transfers, waiting, workers
from tests.soak.operations.common import torch_state

INNER = [
    waiting.wait,
    waiting.wait_for_a_side_stream,
    waiting.share_a_fence,
    transfers.download,
    transfers.upload,
    transfers.read_from_a_side_stream,
    transfers.move_an_object,
    workers.call_a_worker,
    workers.replay_a_graph,
    serving.request,
    serving.request_many,
    serving.request_a_row,
    streaming.stream,
    streaming.converse,
]


def blocks(chance, place):
    """Each makes a block. The hooks are this caller's own."""
    hooks = [lambda tensor: tensor] * 2
    return [
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu", chance.choice([torch.half, torch.bfloat16])),
        partial(torch.autograd.graph.saved_tensors_hooks, *hooks),
        partial(torch.cuda.stream, chance.choice(place.streams)),
    ]


async def keeping_its_state(awaitable):
    """A cancellation must bring the state back too. A coroutine may be closed on any thread."""
    before, is_closed = torch_state(), False
    try:
        await awaitable
    except GeneratorExit:
        is_closed = True
        raise
    finally:
        assert is_closed or torch_state() == before, f"{before} has become {torch_state()}"


async def await_in_blocks(number, chance, place):
    kinds = [*blocks(chance, place), partial(torch.device, "meta")]
    first, *others = chance.sample(kinds, chance.randrange(1, 5))
    with first(), contextlib.ExitStack() as stack:
        for block in others:
            stack.enter_context(block())
        await keeping_its_state(chance.choice(INNER)(number, chance, place))


@aiotensor.isolated
async def await_isolated(number, chance, place):
    outer, inner = chance.sample(blocks(chance, place), 2)
    with outer():
        await keeping_its_state(anyio.lowlevel.checkpoint())
        with inner():
            await keeping_its_state(chance.choice(INNER)(number, chance, place))
            await keeping_its_state(anyio.sleep(chance.random() / 1000))
