"""What holds for a user's function wherever we call it: workers, `run` stages and batchers."""

import asyncio
import contextlib
import contextvars
import gc
import signal
import sys
import threading
import weakref
from unittest.mock import Mock

import pytest
import torch

from aiotensor import Batcher, Worker, isolated, pipeline, run_in_worker, to_host
from aiotensor._base import _torch_modes
from tests.helpers import LOOPS, PATIENCE, Model, collect, full, run, soon, turns
from tests.workers.callers import CALLERS

pytestmark = pytest.mark.anyio

each_caller = pytest.mark.parametrize("caller", CALLERS)


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.get_default_device(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )


def set_modes():
    torch.set_grad_enabled(not torch.is_grad_enabled())
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.float16)


def change_modes():
    set_modes()
    torch.autograd.graph.saved_tensors_hooks(id, id).__enter__()


@each_caller
async def test_the_modes_that_a_call_leaves_on_do_not_reach_the_next(caller):
    def fn(_):
        seen.append(modes())
        set_modes()
        torch.set_default_device("meta")

    seen = []
    async with caller(fn) as call:
        await call(0), await call(1)
    await run_in_worker(_torch_modes.reset_default_device)  # it also sets a global
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("block", "is_on"),
    [
        (torch.inference_mode, torch.is_inference_mode_enabled),
        (lambda: torch.device("meta"), lambda: torch.empty(0).is_meta),
        (torch.autograd.graph.save_on_cpu, lambda: bool(_torch_modes.saved_tensor_hooks())),
    ],
    ids=["inference", "device", "hooks"],
)
async def test_a_generators_block_lasts_through_its_steps_and_no_longer(block, is_on):
    def steps():
        with block():
            for _ in range(3):
                yield is_on()

    generator = steps()
    async with Worker() as worker:
        seen = [await worker.run(next, generator, "ended") for _ in range(4)]
        assert seen == [True, True, True, "ended"]
        assert not await worker.run(is_on)


async def test_a_decorated_generator_has_its_mode_in_every_step():
    @torch.inference_mode()
    def steps():
        while True:
            yield torch.is_inference_mode_enabled()

    generator = steps()
    for _ in range(3):
        assert await run_in_worker(next, generator)
        assert not await run_in_worker(torch.is_inference_mode_enabled)


async def test_a_function_mode_of_the_users_own_can_span_a_workers_calls():
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, recorder = [], Recorder()
    async with Worker() as worker:
        await worker.run(recorder.__enter__)
        await worker.run(torch.ones, 1)
        await worker.run(recorder.__exit__, None, None, None)
        await worker.run(torch.zeros, 1)
    assert torch.ones in seen
    assert torch.zeros not in seen


async def test_the_modes_that_an_async_batch_leaves_on_reach_nobody():
    async def fn(items):
        seen.append(modes())
        change_modes()
        await turns(1)
        return items

    seen = [modes()]
    async with Batcher(fn) as batcher:
        await batcher.submit(0), await batcher.submit(1)
    assert seen == [modes()] * 3


@each_caller
async def test_the_stream_that_a_call_leaves_current_does_not_reach_the_next(caller, route):
    def fn(_):
        stream = torch.cuda.current_stream()
        torch.cuda.set_stream(torch.cuda.Stream())
        return stream.stream_id

    async with caller(fn) as call:
        assert [await call(0), await call(1)] == [0, 0]


@each_caller
async def test_a_new_thread_count_reaches_a_thread_that_is_running(caller):
    before = torch.get_num_threads()
    async with caller(lambda _: (torch.ones(1 << 16).sum(), torch.get_num_threads())) as call:
        assert (await call(0))[1] == before
        torch.set_num_threads(before + 1)
        try:
            await call(1)  # a pipeline's stage runs ahead of its consumer
            assert (await call(2))[1] == before + 1
        finally:
            torch.set_num_threads(before)


async def test_a_new_thread_count_reaches_a_batcher_whose_queue_is_never_empty(spawn):
    before = torch.get_num_threads()
    model = Model("sync")
    async with Batcher(model.fn) as batcher:
        await model.queue_up(batcher, spawn, [0])
        torch.set_num_threads(before + 1)
        try:
            [last] = await model.queue_up(batcher, spawn, [1])
            model.release(lambda items: [torch.get_num_threads()] * len(items))
            assert await last == before + 1
        finally:
            torch.set_num_threads(before)


async def test_a_thread_count_that_a_call_sets_for_its_worker_stays():
    before = torch.get_num_threads()
    async with Worker() as worker:
        await worker.run(torch.set_num_threads, before + 1)
        count = await worker.run(torch.get_num_threads)
    torch.set_num_threads(before)
    assert count == before + 1


@each_caller
async def test_a_weight_that_another_thread_has_cast_is_not_reused(caller):
    def fn(_):
        with torch.inference_mode(False), torch.autocast("cpu", torch.float16):
            return str(model(x).dtype)

    def hold_the_other_cast():
        with torch.autocast("cpu", torch.bfloat16):
            model(x)
            cached.set()
            assert may_leave.wait(PATIENCE)

    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    cached, may_leave = threading.Event(), threading.Event()
    (other := threading.Thread(target=hold_the_other_cast)).start()
    try:
        await soon(cached.is_set)
        async with caller(fn) as call:
            assert await call(0) == "torch.float16"
    finally:
        may_leave.set()
        other.join()


async def test_two_workers_keep_their_callers_dtypes(spawn):
    def fn():
        first = model(x).dtype
        both_have_cast.wait(PATIENCE)
        return first, model(x).dtype

    @isolated
    async def call(dtype):
        async with Worker() as worker:
            with torch.autocast("cpu", dtype):
                return await worker.run(fn)

    model, x, both_have_cast = torch.nn.Linear(4, 4), torch.ones(2, 4), threading.Barrier(2)
    tasks = {dtype: spawn(call(dtype)) for dtype in (torch.float16, torch.bfloat16)}
    for dtype, task in tasks.items():
        assert await task == (dtype, dtype)


async def test_two_run_stages_can_be_in_their_functions_at_once():
    def meet(at):
        return lambda x: x if x != at else (both.wait(PATIENCE), x)[1]

    both = threading.Barrier(2)
    assert await collect(pipeline(range(2)).run(meet(1)).run(meet(0))) == [0, 1]


class Request:
    pass


request = contextvars.ContextVar("request")


async def abandon_many(start, spawn):
    """Returns how many of their contexts are still alive."""

    async def handler():
        request.set(own := Request())
        alive.add(own)
        del own
        await start()

    alive = weakref.WeakSet()
    tasks = [spawn(handler()) for _ in range(50)]
    await soon(lambda: len(alive) == 50)
    while tasks:
        await tasks.pop().cancel()
    await turns()
    gc.collect()
    return len(alive)


async def test_cancelled_calls_do_not_pile_up_behind_a_busy_worker(spawn):
    may_end = threading.Event()
    slow = spawn(run_in_worker(may_end.wait, PATIENCE))
    await turns()
    assert await abandon_many(lambda: run_in_worker(abs, 1), spawn) <= 1  # a loop keeps its last
    may_end.set()
    assert await slow


async def test_cancelled_downloads_do_not_pile_up_behind_a_busy_device(hold, spawn):
    t = full(1, 1 << 19)
    hold()
    assert await abandon_many(lambda: to_host(t), spawn) <= 1


async def serve_batches(interrupt):
    async def fn(items):
        interrupt()
        return items

    async with Batcher(fn) as batcher:
        while True:
            with contextlib.suppress(Exception):  # as a web framework does
                await batcher.submit(0)
            await turns(1)


async def read_until_a_break(stage, interrupt):
    """The consumer never gets as far as the item that was interrupted."""
    async with stage(pipeline(range(1000))).prefetch(16) as items:
        await anext(items)
        await soon(lambda: interrupt.called)
        await turns()  # uvloop cannot close if the program ends in the turn of the interrupt


async def map_ahead(interrupt):
    async def fn(x):
        return interrupt() if x == 8 else x

    await read_until_a_break(lambda p: p.map(fn, on_error=print), interrupt)


async def pipe_ahead(interrupt):
    async def fn(items):
        async for x in items:
            yield interrupt() if x == 8 else x

    await read_until_a_break(lambda p: p.pipe(fn), interrupt)


async def source_ahead(interrupt):
    async def source():
        for x in range(1000):
            yield interrupt() if x == 8 else x

    await read_until_a_break(lambda _: pipeline(source), interrupt)


@pytest.fixture
def exit_on_sigterm():
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    yield
    signal.signal(signal.SIGTERM, previous)


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("body", [serve_batches, map_ahead, pipe_ahead, source_ahead])
@pytest.mark.parametrize(
    ("interrupt", "kind"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
        (raise_keyboard_interrupt, KeyboardInterrupt),
    ],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_a_signal_inside_an_async_function_ends_the_program(
    loop, body, interrupt, kind, exit_on_sigterm
):
    with pytest.raises(kind):
        run(loop, lambda: body(Mock(side_effect=interrupt)))
    assert asyncio._get_running_loop() is None
