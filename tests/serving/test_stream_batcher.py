"""`StreamBatcher`, with no device."""

import asyncio
import collections
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import anyio
import pytest
import torch

import aiotensor
from aiotensor import ClosedError, OverloadedError, StreamBatcher
from aiotensor._completion.loops import loop_waker
from aiotensor._serving.stream_feeds import MAX_BACKLOG
from tests.helpers import PATIENCE, eventually, full, no_gc, pin_buffer, soon, still_waiting, turns

pytestmark = pytest.mark.anyio


class Stepper:
    """Gives (item, step number). If it is held, each step needs a pass."""

    def __init__(self, held=False):
        self.log, self.released = [], []
        self._held, self._passes = held, threading.Semaphore(0)

    def __call__(self, sequences):
        self.log.append([sequence.item for sequence in sequences])
        assert not self._held or self._passes.acquire(timeout=PATIENCE)
        return [(sequence.item, sequence.steps) for sequence in sequences]

    def on_release(self, sequence):
        self.released.append(sequence.item)

    def allow(self, count=1):
        self._passes.release(count)

    def free(self):
        self._held = False
        self.allow()

    def batcher(self, **options):
        return StreamBatcher(self, release=self.on_release, **options)

    async def queue_up(self, batcher, spawn, items, steps=2, **options):
        """The first holds its step, so that the others queue behind it in this order."""
        tasks = []
        for item in items:
            tasks.append(spawn(read(batcher, item, steps, **options)))
            await soon(lambda: self.log)
            await turns()
        return tasks


async def read(batcher, item, max_steps, **options):
    async with batcher.stream(item, max_steps=max_steps, **options) as outputs:
        return [output async for output in outputs]


def lone_run(item, count):
    return [(item, number) for number in range(count)]


async def test_sequences_join_in_order_and_are_in_every_step(spawn):
    step = Stepper(held=True)
    async with step.batcher(max_size=3, max_new=1) as batcher:
        tasks = await step.queue_up(batcher, spawn, "abcd", steps=4)
        step.free()
        assert [await task for task in tasks] == [lone_run(item, 4) for item in "abcd"]
    assert list(map("".join, step.log)) == ["a", "ab", "abc", "abc", "bcd", "cd", "d", "d"]
    assert step.released == list("abcd")
    stats = batcher.stats()
    assert (stats.completed, stats.batches, stats.batched, stats.running) == (4, 8, 16, 0)


async def test_done_sees_each_output_but_none_on_the_steps_thread():
    def step(sequences):
        threads.add(threading.current_thread())
        assert torch.is_inference_mode_enabled()
        for sequence in sequences:
            sequence.state = (sequence.state or 0) + 1
        return [sequence.state if sequence.state % 2 else None for sequence in sequences]

    def done(_, output):
        threads.add(threading.current_thread())
        seen.append(output)
        return torch.tensor(output == 5)

    threads, seen = set(), []
    async with StreamBatcher(step, done=done) as batcher:
        assert await read(batcher, 0, None) == seen == [1, 3, 5]
        assert await read(batcher, 0, 2) == [1]
    assert len(threads - {threading.current_thread()}) == len(threads) == 1


async def test_cheap_requests_do_not_starve_a_costly_one(spawn):
    step = Stepper(held=True)
    async with step.batcher(cost=abs, max_total_cost=10) as batcher:
        tasks = await step.queue_up(batcher, spawn, [2, 9, 1, 3])
        with pytest.raises(ValueError, match="costs 11, and max_total_cost is 10"):
            await read(batcher, 11, 1)
        step.free()
        for task in tasks:
            await task
    assert step.log == [[2], [2], [9, 1], [9, 1], [3], [3]]


async def test_a_higher_priority_gets_the_next_slot(spawn):
    step = Stepper(held=True)
    async with step.batcher(max_size=1) as batcher:
        await step.queue_up(batcher, spawn, "ab", steps=1)
        await step.queue_up(batcher, spawn, "c", steps=1, priority=1)
        step.free()
    assert step.log == [["a"], ["c"], ["b"]]


async def test_a_full_queue_refuses_at_entry_and_leaving_makes_room(spawn):
    step = Stepper(held=True)
    async with step.batcher(max_queue=1) as batcher:
        _, queued = await step.queue_up(batcher, spawn, "ab")
        with pytest.raises(OverloadedError, match="max_queue"):
            await batcher.stream("c", max_steps=1).__aenter__()
        await queued.cancel()
        [last] = await step.queue_up(batcher, spawn, "d")
        step.free()
        assert await last == lone_run("d", 2)
    assert sorted(step.released) == ["a", "d"]


@pytest.mark.parametrize("delay", range(12))
async def test_a_stream_that_is_cancelled_at_any_turn_frees_its_slot(delay):
    step = Stepper()
    async with step.batcher(max_size=1) as batcher:
        async with anyio.create_task_group() as group:
            group.start_soon(read, batcher, "endless", None)
            await turns(delay)
            group.cancel_scope.cancel()
        steps = len(step.log)
        assert await read(batcher, "next", 3) == lone_run("next", 3)
    assert len(step.log) <= steps + 1 + 3
    assert step.released.count("endless") == (["endless"] in step.log)


async def test_another_task_may_leave_the_block_while_one_reads(spawn):
    step = Stepper(held=True)
    async with step.batcher() as batcher:
        stream = batcher.stream("a", max_steps=None)
        outputs = await stream.__aenter__()
        reading = spawn(anext(outputs))
        await soon(lambda: step.log)
        await spawn(stream.__aexit__(None, None, None))
        with pytest.raises(ClosedError, match="stream is closed"):
            await reading
        step.free()
    assert (step.log, step.released, batcher.stats().cancelled) == ([["a"]], ["a"], 1)


async def test_dropping_the_outputs_ends_the_sequence():
    step = Stepper()
    with no_gc():
        async with step.batcher() as batcher, batcher.stream("a", max_steps=None) as outputs:
            await anext(outputs)
            del outputs
            await soon(lambda: step.released == ["a"])
    assert batcher.stats().cancelled == 1


async def test_a_time_out_ends_a_stream_that_nobody_reads(spawn, monkeypatch):
    step, waker = Stepper(held=True), loop_waker()
    monkeypatch.setattr(waker, "call_later", timers := Mock(wraps=waker.call_later))
    async with step.batcher(max_size=1) as batcher:
        async with batcher.stream("a", max_steps=None, timeout=300) as outputs:
            step.allow()
            await soon(lambda: outputs._buffer.outputs)
            with pytest.raises(TimeoutError):
                await read(batcher, "queued", 1, timeout=0.01)
            [time_out] = [call.args[1] for call in timers.call_args_list if call.args[0] == 300]
            time_out()  # by hand, since a short time could be up before the first step
            await soon(lambda: batcher.stats().expired == 2)
            step.free()
            await soon(lambda: step.released == ["a"])
            assert await anext(outputs) == ("a", 0)
            with pytest.raises(TimeoutError, match="300 s"):
                await anext(outputs)
        with pytest.raises(TimeoutError):
            await read(batcher, "late", 1, timeout=-1)
    assert step.released == ["a"]


async def test_a_reader_that_falls_behind_gets_its_buffer_and_harms_nobody():
    step = Stepper()
    async with step.batcher(max_buffer=100) as batcher:
        async with (
            batcher.stream("patient", max_steps=100) as patient,
            batcher.stream("slow", max_steps=None) as slow,
        ):
            assert await read(batcher, "quick", 300) == lone_run("quick", 300)
            assert [output async for output in patient] == lone_run("patient", 100)
            assert [await anext(slow) for _ in range(100)] == lone_run("slow", 100)
            with pytest.raises(OverloadedError, match="100 outputs behind"):
                await anext(slow)
            assert await anext(slow, None) is None


@pytest.mark.parametrize("max_buffer", [1, 1024])
async def test_steps_pause_while_the_loop_is_behind(max_buffer):
    step = Stepper()
    async with step.batcher(max_buffer=max_buffer) as batcher:
        async with batcher.stream("a", max_steps=200) as outputs:
            eventually(lambda: batcher._runner._is_paused and len(step.log) >= min(max_buffer, 32))
            assert len(step.log) <= min(max_buffer, MAX_BACKLOG) + 1
            assert [output async for output in outputs] == lone_run("a", 200)


@pytest.mark.parametrize("closes", [False, True])
async def test_a_loop_that_has_stopped_holds_up_nobody(closes):
    def abandon():
        kept.append(loop.run_until_complete(batcher.stream("left", max_steps=None).__aenter__()))
        if closes:
            loop.close()

    step, loop, kept = Stepper(), asyncio.new_event_loop(), []
    async with step.batcher(max_buffer=50) as batcher:
        await anyio.to_thread.run_sync(abandon)
        assert await read(batcher, "a", 200) == lone_run("a", 200)
        assert "left" in step.released
        with pytest.raises(RuntimeError, match="loop that entered it"):
            while True:
                await anext(kept[0])
    loop.close()


async def test_an_idle_batcher_does_not_keep_the_outputs_of_a_closed_loop():
    def step(_):
        assert has_stopped.wait(PATIENCE)
        output = Output()
        made.append(weakref.ref(output))
        return [output]

    def abandon():
        loop = asyncio.new_event_loop()
        outputs = loop.run_until_complete(batcher.stream("left", max_steps=1).__aenter__())
        has_stopped.set()
        eventually(lambda: made and not batcher.stats().running and batcher._requests._sleepers)
        loop.close()
        del outputs

    class Output:
        pass

    made, has_stopped = [], threading.Event()
    async with StreamBatcher(step) as batcher:
        await anyio.to_thread.run_sync(abandon)
        eventually(lambda: gc.collect() is not None and made[0]() is None)


async def test_a_blocked_loop_does_not_hold_up_another_for_long():
    step = Stepper()
    async with step.batcher() as batcher, batcher.stream("a", max_steps=60) as outputs:
        eventually(lambda: len(step.log) >= MAX_BACKLOG)
        with ThreadPoolExecutor() as threads:
            other = threads.submit(asyncio.run, read(batcher, "b", 3, timeout=PATIENCE))
            assert other.result() == lone_run("b", 3)
        assert [output async for output in outputs] == lone_run("a", 60)


async def test_a_time_out_or_an_abort_does_not_overtake_computed_outputs():
    step = Stepper()
    with pytest.raises(InterruptedError):
        async with step.batcher() as batcher:
            async with batcher.stream("a", max_steps=20, timeout=0) as late:
                with pytest.raises(TimeoutError):
                    await anext(late)
            stream = batcher.stream("b", max_steps=20, timeout=PATIENCE)
            outputs = await stream.__aenter__()
            eventually(lambda: step.released == ["b"])
            batcher._time_out(stream._request)
            assert [output async for output in outputs] == lone_run("b", 20)
            outputs = await batcher.stream("c", max_steps=None).__aenter__()
            eventually(lambda: len(step.log) >= 20 + MAX_BACKLOG and batcher._runner._is_paused)
            raise InterruptedError
    assert [await anext(outputs) for _ in range(MAX_BACKLOG - 1)] == lone_run("c", MAX_BACKLOG - 1)


@pytest.mark.parametrize("where", ["step", "done"])
async def test_an_error_does_not_keep_a_sequences_state(where):
    def step(sequences):
        sequences[0].state = torch.ones(1)
        kept.append(weakref.ref(sequences[0].state))
        return [1] if where == "done" else 1 / 0

    kept = []
    with no_gc():
        async with StreamBatcher(step, done=lambda *_: 1 / 0) as batcher:
            with pytest.raises(ZeroDivisionError) as caught:
                await read(batcher, 0, 1)
            await soon(lambda: kept[0]() is None)
    assert caught.value.__traceback__


async def test_a_hung_release_shows():
    may_return = threading.Event()
    async with StreamBatcher(Stepper(), release=lambda _: may_return.wait(PATIENCE)) as batcher:
        await read(batcher, 0, 1)
        await soon(lambda: batcher.stats().oldest_running > 0.01)
        may_return.set()


async def test_failures_reach_only_their_own_sequences_after_earlier_outputs(spawn, caplog):
    def step(sequences):
        outputs = stepper(sequences)
        if ("raises", 1) in outputs:
            raise OSError("the step")
        return [KeyError(item) if item == "refused" and n else (item, n) for item, n in outputs]

    def done(_, output):
        return output == ("done", 1) and 1 / 0

    async def outcome(item, steps=3):
        seen = []
        try:
            async with batcher.stream(item, max_steps=steps) as outputs:
                async for _, number in outputs:
                    seen.append(number)
        except Exception as error:
            seen.append(type(error))
        return seen

    stepper = Stepper(held=True)
    async with StreamBatcher(step, done=done, release=lambda s: {}[s.item]) as batcher:
        tasks = [spawn(outcome(item)) for item in ("fine", "refused", "done")]
        stepper.free()
        expected = [[0, 1, 2], [0, KeyError], [0, ZeroDivisionError]]
        assert [await task for task in tasks] == expected
        assert await outcome("raises") == [0, OSError]
        assert await outcome("after") == [0, 1, 2]
    assert [record.getMessage()[:20] for record in caplog.records] == ["exception in release"] * 5
    caplog.clear()


async def test_the_wrong_number_of_outputs_is_explained():
    async with StreamBatcher(lambda _: []) as batcher:
        with pytest.raises(ValueError, match="0 results for 1 items"):
            await read(batcher, 1, 1)


async def test_a_normal_exit_finishes_the_streams_that_were_accepted(spawn):
    step = Stepper(held=True)
    async with step.batcher(max_size=1) as batcher:
        tasks = await step.queue_up(batcher, spawn, "ab", steps=40)
        step.free()
    assert batcher.stats().completed == 2
    assert [await task for task in tasks] == [lone_run(item, 40) for item in "ab"]
    with pytest.raises(ClosedError):
        await read(batcher, "c", 1)


async def test_any_other_exit_fails_them_and_releases_their_slots(spawn):
    step = Stepper(held=True)
    with pytest.raises(InterruptedError):
        async with step.batcher(max_size=1) as batcher:
            tasks = await step.queue_up(batcher, spawn, "ab", steps=None)
            step.free()
            raise InterruptedError
    for task in tasks:
        with pytest.raises(ClosedError):
            await task
    assert step.released == ["a"]


async def test_an_exit_fails_a_stream_even_if_the_steps_thread_ends_at_once(spawn, monkeypatch):
    def finish_and_let_the_thread_end():
        stopped.finish()
        for thread in supervisor._threads:
            thread.join(PATIENCE)

    step = Stepper()
    with pytest.raises(InterruptedError):
        async with step.batcher() as batcher:
            [task] = await step.queue_up(batcher, spawn, "a", steps=None)
            supervisor = batcher._supervisor
            stopped = supervisor.stopped
            gated = SimpleNamespace(latch=stopped.latch, finish=finish_and_let_the_thread_end)
            monkeypatch.setattr(supervisor, "stopped", gated)
            raise InterruptedError
    with anyio.fail_after(PATIENCE), pytest.raises(ClosedError):
        await task


async def test_nothing_is_kept_after_a_stream():
    def step(sequences):
        sequences[0].state = torch.ones(1)
        kept.extend([weakref.ref(sequences[0].state), weakref.ref(sequences[0].item)])
        return [None]

    kept = []
    with no_gc():
        async with StreamBatcher(step) as batcher:
            await read(batcher, torch.ones(1), 2, timeout=PATIENCE)
            await soon(lambda: not any(reference() is not None for reference in kept))
    assert len(kept) == 4


async def test_its_name_labels_counters_and_spans_and_a_hung_step_shows(spawn):
    step, spans = Stepper(held=True), []
    with aiotensor.trace.subscribe("batch", spans.append):
        async with step.batcher(name="chat") as batcher:
            assert batcher.stats().oldest_running == 0
            [task] = await step.queue_up(batcher, spawn, "a")
            await soon(lambda: batcher.stats().oldest_running > 0.01)
            counters = aiotensor.counters.snapshot()
            assert counters["aiotensor.batcher.chat.oldest_running"] > 0.01
            assert counters["aiotensor.batcher.chat.running"] == 1
            step.free()
            await task
            await soon(lambda: batcher.stats().oldest_running == 0)
    assert [(span.name, span.details) for span in spans] == [("chat", {"size": 1})] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: StreamBatcher(read), "cannot be an async function"),
        (lambda: StreamBatcher(list, done=read), "done runs on a thread"),
        (lambda: StreamBatcher(list, cost=len), "both cost and a limit"),
        (lambda: StreamBatcher(list, max_new=0), "max_new must be at least 1"),
        (lambda: StreamBatcher(list, name=3), "name must be a text"),
        (lambda: StreamBatcher(list).stream(1), "max_steps"),
        (lambda: StreamBatcher(list).stream(1, max_steps=0), "max_steps must be at least 1"),
        (lambda: aiter(StreamBatcher(list).stream(1, max_steps=1)), "enter the stream first"),
        (lambda: StreamBatcher(list).session().submit(1), "enter the session first"),
    ],
)
async def test_a_wrong_argument_fails_at_once(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


# On a device.


class Counter:
    """Keeps each slot's values on the device, and returns them all in one reused buffer."""

    def __init__(self, slots):
        self._values = torch.zeros(slots, 400, device="cuda")
        self._output = torch.zeros(slots, device="cuda")
        self.launched = collections.Counter()

    def __call__(self, sequences):
        torch.cuda._sleep(200_000)
        for row, sequence in enumerate(sequences):
            self.launched[sequence.slot] += 1
            if sequence.steps == 0:
                self._values[sequence.slot].copy_(sequence.item)
            self._output[row].copy_(self._values[sequence.slot, sequence.steps])
        return self._output[: len(sequences)]


def script(number, length):
    """Its outputs count up from a thousand times `number`, and end with a negative one."""
    values = torch.arange(400.0) + 1000 * number
    values[length - 1] = -number
    return values


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize(("slots", "in_flight"), [(4, 1), (4, 2), (1, 3)])
async def test_each_stream_equals_its_lone_run(slots, in_flight, to_host, route, spawn):
    lengths = {1: 150} | {number: 1 + number % 5 for number in range(2, 52)}
    options = {"max_size": slots, "in_flight": in_flight, "to_host": to_host, "device": "cuda"}
    async with StreamBatcher(Counter(slots), done=lambda _, x: x.item() < 0, **options) as batcher:
        tasks = {n: spawn(read(batcher, script(n, size), None)) for n, size in lengths.items()}
        for number, task in tasks.items():
            outputs = await task
            assert {output.is_cpu for output in outputs} == {to_host}
            expected = script(number, lengths[number])[: lengths[number]]
            assert [output.item() for output in outputs] == expected.tolist()


@pytest.mark.parametrize(("max_steps", "launched"), [(None, 3), (2, 2)])
async def test_steps_are_launched_ahead_and_fenced_whatever_they_return(
    max_steps, launched, hold, spawn
):
    step, gate = Stepper(), hold()
    async with step.batcher(in_flight=3, max_size=1, done=lambda s, _: s.steps == 0) as batcher:
        first = spawn(read(batcher, "a", max_steps))
        await soon(lambda: len(step.log) == launched)
        second = spawn(read(batcher, "b", 1))
        assert await still_waiting(first, second)
        assert step.log == [["a"]] * launched
        gate.open()
        assert [await first, await second] == [[("a", 0)], [("b", 0)]]


async def test_an_exit_drops_the_steps_in_flight(hold, spawn):
    def step(_):
        launched.append(full(1, 1))
        return launched[-1]

    launched = []
    pin_buffer(4)
    hold()
    with pytest.raises(InterruptedError):
        async with StreamBatcher(step) as batcher:
            task = spawn(read(batcher, 0, None))
            await soon(lambda: len(launched) == 2)
            raise InterruptedError
    with pytest.raises(ClosedError):
        await task


async def test_an_item_from_another_stream_joins_once_it_is_written(hold, spawn):
    side = torch.cuda.Stream()
    item, gate = full(0), hold(side)
    async with StreamBatcher(lambda sequences: [s.item.clone() for s in sequences]) as batcher:
        stream = batcher.stream(item, max_steps=1)
        with torch.cuda.stream(side):
            item.fill_(7)
            outputs = await stream.__aenter__()
        reading = spawn(anext(outputs))
        assert await still_waiting(reading)
        gate.open()
        assert (await reading).tolist() == [7] * 4


async def test_an_item_that_cannot_be_moved_fails_alone(route):
    async with StreamBatcher(lambda s: [1] * len(s), device="cuda") as batcher:
        async with batcher.stream(torch.ones(1), max_steps=50) as outputs:
            with pytest.raises((TypeError, ValueError, NotImplementedError), match="meta"):
                await read(batcher, torch.ones(1, device="meta"), 1)
            assert [output async for output in outputs] == [1] * 50
