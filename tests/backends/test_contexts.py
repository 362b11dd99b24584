"""Waits in a context other than the device's primary one, and under another allocator."""

import asyncio
import ctypes
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch

from aiotensor import (
    Batcher,
    Worker,
    fence,
    on_ready_callback,
    pipeline,
    run_in_worker,
    to_device,
    tolist,
)
from aiotensor.backends._stream_use import record_stream
from tests.children import ROOT
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, collect, eventually, full


def green_context():
    full(1)
    return torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)


def check_the_current_stream():
    """Fences and downloads end with the stream's work, and no sooner."""
    t = full(1)
    asyncio.run(tolist(t))  # pins a buffer
    gate = Gate()
    t.fill_(2)
    fences, values = [fence(t) for _ in range(3)], tolist(t)
    with pytest.raises(TimeoutError):
        fences[0].wait(0.05)
    gate.open()
    assert [placed.wait(PATIENCE) for placed in fences] == [t] * 3
    assert asyncio.run(values) == [2] * 4

    async def round_trip():
        return await tolist(await to_device(torch.ones(4), "cuda"))

    assert asyncio.run(round_trip()) == [1] * 4


def wait_on_a_green_default_stream():
    green = green_context()
    fence(full(1)).wait(PATIENCE)  # so that the primary context's default stream is known
    with warnings.catch_warnings(action="ignore"):  # newer torch deprecates these calls
        green.set_context()
        check_the_current_stream()
        green.pop_context()
    check_the_current_stream()


def wait_on_a_green_stream():
    green = green_context()
    with torch.cuda.stream(green.Stream()):
        check_the_current_stream()
        assert asyncio.run(run_in_worker(lambda: full(3).tolist())) == [3] * 4


def keep_a_green_default_stream_apart_from_events():
    green, t, order, may_go_on = green_context(), full(1), [], threading.Event()
    gate = Gate(slow := torch.cuda.Stream())
    events = [slow.record_event() for _ in range(4)]
    with warnings.catch_warnings(action="ignore"):
        green.set_context()
    own_gate = Gate()
    on_ready_callback(t, lambda _: order.append(may_go_on.wait(PATIENCE) and 1))
    placed = fence(t)
    own_gate.open()
    placed.wait(PATIENCE)
    relayed = fence(events)  # which takes every relay
    torch.cuda.current_stream().synchronize()
    on_ready_callback(t, lambda _: order.append(2))
    assert fence(t).wait(PATIENCE) is t
    may_go_on.set()
    eventually(lambda: len(order) == 2)
    assert order == [1, 2]
    assert not relayed.done()
    gate.open()


def give_a_green_default_stream_to_a_worker():
    green = green_context()
    with warnings.catch_warnings(action="ignore"):
        green.set_context()
    with pytest.raises(RuntimeError, match="its own CUDA context"):
        asyncio.run(run_in_worker(full, 3))


@pytest.mark.torch_2_10
@pytest.mark.parametrize(
    "scenario",
    [
        wait_on_a_green_default_stream,
        wait_on_a_green_stream,
        keep_a_green_default_stream_apart_from_events,
        give_a_green_default_stream_to_a_worker,
    ],
)
def test_a_green_context(scenario, route, child):
    child(scenario)


def wait_in_a_context_of_its_own():
    t = full(1)
    fence(t).wait(PATIENCE)
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v4(ctypes.byref(context), None, 0, 0) == 0
    gate = Gate()
    placed = fence(t)
    with pytest.raises(TimeoutError):
        placed.wait(0.05)
    gate.open()
    assert placed.wait(PATIENCE) is t

    handle = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), 1) == 0
    stream = torch.cuda.ExternalStream(handle.value)
    earlier, placed, later = Gate(stream), fence(stream), Gate(stream)
    assert not placed.done()
    earlier.open()
    assert placed.wait(PATIENCE) is stream
    later.open()

    with pytest.raises(RuntimeError, match="cuCtxCreate"):
        tolist(t)
    with pytest.raises(RuntimeError, match="cuCtxCreate"):
        asyncio.run(to_device(torch.ones(1 << 22), "cuda"))


def test_another_context_is_waited_for_and_its_copies_are_refused(route, child):
    child(wait_in_a_context_of_its_own)


class ForeignMemory:
    """Device memory that torch did not allocate, as CuPy's or JAX's is."""

    def __init__(self, owner):
        self.owner = owner
        inside = owner.data_ptr() + owner.itemsize
        self.__cuda_array_interface__ = {"shape": (2,), "typestr": "<f4", "data": (inside, False)}


async def use_each_feature_that_changes_streams():
    t = await to_device(torch.ones(4), "cuda")
    foreign = torch.as_tensor(ForeignMemory(t), device="cuda")
    async with Worker(stream=torch.cuda.Stream()) as worker:
        results = await worker.run(lambda: (t, foreign, t.clone()))
        assert [await tolist(result) for result in results] == [[1] * 4, [1] * 2, [1] * 4]
    async with Batcher(lambda items: [foreign], max_size=1, to_host=False) as batcher:
        with torch.cuda.stream(torch.cuda.Stream()):
            assert await tolist(await batcher.submit(0)) == [1] * 2
    [moved] = await collect(pipeline([torch.ones(4)]).to("cuda").run(torch.clone).to("cpu"))
    assert moved.tolist() == [1] * 4


def use_the_stream_ordered_allocator():
    warnings.simplefilter("error")
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    asyncio.run(use_each_feature_that_changes_streams())
    record_stream(torch.ones(4, device="cuda"), torch.cuda.current_stream())  # its own stream


def test_the_stream_ordered_allocator(route):
    # torch chooses its allocator on import, so a forked child will not do.
    code = f"from {__name__} import *; use_the_stream_ordered_allocator()"
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    child = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    # torch 2.9 calls that variable deprecated, but chooses its allocator by no other.
    warnings = [line for line in child.stderr.splitlines() if "ALLOC_CONF" not in line]
    assert (child.returncode, warnings) == (0, [])
