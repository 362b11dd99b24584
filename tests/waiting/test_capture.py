"""A CUDA graph capture is never harmed, and never waited for."""

import asyncio
import contextlib
import types

import pytest
import torch

import aiotensor
from aiotensor import fence, ready
from aiotensor.backends._streams import MAX_EVENTS
from tests.cudasim import exhaust_events
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, full, other_work, pin_buffer, spare_stream

pytestmark = pytest.mark.anyio


@contextlib.contextmanager
def capture(stream):
    """Unlike `torch.cuda.graph`, it does not synchronize. The end raises if it was harmed."""
    with torch.cuda.stream(stream):
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        try:
            full(1)
            yield
        finally:
            graph.capture_end()


async def test_a_capture_survives_a_pending_wait_and_refuses_a_new_one(hold, spawn):
    source, side, graph = full(3), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    capturing = torch.cuda.Stream()
    torch.cuda.synchronize()
    gate = hold(side)
    pending, event = fence(side), side.record_event()
    with torch.cuda.stream(capturing):
        graph.capture_begin()
        copy = source.clone()
        for call in (ready, fence, aiotensor.to_host, aiotensor.tolist):
            with pytest.raises(RuntimeError, match="inside a graph capture"):
                call(copy)
        assert not pending.done()
        relayed = fence(event)
        gate.open()
        await pending
        await relayed
        graph.capture_end()
    graph.replay()
    assert await aiotensor.tolist(copy) == [3] * 4


@pytest.mark.parametrize("size", [4, 1 << 19], ids=["small", "large"])
async def test_a_refused_download_leaves_no_copy_in_the_graph(size, route, monkeypatch):
    source, stream, copies = full(3, size), torch.cuda.Stream(), []
    pin_buffer(16)
    with torch.cuda.stream(stream):
        await aiotensor.to_host(source)
    spy = types.SimpleNamespace(pack=lambda *args: copies.append(args), has_faulted=bool)
    monkeypatch.setattr(aiotensor.backends.accelerator().fenced(stream), "native_copier", spy)
    with capture(stream), pytest.raises(RuntimeError, match="inside a graph capture"):
        aiotensor.to_host(source)
    assert copies == []


@pytest.mark.parametrize("size", [4, 1 << 22], ids=["small", "large"])
async def test_an_upload_is_refused_at_the_call(size, route):
    with capture(torch.cuda.Stream()), pytest.raises(RuntimeError, match="inside a graph capture"):
        aiotensor.to_device(torch.ones(size), "cuda")


def use_another_stream():
    t, other = full(3), spare_stream()
    torch.cuda.synchronize()
    gate = Gate(held := torch.cuda.Stream())
    with capture(torch.cuda.Stream()):
        assert fence(other).wait(PATIENCE) is other  # it is idle
        placed = fence(held)
        assert not placed.done()
        gate.open()
        placed.wait(PATIENCE)
        with torch.cuda.stream(other):
            assert asyncio.run(aiotensor.tolist(t)) == [3] * 4  # which pins its first buffer


def test_waits_and_copies_on_other_streams_go_on(route, child):
    child(use_another_stream)


def ask_a_stream_that_gets_no_event():
    gate = Gate(held := torch.cuda.Stream())
    with capture(torch.cuda.Stream()):
        exhaust_events(True)
        placed = fence(held)
        assert not placed.done()
        gate.open()
        assert placed.wait(PATIENCE) is held
        exhaust_events(False)


@pytest.mark.simulated
def test_a_capture_survives_a_wait_that_has_no_memory_for_an_event(route, child):
    child(ask_a_stream_that_gets_no_event)


def test_a_fence_that_has_no_event_yet_gets_it_after_the_capture(hold):
    stream = torch.cuda.Stream()
    gate = hold(stream)
    *recorded, late = [fence(stream) for _ in range(MAX_EVENTS + 1)]
    with capture(stream):
        gate.open()
        recorded[-1].wait(PATIENCE)
        for _ in range(5):
            other_work().wait()
        assert not late.done()
    assert late.wait(PATIENCE) is stream
