"""What cuda.h says, beyond the usual case."""

import re
import sysconfig
from pathlib import Path

import pytest
import torch

from aiotensor import backends, fence
from aiotensor.backends._streams import MAX_EVENTS
from tests.children import ROOT
from tests.cudasim import exhaust_events
from tests.cudasim.gate import Gate
from tests.helpers import PATIENCE, full

pytestmark = pytest.mark.simulated

CONSTANTS = {
    "kCudaSuccess": "CUDA_SUCCESS",
    "kCudaInvalidValue": "CUDA_ERROR_INVALID_VALUE",
    "kPointerAttributeMemoryType": "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
    "kCudaOutOfMemory": "CUDA_ERROR_OUT_OF_MEMORY",
    "kPointerAttributeBufferId": "CU_POINTER_ATTRIBUTE_BUFFER_ID",
    "kCudaInvalidHandle": "CUDA_ERROR_INVALID_HANDLE",
    "kCudaNotReady": "CUDA_ERROR_NOT_READY",
    "kCudaStreamCaptureUnsupported": "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
    "kCudaStreamCaptureImplicit": "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
    "kEventDisableTiming": "CU_EVENT_DISABLE_TIMING",
    "kStreamNonBlocking": "CU_STREAM_NON_BLOCKING",
    "kCaptureStatusNone": "CU_STREAM_CAPTURE_STATUS_NONE",
    "kCaptureModeRelaxed": "CU_STREAM_CAPTURE_MODE_RELAXED",
}


def test_our_constants_and_symbols_are_the_headers():
    header = next(Path(sysconfig.get_path("platlib")).glob("nvidia/*/include/cuda.h")).read_text()
    ours = re.findall(r"constexpr \w+ (\w+) = (\w+);", (ROOT / "csrc/cuda/driver.h").read_text())
    assert {name: int(value, 0) for name, value in ours} == {
        name: int(re.search(rf"^\s+{theirs}\s+= (\w+)", header, re.MULTILINE)[1], 0)
        for name, theirs in CONSTANTS.items()
    }
    renamed = dict(re.findall(r"#define (cu\w+) +(?:\w+\()?(cu\w+_v\d)\)?$", header, re.MULTILINE))
    bound = re.findall(r'bind\(api\.(\w+), "(\w+)"\)', (ROOT / "csrc/cuda/driver.cpp").read_text())
    assert bound
    assert bound == [(name, renamed.get(name, name)) for name, _ in bound]


def run_out_of_memory_for_events(recovers):
    t, gate = full(1), Gate()
    exhaust_events(True)
    placed = fence(t)
    with pytest.raises(TimeoutError):
        placed.wait(0.02)
    exhaust_events(not recovers)
    if recovers:
        fence(t)
        Gate()  # so that the stream is never idle
    gate.open()
    assert placed.wait(PATIENCE) is t


@pytest.mark.parametrize("recovers", [False, True])
def test_no_memory_for_an_event_is_not_a_fault(recovers, route, child):
    child(run_out_of_memory_for_events, recovers)


def test_the_per_thread_stream_is_that_of_the_caller(hold):
    stream = torch.cuda.ExternalStream(2)
    gate = hold(stream)
    fences = [fence(stream) for _ in range(MAX_EVENTS)]
    second = hold(stream)
    fences.append(fence(stream))
    gate.open()
    fences[-2].wait(PATIENCE)
    with pytest.raises(TimeoutError):
        fences[-1].wait(0.05)
    second.open()
    assert fences[-1].wait(PATIENCE) is stream


def relay_without_events():
    streams = [torch.cuda.Stream() for _ in range(2)]
    gates, events = list(map(Gate, streams)), [stream.record_event() for stream in streams]
    exhaust_events(True)
    held, freed = map(fence, events)
    gates[1].open()
    freed.wait(PATIENCE)
    assert not held.done()


def test_one_event_does_not_delay_another_while_memory_is_short(route, child):
    child(relay_without_events)


@pytest.mark.parametrize("route", ["portable"], indirect=True)
def test_a_stream_that_is_never_idle_piles_up_no_jobs(hold):
    gate, t = hold(), full(1)
    fences = [fence(t) for _ in range(50)]
    poller = backends.accelerator()._poller
    assert poller._thread._jobs.qsize() <= 1
    gate.open()
    fences[-1].wait(PATIENCE)
