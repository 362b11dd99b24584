import asyncio
import concurrent.futures
import contextlib
import contextvars
import ctypes
import threading
import types
import weakref
from functools import partial

import anyio
import pytest
import torch

from aiotensor import ClosedError, Worker, ready, run_in_worker, to_device, tolist
from tests.helpers import PATIENCE, full, no_gc, soon, still_waiting, turns

pytestmark = pytest.mark.anyio

variable = contextvars.ContextVar("variable", default="unset")


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        (torch.ones(1, 1, device="cpu") @ torch.ones(1, 1, device="cpu")).dtype,
        torch.empty(0).device,
        variable.get(),
    )


class Blocker:
    """A function that stays running until it is released."""

    def __init__(self):
        self.started, self.release, self.finished = (threading.Event() for _ in range(3))

    def __call__(self):
        self.started.set()
        assert self.release.wait(PATIENCE)
        self.finished.set()
        return "released"


async def test_a_call_sees_its_callers_modes_each_time():
    blocks = [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.half)]
    seen = set()
    for block in [*blocks, lambda: torch.device("meta")]:
        for enter in (block, contextlib.nullcontext):
            with enter():
                assert await run_in_worker(modes) == modes()
                seen.add(modes())
    assert len(seen) == 5
    variable.set("mine")
    assert (await run_in_worker(modes))[-1] == "mine"


async def test_a_mode_that_a_call_leaves_on_does_not_reach_the_next():
    def spoil():
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        torch.set_default_device("meta")
        variable.set("spoilt")

    async with Worker() as worker:
        await worker.run(spoil)
        assert await worker.run(modes) == modes()


async def test_a_call_sees_its_callers_stream(route):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert await run_in_worker(torch.cuda.current_stream) == side
    assert await run_in_worker(torch.cuda.current_stream) == torch.cuda.default_stream()


@pytest.mark.two_devices
async def test_a_call_sees_its_callers_device(route):
    with torch.cuda.device(1):
        assert (await run_in_worker(full, 1)).device.index == 1
    assert (await run_in_worker(full, 1)).device.index == 0


async def test_the_next_call_starts_before_the_last_result_is_ready(hold, spawn):
    gate, launched = hold(), []

    def launch(i):
        launched.append(threading.current_thread())
        return {"out": full(i)}

    async with Worker() as worker:
        calls = []
        for i in range(3):
            calls.append(spawn(worker.run(launch, i)))
            await soon(lambda i=i: len(launched) > i)
        assert await still_waiting(*calls)
        gate.open()
        assert [(await call)["out"].tolist()[0] for call in calls] == [0, 1, 2]
    [thread] = set(launched)
    assert not thread.is_alive()


async def test_a_full_launch_queue_stays_off_the_loop(hold, spawn):
    gate = hold()
    call = spawn(run_in_worker(lambda: [full(i) for i in range(1500)][-1]))
    assert await still_waiting(call)
    gate.open()
    assert await tolist(await call) == [1499] * 4


async def test_a_pinned_argument_is_valid_on_the_host(hold, spawn):
    gate = hold()
    call = spawn(run_in_worker(torch.Tensor.tolist, full(7).to("cpu", non_blocking=True)))
    assert await still_waiting(call)
    gate.open()
    assert await call == [7] * 4


async def test_with_its_own_stream_a_call_waits_for_its_arguments(hold, spawn):
    side, t = torch.cuda.Stream(), full(0)
    gate = hold()
    t.fill_(8)
    async with Worker(stream=side) as worker:
        call = spawn(worker.run(lambda t: (t.clone(), torch.cuda.current_stream()), t))
        assert await still_waiting(call)
        gate.open()
        copy, stream = await call
    assert (await tolist(copy), stream) == ([8] * 4, side)


async def test_with_its_own_stream_a_result_is_safe_to_drop(hold):
    side = torch.cuda.Stream()
    async with Worker(stream=side) as worker:
        result = await worker.run(full, 1)
    gate = hold()
    read = result.clone()
    del result
    with torch.cuda.stream(side):
        overwrites = [full(2) for _ in range(8)]
    side.synchronize()
    gate.open()
    assert await tolist(read) == [1] * 4, overwrites


async def test_a_cancelled_call_keeps_its_arguments_for_the_device(hold, spawn):
    side, t, launched = torch.cuda.Stream(), full(1), threading.Event()
    alive, gate = weakref.ref(t), hold(side)
    with no_gc():
        async with Worker(stream=side) as worker:
            call = spawn(worker.run(lambda t: (t.clone(), launched.set()), t))
            del t
            await soon(launched.is_set)
            await call.cancel()
        assert alive() is not None
        gate.open()
        await soon(lambda: alive() is None)


async def test_an_argument_outlives_a_cancelled_call_on_the_callers_stream(hold, spawn):
    await run_in_worker(torch.clone, t := full(1))
    alive, gate = weakref.ref(t), hold()
    with no_gc():
        async with Worker() as worker:
            call = spawn(worker.run(torch.clone, t))
            del t
            await worker_has_returned(worker, spawn)
            await call.cancel()
        assert alive() is not None
        gate.open()
        await soon(lambda: alive() is None)


async def test_cancelling_drops_a_queued_call_and_lets_a_started_one_finish(wake, spawn):
    blocker, ran = Blocker(), []
    async with Worker() as worker:
        running = spawn(worker.run(blocker))
        await soon(blocker.started.is_set)
        queued = spawn(worker.run(ran.append, "queued"))
        await turns()
        await queued.cancel()
        await running.cancel()
        blocker.release.set()
        await worker.run(ran.append, "next")
    assert blocker.finished.is_set()
    assert ran == ["next"]


async def test_a_call_from_a_cancelled_scope_never_starts():
    ran = []
    for _ in range(20):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await run_in_worker(ran.append, 1)
    await run_in_worker(ran.append, 2)
    assert ran == [2]


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(1)])
async def test_an_error_is_raised_as_itself(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        await run_in_worker(fail)
    assert caught.value is error
    assert await run_in_worker(max, 1, 2) == 2


async def test_stop_iteration_does_not_hang_the_caller():
    with pytest.raises(RuntimeError, match="StopIteration"):
        await run_in_worker(next, iter(()))


async def test_a_worker_keeps_nothing_of_a_call():
    def fail(t):
        raise KeyError

    with no_gc():
        t = torch.ones(1)
        result = await run_in_worker(torch.clone, t)
        with contextlib.suppress(KeyError):
            await run_in_worker(fail, t)
        alive = [weakref.ref(t), weakref.ref(result)]
        del t, result
        await soon(lambda: not any(ref() is not None for ref in alive))


async def test_a_normal_exit_finishes_what_was_accepted(spawn):
    blocker = Blocker()
    async with Worker() as worker:
        calls = [spawn(worker.run(blocker)), spawn(worker.run(abs, -1))]
        await turns()
        threading.Timer(0.01, blocker.release.set).start()
    assert blocker.finished.is_set()
    assert [await call for call in calls] == ["released", 1]
    with pytest.raises(ClosedError, match="inside its `async with`"):
        await worker.run(abs, 1)


@pytest.mark.parametrize("how", ["error", "cancel"])
async def test_any_other_exit_fails_what_has_not_started(how, spawn):
    blocker = Blocker()

    async def release_after(task):
        with pytest.raises(ClosedError):
            await task
        blocker.release.set()

    with contextlib.suppress(KeyError), anyio.CancelScope() as scope:
        async with Worker() as worker:
            running = spawn(worker.run(blocker))
            await soon(blocker.started.is_set)
            releaser = spawn(release_after(spawn(worker.run(abs, -1))))
            await turns()
            if how == "error":
                raise KeyError
            scope.cancel()
    assert blocker.finished.is_set()
    assert await running == "released"
    await releaser


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_task_cancel_waits_for_the_running_call():
    blocker = Blocker()

    async def main():
        async with Worker() as worker:
            await worker.run(blocker)

    task = asyncio.create_task(main())
    await soon(blocker.started.is_set)
    task.cancel()
    await turns()
    assert not task.done()
    blocker.release.set()
    await asyncio.wait([task])
    assert task.cancelled()


async def test_misuse_says_what_to_write():
    with pytest.raises(TypeError, match="without calling it"):
        await run_in_worker(torch.ones(1))
    with pytest.raises(TypeError, match="await it directly"):
        await run_in_worker(turns)
    with pytest.raises(TypeError, match="returned a coroutine"):
        await run_in_worker(lambda: turns())
    with pytest.raises(TypeError, match="stream= must be"):
        Worker(stream="cuda")
    worker = Worker()
    with pytest.raises(RuntimeError, match="async with"):
        await worker.run(abs, 1)
    async with worker:
        with pytest.raises(RuntimeError, match="in use already"):
            await worker.__aenter__()


@pytest.mark.parametrize(
    "bind", [partial, lambda fn, t: partial(fn, input=t), lambda _, t: t.clone]
)
async def test_what_a_function_has_bound_counts_as_an_argument(bind, hold, spawn):
    gate = hold()
    call = spawn(run_in_worker(bind(torch.clone, full(5).to("cpu", non_blocking=True))))
    assert await still_waiting(call)
    gate.open()
    assert (await call).tolist() == [5] * 4


async def test_a_bound_tensor_outlives_its_use_on_the_workers_stream(hold, spawn):
    side, launched = torch.cuda.Stream(), threading.Event()
    gate = hold(side)
    async with Worker(stream=side) as worker:
        call = spawn(worker.run(partial(lambda t: (t.clone(), launched.set())[0], t=full(1))))
        await soon(launched.is_set)
        assert await still_waiting(call)
        reused = [full(2) for _ in range(8)]
        await ready(reused)
        gate.open()
        assert await tolist(await call) == [1] * 4


async def test_a_future_in_a_results_attributes_is_not_waited_for():
    client = types.SimpleNamespace(next_reply=torch.futures.Future())
    with anyio.fail_after(PATIENCE):
        assert await run_in_worker(lambda: client) is client


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_call_cannot_wait_for_its_own_worker():
    with pytest.raises(RuntimeError, match="its own worker"):
        await run_in_worker(lambda: asyncio.run(run_in_worker(abs, 1)))


def test_a_plain_with_says_what_to_write():
    with pytest.raises(TypeError, match="Worker with `async with`"), Worker():
        pass


async def test_with_its_own_stream_a_call_is_waited_for_whatever_it_returns(hold, spawn):
    gate = hold(side := torch.cuda.Stream())
    async with Worker(stream=side) as worker:
        call = spawn(worker.run(abs, 1))
        await worker_has_returned(worker, spawn)
        assert await still_waiting(call)
        gate.open()
        assert await call == 1


async def test_a_call_is_waited_for_by_way_of_its_arguments(hold, spawn):
    gate = hold()
    async with Worker() as worker:
        call = spawn(worker.run(len, full(1)))
        await worker_has_returned(worker, spawn)
        assert await still_waiting(call)
        gate.open()
        assert await call == 4


async def worker_has_returned(worker, spawn):
    """From the calls that were spawned before this."""
    await turns()
    spawn(worker.run((reached := threading.Event()).set))
    await soon(reached.is_set)


async def test_a_call_finds_a_cuda_context_on_its_thread(route):
    def context():  # without one, cuBLAS warns
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(found := ctypes.c_void_p()))
        return found.value

    async with Worker() as worker:
        assert await worker.run(context) is not None


async def test_a_call_from_another_loop_just_as_the_block_ends(monkeypatch):
    def pause(*_):
        checked.set()
        assert left.wait(PATIENCE)

    checked, left = threading.Event(), threading.Event()
    monkeypatch.setattr("aiotensor._workers.worker.require_plain_function", pause)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        async with Worker() as worker:
            late = threads.submit(asyncio.run, worker.run(int))
            await soon(checked.is_set)
        left.set()
        assert type(late.exception(PATIENCE)) is ClosedError


def cross_streams_after_a_wait_on_the_per_thread_stream():
    async def main():
        x = full(1)
        await ready(torch.cuda.ExternalStream(2))
        async with Worker(stream=torch.cuda.Stream()) as worker:
            assert (await worker.run(x.clone)).tolist() == x.tolist()

    anyio.run(main)


def test_a_result_crosses_streams_after_a_wait_on_the_per_thread_stream(route, child):
    child(cross_streams_after_a_wait_on_the_per_thread_stream)


@pytest.mark.parametrize("how", ["worker", "upload"])
async def test_a_moved_modules_buffers_can_be_swapped(how, route):
    module = torch.nn.Module()
    module.register_buffer("mean", torch.ones(4))
    async with Worker(stream=torch.cuda.Stream()) as worker:
        moving = worker.run(module.cuda) if how == "worker" else to_device(module, "cuda")
        moved = await moving
    assert weakref.getweakrefs(moved.mean) == []  # which is what `swap_tensors` requires
    assert moved.mean.tolist() == [1] * 4
