"""What takes a whole process: import, exit, Ctrl-C, fork, faults, and use of resources."""

import asyncio
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from functools import partial

import anyio
import pytest
import torch
import uvloop

import aiotensor
from aiotensor import ClosedError, DeviceError, fence, on_ready_callback, ready, run_in_worker
from aiotensor._base import _core
from aiotensor._base.shutdown import at_exit
from aiotensor.backends._fenced_stream import FencedStream
from tests.children import ROOT
from tests.cudasim import SIMULATED, stat
from tests.cudasim.gate import Gate
from tests.helpers import LOOPS, PATIENCE, eventually, full, native_threads, run, turns
from tests.layers import chain


def test_import_starts_nothing():
    script = (
        "import os, sys, torch\n"
        "threads = os.listdir('/proc/self/task')\n"
        "import aiotensor\n"
        "assert os.listdir('/proc/self/task') == threads\n"
        "assert not {'trio', 'uvloop', 'transformers', 'jax', 'torch_xla'} & set(sys.modules)\n"
        "import asyncio\n"
        "asyncio.run(aiotensor.run_in_worker(torch.clone, torch.ones(1)))\n"
        "asyncio.run(aiotensor.to_host(torch.ones(1)))\n"
        "assert not torch.cuda.is_initialized()\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def use_only_the_second_device():
    async def main():
        t = await aiotensor.to_device([torch.ones(4), torch.ones(1 << 20)], "cuda:1")
        await ready([t, torch.cuda.current_stream(1)])
        await aiotensor.to_host(await run_in_worker(torch.clone, t[1]))

    asyncio.run(main())
    assert [torch._C._cuda_hasPrimaryContext(i) for i in range(2)] == [False, True]


@pytest.mark.two_devices
def test_a_device_that_is_not_in_use_is_never_started(route, child):
    child(use_only_the_second_device)


def wait_without_a_driver():
    def fail():
        raise RuntimeError("libcuda.so.1: no such file")

    aiotensor._base._core.open_driver = fail
    gate = Gate()
    placed = fence(full(1))
    assert not placed.done()
    gate.open()
    placed.wait()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("setting", "status", "message"),
    [
        ("auto", 0, "waiting on torch's events"),
        ("cuda", 1, "AIOTENSOR_BACKEND=cuda cannot be used: libcuda"),
        ("best", 1, "auto, cuda or accelerator, not 'best'"),
    ],
)
def test_the_choice_of_back_end(setting, status, message, child, monkeypatch):
    monkeypatch.setenv("AIOTENSOR_BACKEND", setting)
    assert message in child(wait_without_a_driver, status=status, quiet=False).stderr


async def cost_of_half_a_second():
    """Seconds of CPU, and the event queries that the simulator has counted."""
    cpu, queries = time.process_time(), stat("event_queries") if SIMULATED else 0
    await asyncio.sleep(0.5)
    return time.process_time() - cpu, stat("event_queries") - queries if SIMULATED else 0


def hold_waits_and_then_rest(one_core):
    if one_core:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    async def main():
        t = full(1)
        torch.cuda._sleep(1_500_000_000)
        tasks = [asyncio.create_task(ready(t)) for _ in range(100)]
        await asyncio.sleep(0.1)
        cpu, queries = await cost_of_half_a_second()
        assert cpu < 0.1  # anything that spins takes five times that
        assert queries < 1000  # about one a millisecond, however many wait
        await asyncio.gather(*tasks)
        await asyncio.sleep(0.1)
        cpu, queries = await cost_of_half_a_second()
        assert cpu < 0.05
        assert queries == 0

    asyncio.run(main())
    eventually(lambda: not native_threads("aiotensor") and threading.active_count() == 1)


@pytest.mark.parametrize("one_core", [False, True])
def test_waiting_takes_little_cpu_and_rest_takes_none(one_core, route, child):
    child(hold_waits_and_then_rest, one_core)


def hold_many_waits():
    async def main():
        t = full(1)
        streams = [torch.cuda.Stream() for _ in range(30)]
        gate = Gate()  # only one, since each keeps a thread of the simulator awake
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        threads = native_threads()
        tasks = []

        async def add_waits(count):
            tasks.extend(
                asyncio.create_task(ready(t, stream=streams[i % 30])) for i in range(count)
            )
            await turns()

        await add_waits(95_000)
        tracemalloc.start()  # which is too slow for all of them
        await add_waits(5_000)
        assert tracemalloc.get_traced_memory()[0] / 5_000 < 2500
        tracemalloc.stop()
        assert native_threads() == threads + 1
        gate.open()
        assert all(result is t for result in await asyncio.gather(*tasks))

    uvloop.run(main())


@pytest.mark.parametrize("route", ["native"], indirect=True)
def test_a_hundred_thousand_waits_on_thirty_streams_take_one_thread(route, child):
    child(hold_many_waits)


def fault_with_waiters(loop):
    async def fails(awaitable):
        with pytest.raises(DeviceError, match=r"cuda:0 failed: .*assert"):
            await awaitable
        failed.append(awaitable)

    async def main():
        bad, t, side = full(0, 1), await aiotensor.to_device(torch.ones(4), "cuda"), stream()
        large, gate = full(1, 1 << 20), Gate()
        Gate(side)
        torch._assert_async(bad)
        event = side.record_event()
        waits = [ready(t), ready(side), ready(event), aiotensor.item(t[0])]
        waits.append(aiotensor.to_host(large))
        on_ready_callback(t, print, on_error=errors.append)
        flag = aiotensor.on_ready_event(t)
        async with anyio.create_task_group() as group:
            for wait in waits:
                group.start_soon(fails, wait)
            await anyio.wait_all_tasks_blocked()
            gate.open()
        later = [ready(t), ready(event), aiotensor.to_host(t), run_in_worker(lambda: t)]
        for wait in [*later, aiotensor.to_device(torch.ones(4), "cuda")]:
            await fails(wait)
        with pytest.raises(DeviceError):
            fence(t).wait()
        assert flag.wait(PATIENCE)

    failed, errors, stream = [], [], torch.cuda.Stream
    run(loop, main)
    eventually(lambda: errors)
    assert (len(failed), [type(error) for error in errors]) == (10, [DeviceError])
    print("finished")


@pytest.mark.parametrize("loop", LOOPS)
def test_a_fault_reaches_every_waiter(loop, route, child):
    assert child(fault_with_waiters, loop, quiet=False).stdout == "finished\n"


def fault_as_a_copy_starts():
    def fault_and_place(*args):
        FencedStream.place = real_place
        torch._assert_async(full(0, 1))
        with contextlib.suppress(torch.AcceleratorError):
            torch.cuda.synchronize()
        return real_place(*args)

    real_place, FencedStream.place = FencedStream.place, fault_and_place
    with pytest.raises(DeviceError):
        asyncio.run(aiotensor.to_host(full(1)))


def test_a_fault_in_the_middle_of_a_copy_does_not_abort(route, child):
    child(fault_as_a_copy_starts, quiet=False)


def drop_an_upload_before_the_fault_is_noticed():
    uploaded = asyncio.run(aiotensor.to_device([torch.ones(4), torch.ones(1 << 20)], "cuda"))
    zero = full(0, 1)
    del uploaded[0]  # which leaves torch an event to query at its next allocation
    torch._assert_async(zero)
    with contextlib.suppress(torch.AcceleratorError):
        torch.cuda.synchronize()
    del uploaded
    for _ in range(3):
        with pytest.raises(DeviceError):
            asyncio.run(aiotensor.to_device(torch.ones(1 << 20), "cuda"))


@pytest.mark.parametrize("route", ["native"], indirect=True)
def test_an_unnoticed_fault_crashes_neither_a_free_nor_an_upload(route, child):
    child(drop_an_upload_before_the_fault_is_noticed, quiet=False)


def drop_a_result_before_the_fault_is_noticed(kind):
    async def call():
        async with aiotensor.Worker(stream=torch.cuda.Stream()) as worker:
            return await worker.run(full, 1)

    async def request():
        async with aiotensor.Batcher(list, to_host=False) as batcher:
            with torch.cuda.stream(torch.cuda.Stream()):
                return await batcher.submit(full(1))

    async def stream():
        async with aiotensor.StreamBatcher(lambda _: [full(1)], to_host=False) as batcher:
            with torch.cuda.stream(torch.cuda.Stream()):
                async with batcher.stream(None, max_steps=1) as outputs:
                    return await anext(outputs)

    async def item():
        async with aiotensor.pipeline([1]).run(full) as items:
            with torch.cuda.stream(torch.cuda.Stream()):
                return await anext(items)

    async def main():
        results.append(await ways[kind]())

    ways, results, zero = (
        {way.__name__: way for way in (call, request, stream, item)},
        [],
        full(0, 1),
    )
    asyncio.run(main())
    dropped = weakref.ref(results[0])
    torch._assert_async(zero)
    with contextlib.suppress(torch.AcceleratorError):
        torch.cuda.synchronize()
    results.clear()
    gc.collect()
    assert dropped() is None


@pytest.mark.parametrize("route", ["native"], indirect=True)
@pytest.mark.parametrize("kind", ["call", "request", "stream", "item"])
def test_an_unnoticed_fault_does_not_crash_the_free_of_another_streams_result(kind, route, child):
    child(drop_a_result_before_the_fault_is_noticed, kind, quiet=False)


def fault_inside_a_call():
    def fault():
        torch._assert_async(full(0, 1))
        torch.cuda.synchronize()

    async def main():
        uploaded = await aiotensor.to_device(torch.ones(4), "cuda")
        with pytest.raises(DeviceError):
            await run_in_worker(fault)
        del uploaded

    asyncio.run(main())


def test_a_fault_that_torch_reports_to_a_call_does_not_abort(route, child):
    child(fault_inside_a_call, quiet=False)


async def made_on_another_stream():
    async with aiotensor.Worker(stream=torch.cuda.Stream()) as worker:
        return await worker.run(full, 1)


def free_after_a_fault(kind):
    async def main():
        tensor = torch.ones(1 << 18).pin_memory()
        if kind == "awaited":
            tensor.copy_(full(1, 1 << 18), non_blocking=True)
        elif kind == "uploaded from":
            await aiotensor.to_device(tensor, "cuda")
        elif kind == "uploaded":
            tensor = await aiotensor.to_device(torch.ones(4), "cuda")
        elif kind == "computed":
            tensor = await made_on_another_stream()
        else:
            with aiotensor.offload(min_bytes=0):
                tensor = chain(2, id)
        torch._assert_async(zero)
        with contextlib.suppress(DeviceError):
            await ready(tensor if kind == "awaited" else zero)
            sys.exit(1)

    zero = full(0, 1)
    asyncio.run(main())
    gc.collect()


@pytest.mark.parametrize("kind", ["awaited", "uploaded", "uploaded from", "computed", "offloaded"])
def test_dropping_a_tensor_after_a_fault_does_not_abort(kind, route, child):
    child(free_after_a_fault, kind, quiet=False)


def exit_in_the_middle(device):
    started, matrix = threading.Event(), torch.ones(200, 200)

    def compute():
        started.set()
        for _ in range(100):
            matrix @ matrix
        print("running call finished")

    async def main():
        if device == "cuda":
            Gate()
        pending = full(1) if device == "cuda" else torch.futures.Future()
        threading.Thread(target=fence(pending).wait, daemon=True).start()
        tasks = [asyncio.create_task(c) for c in (ready(pending), run_in_worker(compute))]
        await asyncio.sleep(0)
        assert started.wait(PATIENCE)
        return tasks

    asyncio.run(main())


@pytest.mark.timeout(300)
def test_exit_with_a_wait_pending_and_a_call_running(route, child, pytestconfig):
    for _ in range(50 if route == "native" and pytestconfig.getoption("--all") else 3):
        assert child(exit_in_the_middle, "cuda").stdout == "running call finished\n"


def test_exit_on_the_cpu(child):
    for _ in range(5):
        assert child(exit_in_the_middle, "cpu").stdout == "running call finished\n"


def exit_with_a_call_queued():
    started, queued = threading.Event(), threading.Event()

    def outlast_the_queue():
        started.set()
        eventually(lambda: aiotensor._workers.jobs._exiting)

    async def main():
        calls = run_in_worker(outlast_the_queue), run_in_worker(print, "queued call ran")
        both = asyncio.gather(*calls, return_exceptions=True)
        await turns()
        queued.set()
        await both

    threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
    assert started.wait(PATIENCE)
    assert queued.wait(PATIENCE)
    sys.exit(7)


def test_exit_drops_queued_calls_and_keeps_its_status(child):
    ended = child(exit_with_a_call_queued, status=7, quiet=False)
    assert (ended.stdout, ended.stderr) == ("", "aiotensor: the exit dropped 1 queued call\n")


def exit_with_a_thread_in_a_finalizer(kind):
    """The thread asks for the GIL while the interpreter is clearing its modules."""

    class Dropped:
        latch = _core.Latch()

        @getattr(_core, kind)
        def __del__(self):
            is_inside.set()
            os.read(wake, 1)

    class Last:
        def __del__(self, write=os.write, sleep=time.sleep):
            write(alarm, b"!")
            sleep(0.2)  # a thread that has stopped for good gives no sign
            write(1, b"went on")

    is_inside, (wake, alarm) = threading.Event(), os.pipe()
    threading.Thread(target=Dropped, daemon=True).start()
    assert is_inside.wait(PATIENCE)
    sys.last_to_go = Last()


@pytest.mark.parametrize("kind", ["finalizer", "finalizer_unless_done"])
def test_a_thread_that_the_exit_finds_in_a_finalizer_does_not_crash_it(kind, child):
    assert child(exit_with_a_thread_in_a_finalizer, kind).stdout == "went on"


def exit_with_a_step_that_is_interrupted():
    def step(name):
        print(name)
        if name == "calls":
            raise KeyboardInterrupt

    for name in ("threads", "calls", "callbacks", "xla", "blocks"):
        at_exit(name, partial(step, name))


def test_the_exit_takes_every_step_in_order(child):
    steps = child(exit_with_a_step_that_is_interrupted, quiet=False).stdout.split()
    assert steps == ["xla", "calls", "blocks", "callbacks", "threads"]


def interrupt(loop):
    Gate()
    placed = fence(full(1))
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with contextlib.suppress(KeyboardInterrupt):
        placed.wait() if loop is None else run(loop, lambda: ready(placed))
        sys.exit(1)


@pytest.mark.parametrize("loop", [None, *LOOPS])
def test_ctrl_c_ends_a_wait(loop, route, child):
    child(interrupt, loop)


def interrupt_the_start_of_a_thread(after):
    def start(thread):
        threading.Thread.start = real_start
        if after:
            thread.start()
        raise KeyboardInterrupt

    real_start, called = threading.Thread.start, threading.Event()
    for use in (
        lambda: asyncio.run(run_in_worker(abs, 1)),
        lambda: on_ready_callback(torch.ones(1), lambda _: called.set()),
    ):
        threading.Thread.start = start
        with pytest.raises(KeyboardInterrupt):
            use()
        use()
    assert called.wait(PATIENCE)


@pytest.mark.parametrize("after", [False, True])
def test_ctrl_c_while_a_thread_starts_strands_nothing(after, child):
    child(interrupt_the_start_of_a_thread, after)


def free_an_upload_in_a_child():
    uploaded = asyncio.run(aiotensor.to_device(torch.ones(4), "cuda"))
    computed = asyncio.run(made_on_another_stream())
    if (pid := os.fork()) == 0:
        del uploaded, computed
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def test_a_forked_child_can_drop_what_the_parent_uploaded(route, child):
    child(free_an_upload_in_a_child, quiet=False)


def fork_after_use(device):
    async def use():
        return (await run_in_worker(torch.clone, await ready(torch.ones(1)))).item()

    async def enter():
        return await aiotensor.Worker().__aenter__()

    future, calls = torch.futures.Future(), []
    gate = Gate() if device == "cuda" else None
    pending = [future, full(1, device=device)]
    assert asyncio.run(use()) == 1
    placed, worker = fence(pending), asyncio.run(enter())
    handle = on_ready_callback(pending, lambda _: print("callback in", os.getpid() == parent))
    parent = os.getpid()
    pid = os.fork()
    future.set_result(None)
    assert asyncio.run(use()) == 1
    on_ready_callback(torch.ones(1), calls.append)
    eventually(lambda: calls)
    if pid == 0:
        signal.alarm(PATIENCE)
        assert not handle.cancel()
        for use_inherited in (placed.wait, placed.done, lambda: asyncio.run(worker.run(abs, 1))):
            with pytest.raises(ClosedError, match="parent process"):
                use_inherited()
        return
    assert os.waitpid(pid, 0)[1] == 0
    if gate:
        gate.open()
    placed.wait()


def test_a_forked_child_starts_afresh(child):
    assert child(fork_after_use, "cpu").stdout == "callback in True\n"


def test_a_forked_child_of_a_cuda_process_can_use_the_cpu(route, child):
    assert child(fork_after_use, "cuda", quiet=False).stdout == "callback in True\n"


def run_notebook_cells(device):
    from jupyter_client.manager import KernelManager

    def show(message):
        if message["msg_type"] in ("stream", "error"):
            print(message["content"].get("text") or message["content"], end="")

    cells = [
        f"import asyncio, torch, aiotensor; t = torch.ones(2, device={device!r})",
        "future = torch.futures.Future(); task = asyncio.create_task(aiotensor.ready([t, future]))",
        "print(task.done(), await aiotensor.tolist(await aiotensor.run_in_worker(t.clone)))",
        "future.set_result(None); print(len(await task))",
    ]
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        for cell in cells:
            client.execute_interactive(cell, timeout=PATIENCE, output_hook=show)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_notebook_cells(child, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert child(run_notebook_cells, device, quiet=False).stdout == "False [1.0, 1.0]\n2\n"
