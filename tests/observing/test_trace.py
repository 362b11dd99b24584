"""Hooks and the timeline. What turns on torch's tracing runs in a process of its own."""

import asyncio
import collections
import json
import threading
import time

import pytest
import torch

import aiotensor
from aiotensor import Batcher, pipeline, ready, run_in_worker, trace
from aiotensor._observing import timeline
from aiotensor._reporting import hooks
from tests.helpers import PATIENCE, collect, full, soon, still_waiting

pytestmark = pytest.mark.anyio


def hear_torch():
    full(1)
    torch.cuda.synchronize()
    with trace.subscribe("fence_placed", print):
        assert not hooks._connected_torch_kinds
    heard = collections.defaultdict(list)
    handles = [
        trace.subscribe(kind, lambda *args, kind=kind: heard[kind].append(args))
        for kind in hooks._TORCH_KINDS
    ]
    stream, event, t = torch.cuda.Stream(), torch.cuda.Event(), full(1)
    event.record()
    event.wait(stream)
    for waited in (event, stream, torch.cuda):
        waited.synchronize()
    handle, address = event.cuda_event, t.data_ptr()
    del event, t
    assert (stream.cuda_stream,) in heard.pop("stream_creation")
    assert dict(heard) == {
        **{f"event_{what}": [(handle,)] for what in ("creation", "synchronization", "deletion")},
        **{f"memory_{what}": [(address,)] for what in ("allocation", "deallocation")},
        "event_record": [(handle, 0)],
        "event_wait": [(handle, stream.cuda_stream)],
        "stream_synchronization": [(stream.cuda_stream,)],
        "device_synchronization": [()],
    }
    heard.clear()
    assert all(handle.cancel() for handle in handles)
    full(1).cpu()
    assert not heard
    with pytest.raises(ZeroDivisionError):  # which torch would lose, were it still tracing
        full(1).add(1 / 0)
    with trace.subscribe("memory_allocation", lambda _: full(1)):  # which must not recurse
        full(1)


@pytest.mark.cuda
def test_each_of_torchs_kinds(child):
    child(hear_torch)


@pytest.fixture
def heard():
    spans = collections.defaultdict(list)
    handles = [trace.subscribe(kind, spans[kind].append) for kind in hooks.OWN_KINDS]
    yield spans
    for handle in handles:
        handle.cancel()
    assert not hooks.active


async def test_a_wait_is_reported_in_order(heard, hold, spawn):
    gate = hold()
    waiter = spawn(ready(full(1)))
    assert await still_waiting(waiter)
    opened = time.perf_counter()
    gate.open()
    await waiter
    placed, resumed = heard["fence_placed"][0], heard["task_resumed"][-1]
    await soon(lambda: any(span.track == placed.track for span in heard["fence_finished"]))
    [finished] = [span for span in heard["fence_finished"] if span.track == placed.track]
    assert placed.track == "cuda:0 stream 0"
    assert placed.start == finished.start < opened < finished.end < resumed.end + 1e-3


async def test_calls_transfers_and_batches(heard, route):
    await aiotensor.to_host(await aiotensor.to_device(torch.ones(3), "cuda"))
    await run_in_worker(abs, 1)
    async with Batcher(list) as batcher:
        await batcher.submit(1)
    size = {"tensors": 1, "bytes": 12}
    assert [(s.name, s.details) for s in heard["transfer"]] == [
        ("to_device", size),
        ("to_host", size),
    ]
    assert [(s.name, s.track.split()[0]) for s in heard["worker_call"]] == [
        ("abs", "worker"),
        ("list", "batcher"),
    ]
    assert [span.details for span in heard["batch"]] == [{"size": 1}]


async def test_a_hook_that_raises_is_logged_with_its_kind(heard, caplog):
    later = []
    with (
        trace.subscribe("worker_call", lambda _: 1 / 0),
        trace.subscribe("worker_call", later.append),
    ):
        assert await run_in_worker(abs, -1) == 1
    assert (len(later), "a hook for worker_call" in caplog.text) == (1, True)
    caplog.clear()


def test_a_wrong_argument_fails_at_once():
    with pytest.raises(ValueError, match="use one of event_creation"):
        trace.subscribe("fence", print)
    with pytest.raises(TypeError, match="must be a function"):
        trace.subscribe("batch", None)


def read_timeline(path):
    """Checks the format's rules, and gives each track's events."""
    names, tracks, open_until = {}, collections.defaultdict(list), collections.defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        lane = event["pid"], event["tid"]
        if event["ph"] == "M":
            names[lane] = event["args"]["name"]
            continue
        assert event["ph"] in "Xi" and event["ts"] >= 0 and isinstance(event["name"], str)
        ends, end = open_until[lane], event["ts"] + event.get("dur", 0)
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert not ends or end <= ends[-1], "spans cross"
        ends.append(end)
        tracks[names[lane]].append(event)
    return tracks


async def test_a_timeline(tmp_path, hold):
    async def fetch(x):
        await run_in_worker(time.sleep, 0.001)
        return torch.ones(1)

    def model(t):
        torch.cuda._sleep(20_000_000)
        return t

    with trace.record(path := tmp_path / "timeline.json"):
        await collect(pipeline(range(6)).map(fetch, concurrency=3).to("cuda").run(model))
        time.sleep(0.05)  # noqa: ASYNC251
        hold()
        aiotensor.fence(full(1))
    tracks = read_timeline(path)
    assert {"loop", "stage 1, map(fetch)", "stage 3, run(model)", "consumer"} <= set(tracks)
    calls = [e for name, events in tracks.items() if name.startswith("worker") for e in events]
    assert [call["name"] for call in calls] == ["sleep"] * 6
    assert max(e["dur"] for e in tracks["loop"] if e["name"] == "stalled") > 45_000
    *busy, last = tracks["cuda:0 stream 0"]
    assert (sum(e.get("dur", 0) for e in busy) > 40_000, last["name"]) == (True, "unfinished")


async def test_a_timeline_is_bounded_and_survives_an_error(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(timeline, "MAX_SPANS", 5)
    with pytest.raises(KeyError), trace.record(path := tmp_path / "timeline.json"):
        for _ in range(20):
            await run_in_worker(abs, 1)
        raise KeyError
    dropped = json.loads(path.read_text())["otherData"]["dropped"]
    assert (dropped >= 15, sum(map(len, read_timeline(path).values()))) == (True, 5 + 1)
    assert (f"dropped the last {dropped} spans" in caplog.text, hooks.active) == (True, False)
    caplog.clear()


def test_a_path_that_cannot_be_written_fails_on_entry(tmp_path):
    with pytest.raises(FileNotFoundError), trace.record(tmp_path / "absent" / "timeline.json"):
        pytest.fail("the block was entered")


def profile_with_torch():
    async def main():
        await run_in_worker(time.sleep, 0.01)

    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, experimental_config=config) as profile:
        asyncio.run(main())
    names = {event.name for event in profile.events()}
    assert {"aiotensor.worker_call: sleep", "aiotensor.task_resumed: await"} <= names


def test_spans_appear_in_torchs_profiler(child):
    child(profile_with_torch, quiet=False)


async def test_a_call_that_outlasts_the_recording_is_drawn(tmp_path, spawn):
    started, release = threading.Event(), threading.Event()
    with trace.record(path := tmp_path / "timeline.json"):
        call = spawn(run_in_worker(lambda: started.set() or release.wait(PATIENCE)))
        await soon(started.is_set)
    release.set()
    events = [event for track in read_timeline(path).values() for event in track]
    assert [e["args"] for e in events if e["cat"] == "worker_call"] == [{"unfinished": True}]
    assert await call
