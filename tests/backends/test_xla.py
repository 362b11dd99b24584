"""torch_xla on its CPU device, which is really asynchronous."""

import asyncio
import os
import sys
import threading

import pytest
import torch

import aiotensor
from aiotensor import DeviceError, fence, ready, to_host
from aiotensor._base import _torch_xla
from tests.backends.kinds import Xla, slow_xla, xla_has_finished
from tests.helpers import PATIENCE, eventually, soon, turns

pytestmark = [pytest.mark.anyio, pytest.mark.xla]


@pytest.fixture(autouse=True)
def xla():
    import torch_xla

    torch_xla.sync()
    return torch_xla


def launches():
    from torch_xla.core.xla_model import wait_device_ops
    from torch_xla.debug.metrics import metric_data

    wait_device_ops()
    return (metric_data("ExecuteTime") or [0])[0]


def in_flight(xla):
    t = slow_xla()
    xla.sync()
    return t


def finished(xla):
    t = in_flight(xla)
    t.cpu()
    return t


def stale_view(xla):
    base = slow_xla(1.0).repeat(2)
    view = base[2:]
    xla.sync()
    base.mul_(3)
    return view


def compiled(xla):
    return torch.compile(lambda t: t * 3, backend="openxla")(slow_xla(1.0))


STATES = {
    "pending": lambda xla: slow_xla(),
    "placeholder or in flight": in_flight,
    "finished": finished,
    "transferred": lambda xla: torch.full((2,), 3.0).to("xla"),
    "fresh view": lambda xla: in_flight(xla).view(2),
    "stale view": stale_view,
    "updated in place": lambda xla: in_flight(xla).sub_(1).add_(1),
    "compiled": compiled,
}


@pytest.mark.filterwarnings("ignore")  # torch.compile's own
@pytest.mark.parametrize("state", STATES)
async def test_a_tensor_in_any_state(state, xla):
    t = STATES[state](xla)
    assert await ready(t) is t
    assert not _torch_xla.is_pending(t)
    before = launches()
    assert (t.cpu().tolist(), launches()) == ([3, 3], before)  # the graph does not run again
    assert (await to_host([STATES[state](xla)]))[0].tolist() == [3, 3]


async def test_odd_shapes_and_types():
    hosts = [torch.tensor(True), torch.empty(0, 2), torch.arange(3), torch.ones(1).bfloat16()]
    tensors = await ready([host.to("xla").clone() * 1 for host in hosts])
    torch.testing.assert_close(await to_host(tensors), [host * 1 for host in hosts])
    assert await aiotensor.item(tensors[2].sum()) == 3


@pytest.fixture
def compiler(monkeypatch):
    """Holds each compile until it is set, and starts with nothing known to be compiled."""

    def compile_graph(outputs):
        gate.threads.append(threading.current_thread())
        real(outputs)
        assert gate.wait(PATIENCE)

    gate, real = threading.Event(), _torch_xla.compile_graph
    gate.threads = []
    aiotensor.backends.xla._runtime()._compiled.clear()
    monkeypatch.setattr(_torch_xla, "compile_graph", compile_graph)
    yield gate
    gate.set()


async def test_it_compiles_off_the_loop_and_runs_once(compiler, spawn):
    t, before = slow_xla(), launches()
    waiters = [spawn(ready(t)), spawn(ready([t]))]
    await soon(lambda: compiler.threads)
    compiler.set()
    for waiter in waiters:
        await waiter
    assert (xla_has_finished(t), launches() - before) == (True, 1)
    assert compiler.threads != [threading.current_thread()]
    compiler.clear()
    await ready(slow_xla())  # a known graph needs no compile


async def test_a_change_during_the_compile_is_kept_and_a_download_is_as_of_its_call(compiler):
    t = slow_xla()
    waits = ready(t), to_host(t)
    t.add_(1)
    compiler.set()
    assert [(await wait).tolist() for wait in waits] == [[4, 4], [3, 3]]


async def test_the_users_sync_during_the_compile(compiler, xla):
    weight = finished(xla)
    t = weight * 2
    waits = ready(t), to_host(t)
    await soon(lambda: compiler.threads)
    weight.add_(1)
    xla.sync()  # which donates the weight's old buffer
    compiler.set()
    assert [(await wait).tolist() for wait in waits] == [[6, 6]] * 2


async def test_other_pending_tensors_are_unharmed(xla):
    weight = finished(xla)
    earlier = weight + 10
    weight.add_(1)
    await ready(weight)
    assert _torch_xla.is_pending(earlier)
    assert (earlier.tolist(), weight.tolist()) == ([13, 13], [4, 4])


async def test_a_download_outlives_the_donation_of_its_source(xla):
    for _ in range(2):  # cold, and then known
        t = slow_xla()
        download = to_host(t)
        t.add_(1)
        xla.sync()
        assert ((await download).tolist(), t.tolist()) == ([3, 3], [4, 4])


def run_backward():
    import torch_xla  # noqa: F401

    async def main():
        leaf = torch.ones(2).to("xla").requires_grad_()
        (await to_host(await ready(leaf * 3))).sum().backward()
        print(await aiotensor.tolist(leaf.grad))

    asyncio.run(main())


def test_gradients_flow(child):  # autograd only knows the devices of a process's first backward
    assert child(run_backward, quiet=False).stdout == "[3.0, 3.0]\n"


async def test_a_thread_that_blocks_on_its_own_loop_is_not_deadlocked(compiler):
    compiler.set()
    called = threading.Event()
    aiotensor.on_ready_callback(slow_xla(), lambda _: called.set())
    assert called.wait(PATIENCE)
    assert xla_has_finished(fence(slow_xla() + 1).wait(PATIENCE))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_fence_outlives_its_loop(compiler):
    async def place():
        return fence(slow_xla())

    placed = await asyncio.to_thread(asyncio.run, place())
    compiler.set()
    assert xla_has_finished(await placed)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_failed_execution_is_raised():
    for wait in (ready, to_host):
        with pytest.raises(DeviceError, match=r"xla:0 failed: .*(?i:memory)"):
            await wait(Xla(None, fails=True).x)
    assert (await to_host(slow_xla())).tolist() == [3, 3]


async def test_workers_and_batchers():
    assert xla_has_finished(await aiotensor.run_in_worker(slow_xla))
    async with aiotensor.Batcher(lambda items: torch.tensor(items).to("xla") * 2) as batcher:
        assert await batcher.submit(2) == 4
    with pytest.raises(ValueError, match=r"ready\(t.to\('xla'\)\)"):
        await aiotensor.to_device(torch.ones(1), "xla")


def test_a_callback_that_raises_is_only_logged(caplog):
    aiotensor.on_ready_callback(slow_xla(), lambda _: 1 / 0)
    eventually(lambda: "ZeroDivisionError" in caplog.text)
    caplog.clear()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["sync", "compile"])
def test_many_executions_with_callbacks_pending(how, xla):
    def step(t):
        return torch.tanh(t @ t)

    t, calls = torch.ones(500, 500).to("xla"), []
    step = torch.compile(step, backend="openxla") if how == "compile" else step
    for _ in range(80):
        t = step(t)
        if how == "sync":
            xla.sync()
        aiotensor.on_ready_callback(tensor := t, calls.append)
    eventually(lambda: len(calls) == 80)
    assert calls[-1] is tensor


async def test_many_launches_do_not_fill_xlas_queue():
    big = await ready(torch.ones(700, 700).to("xla"))
    await ready(big @ big)
    waits = [ready(big @ big) for _ in range(60)]
    assert len(aiotensor.backends.xla._runtime()._in_flight) <= 16
    await turns()
    for wait in waits:
        await wait


def exit_with_a_callback_pending():
    import torch_xla  # noqa: F401

    async def main():
        aiotensor.on_ready_callback(slow_xla(), lambda t: print("called"))

    asyncio.run(main())
    sys.exit(7)


def test_exit_with_a_callback_pending(child):
    assert child(exit_with_a_callback_pending, status=7, quiet=False).stdout == "called\n"


def wait_on_several_devices(spmd):
    os.environ["CPU_NUM_DEVICES"] = "4"
    import torch_xla
    from torch_xla.distributed import spmd as sharding

    async def main():
        if not spmd:
            tensors = await ready([slow_xla(index, f"xla:{index}") for index in range(4)])
            assert [t.device.index for t in tensors] == [0, 1, 2, 3]
            assert [t[0] for t in await to_host(tensors)] == [0, 1, 2, 3]
            return
        host = torch.rand(2048, 1024)
        x, weight = host.to("xla"), torch.eye(1024).to("xla")
        wrapper = sharding.mark_sharding(
            x, sharding.Mesh(range(4), (4,), ("rows",)), ("rows", None)
        )
        for launched in (False, True):
            y = x @ weight @ weight
            if launched:
                torch_xla.sync()
            await ready([y, wrapper])
            shards = [shard for shard, _ in torch_xla._XLAC._get_local_shards([y])[0]]
            torch.testing.assert_close(torch.cat(shards), host)
            torch.testing.assert_close(await to_host([y + 0, wrapper]), [host, host])
        # The probe is a function of every shard: of the last alone, here.
        host.zero_()[-1, -1] = 1
        x = host.to("xla")
        sharding.mark_sharding(x, sharding.Mesh(range(4), (4,), ("rows",)), ("rows", None))
        assert aiotensor.backends.xla._probe([x]).tolist() == [True]

    if spmd:
        torch_xla.runtime.use_spmd()
    asyncio.run(main())


@pytest.mark.parametrize("spmd", [False, True])
def test_several_devices_and_shards(spmd, child):
    child(wait_on_several_devices, spmd, quiet=False)


async def test_a_new_tensor_never_gets_an_old_ones_wait(compiler, xla):
    base = finished(xla)
    waits = [ready(base * 2)]
    xla.sync()  # which frees that graph's nodes, for the next to take their place
    tensors = [base * 2 for _ in range(20)]
    waits += map(ready, tensors)
    compiler.set()
    for wait in waits:
        await wait
    assert not any(map(_torch_xla.is_pending, tensors))


async def test_the_loop_is_paused_while_a_compile_takes_its_graph(monkeypatch, spawn):
    def compile_graph(outputs):
        before = len(beats)
        threading.Event().wait(0.05)  # a loop that was running would beat many times
        moved.append(len(beats) - before)
        real(outputs)

    beats, moved, real = [], [], _torch_xla.compile_graph
    aiotensor.backends.xla._runtime()._compiled.clear()
    monkeypatch.setattr(_torch_xla, "compile_graph", compile_graph)
    waiter = spawn(ready(slow_xla()))
    await soon(lambda: beats.append(None) or waiter.done)
    assert moved == [0]


async def test_polling_makes_progress(compiler):
    compiler.set()
    eventually(fence(slow_xla()).done)


async def test_inference_mode_and_a_nest_that_changes(xla):
    nest = {"t": finished(xla)}
    with torch.inference_mode():
        download = to_host(nest)
    nest["t"] = None
    assert (await download)["t"].tolist() == [3, 3]
