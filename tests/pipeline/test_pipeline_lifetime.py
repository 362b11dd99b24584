"""Leaving a pipeline by any route, and what it holds meanwhile."""

import asyncio
import contextlib
import io
import itertools
import os
import signal
import sys
import threading
import tracemalloc
import types
import weakref

import anyio
import numpy as np
import pytest
import torch

from aiotensor import ClosedError, pipeline
from aiotensor._pipeline.running.channel import Channel
from aiotensor._pipeline.running.weight import HEAVY, Bases, weigh
from tests.helpers import PATIENCE, collect, no_gc, soon, turns

pytestmark = pytest.mark.anyio


def members():
    tasks = [task for task in anyio.get_running_tasks() if task.name == "aiotensor-pipeline"]
    return tasks + [t for t in threading.enumerate() if t.name == "aiotensor-pipeline"]


async def same(x):
    return x


class Tracked:
    """An endless source of tensors, which knows how many are alive and how often it was closed."""

    def __init__(self, make=lambda: torch.empty(1)):
        self.make, self.closed, self.alive, self.peak = make, 0, weakref.WeakValueDictionary(), 0

    def _next(self):
        item = self.make()
        self.alive[id(item)] = item
        self.peak = max(self.peak, len(self.alive))
        return item

    def sync(self):
        try:
            while True:
                yield self._next()
        finally:
            self.closed += 1

    async def on_loop(self):
        try:
            while True:
                yield self._next()
        finally:
            with anyio.CancelScope(shield=True):
                await turns(2)
            self.closed += 1


@pytest.mark.parametrize("kind", ["sync", "on_loop"])
async def test_breaking_out_leaves_nothing(kind):
    source = Tracked()
    p = pipeline(getattr(source, kind)).map(lambda x: x, concurrency=2).map(same).batch(2)
    with no_gc():
        for round in range(1, 101):
            async with p as batches:
                async for _ in batches:
                    break
            del _
            assert (source.closed, len(source.alive), members()) == (round, 0, [])


async def test_an_error_in_the_body_or_a_stage_leaves_nothing():
    source = Tracked()
    with no_gc():
        with contextlib.suppress(KeyError):
            async with pipeline(source.sync).shuffle(4) as items:
                await anext(items)
                raise KeyError
        with contextlib.suppress(TypeError):
            await collect(pipeline(source.sync).map(ord, concurrency=2).batch(2))
        assert (source.closed, len(source.alive), members()) == (2, 0, [])


class Stuck:
    """A sync generator whose second `next` lasts until it is released."""

    def __init__(self):
        self.log, self.release = [], threading.Event()

    def __call__(self):
        try:
            yield 0
            self.log.append("inside")
            assert self.release.wait(PATIENCE)
            self.log.append("returned")
            yield 1
            self.log.append("went on")
        finally:
            self.log.append("closed")


async def test_cancelling_waits_for_a_running_next(spawn):
    source, scope = Stuck(), anyio.CancelScope()

    async def consume():
        with scope:
            await collect(pipeline(source).map(str))

    consumer = spawn(consume())
    await soon(lambda: source.log)
    scope.cancel()
    await soon(lambda: len(members()) == 1)
    assert (consumer.done, source.log) == (False, ["inside"])
    source.release.set()
    await consumer
    assert (scope.cancelled_caught, source.log) == (True, ["inside", "returned", "closed"])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_that_is_cancelled_again_and_again_stops_waiting():
    source = Stuck()
    task = asyncio.create_task(collect(pipeline(source)))
    await soon(lambda: source.log)
    for _ in range(3):
        assert not task.done()
        task.cancel()
        await turns()
    assert task.cancelled()
    source.release.set()
    await soon(lambda: not members())
    assert source.log == ["inside", "returned", "closed"]


async def test_async_stages_are_cancelled_and_clean_up():
    log = []

    async def hang(name):
        log.append(name)
        try:
            await anyio.sleep_forever()
        finally:
            log.remove(name)

    async def source():
        yield "map"
        await hang("source")

    async def piped(items):
        yield await hang("pipe")

    async with pipeline(source).map(hang).pipe(piped):
        await soon(lambda: len(log) == 3)
    assert (log, members()) == ([], [])


async def test_leaving_at_once_closes_what_was_made():
    async def make():
        return []

    for source in (make, lambda: make(), Tracked().on_loop, Tracked().sync):
        async with pipeline(source).map(same):
            pass
        assert members() == []


async def test_a_cancelled_read_loses_no_item():
    release = threading.Event()
    async with pipeline([1]).map(lambda x: release.wait(PATIENCE) and x) as items:
        with anyio.move_on_after(0.01) as scope:
            await anext(items)
        release.set()
        assert (scope.cancelled_caught, [x async for x in items]) == (True, [1])


async def test_tasks_can_share_the_items(spawn):
    async def take(items):
        return [await same(x) async for x in items]

    async with pipeline(range(5000)).map(int, concurrency=2) as items:
        shares = [await task for task in [spawn(take(items)) for _ in range(3)]]
    assert sorted(itertools.chain(*shares)) == list(range(5000))


async def test_a_reader_that_outlasts_the_block_is_told(spawn):
    async def silent():
        yield await anyio.sleep_forever()

    async with pipeline(silent) as items:
        reader = spawn(anext(items))
        await turns()
    for read in (reader, anext(items)):
        with pytest.raises(ClosedError, match="inside its `async with`"):
            await read


async def test_a_streaming_generator_can_be_closed_by_another_task(spawn):
    source = Tracked()
    p = pipeline(source.sync).map(same)

    async def response():
        async with p as items:
            async for item in items:
                yield item

    first, second = response(), response()
    for stream in (first, second):
        await spawn(anext(stream))
    await spawn(first.aclose())
    assert source.closed == 1
    assert await anext(second) is not None
    await second.aclose()
    assert (source.closed, members()) == (2, [])


async def test_an_exit_stack():
    async with contextlib.AsyncExitStack() as stack:
        assert await anext(await stack.enter_async_context(pipeline(itertools.count()))) == 0
    assert members() == []


async def test_an_error_in_clean_up_is_raised_or_else_logged(caplog):
    def source():
        try:
            yield from itertools.count()
        finally:
            raise OSError("cannot close")

    with pytest.raises(OSError, match="cannot close"):
        async with pipeline(source) as items:
            await anext(items)
    with pytest.raises(KeyError):
        async with pipeline(source) as items:
            await anext(items)
            raise KeyError
    assert "cannot close" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("started", [False, True])
async def test_a_stage_that_someone_cancels_does_not_hang_the_consumer(started):
    async with pipeline([1]).map(lambda _: 60).map(asyncio.sleep) as items:
        if started:
            await turns()
        [task] = [task for task in asyncio.all_tasks() if task.get_name() == "aiotensor-pipeline"]
        task.cancel()
        with pytest.raises(RuntimeError, match="CancelledError" if started else "closed"):
            await anext(items)


class Opaque:
    __slots__ = ("__weakref__",)


def named_file():
    file = io.BytesIO()
    file.name = "a"
    return file


LARGE = {
    "tensor": lambda: torch.empty(1 << 20),
    "view": lambda: torch.empty(1 << 20)[:1],
    "array view": lambda: np.empty(1 << 20)[:1],
    "opaque": Opaque,
    "objects": lambda: np.array([None]),
    "graph": lambda: torch.ones(1, requires_grad=True) * 2,
    "file": named_file,
}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", LARGE)
async def test_large_items_are_not_piled_up_even_after_cheap_ones(kind):
    source = Tracked(LARGE[kind])
    mixed = itertools.chain(range(50_000), source.sync())
    async with pipeline(mixed).map(lambda x: {"x": [x]}, concurrency=2) as items:
        for _ in range(50_200):
            await anext(items)
        for stage in range(2):
            blocked = items.stats().stages[stage].blocked
            await soon(lambda i=stage, then=blocked: items.stats().stages[i].blocked > then + 0.02)
    assert source.peak <= (12 if "view" not in kind else 12 + 64)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_peak_memory_does_not_grow_with_the_number_of_items():
    async def peak(count):
        tracemalloc.start()
        try:
            async with pipeline(range(count)).map(str, concurrency=4).batch(32) as batches:
                assert sum([len(batch) async for batch in batches]) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert await peak(300_000) < await peak(30_000) + (2 << 20)  # keeping them would take 15 MiB


def exit_inside_the_block():
    def source():
        try:
            yield from itertools.repeat(torch.ones(99, 99))
        finally:
            print("closed")

    async def enter():
        items = await pipeline(source).map(lambda t: t @ t, concurrency=2).__aenter__()
        await anext(items)
        return items

    _kept = asyncio.run(enter())
    sys.exit(7)


def test_exit_with_a_pipeline_open(child):
    for _ in range(5):
        assert child(exit_inside_the_block, status=7).stdout == "closed\n"


def interrupt_the_consumer(backend):
    source = Tracked()

    async def main():
        async with pipeline(source.sync).map(same).batch(2) as items:
            await anext(items)
            os.kill(os.getpid(), signal.SIGINT)
            async for _ in items:
                pass

    with pytest.raises(KeyboardInterrupt):
        anyio.run(main, backend=backend)
    assert source.closed == 1


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c(backend, child):
    child(interrupt_the_consumer, backend)


def fork_inside_the_block():
    async def main():
        async with pipeline(range(9)) as items:
            if (pid := os.fork()) == 0:
                with pytest.raises(ClosedError, match="parent process"):
                    await anext(items)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0  # noqa: ASYNC222
            assert len([x async for x in items]) == 9

    asyncio.run(main())


def test_a_forked_child_cannot_read_its_parents_items(child):
    child(fork_inside_the_block, quiet=False)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_cancelling_one_task_of_a_map_is_never_a_quiet_end():
    async with pipeline(range(50)).map(same, concurrency=4) as items:
        for _ in range(20):
            await anext(items)
        await turns()
        next(t for t in asyncio.all_tasks() if t.get_name() == "aiotensor-pipeline").cancel()
        with pytest.raises(RuntimeError, match="CancelledError"):
            _ = [x async for x in items]


async def test_each_exit_stack_leaves_its_own_run(spawn):
    p = pipeline(itertools.count)
    stacks = [contextlib.AsyncExitStack() for _ in range(2)]
    _, second = [await stack.enter_async_context(p) for stack in stacks]
    await spawn(stacks[0].aclose())
    assert await anext(second) == 0
    await stacks[1].aclose()
    assert members() == []


async def test_a_source_may_yield_inside_a_cancel_scope():
    async def source():
        try:
            with anyio.move_on_after(PATIENCE):
                while True:
                    yield 1
        finally:
            closed.append(True)

    closed = []
    async with pipeline(source) as items:
        await anext(items)
        await soon(lambda: items.stats().stages[0].blocked)
    assert closed == [True]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_swallowed_cancellation_is_repeated(monkeypatch):
    async def source():
        yield 1
        with contextlib.suppress(asyncio.CancelledError):
            await anyio.sleep_forever()
        await anyio.sleep_forever()

    monkeypatch.setattr("aiotensor._workers.supervisor.EXIT_GRACE", 0.01)
    async with pipeline(source) as items:
        await anext(items)
        await turns()
    assert members() == []


async def test_an_error_in_an_async_maps_clean_up_is_raised():
    async def fn(_):
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            raise OSError("cannot close")

    started = anyio.Event()
    with pytest.raises(OSError, match="cannot close"):
        async with pipeline([1]).map(fn):
            await started.wait()


async def test_an_exit_stack_can_hand_its_run_to_another():
    async def enter():
        async with contextlib.AsyncExitStack() as stack:
            return await stack.enter_async_context(p), stack.pop_all()

    p = pipeline(range(9))
    (first, firsts_stack), (second, seconds_stack) = await enter(), await enter()
    async with seconds_stack:
        await firsts_stack.aclose()
        assert await anext(second) == 0
        with pytest.raises(ClosedError):
            await anext(first)


@pytest.mark.parametrize("make", [torch.from_numpy, np.asarray], ids=["torch", "numpy"])
def test_a_view_weighs_as_much_as_a_base_that_is_new(make):
    memory, bases = bytearray(HEAVY), Bases()
    for _ in range(5):  # each at the address of the last
        base = make(np.frombuffer(memory, np.uint8))
        assert weigh(base[:4], bases) == HEAVY
        assert weigh(base[4:8], bases) < HEAVY / 100
        del base


@pytest.mark.parametrize(
    "item", [[1], {"x": 1}, (torch.ones(1), 1), types.SimpleNamespace(x=1)], ids=str
)
def test_a_channel_holds_few_objects_that_the_garbage_collector_tracks(item):
    def capacity(item):
        channel, numbers = Channel(floor=1), itertools.count()
        for _ in range(20):  # rounds of a writer whose reader is very quick
            while not (channel.put(next(numbers), item) and channel.is_full(item)):
                pass
            held = len(channel.take(channel.oldest(), sys.maxsize, object()))
            channel.adapt(channel.chunk, waited=0)
        return held

    assert capacity(item) <= 512 < capacity(1)
