"""The threads, memory and time that many pending waits take, each in its own task."""

import argparse
import asyncio
import gc
import multiprocessing
import time
from collections import defaultdict
from pathlib import Path

import torch
import uvloop

import aiotensor
from benchmarks.measures import Samples, heartbeat, print_table
from tests.cudasim.gate import Gate

OURS, FLOOR = "ready", "asyncio.Event.wait, for scale"
STREAMS = 30
PER_TURN = 100  # waits that start in one turn of the loop


def resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def threads() -> set[Path]:
    return set(Path("/proc/self/task").iterdir())


async def hold(way: str, count: int) -> dict[str, float]:
    t = torch.zeros(1, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(STREAMS)]
    gate = Gate()
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    events = [asyncio.Event() for _ in range(0, count, PER_TURN)]
    gc.disable()  # a full collection of this many tasks stalls any loop, whatever they wait for
    threads_before, memory_before, start = threads(), resident_bytes(), time.perf_counter()

    tasks: list[asyncio.Task[object]] = []
    async with heartbeat() as stalls:
        for number in range(count):
            if way == OURS:
                wait = aiotensor.ready(t, stream=streams[number % STREAMS])
                tasks.append(asyncio.create_task(wait))
            else:
                tasks.append(asyncio.create_task(events[number // PER_TURN].wait()))
            if number % PER_TURN == 0:
                await asyncio.sleep(0)
        await asyncio.sleep(0.01)
        added_threads, added_memory = threads() - threads_before, resident_bytes() - memory_before
        gate.open()
        for number, task in enumerate(tasks):
            if number % PER_TURN == 0:
                events[number // PER_TURN].set()
                await asyncio.sleep(0)
            await task
    return {
        "threads": len(added_threads),
        "bytes": added_memory / count,
        "time": (time.perf_counter() - start) / count * 1e6,
        "stall": max(stalls),
    }


def measure(way: str, count: int) -> dict[str, float]:
    return uvloop.run(hold(way, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    cases = [(OURS, 10_000), (OURS, 100_000), (FLOOR, 100_000)] * parser.parse_args().rounds
    # A process for each run, because freed memory would hide the next run's.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.starmap(measure, cases, chunksize=1)
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    for (way, count), run in zip(cases, runs, strict=True):
        for key, value in run.items():
            results[f"{count:,} of {way}"][key].append(value)
    columns = {
        "threads": ("Threads", ".0f"),
        "bytes": ("Bytes each", ",.0f"),
        "time": ("µs each", ".1f"),
        "stall": ("The loop's longest stall (ms)", ".1f"),
    }
    print_table(f"Pending waits, over {STREAMS} streams", columns, results)


if __name__ == "__main__":
    main()
