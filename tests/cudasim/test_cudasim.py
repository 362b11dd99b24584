"""What the simulator promises. A failure on a real GPU is a fault in the simulator's model."""

import ctypes
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from tests.cudasim import stat
from tests.cudasim.gate import Gate

pytestmark = pytest.mark.cuda


def recorded(stream=None, **flags):
    event = torch.cuda.Event(**flags)
    event.record(stream)
    return event


def on_new_thread(function):
    outcome = []

    def run():
        try:
            outcome.append(function())
        except RuntimeError as error:
            outcome.append(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome[0]


def test_download_lands_only_when_the_stream_reaches_it():
    source = torch.arange(8.0).cuda()
    host = torch.zeros(8).pin_memory()
    gate = Gate()
    host.copy_(source, non_blocking=True)
    event = recorded()
    before = event.query(), host.sum().item()
    gate.open()
    event.synchronize()
    assert before == (False, 0)
    assert host.tolist() == list(range(8))


def test_streams_are_independent_until_one_waits_for_the_other():
    held, free = torch.cuda.Stream(), torch.cuda.Stream()
    gate = Gate(held)
    recorded(free).synchronize()
    free.wait_stream(held)
    joined = recorded(free)
    time.sleep(0.02)
    before = joined.query()
    gate.open()
    joined.synchronize()
    assert not before


@pytest.mark.parametrize("blocking", [False, True])
def test_only_a_blocking_event_sleeps(blocking):
    def watch():
        """A thread that spins is always runnable, however little of a core it gets."""
        for _ in range(20):
            time.sleep(0.005)
            states.append(status.read_text().rpartition(") ")[2][0])
        gate.open()

    status = Path(f"/proc/self/task/{threading.get_native_id()}/stat")
    states, gate = [], Gate()
    event = recorded(blocking=blocking)
    watcher = threading.Thread(target=watch)
    watcher.start()
    event.synchronize()
    watcher.join()
    assert (states.count("S") > 10) == blocking


@pytest.mark.parametrize("recorded_use", [False, True])
def test_a_freed_block_is_reused_unless_its_stream_was_recorded(recorded_use):
    side = torch.cuda.Stream()
    out = torch.zeros(1024, device="cuda")
    block = torch.full((1024,), 1.0, device="cuda")
    torch.cuda.synchronize()
    gate = Gate(side)
    with torch.cuda.stream(side):
        out.copy_(block)
    if recorded_use:
        block.record_stream(side)
    del block
    torch.full((1024,), 2.0, device="cuda")
    torch.cuda.current_stream().synchronize()
    gate.open()
    side.synchronize()
    assert out[0].item() == (1.0 if recorded_use else 2.0)


def test_the_driver_needs_a_context_for_the_default_stream():
    torch.zeros(1, device="cuda")
    invalid_context = 201
    assert on_new_thread(lambda: ctypes.CDLL("libcuda.so.1").cuStreamQuery(None)) == invalid_context


def test_a_relaxed_thread_may_query_during_another_threads_capture():
    source, event, graph = torch.ones(4, device="cuda"), recorded(), torch.cuda.CUDAGraph()

    def query():
        relaxed = ctypes.c_int(2)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))
        return event.query()

    with torch.cuda.graph(graph):
        copy = source.clone()
        assert on_new_thread(query) is True
    graph.replay()
    assert copy.tolist() == [1.0] * 4


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "torch._assert_async(torch.zeros((), device='cuda')); torch.cuda.synchronize()",
            "device-side assert",
        ),
        (
            "from tests.cudasim.gate import Gate\n"
            "bad, held = torch.zeros((), device='cuda'), torch.cuda.Stream(); Gate(held)\n"
            "e = held.record_event(); torch._assert_async(bad)\n"
            "while not e.query(): pass",
            "device-side assert",
        ),
        (
            "e = torch.cuda.Event(); e.record()\n"
            "with torch.cuda.graph(torch.cuda.CUDAGraph()):\n"
            "    t = threading.Thread(target=e.query); t.start(); t.join()",
            "previous error during capture",
        ),
    ],
)
def test_faults_that_ruin_a_process(script, message):
    code = f"import threading, torch\n{script}"
    child = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert child.returncode != 0
    assert message in child.stderr


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float32, torch.float64]
)
def test_a_strided_copy_matches_the_cpu(dtype):
    host = (torch.arange(120) % 7).to(dtype).view(4, 5, 6)
    copy = host.cuda()[1:, ::2, 1::3].permute(2, 0, 1).contiguous()
    assert torch.equal(copy.cpu(), host[1:, ::2, 1::3].permute(2, 0, 1))


@pytest.mark.simulated
def test_the_counters_see_blocking_copies_and_pinning():
    names = ("synchronizes", "pageable_copies", "pinned_bytes")
    source = torch.ones(4, device="cuda")
    before = [stat(name) for name in names]
    source.cpu()
    torch.empty(3 << 25, dtype=torch.uint8, pin_memory=True)
    assert all(stat(name) > was for name, was in zip(names, before, strict=True))


@pytest.mark.simulated
def test_any_other_kernel_fails_loudly():
    with pytest.raises(RuntimeError, match="not supported"):
        torch.ones(4, device="cuda") + 1


def find_no_device():
    assert not torch.cuda.is_available()


def test_the_environment_can_hide_every_device(child, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    child(find_no_device)
