"""What the `async with` blocks share: how they end when the code around them is closed."""

import contextlib
import threading
import types

import pytest

from aiotensor import Batcher, Worker, pipeline
from tests.helpers import PATIENCE, soon, turns

pytestmark = pytest.mark.anyio


class Call:
    def __init__(self):
        self.started, self.may_end = threading.Event(), threading.Event()

    def __call__(self, x):
        self.started.set()
        assert self.may_end.wait(PATIENCE)
        return x


async def quietly(awaitable):
    with contextlib.suppress(RuntimeError):
        await awaitable


@contextlib.asynccontextmanager
async def wrapped(block):
    async with contextlib.AsyncExitStack() as stack:
        yield await stack.enter_async_context(block)


@pytest.fixture(params=[lambda block: block, wrapped], ids=["bare", "wrapped"])
def wrap(request):
    return request.param


@pytest.fixture(params=["worker", "batcher", "pipeline"])
def case(request):
    """A block, what starts its call, and the call."""
    call = Call()
    yield {
        "worker": (Worker(), lambda worker: worker.run(call, 1), call),
        "batcher": (Batcher(call), lambda batcher: batcher.submit(1), call),
        "pipeline": (pipeline([1]).map(call), anext, call),
    }[request.param]
    call.may_end.set()


async def test_closing_a_generator_waits_for_the_running_call(case, wrap, spawn):
    async def stream():
        async with wrap(block) as entered:
            spawn(quietly(start(entered)))
            await soon(call.started.is_set)
            yield

    block, start, call = case
    await anext(generator := stream())
    closing = spawn(generator.aclose())
    await turns(50)
    assert not closing.done
    call.may_end.set()
    await closing


async def test_closing_a_coroutine_does_not_wait(case, wrap, spawn):
    @types.coroutine
    def pause():
        yield

    async def body():
        async with wrap(block) as entered:
            callers.append(spawn(quietly(start(entered))))
            await pause()

    (block, start, call), callers = case, []
    (coroutine := body()).send(None)
    await soon(call.started.is_set)
    coroutine.close()  # which raises if it waits
    call.may_end.set()
    await callers[0]
    assert coroutine.cr_frame is None
