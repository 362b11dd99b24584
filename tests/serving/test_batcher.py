"""Who shares a batch, what each caller gets, and how a batcher ends."""

import asyncio
import collections
import contextvars
import os
import pickle
import sys
import threading
import time
import weakref

import anyio
import numpy as np
import pytest
import torch
import uvloop

from aiotensor import Batcher, BatchError, ClosedError, OverloadedError
from tests.helpers import PATIENCE, Model, model_output, no_gc, soon, turns

pytestmark = pytest.mark.anyio


def size(item):
    return 1 if item is Model.BLOCKER else item


async def outcomes(tasks):
    results = []
    for task in tasks:
        try:
            results.append(await task)
        except Exception as error:
            results.append(type(error))
    return results


async def batches_of(model, spawn, items, **options):
    async with Batcher(model.fn, in_flight=1, **options) as batcher:
        tasks = await model.queue_up(batcher, spawn, items)
        model.release()
        assert await outcomes(tasks) == list(items)
    return model.batches


async def test_a_batch_forms_when_the_model_is_free(model, spawn):
    assert await batches_of(model, spawn, range(5), max_size=2) == [[0, 1], [2, 3], [4]]


async def test_only_equal_keys_share_a_batch(model, spawn):
    assert await batches_of(model, spawn, range(5), key=lambda x: x in (1, 3)) == [
        [0, 2, 4],
        [1, 3],
    ]


async def test_a_long_text_is_not_padded_with_short_ones(model, spawn):
    texts = ["short"] * 15 + ["x" * 256] + ["shorter"] * 16
    batches = await batches_of(model, spawn, texts, cost=len)
    assert [len(batch) for batch in batches] == [31, 1]


async def test_the_padded_size_stays_within_max_cost(model, spawn):
    batches = await batches_of(model, spawn, [5, 8, 5, 5, 20, 5, 5], cost=size, max_cost=20)
    assert batches == [[5, 5, 5, 5], [8, 5], [20]]


async def test_grouping_starves_nobody(model, spawn):
    items = [1, 100, *[1] * 20]
    assert (await batches_of(model, spawn, items, cost=size, max_size=4))[1] == [100]


async def test_higher_priority_goes_first_and_lower_fills_the_room(model, spawn):
    async with Batcher(model.fn, max_size=2, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, "ab")
        tasks += await model.queue_up(batcher, spawn, "c", priority=1)
        tasks += await model.queue_up(batcher, spawn, "d", priority=-0.5)
        model.release()
        await outcomes(tasks)
    assert model.batches == [["c", "a"], ["b", "d"]]


async def test_max_wait_holds_a_batch_until_it_is_full_or_the_block_ends(model, spawn):
    model.release()
    async with Batcher(model.fn, max_size=3, max_wait=1000, key=str.isupper) as batcher:
        tasks = []
        for item in "AabBc":
            tasks.append(spawn(batcher.submit(item)))
            await turns()
        assert await tasks[-1] == "c"
        assert model.batches == [["a", "b", "c"]]
    assert await outcomes(tasks) == list("AabBc")
    async with Batcher(model.fn, max_wait=0.01) as batcher:
        start = time.perf_counter()
        await batcher.submit(1)
        assert time.perf_counter() - start >= 0.01


async def test_cancelling_harms_nobody_else(model, spawn):
    async with Batcher(model.fn, max_size=3, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, range(6))
        await tasks[4].cancel()
        model.allow_one()
        await soon(lambda: model.batches)
        await tasks[1].cancel()
        model.release()
        assert await outcomes(tasks[i] for i in (0, 2, 3, 5)) == [0, 2, 3, 5]
    assert (model.batches, batcher.stats().cancelled) == ([[0, 1, 2], [3, 5]], 2)


async def test_a_request_that_expires_is_never_computed(model, spawn):
    async with Batcher(model.fn, in_flight=1) as batcher:
        [kept] = await model.queue_up(batcher, spawn, [1], timeout=PATIENCE)
        with pytest.raises(TimeoutError):
            await batcher.submit(2, timeout=0.01)
        model.release()
        assert await kept == 1
        for timeout in (0, -1):
            with pytest.raises(TimeoutError):
                await batcher.submit(3, timeout=timeout)
    assert (model.batches, batcher.stats().expired) == ([[1]], 3)


async def test_a_timeout_ends_the_wait_for_a_running_batch(model):
    async with Batcher(model.fn) as batcher:
        with pytest.raises(TimeoutError):
            await batcher.submit(1, timeout=0.05)
        model.release()


async def test_a_full_queue_rejects_at_once_and_a_cancellation_makes_room(model, spawn):
    async with Batcher(model.fn, max_queue=2, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, [1, 2])
        with pytest.raises(OverloadedError, match="2 requests are queued"):
            await batcher.submit(3)
        await tasks[0].cancel()
        tasks += await model.queue_up(batcher, spawn, [4])
        model.release()
        assert await outcomes(tasks[1:]) == [2, 4]
    assert batcher.stats().rejected == 1


async def test_a_bad_batch_fails_only_its_own_callers(model):
    def compute(items):
        return {"raise": lambda: 1 / 0, "drop": list}.get(items[0], lambda: items)()

    model.release(compute)
    async with Batcher(model.fn) as batcher:
        with pytest.raises(ZeroDivisionError):
            await batcher.submit("raise")
        with pytest.raises(ValueError, match="0 results for 1 items"):
            await batcher.submit("drop")
        assert await batcher.submit("fine") == "fine"


async def test_an_exception_in_the_list_fails_that_request_alone(model, spawn):
    error = KeyError()
    error.evidence = torch.ones(1)
    async with Batcher(model.fn, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, [1, error, SystemExit(), StopIteration(), 2])
        model.release()
        assert await outcomes(tasks) == [1, KeyError, RuntimeError, RuntimeError, 2]


async def test_an_exit_from_a_sync_function_is_an_ordinary_error():
    async with Batcher(sys.exit) as batcher:
        with pytest.raises(RuntimeError, match="raised SystemExit"):
            await batcher.submit(0)


@pytest.mark.parametrize("kind", [asyncio.CancelledError, GeneratorExit, StopIteration])
async def test_a_signal_from_the_function_is_an_ordinary_error(kind, model):
    def compute(items):
        if items == [0]:
            raise kind
        return items

    model.release(compute)
    async with Batcher(model.fn) as batcher:
        with pytest.raises(RuntimeError, match=f"raised {kind.__name__}"):
            await batcher.submit(0)
        assert await batcher.submit(1) == 1


@pytest.mark.parametrize("split", [False, True])
async def test_one_poisonous_request(split, model, spawn):
    async with Batcher(model.fn, in_flight=1, split_on_error=split) as batcher:
        tasks = await model.queue_up(batcher, spawn, range(16))
        model.release(lambda items: [60 // (x - 5) and x for x in items])
        expected = [*range(5), ZeroDivisionError, *range(6, 16)] if split else [BatchError] * 16
        assert await outcomes(tasks) == expected
    assert len(model.batches) == (9 if split else 1)


async def test_the_function_sees_no_callers_context(model, spawn):
    variable = contextvars.ContextVar("variable", default="of the entry")

    async def call(name):
        variable.set(name)
        return await batcher.submit(name), variable.get()

    model.release(lambda items: [variable.get() for _ in items])
    async with Batcher(model.fn) as batcher:
        tasks = [spawn(call(name)) for name in "ab"]
        assert await outcomes(tasks) == [("of the entry", name) for name in "ab"]


async def test_a_sync_function_has_one_thread_and_inference_mode():
    def state(items):
        was = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), threading.get_ident()
        torch.set_grad_enabled(True)
        return [was]

    async with Batcher(state) as batcher:
        [(inference, grad, thread)] = {await batcher.submit(None) for _ in range(3)}
    assert (inference, grad) == (True, False)
    assert thread != threading.get_ident()


Pair = collections.namedtuple("Pair", "x names")
FORMS = {
    "tensor": (lambda t: t, lambda row: row),
    "list": (list, lambda row: row),
    "list of dicts": (lambda t: [{"x": row} for row in t], lambda row: row["x"]),
    "tuple": (lambda t: Pair(t, ["name"] * len(t)), lambda row: row.x),
    "mapping": (lambda t: model_output(t, (t, t)), lambda row: row["hidden_states"][1]),
}


@pytest.mark.parametrize("form", FORMS)
async def test_each_result_owns_its_memory(form, model, spawn):
    (wrap, unwrap), buffer = FORMS[form], torch.zeros(2, 500)
    async with Batcher(model.fn, max_size=2, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, range(6))
        model.release(lambda items: wrap(buffer.copy_(torch.tensor(items)[:, None])))
        rows = [unwrap(await task) for task in tasks]
    assert [row.add_(1).unique().tolist() for row in rows] == [[x + 1] for x in range(6)]
    assert len(pickle.dumps(rows[0])) < buffer.nbytes


async def test_numpy_rows_are_copied_too(model, spawn):
    def compute(items):
        buffer[:, 0] = items
        return buffer

    buffer = np.zeros((2, 1))
    async with Batcher(model.fn, max_size=2, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, range(4))
        model.release(compute)
        assert await outcomes(tasks) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "returned a NoneType"),
        ({1}, "returned a set"),
        (([1],), "returned a tuple"),
        (torch.tensor(1), "no dimensions"),
        (torch.ones(2), "2 results for 1 items"),
        ({"a": torch.ones(1), "b": torch.ones(2)}, r"lengths \[1, 2\]"),
    ],
)
async def test_a_result_that_cannot_be_split_is_explained(output, message):
    async with Batcher(lambda _: output) as batcher:
        with pytest.raises((TypeError, ValueError), match=message):
            await batcher.submit(1)


async def test_a_bad_request_fails_alone_and_at_once():
    async with Batcher(list, cost=lambda x: x[0], key=lambda x: x[1], max_cost=10) as batcher:
        for item, options, message in [
            ([], {}, "out of range"),
            ([11, 0], {}, "costs 11, and max_cost is 10"),
            ([-1, 0], {}, "at least 0"),
            (["1", 0], {}, "must be a number"),
            ([1, []], {}, "key gave a list"),
            ([1, 0], {"priority": float("nan")}, "not NaN"),
            ([1, 0], {"timeout": "1"}, "number of seconds"),
        ]:
            with pytest.raises((IndexError, TypeError, ValueError), match=message):
                await batcher.submit(item, **options)
        assert await batcher.submit([0, 0]) == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": 3}, "must be a function"),
        ({"fn": lambda items: (yield)}, "not yield them"),
        ({"max_size": 0}, "max_size must be at least 1"),
        ({"max_queue": 0}, "max_queue must be at least 1"),
        ({"in_flight": 0}, "in_flight must be at least 1"),
        ({"max_wait": -1}, "0 seconds or more"),
        ({"max_cost": 1}, "needs cost="),
        ({"cost": len, "max_cost": 0}, "more than 0"),
        ({"key": anyio.sleep}, "plain function"),
        ({"device": "gpu"}, "not a device"),
    ],
)
def test_a_wrong_argument_fails_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Batcher(**{"fn": list, **options})


async def test_it_is_used_inside_its_block_alone():
    batcher = Batcher(list)
    with pytest.raises(RuntimeError, match="enter the Batcher first"):
        await batcher.submit(1)
    async with batcher:
        with pytest.raises(RuntimeError, match="enter it once"):
            await batcher.__aenter__()
    with pytest.raises(ClosedError):
        await batcher.submit(1)
    assert not [t for t in threading.enumerate() if t.name == "aiotensor-batcher"]


async def test_a_normal_exit_finishes_what_was_accepted(model, spawn):
    async def submit_late():
        with pytest.raises(ClosedError):
            await batcher.submit(9)
        model.release()

    async with Batcher(model.fn, max_size=1, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, range(3))
        late = spawn(submit_late())
    assert await outcomes([*tasks, late]) == [0, 1, 2, None]


@pytest.mark.parametrize("how", ["error", "cancel", "cancel while draining"])
async def test_any_other_exit_fails_everyone(how, model, spawn):
    async def release_when_told():
        await soon(lambda: batcher.stats().failed == 3)
        model.release()

    async def cancel():
        scope.cancel()

    with anyio.CancelScope() as scope:
        try:
            async with Batcher(model.fn, in_flight=1) as batcher:
                tasks = await model.queue_up(batcher, spawn, range(2))
                spawn(release_when_told())
                if how == "error":
                    raise KeyError
                spawn(cancel())
                if how == "cancel":
                    await anyio.sleep_forever()
        except KeyError:
            pass
    assert await outcomes([model.blocker, *tasks]) == [ClosedError] * 3
    assert model.batches == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("busy", [False, True])
async def test_cancelling_the_batchers_own_task_hangs_nobody(busy, spawn):
    model = Model("async")
    async with Batcher(model.fn, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, [1]) if busy else []
        [task] = [task for task in asyncio.all_tasks() if task.get_name() == "aiotensor-batcher"]
        task.cancel()
        await asyncio.wait([task])
        assert set(await outcomes([*tasks, batcher.submit(2)])) == {ClosedError}


async def test_other_loops_can_submit(model):
    model.release()
    async with Batcher(model.fn) as batcher:
        assert await anyio.to_thread.run_sync(asyncio.run, batcher.submit(1)) == 1


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("method", ["submit", "submit_many"])
async def test_a_request_on_a_closed_loop_can_be_finalized_before_its_task(
    model, new_loop, method, monkeypatch
):
    async def caller():
        await request

    def abandon():
        loop = new_loop()
        loop.create_task(caller())._log_destroy_pending = False
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()

    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", lambda hook: unraisable.append(hook.exc_value))
    async with Batcher(model.fn) as batcher:
        request = getattr(batcher, method)([1])
        await anyio.to_thread.run_sync(abandon)
        model.release()
    request.close()  # the collector finalizes a cycle's coroutines in any order
    assert unraisable == []
    assert batcher.stats().cancelled == 1


async def test_nothing_is_kept_after_a_request(model):
    model.release(lambda items: [1 // int(item) and item for item in items])
    async with Batcher(model.fn) as batcher:
        for value in (1, 0):
            with no_gc():
                item = torch.tensor([value])
                ref = weakref.ref(item)
                await outcomes([batcher.submit(item)])
                del item
                model.batches.clear()
                await soon(lambda ref=ref: ref() is None)


async def test_stats(model, spawn):
    async with Batcher(model.fn, max_size=4, cost=len, in_flight=1) as batcher:
        tasks = await model.queue_up(batcher, spawn, ["abcd", "ab"])
        before = batcher.stats()
        await anyio.sleep(0.02)
        model.release()
        await outcomes(tasks)
    stats = batcher.stats()
    assert (before.queued, stats.queued, stats.completed, stats.batches) == (2, 0, 3, 2)
    assert (stats.fill, stats.padded_cost - stats.cost) == (3 / 8, 2)
    assert stats.padding_waste == pytest.approx(2 / (8 + len(Model.BLOCKER)))
    assert (stats.queue_time > 0.035, stats.host_time > 0.015, stats.device_time) == (True, True, 0)
    assert "3 completed" in str(stats)


def exit_inside_the_block(kind):
    model = Model(kind)

    async def main():
        batcher = await Batcher(model.fn).__aenter__()
        model.release()
        await batcher.submit(1)
        if (pid := os.fork()) == 0:
            with pytest.raises(ClosedError, match="parent process"):
                await batcher.submit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0  # noqa: ASYNC222

    asyncio.run(main())
    sys.exit(7)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_fork_and_exit_with_a_batcher_open(kind, child):
    child(exit_inside_the_block, kind, status=7, quiet=sys.version_info < (3, 12))


async def test_an_async_function_that_never_waits_lets_the_loop_run(spawn):
    async def model(items):
        answered.append(sum(task.done for task in tasks))
        return items

    answered = []
    async with Batcher(model, max_size=1) as batcher:
        tasks = [spawn(batcher.submit(number)) for number in range(50)]
        await outcomes(tasks)
    assert answered[-1] > 0


async def test_a_huge_timeout():
    async with Batcher(list, max_size=1, max_wait=10**400) as batcher:
        assert await batcher.submit(1, timeout=10**400) == 1


@pytest.mark.parametrize("queued", [0, 1])
async def test_a_request_from_a_cancelled_scope_is_not_accepted(queued, spawn):
    async with Batcher(list, max_size=2, max_wait=60 * queued) as batcher:
        for _ in range(queued):
            spawn(batcher.submit(0))
        await turns()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await batcher.submit(1)
    stats = batcher.stats()
    assert (scope.cancelled_caught, stats.dequeued, stats.cancelled) == (True, queued, 0)


@pytest.mark.parametrize(
    "output",
    [
        lambda items: {"text": map(str, items)},
        lambda items: (torch.ones(len(items)), {"text": (str(item) for item in items)}),
    ],
)
async def test_a_lazy_column_is_refused(output, model, spawn):
    model.release(output)
    async with Batcher(model.fn) as batcher:
        with pytest.raises(TypeError, match="make a list of it"):
            await spawn(batcher.submit(1))


@pytest.mark.parametrize("form", [lambda rows: rows, list, lambda rows: {"rows": rows}])
async def test_the_rows_of_a_structured_array_are_copied(form):
    def label(items):
        buffer["label"] = items
        return form(buffer)

    buffer = np.zeros(1, [("score", "f4"), ("label", "i4")])
    async with Batcher(label, max_size=1) as batcher:
        rows = [await batcher.submit(number) for number in (1, 2)]
    assert [(row["rows"] if type(row) is dict else row)["label"] for row in rows] == [1, 2]


async def test_a_key_that_cannot_be_compared_fails_its_own_request(model, spawn):
    class Touchy:
        def __hash__(self):
            return 1

        def __eq__(self, other):
            raise ValueError

    async with Batcher(model.fn, in_flight=1, key=lambda x: Touchy() if x == 0 else x) as batcher:
        tasks = await model.queue_up(batcher, spawn, [0, 0, 5])
        model.release()
        assert await outcomes(tasks) == [0, ValueError, 5]


async def test_a_new_key_fills_a_batch_however_many_came_before(spawn):
    async def queue(*items):
        """While the batch before is held, which it then lets through."""
        tasks = [spawn(batcher.submit(item)) for item in items[:1]]
        await turns()
        tasks += [spawn(batcher.submit(item)) for item in items[1:]]
        await turns()
        model.allow_one()
        return tasks

    model = Model("async")
    options = {"max_size": 2, "max_wait": 3600, "max_queue": 3, "key": abs, "in_flight": 1}
    async with Batcher(model.fn, **options) as batcher:
        for _ in range(2):
            spawn(batcher.submit(1))
        for number in range(2, 7):
            await soon(lambda count=number - 1: len(model.batches) == count)
            await queue(number, number)
        await soon(lambda: len(model.batches) == 6)
        _, *pair = await queue(0, 9, 9)
        model.release()
        assert await outcomes(pair) == [9, 9]
