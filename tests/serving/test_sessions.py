"""Sequences that keep receiving input."""

import asyncio
import contextlib
import gc
import itertools
import threading
import weakref

import anyio
import pytest
import torch

from aiotensor import BatchError, ClosedError, OverloadedError, StreamBatcher, isolated
from aiotensor._completion.loops import loop_waker
from tests.helpers import PATIENCE, eventually, full, soon, still_waiting, turns
from tests.serving.test_stream_batcher import read
from tests.serving.test_stream_start import outcome
from tests.waiting.test_gil_yielder import keep_busy, model

pytestmark = pytest.mark.anyio


class Adder:
    """Each sequence's running total. A stream adds its item in every step."""

    def __init__(self, held=False):
        self.log, self.released = [], []
        self.may_run = threading.Event()
        if not held:
            self.may_run.set()

    def __call__(self, sequences):
        self.log.append([sequence.input for sequence in sequences])
        assert self.may_run.wait(PATIENCE)
        for sequence in sequences:
            sequence.state = (sequence.state or 0) + (sequence.input or sequence.item)
        return [sequence.state for sequence in sequences]

    def batcher(self, **options):
        return StreamBatcher(self, release=lambda s: self.released.append(s.slot), **options)


async def in_order(spawn, *awaitables):
    tasks = []
    for awaitable in awaitables:
        tasks.append(spawn(awaitable))
        await turns(3)
    return tasks


async def test_a_session_is_in_a_step_only_when_it_has_an_input(spawn):
    step = Adder(held=True)
    async with step.batcher() as batcher, batcher.session() as a, batcher.session() as b:
        tasks = [spawn(a.submit(1))]
        await soon(lambda: step.log)
        tasks += await in_order(spawn, b.submit(10), a.submit(2), a.submit(3))
        step.may_run.set()
        assert [await task for task in tasks] == [1, 10, 3, 6]
    assert step.log == [[1], [2, 10], [3]]
    assert (sorted(step.released), batcher.stats().completed) == ([0, 1], 2)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("has_start", [False, True])
async def test_sessions_and_streams_share_slots_and_get_their_own_outputs(has_start, spawn):
    async def talk(number):
        async with batcher.session() as session:
            return [await session.submit(number * chunk) for chunk in range(1, 20)]

    step = Adder()
    async with step.batcher(max_size=5, max_new=2, start=step if has_start else None) as batcher:
        talks = [spawn(talk(number)) for number in range(1, 12)]
        reads = [spawn(read(batcher, number, 30)) for number in range(1, 6)]
        for number, task in enumerate(talks, 1):
            assert await task == list(itertools.accumulate(range(number, 20 * number, number)))
        for number, task in enumerate(reads, 1):
            assert await task == list(range(number, 31 * number, number))
    assert len(step.released) == 16


async def test_no_step_looks_at_idle_sessions():
    step = Adder()
    async with step.batcher(max_size=1001) as batcher, contextlib.AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(batcher.session()) for _ in range(1000)]
        await soon(lambda: batcher.stats().running == 1000)
        assert await sessions[500].submit(5) == 5
        await soon(lambda: not batcher._steps.roster.active)
    assert step.log == [[5]]


async def test_idle_sessions_leave_the_loop_asleep_even_after_a_stream():
    async with Adder().batcher() as batcher, batcher.session() as session:
        assert (await session.submit(1), await read(batcher, 2, 1)) == (1, [2])
        await soon(lambda: not loop_waker().gil_yielder._watching)


async def test_a_loop_that_never_sleeps_steps_aside_for_sessions_and_streams(spawn):
    spawn(keep_busy())
    with anyio.fail_after(PATIENCE):  # or each step takes seconds
        async with StreamBatcher(model) as batcher, batcher.session() as session:
            assert [await session.submit(1) for _ in range(20)] == await read(batcher, 1, 20)


async def test_a_step_has_its_sequences_in_the_order_of_their_admission(spawn):
    step = Adder(held=True)
    async with step.batcher() as batcher, batcher.session() as session:
        tasks = [spawn(read(batcher, 1, 2))]
        await soon(lambda: step.log)
        tasks += await in_order(spawn, session.submit(5))
        step.may_run.set()
        assert [await task for task in tasks] == [[1, 2], 5]
    assert step.log == [[None], [5, None]]


async def test_an_idle_session_that_is_left_after_its_loop_has_closed_frees_its_slot():
    def abandon():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            session = loop.run_until_complete(block.__aenter__())
            loop.run_until_complete(session.submit(1))
        eventually(lambda: batcher._steps.roster._parked)

    async with Adder().batcher(max_size=1) as batcher:
        block = batcher.session()
        await anyio.to_thread.run_sync(abandon)
        await block.__aexit__(GeneratorExit, None, None)
        await soon(lambda: not batcher.stats().running)


@pytest.mark.parametrize("moment", ["idle", "in a step", "queued"])
async def test_a_session_whose_loop_is_closed_under_it_gives_up_its_slot(moment):
    """Its idle timer was the loop's, and the batcher keeps its task from being collected."""

    async def converse():
        async with batcher.session() as session:
            if moment == "idle":
                await session.submit(1)
            has_begun.append(True)
            await (asyncio.Future() if moment == "idle" else session.submit(1))

    def abandon():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(converse())
            task._log_destroy_pending = False
            while not (has_begun and step.log):
                loop.run_until_complete(asyncio.sleep(0))
            if moment == "queued":
                loop.run_until_complete(soon(lambda: batcher.stats().queued))
        return weakref.ref(task)

    def is_collected():
        gc.collect()
        return abandoned() is None

    step, has_begun = Adder(held=moment != "idle"), []
    async with step.batcher(max_size=1) as batcher, contextlib.AsyncExitStack() as stack:
        if moment == "queued":
            _outputs = await stack.enter_async_context(batcher.stream(1, max_steps=1))
        abandoned = await anyio.to_thread.run_sync(abandon)
        step.may_run.set()
        with anyio.fail_after(PATIENCE):
            assert await read(batcher, 2, 1) == [2]
        await soon(is_collected)
    assert step.released == [0] * (3 if moment == "queued" else 2)
    assert batcher.stats().cancelled == 1


async def test_a_session_whose_loop_has_only_stopped_keeps_its_slot():
    def pause_and_go_on():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            session = loop.run_until_complete((block := batcher.session()).__aenter__())
            loop.run_until_complete(session.submit(1))
            eventually(lambda: batcher._steps.roster._parked)
            last_look = batcher._steps._next_look
            eventually(lambda: batcher._steps._next_look > last_look)
            total = loop.run_until_complete(session.submit(2))
            loop.run_until_complete(block.__aexit__(None, None, None))
        return total

    async with Adder().batcher() as batcher:
        assert await anyio.to_thread.run_sync(pause_and_go_on) == 3


async def test_an_idle_session_is_released_and_says_so():
    step = Adder(held=True)
    async with step.batcher(max_size=1) as batcher, batcher.session(idle_timeout=0.01) as session:
        threading.Timer(0.03, step.may_run.set).start()
        assert await session.submit(1) == 1  # which is not idle time, however long it takes
        assert await read(batcher, 2, 1) == [2]  # in the slot that it has lost
        for _ in range(2):
            with pytest.raises(ClosedError, match=r"idle for 0\.01 s"):
                await session.submit(1)
    assert batcher.stats().expired == 1


async def test_a_cancelled_input_is_withdrawn_unless_it_was_launched(spawn):
    step = Adder(held=True)
    async with step.batcher() as batcher, batcher.session() as session:
        launched, waiting, kept = await in_order(spawn, *map(session.submit, (1, 10, 100)))
        await soon(lambda: step.log)
        await launched.cancel()
        await waiting.cancel()
        step.may_run.set()
        assert await kept == 101


async def test_a_session_waits_for_a_slot(spawn):
    async with Adder().batcher(max_size=1) as batcher:
        async with batcher.session() as first:
            second = await (block := batcher.session()).__aenter__()
            task = spawn(second.submit(2))
            assert await first.submit(1) == 1
            assert await still_waiting(task)
        assert await task == 2
        await block.__aexit__(None, None, None)


async def test_an_error_ends_the_session_after_its_earlier_outputs(spawn):
    step = Adder(held=True)
    async with step.batcher() as batcher, batcher.session() as session:
        tasks = await in_order(spawn, *map(session.submit, (1, "text", 2)))
        step.may_run.set()
        first, bad, later = [await outcome(task) for task in tasks]
        with pytest.raises(ClosedError, match="failed with TypeError"):
            await session.submit(3)
    assert (first, type(bad), type(later)) == (1, TypeError, ClosedError)


@pytest.mark.parametrize("has_start", [False, True])
async def test_a_bad_first_input_fails_alone_only_in_start(has_start, spawn):
    step = Adder(held=True)
    async with step.batcher(start=step if has_start else None) as batcher:
        blocker = spawn(read(batcher, 1, 1))
        await soon(lambda: step.log)
        async with batcher.session() as a, batcher.session() as b:
            tasks = await in_order(spawn, a.submit(1), b.submit("text"))
            step.may_run.set()
            kinds = [type(await outcome(task)) for task in tasks]
        await blocker
    assert kinds == ([int, TypeError] if has_start else [BatchError] * 2)


async def test_an_output_may_be_none_and_a_step_may_finish_a_session():
    def step(sequences):
        if sequences[0].input == "bye":
            sequences[0].finish()
        return [None]

    async with StreamBatcher(step) as batcher, batcher.session() as session:
        assert [await session.submit(word) for word in ("hello", "bye")] == [None, None]
        with pytest.raises(ClosedError, match="has ended"):
            await session.submit("more")


async def test_a_sessions_inputs_are_bounded_and_leaving_fails_those_that_wait(spawn):
    step = Adder(held=True)
    async with step.batcher(max_buffer=2) as batcher:
        async with batcher.session() as session:
            tasks = await in_order(spawn, session.submit(1), session.submit(2))
            with pytest.raises(OverloadedError, match="max_buffer"):
                await session.submit(3)
        assert [type(await outcome(task)) for task in tasks] == [ClosedError] * 2
        step.may_run.set()


async def test_a_normal_exit_finishes_the_inputs_and_does_not_wait_for_more(spawn):
    async def talk():
        async with batcher.session(idle_timeout=None) as session, batcher.session():
            tasks.extend(await in_order(spawn, session.submit(1), session.submit(2)))
            await soon(lambda: batcher._requests.is_closed)
            with pytest.raises(ClosedError):
                await session.submit(3)
            step.may_run.set()
            await anyio.sleep_forever()

    step, tasks = Adder(held=True), []
    async with step.batcher(max_size=1) as batcher:
        spawn(talk())
        await soon(lambda: tasks)
    assert ([await task for task in tasks], step.released) == ([1, 3], [0, 0])


async def test_an_error_exit_fails_the_inputs(spawn):
    step = Adder(held=True)
    with pytest.raises(KeyError):
        async with step.batcher() as batcher:
            session = await batcher.session().__aenter__()
            tasks = await in_order(spawn, session.submit(1), session.submit(2))
            threading.Thread(target=lambda: eventually_closed(batcher, step)).start()
            raise KeyError
    assert [type(await outcome(task)) for task in tasks] == [ClosedError] * 2


def eventually_closed(batcher, step):
    eventually(lambda: batcher._supervisor.stopping)
    step.may_run.set()


async def test_inputs_are_moved_and_one_that_cannot_be_fails_alone(route, spawn):
    def step(sequences):
        assert may_run.wait(PATIENCE)
        return [(sequence.input.is_cuda, sequence.input) for sequence in sequences]

    may_run = threading.Event()
    async with StreamBatcher(step, device="cuda") as batcher:
        async with batcher.session() as a, batcher.session() as b:
            chunks = torch.ones(1), torch.zeros(1), torch.ones(1, device="meta")
            tasks = await in_order(
                spawn, a.submit(chunks[0]), a.submit(chunks[1]), b.submit(chunks[2])
            )
            may_run.set()
            first, second, bad = [await outcome(task) for task in tasks]
    assert (first, second, type(bad)) == ((True, 1), (True, 0), ValueError)


async def test_an_input_from_another_stream_holds_up_only_its_own_session(hold, spawn):
    @isolated
    async def on_the_side():
        with torch.cuda.stream(side):
            return await a.submit(full(7, 1))

    side = torch.cuda.Stream()
    gate = hold(side)
    batcher = StreamBatcher(lambda sequences: [sequence.input.clone() for sequence in sequences])
    async with batcher, batcher.session() as a, batcher.session() as b:
        held, behind = await in_order(spawn, on_the_side(), a.submit(full(8, 1)))
        assert await b.submit(full(1, 1)) == 1
        assert await still_waiting(held, behind)
        gate.open()
        assert (await held, await behind) == (7, 8)


async def test_a_stream_that_leaves_the_queue_lets_those_behind_it_in(spawn):
    async with Adder().batcher(cost=int, max_total_cost=10) as batcher, batcher.session(6) as idle:
        await idle.submit(1)
        costly, cheap = await in_order(spawn, read(batcher, 8, 1), read(batcher, 1, 1))
        assert await still_waiting(costly, cheap)
        await costly.cancel()
        assert await cheap == [1]
