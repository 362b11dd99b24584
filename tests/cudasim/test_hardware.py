"""What NVIDIA's driver does beyond its documents. These run on a GPU and the simulator alike."""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from statistics import median

import pytest
import torch

from aiotensor._base import _core
from tests.cudasim.gate import Gate

pytestmark = pytest.mark.cuda

PLAIN, BLOCKING = 2, 3  # CU_EVENT_DISABLE_TIMING, alone and with CU_EVENT_BLOCKING_SYNC
BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
# Unlike torch's event methods, its calls release the GIL.
driver = ctypes.CDLL("libcuda.so.1") if torch.cuda.is_available() else None


@pytest.fixture(autouse=True)
def tensor():
    """Loads the kernels, since a first launch behind a gate would hang."""
    tensor = torch.zeros(1, device="cuda").fill_(1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    yield tensor
    torch.cuda.synchronize()


def new_event(flags):
    event = ctypes.c_void_p()
    assert driver.cuEventCreate(ctypes.byref(event), flags) == 0
    return event


def record(event, stream):
    assert driver.cuEventRecord(event, ctypes.c_void_p(stream.cuda_stream)) == 0
    return event


@contextlib.contextmanager
def held(*streams):
    gates = [Gate(stream) for stream in streams]
    try:
        yield
    finally:
        for gate in gates:
            gate.open()


def calls_before_one_blocks(call, arguments):
    """Leaves its thread in the call that blocks."""
    made = []

    def run():
        torch.cuda.set_device(0)
        torch.cuda.current_stream().query()  # gives the thread its context
        for argument in arguments:
            made.append(call(argument))

    (thread := threading.Thread(target=run)).start()
    count = -1
    while count != (count := len(made)):
        thread.join(0.3)
    return count, thread


def runs_at_once(tensor, stream):
    with torch.cuda.stream(stream):
        tensor.fill_(1)
    time.sleep(0.1)
    return stream.query()


def test_a_plain_event_on_an_idle_stream_is_done_at_once():
    event, stream = new_event(PLAIN), torch.cuda.Stream()
    assert [driver.cuEventQuery(record(event, stream)) for _ in range(100)] == [0] * 100


@pytest.mark.parametrize(("flags", "expected"), [(BLOCKING, 56), (PLAIN, 5000)])
def test_only_56_blocking_events_can_be_pending_on_a_stream(flags, expected):
    events, stream = [new_event(flags) for _ in range(5000)], torch.cuda.Stream()
    with held(stream):
        count, thread = calls_before_one_blocks(lambda event: record(event, stream), events)
    thread.join()
    assert expected - 2 <= count <= expected + 2


def test_a_launch_that_blocks_holds_up_its_streams_queries_but_not_an_events(tensor):
    stream = torch.cuda.Stream()

    def launch(_):
        with torch.cuda.stream(stream):
            tensor.fill_(1)

    with held(stream):
        event = record(new_event(PLAIN), stream)
        launches, launcher = calls_before_one_blocks(launch, range(1100))
        of_event, _ = calls_before_one_blocks(driver.cuEventQuery, [event])
        handle = ctypes.c_void_p(stream.cuda_stream)
        of_stream, asker = calls_before_one_blocks(driver.cuStreamQuery, [handle])
    launcher.join(), asker.join()
    assert 1000 < launches <= 1024
    assert (of_event, of_stream) == (1, 0)


@pytest.mark.parametrize(
    ("count", "flags", "free"), [(4, BLOCKING, True), (8, BLOCKING, False), (20, PLAIN, True)]
)
def test_eight_streams_with_work_behind_a_wait_hold_up_every_other(tensor, count, flags, free):
    source, other, *relays = [torch.cuda.Stream() for _ in range(count + 2)]
    with held(source):
        slow, copies = source.record_event(), []
        for relay in relays:
            slow.wait(relay)
            copies.append(record(new_event(flags), relay))
        assert runs_at_once(tensor, other) == free
        assert all(map(driver.cuEventQuery, copies))


def test_waits_for_events_take_no_slot_while_no_work_is_behind_them():
    source, relay = torch.cuda.Stream(), torch.cuda.Stream()
    events = [new_event(PLAIN) for _ in range(5000)]

    def wait_and_record(event):
        assert driver.cuStreamWaitEvent(ctypes.c_void_p(relay.cuda_stream), slow, 0) == 0
        record(event, relay)

    with held(source):
        slow = record(new_event(PLAIN), source)
        count, thread = calls_before_one_blocks(wait_and_record, events)
    thread.join()
    assert count == 5000


@pytest.mark.torch_2_10
def test_a_green_contexts_stream_takes_an_event_of_the_primary_context():
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    assert driver.cuEventSynchronize(record(new_event(PLAIN), green.Stream())) == 0


def test_new_memory_at_an_old_address_has_a_new_buffer_id():
    ids = []
    for _ in range(5):
        block, buffer_id = torch.empty(1 << 24, device="cuda"), ctypes.c_uint64()
        address = ctypes.c_uint64(block[-1].data_ptr())
        assert driver.cuPointerGetAttribute(ctypes.byref(buffer_id), BUFFER_ID, address) == 0
        ids.append(buffer_id.value)
        del block
        torch.cuda.empty_cache()
    assert len(set(ids[1:])) == 4  # the first may be a block that torch had cached


def test_the_driver_tells_pinned_memory_from_pageable():
    _core.open_driver()
    pageable, registered = torch.ones(1 << 16), torch.ones(1 << 16)
    pinned, runtime = pageable.pin_memory(), torch.cuda.cudart()
    runtime.cudaHostRegister(registered.data_ptr(), registered.nbytes, 0)
    try:
        answers = [_core.are_pageable([t[5:]]) for t in (pageable, pinned, registered)]
    finally:
        runtime.cudaHostUnregister(registered.data_ptr())
    assert answers == [True, False, False]


def test_a_blocking_event_wakes_its_thread_late():
    """Timed by the device: on a busy host, a spinning wait is too late to compare with."""
    done, woken = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    event, stream = new_event(BLOCKING), torch.cuda.current_stream()

    def milliseconds_late():
        torch.cuda._sleep(2_000_000)
        done.record(stream)
        driver.cuEventSynchronize(record(event, stream))
        woken.record(stream)
        woken.synchronize()
        return done.elapsed_time(woken)

    assert median(milliseconds_late() for _ in range(41)) > 0.15


def test_pinning_memory_holds_up_other_threads_launches(tensor):
    pinning = threading.Thread(
        target=lambda: torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    )
    pinning.start()
    longest = 0
    while pinning.is_alive():
        start = time.perf_counter()
        tensor.fill_(1)
        longest = max(longest, time.perf_counter() - start)
        time.sleep(0.001)
    assert longest > 0.05


def test_a_kernels_first_launch_waits_for_the_device_unless_its_module_is_loaded():
    code = """import time, torch
t = torch.zeros(8, 8, device="cuda")
for _ in range(2):
    torch.cuda._sleep(1_000_000_000)
    start = time.perf_counter()
    t[:, 0].contiguous()
    print(time.perf_counter() - start > 0.3)
    torch.cuda.synchronize()"""
    environment = {**os.environ, "CUDA_MODULE_LOADING": "LAZY"}
    child = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert child.stdout.split() == ["True", "False"], child.stderr
