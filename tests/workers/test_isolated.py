import asyncio
import contextlib
import gc
import inspect

import anyio
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from aiotensor import isolated, run_in_worker
from aiotensor._waiting.sleeping import Ambient
from aiotensor._workers.isolation import Isolation
from tests.helpers import turns
from tests.workers.modes import ISOLATED_BLOCKS as BLOCKS
from tests.workers.modes import observe

pytestmark = pytest.mark.anyio


async def overlap(spawn, blocks, observe):
    """A enters, B enters, A leaves, B leaves. Everyone is checked after each move."""
    default, expected, moves = observe(), [], [anyio.Event() for _ in range(4)]
    for block in blocks:
        with block():
            expected.append(observe())

    @isolated
    async def task(i):
        await moves[i].wait()
        with blocks[i]():
            while not moves[2 + i].is_set():
                assert observe() == expected[i]
                await turns(1)
        await turns(1)
        assert observe() == default

    tasks = [spawn(task(i)) for i in range(2)]
    for move in moves:
        move.set()
        await turns(4)
        assert observe() == default
    for each in tasks:
        await each
    assert default not in expected


@pytest.mark.parametrize("first", BLOCKS)
@pytest.mark.parametrize("second", BLOCKS)
async def test_each_task_sees_only_its_own_modes(first, second, spawn):
    await overlap(spawn, [BLOCKS[first], BLOCKS[second]], observe)


@pytest.mark.two_devices
async def test_each_task_sees_only_its_own_stream_and_device(route, spawn):
    def place():
        return torch.cuda.current_device(), [torch.cuda.current_stream(i) for i in range(2)]

    streams = [torch.cuda.Stream(index) for index in (0, 0, 1)]
    blocks = [lambda stream=stream: torch.cuda.stream(stream) for stream in streams]
    await overlap(spawn, blocks[:2], place)
    await overlap(spawn, [lambda: torch.cuda.device(1), blocks[2]], place)


def start_cuda_inside():
    @isolated
    async def task():
        with torch.cuda.stream(side := torch.cuda.Stream()):
            await turns(4)
            assert torch.cuda.current_stream() == side

    async def main():
        running = asyncio.create_task(task())
        await turns(2)
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        await running

    asyncio.run(main())


@pytest.mark.cuda
def test_a_device_may_start_inside_the_task(child):
    child(start_cuda_inside)


async def test_calls_inherit_and_child_tasks_do_not():
    @isolated
    async def inner():
        await turns(1)
        seen = observe()
        torch.set_grad_enabled(True)
        return seen

    async def child():
        children.append(observe())

    @isolated
    async def outer():
        with torch.no_grad(), torch.autocast("cpu"):
            own = observe()
            async with anyio.create_task_group() as group:
                group.start_soon(child)
            assert await inner() == await run_in_worker(observe) == observe() == own

    children = []
    await outer()
    assert children == [observe()]


async def test_clean_up_after_a_cancellation_has_the_tasks_modes(spawn):
    @isolated
    async def task():
        with torch.inference_mode():
            try:
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await turns(2)
                seen.append(torch.is_inference_mode_enabled())

    seen, default, running = [], observe(), spawn(task())
    await turns()
    await running.cancel()
    assert (seen, observe()) == ([True], default)


@isolated
async def echo(log):
    with torch.no_grad():
        try:
            sent = None
            while True:
                try:
                    sent = yield sent, torch.is_grad_enabled()
                except KeyError:
                    sent = "caught"
                await turns(1)
        finally:
            log.append(torch.is_grad_enabled())


async def test_a_generators_modes_stay_behind_at_each_yield():
    log = []
    async with contextlib.aclosing(echo(log)) as generator:
        assert await anext(generator) == (None, False)
        assert torch.is_grad_enabled()
        assert await generator.asend(1) == (1, False)
        assert await generator.athrow(KeyError()) == ("caught", False)
    with pytest.raises(IndexError):
        await anext(generator := echo(log))
        await generator.athrow(IndexError())
    assert (log, torch.is_grad_enabled()) == ([False, False], True)


@pytest.mark.parametrize("kept", [False, True])
def test_an_abandoned_generator_is_closed_in_its_own_modes(kept):
    async def main():
        generators = [echo(log) for _ in range(8)]
        for generator in generators:
            await anext(generator)
        return generators if kept else None

    async def outer():
        result = await main()
        await turns()
        return result

    log = []
    asyncio.run(outer())
    assert (log, torch.is_grad_enabled()) == ([False] * 8, True)


def test_an_abandoned_coroutine_changes_nobodys_modes():
    @isolated
    async def task():
        with torch.autocast("cpu"), torch.no_grad():
            await asyncio.sleep(0)

    default, coroutine = observe(), task()
    coroutine.send(None)
    with torch.inference_mode():
        before = observe()
        del coroutine
        gc.collect()
        assert observe() == before
    assert observe() == default


async def test_methods_and_signatures():
    class Service:
        @isolated
        async def add(self, a: int, *, b: int = 2) -> int:
            """Adds."""
            return a + b

        @isolated
        async def count(self):
            yield 1

    add = Service().add
    assert (await add(1), add.__name__, add.__doc__) == (3, "add", "Adds.")
    assert str(inspect.signature(add)) == "(a: int, *, b: int = 2) -> int"
    assert inspect.iscoroutinefunction(add)
    assert inspect.isasyncgenfunction(Service.count)
    assert [x async for x in Service().count()] == [1]


@pytest.mark.parametrize("wrong", [print, None, staticmethod(turns)])
def test_anything_but_an_async_function_is_refused(wrong):
    with pytest.raises(TypeError, match="write @isolated"):
        isolated(wrong)


async def test_a_dispatch_mode_may_end_while_a_task_sleeps(spawn):
    @isolated
    async def task():
        await ended.wait()
        return observe()

    ended = anyio.Event()
    with FlopCounterMode(display=False):
        running = spawn(task())
        await turns()
    ended.set()
    assert await running == observe()


@pytest.mark.parametrize("is_isolated", [False, True])
def test_the_collector_may_close_an_abandoned_tasks_coroutines_inside_out(is_isolated):
    async def abandon():
        wrap = Isolation().run if is_isolated else Ambient(on_trio=False).hiding_blocks
        inner = asyncio.sleep(0)
        outer = wrap(inner)
        outer.send(None)
        inner.close()
        outer.close()
        return inspect.getgeneratorstate(outer)

    assert asyncio.run(abandon()) == inspect.GEN_CLOSED
