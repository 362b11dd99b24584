"""`submit_many`, names, and the errors that callers get."""

import asyncio
import dataclasses
import traceback
import weakref

import anyio
import pytest
import torch

import aiotensor
from aiotensor import Batcher, ClosedError, OverloadedError
from aiotensor._serving.request import Request
from aiotensor._serving.selection import Limits, Selector
from tests.helpers import Model, full, no_gc, soon, still_waiting, turns

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["sync", "async"])
def model(request):
    return Model(request.param)


async def queue_many(model, batcher, spawn, items, **options):
    await model.queue_up(batcher, spawn, [])
    task = spawn(batcher.submit_many(items, **options))
    await turns()
    return task


async def test_results_keep_their_order_while_like_items_share_batches(model):
    model.release()
    items = [9, 1, 8, 1, 9, 1, 8, 1]
    async with Batcher(model.fn, max_size=4, max_queue=4, cost=int, in_flight=1) as batcher:
        assert await batcher.submit_many(iter(items)) == items
        assert await batcher.submit_many([]) == []
    assert list(map(sorted, model.batches)) == [[1, 1, 1, 1], [8, 8, 9, 9]]
    assert (batcher.stats().completed, batcher.stats().cancelled) == (8, 0)


async def test_it_takes_one_batch_of_the_queue_and_takes_turns(model, spawn):
    async with Batcher(model.fn, max_size=2, max_queue=3, in_flight=1) as batcher:
        many = await queue_many(model, batcher, spawn, range(6))
        with pytest.raises(OverloadedError):
            await batcher.submit_many(["a", "b"])
        [one] = await model.queue_up(batcher, spawn, ["one"])
        assert batcher.stats().queued == 3
        model.release()
    assert [await many, await one] == [[*range(6)], "one"]
    assert model.batches == [[0, 1], ["one", 2], [3, 4], [5]]


async def test_one_failure_withdraws_the_rest():
    def fn(items):
        computed.extend(items)
        return [KeyError(item) if item == 2 else item for item in items]

    computed = []
    async with Batcher(fn, max_size=2) as batcher:
        with pytest.raises(KeyError, match="item 2 of submit_many"):
            await batcher.submit_many(range(1000))
        assert batcher.stats().queued == 0
    assert len(computed) <= 6
    stats = batcher.stats()
    assert (stats.completed, stats.failed, stats.cancelled) == (2, 1, 997)


async def test_a_bad_item_refuses_them_all(model):
    async with Batcher(model.fn, cost=int, max_cost=5) as batcher:
        with pytest.raises(ValueError, match="costs 6"):
            await batcher.submit_many([1, 6])
        with pytest.raises(TypeError, match=r"submit\(\) takes one"):
            await batcher.submit_many("12")
    assert model.batches == []


async def test_a_cancellation_or_a_time_out_withdraws_them_all(model, spawn):
    async with Batcher(model.fn, max_size=2, in_flight=1) as batcher:
        await (await queue_many(model, batcher, spawn, range(9))).cancel()
        with pytest.raises(TimeoutError):
            await batcher.submit_many(range(9), timeout=0.01)
        assert batcher.stats().queued == 0
        model.release()
    assert model.batches == []


async def test_an_aborted_block_fails_it(model, spawn):
    with pytest.raises(InterruptedError):
        async with Batcher(model.fn, max_size=2, in_flight=1) as batcher:
            many = await queue_many(model, batcher, spawn, range(10**4))
            model.allow_one()
            model.allow_one()
            raise InterruptedError
    with pytest.raises(ClosedError):
        await many


async def test_items_from_another_stream_wait_until_all_are_written(hold, spawn):
    @aiotensor.isolated
    async def on_the_side():
        with torch.cuda.stream(side):
            items[-1].fill_(7)
            return await batcher.submit_many([0, *items])

    side = torch.cuda.Stream()
    items, gate = [full(1), full(2)], hold(side)
    async with Batcher(list, max_size=1) as batcher:
        task = spawn(on_the_side())
        assert await still_waiting(task)
        gate.open()
        assert (await task)[-1].tolist() == [7] * 4


async def test_its_name_labels_counters_and_spans_and_a_hung_batch_shows(model, spawn):
    spans = []
    with aiotensor.trace.subscribe("batch", spans.append):
        async with Batcher(model.fn, name="encoder") as batcher:
            assert batcher.stats().oldest_running == 0
            await model.queue_up(batcher, spawn, [])
            key = "aiotensor.batcher.encoder.oldest_running"
            await soon(lambda: aiotensor.counters.snapshot()[key] > 0.01)
            assert batcher.stats().oldest_running > 0.01
            model.release()
    assert (batcher.stats().oldest_running, spans[0].name) == (0, "encoder")


class Particular(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


ERRORS = {
    "own arguments": lambda: Particular(code=3),
    "frozen": lambda: Frozen(3),
    "file": lambda: FileNotFoundError(2, "gone", "a.txt"),
    "text": lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "no"),
    "group": lambda: ExceptionGroup("two", [KeyError(1), KeyError(2)]),
    "memory": lambda: torch.OutOfMemoryError("full"),
}


@pytest.mark.parametrize("kind", ERRORS)
async def test_each_caller_gets_an_error_of_its_own(kind, spawn):
    def fn(_):
        raise ERRORS[kind]() from LookupError("the cause")

    async def catch():
        try:
            await batcher.submit(1)
        except Exception as error:
            return error

    async with Batcher(fn, max_size=3, max_wait=99) as batcher:
        errors = [await task for task in [spawn(catch()) for _ in range(3)]]
    assert len(set(map(id, errors))) == 3
    [text] = {"".join(traceback.format_exception(error)) for error in errors}
    assert "the cause" in text and "in fn" in text
    assert all(vars(error) == vars(errors[0]) for error in errors)
    assert {type(error) for error in errors} == {type(ERRORS[kind]())}


@pytest.mark.parametrize("how", ["raised", "returned", "wrapped"])
async def test_an_error_does_not_keep_the_batchs_memory(how, model):
    def allocate():
        activations = torch.ones(4)
        kept.append(weakref.ref(activations))
        raise MemoryError

    def compute(_):
        try:
            allocate()
        except MemoryError as error:
            if how == "returned":
                return [error]
            if how == "wrapped":
                raise MemoryError from error
            raise

    kept = []
    model.release(compute)
    with no_gc():
        async with Batcher(model.fn) as batcher:
            with pytest.raises(MemoryError) as caught:
                await batcher.submit(1)
            assert kept[0]() is None
    assert "in allocate" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_that_passed_the_error_on_is_left_running():
    async def helper():
        while True:
            reply = await questions.get()
            try:
                raise KeyError
            except KeyError as error:
                reply.set_exception(error)

    async def fn(_):
        questions.put_nowait(reply := asyncio.Future())
        return await reply

    questions = asyncio.Queue()
    helping = asyncio.create_task(helper())
    with anyio.fail_after(5):
        async with Batcher(fn) as batcher:
            for _ in range(2):
                with pytest.raises(KeyError):
                    await batcher.submit(1)
    assert helping.cancel()


async def test_choosing_a_batch_reads_few_requests_however_deep_the_queue():
    class Watched(Request):
        def __getattribute__(self, name):
            read.add(self)
            return super().__getattribute__(name)

    read = set()
    selector = Selector(Limits(max_size=4, max_queue=9999, max_wait=1, by_key=True, by_cost=True))
    for n in range(3000):
        selector.add(Watched(n, n % 3, 1 + n % 500, -n, 0, None, None, None))
    read.clear()
    selector.time_left(0)
    assert selector.remove(selector.choose(only_full=False)) > 0
    assert len(read) <= 13
