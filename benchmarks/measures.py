"""What several benchmarks measure, and how they print it."""

import argparse
import asyncio
import contextlib
import functools
import random
import time
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from statistics import median
from typing import Any

import torch
import uvloop

from tests.cudasim import SIMULATED

Samples = dict[str, list[float]]


def shuffled_rounds(names: Iterable[str], rounds: int) -> Iterator[str]:
    names = list(names)
    for number in range(rounds):
        yield from random.Random(number).sample(names, len(names))


def run_parts(about: str | None, *parts: Callable[[int], Coroutine[Any, Any, None]]) -> None:
    """The command line of a benchmark whose parts each take a number of rounds."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=by_name, action="append")
    options = parser.parse_args()
    for name in options.only or by_name:
        uvloop.run(by_name[name](options.rounds))


def print_table(
    title: str, columns: Mapping[str, tuple[str, str]], results: Mapping[str, Samples]
) -> None:
    """Medians. `columns` gives a heading and a format for each key of the samples."""
    print(f"\n| {title} | " + " | ".join(heading for heading, _ in columns.values()) + " |")
    print("| --- |" + " ---: |" * len(columns))
    for name, samples in results.items():
        cells = [
            format(median(samples[k]), f) if samples[k] else "" for k, (_, f) in columns.items()
        ]
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def spin(seconds: float) -> None:
    """Host work, which keeps the GIL."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def percentile(values: Sequence[float], fraction: float) -> float:
    return sorted(values)[int(fraction * (len(values) - 1))]


@contextlib.asynccontextmanager
async def heartbeat() -> AsyncIterator[list[float]]:
    """By how many milliseconds each 1 ms sleep on the loop overruns."""
    stalls: list[float] = []

    async def beat() -> None:
        while True:
            due = time.perf_counter() + 0.001
            await asyncio.sleep(0.001)
            stalls.append((time.perf_counter() - due) * 1e3)

    beating = asyncio.create_task(beat())
    try:
        yield stalls
        await asyncio.sleep(0.002)  # lets a beat that was held up report
    finally:
        beating.cancel()


@functools.cache
def cycles_per_second() -> float:
    """Of `torch.cuda._sleep`."""
    if SIMULATED:
        return 1e9
    cycles = 200_000_000
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(cycles)  # brings the device up to speed
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return cycles / float(start.elapsed_time(end)) * 1e3


def launch(seconds: float) -> None:
    """Queues a kernel that takes this long."""
    torch.cuda._sleep(int(seconds * cycles_per_second()))


class Kernels:
    """Launches kernels of a set length, and times them with the device's own events."""

    def __init__(self, milliseconds: float) -> None:
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._cycles = int(milliseconds / 1e3 * cycles_per_second())

    def launch(self) -> None:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        torch.cuda._sleep(self._cycles)
        end.record()
        self._spans.append((start, end))

    def busy_share(self) -> float:
        """Of the time from the first launch to the end of the last, since this was last called."""
        torch.cuda.synchronize()
        spans, self._spans = self._spans, []
        busy = sum(start.elapsed_time(end) for start, end in spans)
        return float(busy / spans[0][0].elapsed_time(spans[-1][1]))
