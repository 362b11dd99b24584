"""What is particular to a loop: its own tools, its closing, and there being several."""

import asyncio
import concurrent.futures
import gc
import sys
import time
import weakref
from functools import partial
from types import ModuleType, SimpleNamespace

import anyio
import pytest
import torch
import uvloop
from torch.multiprocessing.reductions import StorageWeakRef

import aiotensor
from aiotensor import fence, on_ready_event, ready
from aiotensor._base._core import MOST_PER_TURN
from aiotensor._completion.loops import loop_waker
from tests.helpers import PATIENCE, descriptors, eventually, full, no_gc, other_work, turns

asyncio_loops = pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])


def run_on(anyio_backend, function):
    name, options = anyio_backend if isinstance(anyio_backend, tuple) else (anyio_backend, None)
    return anyio.run(function, backend=name, backend_options=options)


@pytest.mark.asyncio
async def test_asyncio_takes_it_wherever_it_takes_a_coroutine(hold):
    gate, t = hold(), full(1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ready(t), 0.001)
    async with asyncio.TaskGroup() as group:
        task = group.create_task(ready(t))
        gathered = asyncio.gather(ready(t), fence(t), asyncio.wait_for(fence(t), PATIENCE))
        asyncio.get_running_loop().call_soon(gate.open)
    assert all(result is t for result in [task.result(), *await gathered])


@pytest.mark.asyncio
@pytest.mark.parametrize("steps", [0, 1])
async def test_task_cancel_keeps_the_tensor_until_the_device_is_done(steps, hold):
    with no_gc():
        gate, t = hold(), full(1)
        alive, task = weakref.ref(t), asyncio.create_task(ready(t))
        del t
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        del task
        await other_work()
        assert alive() is not None
        gate.open()
        eventually(lambda: alive() is None)


@pytest.mark.asyncio
async def test_a_cancel_that_lands_after_the_work_has_finished(wake):
    future = torch.futures.Future()
    cancelled, kept = (asyncio.create_task(ready(future)) for _ in range(2))
    await asyncio.sleep(0)
    future.set_result(None)
    assert on_ready_event(future).wait(PATIENCE)
    cancelled.cancel()
    assert await kept is future
    assert cancelled.cancelled()


def test_a_wait_that_timed_out_leaves_nothing_for_the_next_loop(anyio_backend, hold, capfd):
    gate, tensors = hold(), [full(1)]
    alive = weakref.ref(tensors[0])

    async def give_up():
        with anyio.move_on_after(0.005) as scope:
            await ready(tensors.pop())
        return scope.cancelled_caught

    async def again():
        torch.cuda._sleep(1_000_000)
        return (await ready(full(2))).tolist()

    assert run_on(anyio_backend, give_up)
    gate.open()
    assert run_on(anyio_backend, again) == [2] * 4
    gc.collect()  # trio's Cancelled is in a cycle
    eventually(lambda: alive() is None)
    assert capfd.readouterr() == ("", "")


@asyncio_loops
def test_a_loop_that_is_closed_with_a_task_asleep(new_loop, hold):
    gate, t, loop = hold(), full(1), new_loop()
    # The collector clears references to the tensor itself, before a finalizer can save it.
    alive, task = StorageWeakRef(t.untyped_storage()), loop.create_task(ready(t))
    task._log_destroy_pending = False
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    del t, task, loop
    gc.collect()
    assert not alive.expired()
    gate.open()
    eventually(lambda: gc.collect() is not None and alive.expired())


@asyncio_loops
def test_a_loop_that_is_stopped_and_run_again(new_loop, wake):
    future, loop = torch.futures.Future(), new_loop()
    task = loop.create_task(ready(future))
    loop.run_until_complete(asyncio.sleep(0))
    future.set_result(None)
    assert loop.run_until_complete(task) is future
    loop.close()


def test_closed_loops_give_back_their_descriptors(anyio_backend):
    async def main():
        future = torch.futures.Future()
        with anyio.move_on_after(0):
            await ready(future)

    run_on(anyio_backend, main)
    gc.collect()
    before = descriptors()
    for _ in range(30):
        run_on(anyio_backend, main)
    gc.collect()
    assert descriptors() <= before


def test_loops_on_several_threads_share_a_stream_and_a_fence(hold):
    gate = hold()
    shared = fence(full(0))

    async def main():
        await shared
        for i in range(100):
            torch.cuda._sleep(10_000)
            assert (await ready(full(i).to("cpu", non_blocking=True))).tolist() == [i] * 4
        return i

    loops = ["asyncio", ("asyncio", {"use_uvloop": True}), "trio"] * 2
    with concurrent.futures.ThreadPoolExecutor(len(loops)) as pool:
        results = pool.map(run_on, loops, [main] * len(loops))
        gate.open()
        assert list(results) == [99] * len(loops)


@pytest.mark.parametrize("route", ["native"], indirect=True)
@asyncio_loops
def test_the_descriptor_needs_no_gil_and_no_call_from_a_thread(new_loop, hold):
    async def main():
        gate = hold()
        task = asyncio.create_task(ready(full(1)))
        waker = loop_waker()
        while not waker._sleepers:
            await turns()
        gate.open()
        deadline = time.monotonic() + PATIENCE
        while not (tokens := waker._mailbox.take()):  # keeps the GIL throughout
            assert time.monotonic() < deadline
        waker._mailbox.post(*tokens)
        await task

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(main())
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("reason", ["asked for", "no descriptors"])
def test_a_burst_takes_one_threadsafe_call(reason, monkeypatch):
    calls = []

    class Loop(asyncio.SelectorEventLoop):
        def call_soon_threadsafe(self, *args, **kwargs):
            calls.append(args)
            return super().call_soon_threadsafe(*args, **kwargs)

    def unsupported(*args):
        raise NotImplementedError

    if reason == "asked for":
        monkeypatch.setenv("AIOTENSOR_WAKE", "callback")
    else:
        Loop.add_reader = unsupported

    async def main():
        future = torch.futures.Future()
        shared = fence(future)
        tasks = [asyncio.ensure_future(shared) for _ in range(100)]
        await asyncio.sleep(0)
        delivered = on_ready_event(shared)  # behind the tasks
        future.set_result(None)
        assert delivered.wait(PATIENCE)
        await asyncio.gather(*tasks)
        return len(calls)

    with asyncio.Runner(loop_factory=Loop) as runner:
        assert runner.run(main()) == 1


def test_trio_clean_up_can_wait_while_the_run_is_ending(wake):
    import trio

    future, finished = torch.futures.Future(), []

    async def system_task():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                trio.lowlevel.current_trio_token().run_sync_soon(future.set_result, None)
                finished.append(await ready(future))

    async def main():
        await ready(torch.ones(1))
        trio.lowlevel.spawn_system_task(system_task)

    trio.run(main)
    assert finished == [future]


def test_a_wrong_wake_setting_is_named(monkeypatch):
    monkeypatch.setenv("AIOTENSOR_WAKE", "fast")
    with pytest.raises(ValueError, match="descriptor or callback, not 'fast'"):
        asyncio.run(ready(torch.ones(1)))


@pytest.mark.parametrize("name", ["trio", "numpy", "jax", "torch_xla"])
def test_a_library_that_another_thread_is_importing(name, monkeypatch):
    async def main():
        async with aiotensor.Batcher(list) as batcher:
            return await batcher.submit(await ready([torch.ones(1), SimpleNamespace()]))

    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert asyncio.run(main())[0] == 1


@pytest.mark.anyio
async def test_a_posted_call_that_raises_spares_the_next(caplog):
    waker, ran = loop_waker(), anyio.Event()
    waker.call_soon({}.popitem)
    waker.call_soon(ran.set)
    with anyio.fail_after(PATIENCE):
        await ran.wait()
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]
    caplog.clear()


@pytest.mark.anyio
async def test_a_call_that_is_posted_again_before_its_turn_is_made_once(wake):
    waker, ran, calls = loop_waker(), anyio.Event(), []

    def call():
        calls.append(len(calls))
        if len(calls) == 1:
            waker.call_soon(call)  # its turn has begun, so this one counts
            waker.call_soon(ran.set)

    waker.call_soon(call)
    waker.call_soon(call)
    with anyio.fail_after(PATIENCE):
        await ran.wait()
    assert calls == [0, 1]


@pytest.mark.asyncio
async def test_a_burst_of_calls_from_a_thread_is_made_in_order_over_several_turns(wake):
    waker, made, count = loop_waker(), [], 3 * MOST_PER_TURN

    def post():
        for number in range(count):
            waker.call_soon(partial(made.append, number))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(post).result()
    async with asyncio.timeout(PATIENCE):
        while (before := len(made)) < count:
            await asyncio.sleep(0)
            assert len(made) - before <= MOST_PER_TURN
    assert made == list(range(count))


def test_trio_takes_posted_calls_while_the_run_is_ending(wake):
    import trio

    finished = []

    async def system_task():
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(PATIENCE) as scope:
                scope.shield = True
                for _ in range(3):  # before and after the waker's own tasks have ended
                    loop_waker().call_soon((ran := trio.Event()).set)
                    await ran.wait()
                finished.append(True)

    async def main():
        loop_waker()
        trio.lowlevel.spawn_system_task(system_task)

    trio.run(main)
    assert finished
