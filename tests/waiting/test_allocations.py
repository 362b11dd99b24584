"""A wait covers the stream for which torch allocated the tensor, and no stranger's."""

import asyncio
import collections
import contextlib

import anyio
import pytest
import torch

import aiotensor
from aiotensor import Batcher, StreamBatcher, Worker, fence, pipeline, ready, run_in_worker
from aiotensor._base import _torch_memory
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, collect, full, soon, still_waiting

pytestmark = pytest.mark.anyio


@pytest.fixture
def written_late(hold):
    """`written_late(value)` gives a side stream's tensor, and the gate that holds up its write."""

    def make(value, size=4, stream=None):
        with torch.cuda.stream(stream or torch.cuda.Stream()):
            tensor = full(0, size)
            torch.cuda.current_stream().synchronize()
            gate = hold()
            return tensor.fill_(value), gate

    return make


async def by_callback(t):
    event = aiotensor.on_ready_event(t)
    await soon(event.is_set)
    return t


async def by_batcher(t, **options):
    async with Batcher(lambda items: [item.clone() for item in items], **options) as batcher:
        return await batcher.submit(t)


async def by_async_batcher(t):
    async def fn(items):
        return [item.clone() for item in items]

    async with Batcher(fn) as batcher:
        return await batcher.submit(t)


async def by_stream_batcher(t):
    async with (
        StreamBatcher(lambda sequences: [s.item.clone() for s in sequences]) as batcher,
        batcher.stream(t, max_steps=1) as outputs,
    ):
        return await anext(outputs)


async def by_side_worker(t):
    async with Worker(stream=torch.cuda.Stream()) as worker:
        return await worker.run(torch.clone, t)


async def as_a_batchs_result(t, to_host):
    async with Batcher(lambda _: t[None], to_host=to_host) as batcher:
        return await batcher.submit(0)


async def first(awaitable):
    return (await awaitable)[0]


USES = {
    "ready": ready,
    "view": lambda t: ready(t[1:]),
    "nest": lambda t: first(ready([t, full(1)])),
    "parameter": lambda t: ready(torch.nn.Parameter(t)),
    "fence": fence,
    "callback": by_callback,
    "to_host": aiotensor.to_host,
    "nest to_host": lambda t: first(aiotensor.to_host([t])),
    "download": aiotensor.download,
    "tolist": aiotensor.tolist,
    "item": lambda t: aiotensor.item(t[0]),
    "argument": lambda t: run_in_worker(torch.clone, t),
    "result": lambda t: run_in_worker(lambda: t),
    "side worker": by_side_worker,
    "batch item": by_batcher,
    "batch item, resident": lambda t: by_batcher(t, to_host=False),
    "async batch item": by_async_batcher,
    "stream item": by_stream_batcher,
    "batch result": lambda t: as_a_batchs_result(t, to_host=True),
    "batch result, resident": lambda t: as_a_batchs_result(t, to_host=False),
    "run stage": lambda t: first(collect(pipeline([t]).run(torch.clone))),
    "to stage": lambda t: first(collect(pipeline([t]).to("cpu"))),
}


def values_of(result):
    listed = result.tolist() if isinstance(result, torch.Tensor) else result
    return set(listed) if isinstance(listed, list) else {listed}


@pytest.mark.parametrize("use", USES)
async def test_every_use_of_a_side_streams_tensor_follows_its_write(use, written_late, spawn):
    tensor, gate = written_late(7)
    task = spawn(USES[use](tensor))
    assert await still_waiting(task)
    gate.open()
    assert values_of(await task) == {7}


@pytest.mark.two_devices
async def test_a_move_to_another_device_follows_it(written_late, spawn):
    tensor, gate = written_late(7)
    task = spawn(aiotensor.to_device(tensor, "cuda:1"))
    assert await still_waiting(task)
    gate.open()
    assert values_of(await task) == {7}


async def test_the_default_stream_is_covered_from_a_side_stream(written_late, spawn):
    tensor, gate = written_late(7, stream=torch.cuda.default_stream())
    with torch.cuda.stream(torch.cuda.Stream()):
        tasks = [spawn(ready(tensor)), spawn(aiotensor.tolist(tensor))]
    assert await still_waiting(*tasks)
    gate.open()
    assert [values_of(await task) for task in tasks] == [{7}, {7}]


@pytest.mark.parametrize("size", [4, 1 << 21])
@pytest.mark.parametrize("overwriter", ["allocating", "current"])
async def test_a_later_write_on_either_stream_never_shows(size, overwriter, written_late, hold):
    tensor, gate = written_late(7, size, side := torch.cuda.Stream())
    current_gate = hold()
    pending = aiotensor.to_host(tensor)
    with torch.cuda.stream(side if overwriter == "allocating" else None):
        tensor.fill_(8)
    for each in (gate, current_gate) if overwriter == "allocating" else (current_gate, gate):
        each.open()
        await still_waiting()
    assert (await pending).unique().tolist() == [7]


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: [t]])
async def test_the_callbacks_of_a_stream_keep_their_order(wrap, written_late):
    (tensor, gate), own, order = written_late(7), full(1), []
    await ready(torch.cuda.current_stream())
    for number, each in enumerate([own, tensor, own, tensor, own, own]):
        aiotensor.on_ready_callback(wrap(each), lambda _, number=number: order.append(number))
    await soon(lambda: order)
    await still_waiting()
    assert order == [0]
    gate.open()
    aiotensor.on_ready_callback(own, lambda _: order.append(6))
    await soon(lambda: len(order) == 7)
    assert order == list(range(7))


NAMING = [ready, fence, aiotensor.to_host, aiotensor.download, aiotensor.tolist, aiotensor.item]


@pytest.mark.parametrize("call", NAMING)
async def test_a_named_stream_is_the_only_one(call, written_late, hold, spawn):
    tensor, _ = written_late(7, size=1)
    hold()
    with torch.cuda.stream(third := torch.cuda.Stream()):
        gate = hold()
        tensor.fill_(9)
    task = spawn(call(tensor, stream=third))
    assert await still_waiting(task)
    gate.open()
    result = await task
    with torch.cuda.stream(third):
        assert values_of(result) == {9}


async def test_a_snapshot_of_a_pinned_tensor_follows_the_named_stream(hold, spawn):
    pinned, source = torch.zeros(4).pin_memory(), full(7)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        gate = hold()
        pinned.copy_(source, non_blocking=True)
    task = spawn(aiotensor.download([pinned, source], stream=side))
    assert await still_waiting(task)
    gate.open()
    assert [values_of(each) for each in await task] == [{7}, {7}]


@pytest.mark.two_devices
@pytest.mark.parametrize("call", NAMING)
def test_a_wrong_stream_is_refused(call, route):
    with pytest.raises(ValueError, match="stream= is on cuda:1"):
        call(full(1, 1), stream=torch.cuda.Stream(1))
    with pytest.raises(TypeError, match="must be a torch stream"):
        call(full(1, 1), stream=0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
async def test_requests_on_a_side_worker_end_one_by_one(mode, hold, spawn):
    def model(value):
        gates.append(hold())
        with mode():
            return full(value)

    async def request(value):
        return await aiotensor.tolist(await ready(await worker.run(model, value)))

    gates = []
    async with Worker(stream=torch.cuda.Stream()) as worker:
        tasks = []
        for value in range(10):
            tasks.append(spawn(request(value)))
            await soon(lambda: len(gates) == len(tasks))
        for value, gate in enumerate(gates):
            assert await still_waiting(*tasks[value:])
            gate.open()
            assert await tasks[value] == [value] * 4


async def test_a_result_that_is_changed_on_its_stream_is_covered_again(hold, spawn):
    async with Worker(stream=(side := torch.cuda.Stream())) as worker:
        result = await worker.run(full, 1)
    with torch.cuda.stream(side):
        gate = hold()
        result.fill_(2)
    task = spawn(aiotensor.tolist(result))
    assert await still_waiting(task)
    gate.open()
    assert await task == [2] * 4


async def test_another_part_of_a_results_buffer_is_still_covered(hold, spawn):
    with torch.inference_mode(), torch.cuda.stream(side := torch.cuda.Stream()):
        buffer = full(0, 8)
    async with Worker(stream=side) as worker:
        await worker.run(lambda: buffer[:4])
    with torch.inference_mode(), torch.cuda.stream(side):
        gate = hold()
        buffer[4:].fill_(2)
    task = spawn(aiotensor.tolist(buffer[4:]))
    assert await still_waiting(task)
    gate.open()
    assert await task == [2] * 4


async def test_an_argument_that_is_returned_is_a_result_too(hold, spawn):
    def fill(tensor):
        with torch.cuda.stream(side):
            gates.append(hold())
            return tensor.fill_(7)

    with torch.cuda.stream(side := torch.cuda.Stream()):
        gates, tensor = [], full(0)
    task = spawn(run_in_worker(fill, tensor))
    await soon(lambda: gates)
    assert await still_waiting(task)
    gates[0].open()
    assert values_of(await task) == {7}


@pytest.mark.two_devices
async def test_streams_of_two_devices_may_have_one_id(written_late, spawn):
    near, far = (_torch_memory.pool_stream(index, 0, 0) for index in range(2))
    for index in range(2):
        torch.cuda.Stream(index)  # which makes the pool
    tensor, gate = written_late(7, stream=far)
    async with Worker(stream=near) as worker:
        task = spawn(worker.run(torch.clone, tensor))
        assert await still_waiting(task)
        gate.open()
        assert values_of(await task) == {7}


async def test_a_side_worker_follows_its_callers_stream(hold, spawn):
    tensor = full(0)
    gate = hold()
    tensor.fill_(7)
    async with Worker(stream=torch.cuda.Stream()) as worker:
        task = spawn(worker.run(lambda: tensor.clone()))
        assert await still_waiting(task)
        gate.open()
        assert values_of(await task) == {7}


async def test_a_side_batchers_result_does_not_wait_for_later_batches(hold):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        batcher = await Batcher(lambda _: full(3)[None], to_host=False).__aenter__()
    result = await batcher.submit(0)
    await batcher.__aexit__(None, None, None)
    hold(side)
    with anyio.fail_after(PATIENCE):
        assert await aiotensor.tolist(result) == [3] * 4


async def test_a_call_does_not_wait_for_the_default_stream_because_of_weights(hold):
    weights = full(5)
    torch.cuda.synchronize()
    hold()
    with torch.cuda.stream(torch.cuda.Stream()), anyio.fail_after(PATIENCE):
        assert values_of(await run_in_worker(torch.clone, weights)) == {5}


async def test_an_uploads_result_does_not_wait_for_later_uploads(hold):
    torch.cuda.Stream()
    [uploaded] = await aiotensor.to_device([torch.ones(4)], "cuda")
    hold(aiotensor.backends.accelerator().side_stream(0, "upload"))
    with anyio.fail_after(PATIENCE):
        assert await aiotensor.tolist(uploaded) == [1] * 4


async def test_a_graphs_memory_does_not_name_the_capturing_stream(hold):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=side):
        static = full(4)
    hold(side)
    graph.replay()
    with anyio.fail_after(PATIENCE):
        assert await aiotensor.tolist(await ready(static)) == [4] * 4


def test_an_allocating_stream_that_is_capturing_is_left_alone(route):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        earlier = full(2)
    with torch.cuda.graph(graph, stream=side):
        static = full(4)
        with torch.cuda.stream(torch.cuda.default_stream()):
            fence(earlier).wait(PATIENCE)
            assert values_of(aiotensor.download(earlier).wait(PATIENCE)) == {2}
    graph.replay()
    assert values_of(static) == {4}


def reuse_an_address_on_another_stream():
    addresses = collections.Counter()
    for stream in [torch.cuda.Stream() for _ in range(30)]:  # the driver picks each address
        with torch.cuda.stream(stream):
            tensor, gate = full(0), Gate()
        pending = fence(tensor)
        assert not pending.done()
        gate.open()
        pending.wait(PATIENCE)
        addresses[tensor.data_ptr()] += 1
        del tensor, pending
        torch.cuda.empty_cache()
        torch.cuda.reset_accumulated_memory_stats()
    assert max(addresses.values()) > 1


def test_memory_that_another_stream_has_since_been_given(route, child):
    child(reuse_an_address_on_another_stream)


def count_snapshots():
    taken, snapshot = [], torch.cuda.memory_snapshot
    torch.cuda.memory_snapshot = lambda **options: taken.append(1) or snapshot(**options)
    fence([full(1), full(1, 1 << 22)]).wait()
    assert not taken  # by a program with one stream
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = [full(1) for _ in range(100)]
    for tensor in [*tensors, full(1), full(1, 0), torch.from_dlpack(full(1))] * 2:
        fence(tensor).wait()
    assert len(taken) == 1


@pytest.mark.cuda
def test_a_snapshot_is_taken_only_for_a_new_segment(child):
    child(count_snapshots)


def wait_with_memory_history():
    async def main():
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor, gate = full(0), Gate()
            tensor.fill_(7)
        pending = fence(tensor)
        assert not pending.done()
        gate.open()
        await pending
        assert not taken
        # A stranger's stream delays a wait, but cannot hang it.
        gate = Gate(torch.cuda.Stream())
        await asyncio.wait_for(ready(tensor), PATIENCE)
        gate.open()
        assert await aiotensor.tolist(tensor) == [7] * 4

    torch.cuda.memory._record_memory_history(stacks="python")
    assert _torch_memory.is_recording_history()
    taken, snapshot = [], torch.cuda.memory_snapshot
    torch.cuda.memory_snapshot = lambda **options: taken.append(1) or snapshot(**options)
    asyncio.run(main())


@pytest.mark.cuda
def test_with_memory_history_a_wait_takes_no_snapshot_on_the_loop(child):
    child(wait_with_memory_history)


def test_the_streams_of_torchs_pool(route):
    pool = {stream.cuda_stream for stream in _torch_memory.pool_streams(0)}
    drawn = [torch.cuda.Stream(priority=p) for p in (0, -1, -100) for _ in range(33)]
    assert {stream.cuda_stream for stream in drawn} <= pool
    assert not any(map(_torch_memory.is_external, [*drawn, torch.cuda.default_stream()]))
    assert _torch_memory.is_external(torch.cuda.get_stream_from_external(drawn[0].cuda_stream))


async def test_the_per_thread_stream_is_refused_where_a_thread_would_use_it(route):
    per_thread = torch.cuda.get_stream_from_external(2, 0)
    with pytest.raises(RuntimeError, match="per-thread"):
        Worker(stream=per_thread)
    with torch.cuda.stream(per_thread):
        assert await aiotensor.tolist(await ready(full(3))) == [3] * 4
        for use in ("argument", "batch item", "run stage"):
            with pytest.raises(RuntimeError, match="per-thread"):
                await USES[use](0)


class Movable:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Movable(self.tensor.to(device))


def outlive_a_green_context():
    def blocks_that_wait_for_an_event():
        stats = torch.cuda.memory_stats()
        return stats["active.all.current"] - stats["allocation.all.current"]

    async def upload(sources):
        results.extend([await aiotensor.to_device(source, "cuda") for source in sources])

    results = []
    full(0)
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    sources = [torch.ones(4), torch.ones(1 << 21), torch.ones(4).pin_memory()]
    with torch.cuda.stream(green.Stream()):
        asyncio.run(upload([*sources, Movable(torch.ones(4))]))
    results.append(results.pop().tensor)
    assert [values_of(result) for result in results] == [{1}] * 4
    del green
    before = blocks_that_wait_for_an_event()
    results.clear()
    assert blocks_that_wait_for_an_event() == before


@pytest.mark.torch_2_10
def test_an_upload_may_outlive_a_stream_that_torch_does_not_own(route, child):
    child(outlive_a_green_context)
