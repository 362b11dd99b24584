"""What a newcomer tries first is answered with what to write."""

import numpy as np
import pytest
import torch

from aiotensor import Batcher, ClosedError, Worker, pipeline, ready, to_device, tolist
from tests.helpers import collect

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (torch.nn.Linear(2, 2), "in the batch function Linear, which gets a list"),
        (lambda items: torch.stack(items).unbind(), "A tuple is taken for columns"),
        (lambda items: ("a",), "A tuple is taken for columns"),
    ],
)
async def test_a_batch_function(fn, message):
    async with Batcher(fn) as batcher:
        with pytest.raises((TypeError, ValueError), match=message):
            await batcher.submit(torch.ones(2))


async def test_arguments():
    with pytest.raises(TypeError, match="await it"):
        tolist(forgotten := ready(torch.ones(1)))
    await forgotten
    with pytest.raises(TypeError, match=r"torch\.from_numpy"):
        await to_device(np.ones(1), "cpu")
    with pytest.raises(TypeError, match=r"key must be a function, not str$"):
        Batcher(list, key="shape")


async def test_blocks():
    async with pipeline([1]) as items, Worker() as worker:
        with pytest.raises(TypeError, match="async for"):
            list(items)
    with pytest.raises(ClosedError, match="make a new one"):
        await worker.__aenter__()


async def test_manual_seed_covers_a_shuffle():
    loader, runs = pipeline(range(50)).shuffle(50), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([await collect(loader), await collect(loader)])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]
