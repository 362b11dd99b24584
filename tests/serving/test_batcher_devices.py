"""A batcher over a device."""

import asyncio
import contextlib
import gc
import weakref

import pytest
import torch

from aiotensor import Batcher, ClosedError, DeviceError, OverloadedError, isolated, ready, tolist
from tests.cudasim import stat
from tests.cudasim.gate import Gate
from tests.helpers import full, soon, still_waiting, turns

pytestmark = pytest.mark.anyio


def as_kind(kind, fn):
    async def on_loop(items):
        return fn(items)

    return fn if kind == "sync" else on_loop


kinds = pytest.mark.parametrize("kind", ["sync", "async"])


@kinds
@pytest.mark.parametrize(
    ("size", "to_host"), [(4, True), (1 << 19, True), (4, False)], ids=["small", "large", "stays"]
)
async def test_batches_overlap_and_may_share_a_buffer(kind, size, to_host, hold, spawn):
    def model(items):
        launched.append(items)
        names[:] = items
        return {"x": buffer.fill_(items[0]), "cpu": host.fill_(items[0]), "name": names}

    launched, names = [], []
    buffer, host = torch.zeros(1, size, device="cuda"), torch.zeros(1, 1)
    gate = hold()
    async with Batcher(as_kind(kind, model), max_size=1, to_host=to_host) as batcher:
        tasks = []
        for number in range(4):
            tasks.append(spawn(batcher.submit(number)))
            await turns(2)
        await soon(lambda: len(launched) == 2)
        assert await still_waiting(*tasks)
        assert (launched, batcher.stats().queued) == ([[0], [1]], 2)
        gate.open()
        for number, task in enumerate(tasks):
            row = await task
            assert (await tolist(row["x"][-1]), row["cpu"], row["name"]) == (number,) * 3
            assert (row["x"].is_cpu, row["x"].is_inference()) == (to_host, False)
            assert not row["x"].is_pinned()
    assert batcher.stats().device_time > 0


@kinds
async def test_a_pinned_output_is_read_once_it_is_valid(kind, hold, spawn):
    gate = hold()
    model = as_kind(kind, lambda items: full(7, 1).to("cpu", non_blocking=True))
    async with Batcher(model) as batcher:
        task = spawn(batcher.submit(None))
        assert await still_waiting(task)
        gate.open()
        assert (await task, (await task).is_pinned()) == (7, False)


@kinds
@pytest.mark.simulated
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
async def test_device_moves_the_items_and_nothing_blocks(kind, device, route):
    def model(items):
        return [(item["x"].clone(), item["x"].device.index, item["name"]) for item in items]

    before = stat("synchronizes"), stat("pageable_copies")
    async with Batcher(as_kind(kind, model), device=device) as batcher:
        x, index, name = await batcher.submit({"x": full(3, device="cpu"), "name": "a"})
    assert (x.tolist(), index, name) == ([3] * 4, int(device == "cuda:1"), "a")
    assert (stat("synchronizes"), stat("pageable_copies")) == before


@kinds
async def test_an_error_exit_does_not_wait_for_the_device(kind, hold, spawn):
    hold()
    with pytest.raises(KeyError):
        async with Batcher(as_kind(kind, lambda items: full(1, len(items)))) as batcher:
            task = spawn(batcher.submit(None))
            await soon(lambda: batcher.stats().host_time)
            raise KeyError
    with pytest.raises(ClosedError):
        await task


def fault_in_a_batch(kind, noticed):
    def model(items):
        calls.append(items)
        output = full(0, len(items))
        torch._assert_async(output[0])
        if noticed:
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED") from None
        return output

    async def main():
        options = {"max_size": 4, "max_wait": 60, "split_on_error": True}
        async with Batcher(as_kind(kind, model), **options) as batcher:
            return await asyncio.gather(*map(batcher.submit, range(4)), return_exceptions=True)

    calls = []
    assert ([type(error) for error in asyncio.run(main())], len(calls)) == ([DeviceError] * 4, 1)


@kinds
@pytest.mark.parametrize("noticed", [False, True])
def test_a_fault_is_never_retried(kind, noticed, route, child):
    child(fault_in_a_batch, kind, noticed, quiet=False)


async def test_a_caller_on_another_stream(hold, spawn):
    @isolated
    async def call(**options):
        with torch.cuda.stream(side):
            result = await batcher.submit(full(7, 1), **options)
            gates.append(hold(side))
            return result.clone()  # which runs after the result is dropped

    side = torch.cuda.Stream()
    gates = [hold(side)]
    async with Batcher(lambda items: [t.clone() for t in items], to_host=False) as batcher:
        task = spawn(call())
        with pytest.raises(TimeoutError):
            await call(timeout=0.01)
        assert await tolist(await batcher.submit(full(1, 1))) == [1]  # it holds up nobody
        gates[0].open()
        read = await task
        for _ in range(4):
            await batcher.submit(full(2, 1))
        gates[1].open()
    assert await tolist(await ready(read, stream=side)) == [7]


@pytest.mark.parametrize("in_flight", [None, 2])
async def test_an_async_function_may_reuse_a_pinned_buffer(in_flight, hold, spawn):
    async def model(items):
        return buffer.copy_(full(items[0], 1), non_blocking=True)

    buffer, gate = torch.zeros(1).pin_memory(), hold()
    async with Batcher(model, max_size=1, in_flight=in_flight) as batcher:
        tasks = [spawn(batcher.submit(number)) for number in range(8)]
        assert await still_waiting(*tasks)
        gate.open()
        assert [await task for task in tasks] == list(range(8))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_batchers_task_can_be_cancelled_while_the_device_works(hold, spawn):
    hold()
    async with Batcher(as_kind("async", lambda items: full(1, 1)), in_flight=1) as batcher:
        caller = spawn(batcher.submit(None))
        assert await still_waiting(caller)
        [task] = [task for task in asyncio.all_tasks() if task.get_name() == "aiotensor-batcher"]
        task.cancel()
        await soon(task.done)
        with pytest.raises(ClosedError):
            await caller


@kinds
async def test_the_function_can_read_a_pinned_item_on_the_host(kind, hold, spawn):
    gate = hold()
    async with Batcher(as_kind(kind, lambda items: [t.tolist() for t in items])) as batcher:
        task = spawn(batcher.submit(full(7).to("cpu", non_blocking=True)))
        await soon(lambda: batcher.stats().batches)
        assert await still_waiting(task)
        gate.open()
        assert await task == [7] * 4


@kinds
async def test_an_item_lives_until_the_device_is_done(kind, hold):
    gate, item = hold(), full(1)
    alive = weakref.ref(item)
    async with Batcher(as_kind(kind, lambda items: [len(t.clone()) for t in items])) as batcher:
        assert await batcher.submit(item) == 4
    del item
    gc.collect()
    assert alive() is not None
    gate.open()
    await soon(lambda: alive() is None)


@isolated
async def submit_on(stream, batcher):
    with torch.cuda.stream(stream):
        return await batcher.submit(full(7, 1))


@kinds
async def test_a_batcher_that_was_entered_on_a_side_stream(kind, hold, spawn):
    @isolated
    async def serve():
        with torch.cuda.stream(side):
            async with Batcher(as_kind(kind, lambda items: items[0].clone())) as batcher:
                return await submit_on(side, batcher)

    side = torch.cuda.Stream()
    gate, task = hold(side), spawn(serve())
    for _ in range(3):
        assert await still_waiting(task)
    gate.open()
    assert await task == 7


@kinds
async def test_requests_that_wait_for_their_stream_are_in_the_queue(kind, hold, spawn):
    side = torch.cuda.Stream()
    gate = hold(side)
    async with Batcher(as_kind(kind, list), max_queue=2) as batcher:
        cancelled, accepted = (spawn(submit_on(side, batcher)) for _ in range(2))
        await turns()
        with pytest.raises(OverloadedError):
            await spawn(submit_on(side, batcher))
        await cancelled.cancel()

        async def open_once_closed():
            while not batcher._requests.is_closed:
                await turns()
            with pytest.raises(ClosedError):
                await submit_on(side, batcher)
            gate.open()

        opener = spawn(open_once_closed())
    await opener
    assert await accepted == 7
    stats = batcher.stats()
    assert (stats.completed, stats.rejected, stats.cancelled, stats.batched) == (1, 1, 1, 1)


@kinds
@pytest.mark.parametrize("error", [KeyError, None])
async def test_an_exit_does_not_wait_for_a_stream_that_nobody_needs(kind, error, hold, spawn):
    @isolated
    async def call():
        with torch.cuda.stream(side):
            await batcher.submit(full(1), timeout=None if error else 0.05)

    side = torch.cuda.Stream()
    hold(side)
    with contextlib.suppress(KeyError):
        async with Batcher(as_kind(kind, list)) as batcher:
            task = spawn(call())
            await turns()
            if error:
                raise error
    with pytest.raises(ClosedError if error else TimeoutError):
        await task
    assert (batcher.stats().queued, batcher.stats().batches) == (0, 0)


def fault_on_a_callers_stream():
    async def main():
        side = torch.cuda.Stream()
        zero, gate = full(0, 1), Gate(side)
        async with Batcher(list) as batcher:
            task = asyncio.create_task(submit_on(side, batcher))
            with torch.cuda.stream(side):
                torch._assert_async(zero)
            await turns()
            gate.open()
            with pytest.raises(DeviceError):
                await task
        assert (batcher.stats().failed, batcher.stats().batches) == (1, 0)

    asyncio.run(main())


def test_a_fault_reaches_a_request_that_waits_for_its_stream(route, child):
    child(fault_on_a_callers_stream, quiet=False)
