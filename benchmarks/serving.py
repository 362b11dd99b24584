"""The batcher beside its peers in one process, and a worker beside a busy loop."""

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from statistics import median
from typing import Any
from unittest import mock

import torch

import aiotensor
from benchmarks.batchers import Way, by_hand, with_async_batcher, with_batched
from benchmarks.measures import Kernels, Samples, print_table, run_parts, shuffled_rounds, spin
from tests.cudasim import SIMULATED

OURS, BASELINE = "aiotensor", "async-batcher, no wait"
PEERS: dict[str, Way] = {
    BASELINE: with_async_batcher,
    "async-batcher, no wait, concurrency=2": partial(with_async_batcher, at_once=2),
    "batched, default 5 ms wait": with_batched,
    "batched, no wait": partial(with_batched, timeout_ms=0),
    "by hand, to_thread": by_hand,
}


async def rate(submit: Callable[[int], Awaitable[Any]], callers: int, seconds: float) -> float:
    async def caller() -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            await submit(count)
            count += 1
        return count

    start = time.perf_counter()
    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return sum(counts) / (time.perf_counter() - start)


async def no_op(rounds: int) -> None:
    ways: dict[str, Way] = {OURS: aiotensor.Batcher, **PEERS}
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, rounds):
        async with ways[name](list) as batcher:
            await rate(batcher.submit, 256, 0.05)  # warms up
            results[name]["rate"].append(await rate(batcher.submit, 256, 0.5))
            for number in range(100):
                await asyncio.sleep(0.002)
                start = time.perf_counter()
                await batcher.submit(number)
                results[name]["lone"].append((time.perf_counter() - start) * 1e6)
            cpu = time.process_time()
            await asyncio.sleep(0.5)
            results[name]["idle"].append((time.process_time() - cpu) / 0.5)
    columns = {
        "rate": ("Items a second, 256 callers", ",.0f"),
        "lone": ("A lone request (µs)", ",.0f"),
        "idle": ("CPU when idle (cores)", ".3f"),
    }
    print_table("No-op model", columns, results)
    faster, lone = (
        median(results[OURS][k]) / median(results[BASELINE][k]) for k in ("rate", "lone")
    )
    print(f"\nAgainst {BASELINE}: {faster:.2f}x the rate, {lone:.2f}x the time alone")


async def overlap(rounds: int) -> None:
    def launch(items: list[int]) -> torch.Tensor:
        spin(0.002)
        kernels.launch()
        return torch.zeros(len(items), 384, device="cuda")

    kernels = Kernels(4)
    ways: dict[str, Way] = {OURS: aiotensor.Batcher, **PEERS}
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, rounds):
        model = launch if name == OURS else lambda items: list(launch(items).cpu())
        async with ways[name](model) as batcher:
            results[name]["rate"].append(await rate(batcher.submit, 256, 1.5))
        results[name]["busy"].append(kernels.busy_share())
    columns = {"busy": ("Device busy", ".1%"), "rate": ("Items a second", ",.0f")}
    print_table("Feeding a " + "simulated " * SIMULATED + "device", columns, results)


def small_ops(number: int) -> torch.Tensor:
    t = torch.full((16,), number)
    for _ in range(300):
        t = t + 1
    return t


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    interval = sys.getswitchinterval()
    sys.setswitchinterval(10e-6)
    try:
        with mock.patch("aiotensor._fairness.Fairness.add"):
            yield
    finally:
        sys.setswitchinterval(interval)


async def busy_loop(rounds: int) -> None:
    async def keep_busy(seconds: float) -> float:
        end, turns = time.perf_counter() + seconds, 0
        while time.perf_counter() < end:
            spin(50e-6)
            await asyncio.sleep(0)
            turns += 1
        return turns / seconds

    cures: dict[str, Callable[[], contextlib.AbstractContextManager[Any]]] = {
        OURS: contextlib.nullcontext,
        "without stepping aside": lambda: mock.patch("aiotensor._fairness.Fairness.add"),
        "with a 10 µs switch interval instead": short_switch_interval,
    }
    results: dict[str, Samples] = {name: defaultdict(list) for name in cures}

    def call(number: int) -> Awaitable[torch.Tensor]:
        return aiotensor.run_in_worker(small_ops, number)

    for name in shuffled_rounds(cures, rounds):
        usual, usual_turns = await rate(call, 1, 0.5), await keep_busy(0.5)
        with cures[name]():
            turns, beside = await asyncio.gather(keep_busy(1), rate(call, 1, 1))
        results[name]["model"].append(beside / usual)
        results[name]["loop"].append(turns / usual_turns)
    columns = {"model": ("Model's rate", ".1%"), "loop": ("Loop's rate", ".1%")}
    print_table("Beside a busy loop", columns, results)


if __name__ == "__main__":
    run_parts(__doc__, no_op, overlap, busy_loop)
