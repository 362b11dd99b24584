"""The threads, memory and time that many pending waits on one stream take, each in its own task."""

import asyncio
import multiprocessing
import time
from pathlib import Path
from statistics import median

import torch
import uvloop

import aiotensor
from tests.cudasim.gate import Gate


def resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


def threads() -> set[Path]:
    return set(Path("/proc/self/task").iterdir())


async def hold(count: int) -> tuple[int, float, float]:
    t = torch.zeros(1, device="cuda")
    gate = Gate()
    threads_before, memory_before, start = threads(), resident_bytes(), time.perf_counter()
    tasks = [asyncio.create_task(aiotensor.ready(t)) for _ in range(count)]
    await asyncio.sleep(0)
    added_threads, added_memory = len(threads() - threads_before), resident_bytes() - memory_before
    gate.open()
    for task in tasks:
        await task
    return added_threads, added_memory / count, time.perf_counter() - start


def measure(count: int) -> tuple[int, float, float]:
    return uvloop.run(hold(count))


def main() -> None:
    counts = [10_000, 100_000, 1_000_000]
    # A process for each run, because freed memory would hide the next run's.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map(measure, counts * 3, chunksize=1)
    print("\n| Pending waits | Threads | Bytes each | Seconds | µs each |")
    print("| ---: | ---: | ---: | ---: | ---: |")
    for i, count in enumerate(counts):
        added, size, seconds = map(median, zip(*runs[i :: len(counts)], strict=True))
        print(
            f"| {count:,} | {added} | {size:,.0f} | {seconds:.2f} | {seconds / count * 1e6:.1f} |"
        )


if __name__ == "__main__":
    main()
