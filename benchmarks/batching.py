"""The batcher on what users pass: tensors and texts for a device, and calls from threads."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import batched
import torch

import aiotensor
from benchmarks.by_hand import first_come
from benchmarks.measures import Samples, launch, print_table, run_parts, shuffled_rounds
from tests.cudasim import SIMULATED

Submit = Callable[[Any], Awaitable[Any]]

BY_HAND = "by hand"
DEVICE = "simulated " * SIMULATED + "device"


def by_hand(model: Callable[[Any], Any], collate: Callable[[Any], Any]) -> Any:
    """One upload and one download for each batch, on the loop."""

    async def run(items: list[Any]) -> torch.Tensor:
        rows = collate(items).pin_memory().to("cuda", non_blocking=True)
        results: torch.Tensor = await aiotensor.ready(model(rows).to("cpu", non_blocking=True))
        return results.clone()

    return first_come(run, 32)


async def microseconds_each(submit: Submit, items: list[Any], repeats: int) -> float:
    """Each item has a caller of its own, which submits it over and over."""

    async def caller(item: object) -> None:
        for _ in range(repeats):
            await submit(item)

    start = time.perf_counter()
    await asyncio.gather(*map(caller, items))
    return (time.perf_counter() - start) / (len(items) * repeats) * 1e6


async def compare(
    title: str, ways: dict[str, Callable[[], Any]], items: list[Any], repeats: int, rounds: int
) -> None:
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, rounds):
        async with ways[name]() as batcher:
            for load, callers, count in (("crowd", items, repeats), ("lone", items[:1], 300)):
                await microseconds_each(batcher.submit, callers, count // 5)  # warms up
                results[name][load].append(await microseconds_each(batcher.submit, callers, count))
    for samples in results.values():
        for load in ("crowd", "lone"):
            pairs = zip(samples[load], results[BY_HAND][load], strict=True)
            samples[f"{load} ratio"] = [own / plain for own, plain in pairs]
    columns = {
        "crowd": (f"A request of {len(items)} callers (µs)", ".1f"),
        "crowd ratio": ("Ratio", ".2f"),
        "lone": ("A lone request (µs)", ",.0f"),
        "lone ratio": ("Ratio", ".2f"),
    }
    print_table(title, columns, results)


async def tensors(rounds: int) -> None:
    def from_list(rows: list[torch.Tensor]) -> torch.Tensor:  # the simulator cannot stack
        return rows[0].new_zeros(len(rows), 1024)

    ours: Callable[..., Any] = partial(aiotensor.Batcher, device="cuda")
    ways: dict[str, Callable[[], Any]] = {
        "aiotensor, collate=torch.stack": partial(ours, torch.clone, collate=torch.stack),
        "aiotensor, a list of rows": partial(ours, from_list),
        BY_HAND: partial(by_hand, torch.clone, torch.stack),
    }
    items = [torch.ones(1024) for _ in range(256)]
    await compare(f"Rows of 4 KiB, for a {DEVICE}", ways, items, 20, rounds)


def pad(texts: list[list[int]]) -> torch.Tensor:
    width = max(map(len, texts))
    return torch.tensor([ids + [0] * (width - len(ids)) for ids in texts])


async def texts(rounds: int) -> None:
    def encoder(ids: torch.Tensor) -> torch.Tensor:
        launch(300e-6 + 0.5e-6 * ids.numel())
        return torch.zeros(len(ids), 384, device="cuda")

    ours: Callable[..., Any] = partial(aiotensor.Batcher, encoder, collate=pad, device="cuda")
    ways: dict[str, Callable[[], Any]] = {
        "aiotensor": ours,
        "aiotensor, cost=len": partial(ours, cost=len),
        BY_HAND: partial(by_hand, encoder, pad),
    }
    draws = random.Random(0)
    items = [[1] * min(256, round(draws.lognormvariate(3, 0.8)) + 2) for _ in range(256)]
    await compare(f"Padded texts, for a {DEVICE}", ways, items, 10, rounds)


def calls_a_second(call: Callable[[int], object], threads: int) -> float:
    def caller(_: int) -> int:
        count = 0
        while time.perf_counter() < start + 0.5:
            call(count)
            count += 1
        return count

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        return sum(pool.map(caller, range(threads))) / (time.perf_counter() - start)


def measure_threads(name: str, model: Callable[[list[int]], list[int]], threads: int) -> float:
    if name == "aiotensor":
        with aiotensor.Batcher[int](model) as batcher:
            return calls_a_second(batcher.call, threads)
    wait = 0 if name.endswith("no wait") else 5
    processor = batched.BatchProcessor(model, batch_size=32, timeout_ms=wait)
    try:
        return calls_a_second(processor, threads)
    finally:
        processor.shutdown()


async def threads(rounds: int) -> None:
    def sleeps(items: list[int]) -> list[int]:
        time.sleep(0.002)
        return items

    names = ["aiotensor", "batched, default 5 ms wait", "batched, no wait"]
    loads: dict[str, tuple[Callable[[list[int]], list[int]], int]] = {
        "No-op model, 32 threads": (list, 32),
        "2 ms model, 32 threads": (sleeps, 32),
        "No-op model, one thread": (list, 1),
    }
    results: dict[str, Samples] = {name: defaultdict(list) for name in names}
    for name in shuffled_rounds(names, rounds):
        for load, (model, count) in loads.items():
            results[name][load].append(await asyncio.to_thread(measure_threads, name, model, count))
    print_table("Calls a second", {load: (load, ",.0f") for load in loads}, results)
    for load in loads:
        ours, *peers = (median(results[name][load]) for name in names)
        print(f"{load}: {ours / max(peers):.2f}x the better batched")


if __name__ == "__main__":
    run_parts(__doc__, tensors, texts, threads)
