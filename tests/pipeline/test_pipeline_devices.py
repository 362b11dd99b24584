"""`to` and `run`."""

import asyncio
import contextlib
import gc
import threading
import weakref

import pytest
import torch

from aiotensor import DeviceError, isolated, pipeline, ready, to_host, tolist
from tests.cudasim import stat
from tests.helpers import collect, full, native_threads, soon, still_waiting

pytestmark = pytest.mark.anyio

sizes = pytest.mark.parametrize("size", [4, 1 << 19], ids=["small", "large"])


def numbered(count, size=4):
    return pipeline(range(count)).map(lambda number: full(number, size, "cpu"))


@sizes
@pytest.mark.parametrize("other_stream", [False, True])
async def test_the_host_can_run_far_ahead(size, other_stream, hold):
    stream = torch.cuda.Stream() if other_stream else torch.cuda.current_stream()
    gate, reads = hold(stream), []
    async with numbered(21, size).to("cuda") as batches:
        with torch.cuda.stream(stream):
            async for batch in batches:
                reads.append(batch.clone())
            del batch
    gate.open()
    await ready(stream)
    assert [t.unique().tolist() for t in await to_host(reads)] == [[i] for i in range(21)]


@pytest.mark.simulated
async def test_epochs_take_nothing_more(route):
    def usage():
        torch.cuda.synchronize()
        streams = {segment["stream"] for segment in torch.cuda.memory_snapshot()}
        return streams, torch.cuda.memory_allocated()

    counts = iter([8] * 20 + [0] + [8] * 29)
    p = pipeline(lambda: range(next(counts))).map(lambda x: full(x, 1000, "cpu"))
    p = p.batch(2, collate=torch.stack).to("cuda").run(torch.clone).to("cpu")
    assert len(await collect(p)) == 4
    before, threads = usage(), native_threads()
    reserved, pinned = torch.cuda.memory_reserved(), stat("pinned_bytes")
    assert sum([len(await collect(p)) for _ in range(49)]) == 4 * 48
    await soon(lambda: usage() == before)
    assert native_threads() <= threads + 4  # waiters and their like, which linger for a second
    assert torch.cuda.memory_reserved() == reserved
    assert stat("pinned_bytes") <= pinned + (64 << 10)


@pytest.mark.simulated
@sizes
async def test_a_round_trip_of_nests_blocks_nothing(size, route):
    before = stat("synchronizes"), stat("pageable_copies")
    p = numbered(5, size).map(lambda t: {"x": t, "name": "a"}).to("cuda")
    results = await collect(p.run(lambda b: (b["x"].clone(), b["x"].is_cuda, b["name"])).to("cpu"))
    assert [(t[-1], t.is_pinned(), *rest) for t, *rest in results] == [
        (i, False, True, "a") for i in range(5)
    ]
    assert (stat("synchronizes"), stat("pageable_copies")) == before


async def test_run_has_two_calls_in_flight_and_hands_on_finished_results(hold, spawn):
    gate, launched = hold(), []
    p = pipeline(range(6)).run(lambda number: launched.append(number) or full(number))
    async with p as results:
        first = spawn(anext(results))
        await soon(lambda: len(launched) == 2)
        assert await still_waiting(first)
        assert launched == [0, 1]
        gate.open()
        rest = [await first] + [result async for result in results]
    assert [t[0] for t in await to_host(rest)] == list(range(6))


async def test_a_result_does_not_wait_for_the_next_input(hold, spawn):
    gate, more = hold(), threading.Event()

    def source():
        yield 1
        more.wait()

    async with pipeline(source).run(full) as results:
        try:
            first = spawn(anext(results))
            assert await still_waiting(first)
            gate.open()
            assert (await first).is_cuda
        finally:
            more.set()


async def test_leaving_does_not_wait_for_the_device(hold):
    pinned, launched = full(1, device="cpu").pin_memory(), threading.Event()
    hold()
    async with pipeline([1] * 9).run(lambda x: launched.set() or full(x)).to("cpu"):
        await soon(launched.is_set)
    async with pipeline([pinned, full(1), full(1, 1 << 20)]).to("cpu") as items:
        await soon(lambda: items.stats().stages[0].items == 3 or items.stats().stages[1].busy)
    assert not [t for t in threading.enumerate() if t.name == "aiotensor-pipeline"]


async def test_run_has_the_modes_and_stream_of_the_entry(route):
    def state(_):
        return torch.is_inference_mode_enabled(), torch.cuda.current_stream().stream_id

    p, side = pipeline([1]).run(state), torch.cuda.Stream()
    async with contextlib.AsyncExitStack() as stack:
        with torch.inference_mode(), torch.cuda.stream(side):
            items = await stack.enter_async_context(p)
        assert await anext(items) == (True, side.stream_id)
    assert await collect(p) == [state(None)]


async def test_on_the_cpu_alone():
    layer = torch.nn.Linear(4, 1)
    outputs = await collect(numbered(3).to("cpu").run(layer).to("cpu"))
    assert outputs == [layer(full(i, device="cpu")) for i in range(3)]
    assert outputs[0].requires_grad


def fault_in_a_stage():
    def model(t):
        torch._assert_async(t[0])
        return t

    p = pipeline([1, 0, 1, 1]).map(full).run(model)  # the soak has faults among uploads
    with pytest.raises(DeviceError):
        asyncio.run(collect(p.to("cpu")))


def test_a_fault_reaches_the_consumer(route, child):
    for _ in range(3):
        child(fault_in_a_stage, quiet=False)


async def test_an_idle_run_keeps_no_result(hold):
    gate, more = hold(), threading.Event()

    def source():
        yield 1
        more.wait()

    async with pipeline(source).run(full) as results:
        try:
            await soon(lambda: results.stats().stages[1].items)
            gate.open()
            result = weakref.ref(await anext(results))
            await soon(lambda: result() is None)
        finally:
            more.set()


async def test_run_can_read_a_pinned_item_on_the_host(hold, spawn):
    gate = hold()
    p = pipeline([full(7).to("cpu", non_blocking=True)]).run(torch.Tensor.tolist)
    reader = spawn(collect(p))
    for _ in range(5):
        assert await still_waiting(reader)
    gate.open()
    assert await reader == [[7] * 4]


async def test_a_call_that_raises_leaves_its_input_to_the_device(hold):
    def model(t):
        storages.append(weakref.ref(t.untyped_storage()))
        raise KeyError

    gate, storages = hold(), []
    with contextlib.suppress(KeyError):
        await collect(pipeline([1]).map(full).run(model))
    gc.collect()
    assert storages[0]() is not None
    gate.open()
    await soon(lambda: storages[0]() is None)


async def test_an_item_that_is_there_already_is_safe_on_another_stream(hold, spawn):
    @isolated
    async def read():
        with torch.cuda.stream(torch.cuda.Stream()):
            # A plain operation, since `tolist` would itself wait for the stream that made the item.
            return await tolist((await anext(items)).clone())

    x = await ready(full(0))
    gate = hold()
    async with pipeline([x]).map(lambda t: t.fill_(7)).to("cuda") as items:
        reader = spawn(read())
        await soon(lambda: items.stats().stages[1].items)
        for _ in range(5):
            assert await still_waiting(reader)
        gate.open()
        assert await reader == [7] * 4
