"""`ready` and `fence`: what a wait covers, and how it ends."""

import inspect
import threading
import weakref

import anyio
import pytest
import torch

import aiotensor
from aiotensor import Fence, fence, ready
from aiotensor.backends._streams import MAX_EVENTS
from tests.cudasim import stat
from tests.helpers import eventually, full, no_gc, other_work, still_waiting, turns

pytestmark = pytest.mark.anyio


async def test_the_loop_runs_on_while_the_device_is_held(hold, spawn):
    gate, t = hold(), full(1)
    waiter = spawn(ready(t))
    assert await still_waiting(waiter)
    gate.open()
    assert await waiter is t


@pytest.mark.parametrize("device", ["cpu", "meta"])
async def test_a_host_tensor_is_ready_after_one_turn(device, spawn):
    t, other = torch.ones(2, device=device), spawn(turns(0))
    coroutine = ready(t)
    assert inspect.iscoroutine(coroutine)
    assert await coroutine is t
    await ready(t)  # trio orders the tasks of one turn at random
    assert other.done


async def test_finished_work_is_still_a_point_of_cancellation(route):
    t = full(1)
    torch.cuda.synchronize()
    with anyio.CancelScope() as scope:
        scope.cancel()
        await ready(t)
    assert scope.cancelled_caught


async def test_the_fence_is_placed_by_the_call_and_not_the_await(hold):
    first, t = hold(), full(1)
    coroutine = ready(t)
    hold()
    first.open()
    assert await coroutine is t


async def test_it_covers_the_current_stream_or_the_one_named(hold, spawn):
    side, t = torch.cuda.Stream(), full(1)
    gate = hold(side)
    with torch.cuda.stream(side):
        inside = spawn(ready(t))
    generic = torch.Stream(side.stream_id, side.device_index, side.device_type)
    waiters = [inside, *(spawn(ready(t, stream=s)) for s in (side, generic)), spawn(ready(side))]
    await ready(t)
    assert await still_waiting(*waiters)
    gate.open()
    assert [await waiter for waiter in waiters] == [t, t, t, side]


async def test_one_stream_never_delays_anothers_waiters(hold, spawn):
    streams = [torch.cuda.Stream() for _ in range(6)]  # a device has 8 hardware queues
    gates = [hold(stream) for stream in streams]
    waiters = [spawn(ready(stream)) for stream in streams]
    while waiters:
        gates.pop().open()
        await waiters.pop()
        assert not any(waiter.done for waiter in waiters)


async def test_a_nest_waits_for_all_of_its_parts(hold, spawn):
    side, future = torch.cuda.Stream(), torch.futures.Future()
    releases = [hold().open, hold(side).open, lambda: future.set_result(None)]
    nest = {"tensor": full(1), "fence": fence(side), "future": future, "plain": ["text", 3, None]}
    waiter = spawn(ready(nest))
    for release in releases:
        assert await still_waiting(waiter)
        release()
    assert await waiter is nest


@pytest.mark.two_devices
async def test_each_device_is_fenced_and_the_current_one_is_kept(hold, spawn):
    tensors = [full(1, device="cuda:0"), full(1, device="cuda:1")]
    gate = hold(torch.cuda.current_stream(1))
    waiter = spawn(ready(tensors))
    assert await still_waiting(waiter)
    assert torch.cuda.current_device() == 0
    gate.open()
    await waiter
    with pytest.raises(ValueError, match="stream= is on cuda:1"):
        ready(tensors[0], stream=torch.cuda.current_stream(1))


async def test_a_pinned_tensor_waits_for_its_copy(hold, spawn):
    gate = hold()
    waiter = spawn(ready(full(7).to("cpu", non_blocking=True)))
    await ready(torch.ones(2))  # an ordinary one does not
    assert await still_waiting(waiter)
    gate.open()
    assert (await waiter).tolist() == [7] * 4


@pytest.mark.two_devices
async def test_a_pinned_tensor_waits_for_every_device_in_use(hold, spawn):
    source = full(7, device="cuda:1")
    gate = hold(torch.cuda.current_stream(1))
    waiter = spawn(ready(source.to("cpu", non_blocking=True)))
    assert await still_waiting(waiter)
    gate.open()
    assert (await waiter).tolist() == [7] * 4


@pytest.mark.parametrize("make", [torch.cuda.Event, lambda: torch.Event("cuda")])
async def test_an_event_means_its_recording_at_the_call(make, hold, spawn):
    event, side = make(), torch.cuda.Stream()
    assert await ready(event) is event  # never recorded
    gate = hold(side)
    event.record(side)
    waiter = spawn(ready(event))
    hold(side)
    event.record(torch.cuda.current_stream())
    assert await still_waiting(waiter)
    gate.open()
    assert await waiter is event


async def test_one_event_does_not_delay_another(hold, spawn):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    gates = [hold(stream) for stream in streams]
    first, second = (spawn(ready(stream.record_event())) for stream in streams)
    gates[1].open()
    await second
    assert not first.done


async def test_a_future_gives_itself_or_its_error(wake, spawn):
    good, bad, error = torch.futures.Future(), torch.futures.Future(), KeyError("lost")
    waiters = [spawn(ready(good)), spawn(ready(bad))]
    await turns()
    assert not any(waiter.done for waiter in waiters)
    await anyio.to_thread.run_sync(good.set_result, 3)
    bad.set_exception(error)
    assert await waiters[0] is good
    with pytest.raises(KeyError) as caught:
        await waiters[1]
    assert caught.value is error


async def test_a_futures_value_is_fenced_too(hold, spawn):
    future, gate = torch.futures.Future(), hold()
    waiter = spawn(ready(future))
    future.set_result([full(1)])
    assert await still_waiting(waiter)
    gate.open()
    await waiter


async def test_cancelling_one_waiter_spares_the_others(hold, spawn):
    gate = hold()
    shared = fence(full(1))
    waiters = [spawn(shared) for _ in range(3)]
    await turns()
    await waiters.pop(1).cancel()
    assert await still_waiting(*waiters)
    gate.open()
    assert await waiters[0] is await waiters[1] is await shared


@pytest.mark.parametrize("how", ["cancelled", "never started", "dropped fence", "in a nest"])
async def test_an_abandoned_tensor_lives_until_the_device_is_done(how, hold, spawn):
    with no_gc():
        gate, t = hold(), full(1)
        alive = weakref.ref(t)
        if how == "cancelled":
            waiter = spawn(ready(t))
            await turns()
            await waiter.cancel()
        elif how == "never started":
            ready(t).close()
        else:
            fence(t if how == "dropped fence" else [t])
        del t
        await other_work()
        assert alive() is not None
        gate.open()
        eventually(lambda: alive() is None)


async def test_a_finished_wait_keeps_nothing(hold):
    with no_gc():
        gate, t = hold(), full(1)
        alive, coroutine = weakref.ref(t), ready(t)
        gate.open()
        await coroutine
        del t
        assert alive() is None


async def test_more_fences_than_the_launch_queue_holds(hold):
    gate, t = hold(), full(1)
    fences = [fence(t) for _ in range(4 * MAX_EVENTS)]  # would block here if each took a slot
    await other_work()
    assert not any(f.done() for f in (fences[0], fences[-1]))
    gate.open()
    await fences[-1]
    assert all(f.done() for f in fences)


async def test_a_fence_beyond_the_limit_is_not_early(hold):
    first, t = hold(), full(1)
    early = [fence(t) for _ in range(MAX_EVENTS + 5)]
    second = hold()
    late = fence(t)
    first.open()
    await early[MAX_EVENTS - 1]
    await other_work()
    assert not late.done()
    second.open()
    await late


@pytest.mark.simulated
async def test_a_wait_takes_one_event_and_no_host_function_or_synchronize(hold):
    tensors = [full(i) for i in range(50)]
    names = ["host_function_calls", "synchronizes", "live_events"]
    before = [stat(name) for name in names]
    for _ in range(20):
        gate = hold()
        placed = fence(tensors)
        assert (
            aiotensor.backends.accelerator().fenced(torch.cuda.current_stream()).waiter.depth() <= 2
        )
        gate.open()
        await placed
    calls, synchronizes, events = (stat(n) - was for n, was in zip(names, before, strict=True))
    assert (calls, synchronizes) == (0, 0)
    assert events <= 2


def test_a_fence_needs_no_loop(hold):
    gate, t = hold(), full(1)
    placed = fence(t)
    assert isinstance(placed, Fence)
    assert not placed.done()
    assert repr(placed) == "<Fence of Tensor, pending>"
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError):
            placed.wait(timeout)
    opener = threading.Timer(0.01, gate.open)  # it can only run if `wait` lets go of the GIL
    opener.start()
    assert placed.wait() is t
    assert placed.done()
    opener.join()


def test_done_is_true_as_soon_as_the_device_is(route):
    t = full(1)
    for _ in range(200):
        torch.cuda._sleep(10_000)
        placed = fence(t)
        torch.cuda.synchronize()
        assert placed.done()


def test_a_long_chain_of_fences():
    future = torch.futures.Future()
    placed = fence(future)
    for _ in range(5000):
        placed = fence([placed, fence(torch.ones(1))])
    assert not placed.done()
    future.set_result(None)
    assert placed.done()


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda t: ready(None), TypeError, "got NoneType"),
        (lambda t: ready("text"), TypeError, "expected a tensor"),
        (lambda t: ready(t.sum), TypeError, "call it"),
        (lambda t: ready(x for x in [t]), TypeError, "make a list"),
        (lambda t: ready(t, stream=0), TypeError, "ExternalStream"),
        (lambda t: Fence(t), TypeError, r"fence\(x\)"),
        (lambda t: fence(t).wait("1"), TypeError, "seconds"),
        (lambda t: fence(t).wait(float("nan")), ValueError, "NaN"),
        (lambda t: ready(t).send(None), RuntimeError, r"fence\(x\).wait\(\)"),
    ],
)
def test_a_wrong_argument_says_what_to_write(call, error, advice):
    with pytest.raises(error, match=advice):
        call(torch.ones(1))


def test_a_forgotten_await_is_refused():
    inner = ready(torch.ones(1))
    with pytest.raises(TypeError, match="await it"):
        ready(inner)
    inner.close()


async def test_cpu_streams_and_events_work_for_device_agnostic_code():
    nest = [torch.ones(1), torch.cpu.Stream(), torch.cpu.Event()]
    assert await ready(nest, stream=torch.cpu.current_stream()) is nest


async def test_a_futures_value_is_fenced_on_the_stream_that_is_named(hold, spawn):
    gate, future = hold(side := torch.cuda.Stream()), torch.futures.Future()
    waiter = spawn(ready(future, stream=side))
    future.set_result(full(1))
    assert await still_waiting(waiter)
    gate.open()
    assert await waiter is future
