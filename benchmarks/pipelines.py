"""Pipelines beside SPDL, torchdata.nodes, DataLoader and aiostream, interleaved in one run."""

import dataclasses
import gc
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

import torch

from benchmarks.loaders import Job, loaders, same
from benchmarks.measures import (
    Kernels,
    Samples,
    heartbeat,
    percentile,
    print_table,
    run_parts,
    shuffled_rounds,
)
from examples import classify_images
from tests.cudasim import SIMULATED


async def rate(load: Callable[[Job], Awaitable[int]], job: Job) -> float:
    """Items a second over one epoch, its start and end included."""
    start = time.perf_counter()
    count = await load(job)
    assert count == len(job.items)
    return count / (time.perf_counter() - start)


def compare(results: dict[str, Samples], among: str = "") -> None:
    rates = {name: median(samples["rate"]) for name, samples in results.items()}
    ours = rates.pop("aiotensor")
    best = max((name for name in rates if name.startswith(among)), key=rates.__getitem__)
    print(f"\naiotensor: {ours / rates[best]:.2f}x {best}")


async def no_op(rounds: int) -> None:
    ways, jobs = loaders([32, 256, 4096]), {}
    for name, load in ways.items():  # epochs of a second or two, so that starting counts for little
        job = Job(range(4096), None, 32)
        while len(job.items) / await rate(load, job) < 1:
            job = dataclasses.replace(job, items=range(2 * len(job.items)))
        jobs[name] = job
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, rounds):
        results[name]["rate"].append(await rate(ways[name], jobs[name]))
    print_table("No-op", {"rate": ("Items a second", ",.0f")}, results)
    compare(results)


def read_slowly(number: int) -> tuple[Path, torch.Tensor]:
    time.sleep(0.002)  # without the GIL, as decoders are, and without a core: there may be only two
    return Path(), torch.empty(3, 64, 64)


async def feeding(rounds: int) -> None:
    def model(batch: classify_images.Batch) -> classify_images.Batch:
        kernels.launch()
        return batch[0], torch.zeros(len(batch[1]), 10, device="cuda")

    kernels, ways = Kernels(10), loaders([None, 4, 16])
    job = Job(range(16 * 200), read_slowly, 16, classify_images.collate, model, "cuda")
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, rounds):
        results[name]["rate"].append(await rate(ways[name], job))
        results[name]["busy"].append(kernels.busy_share())
    columns = {"busy": ("Device busy", ".1%"), "rate": ("Items a second", ",.0f")}
    print_table("Feeding a " + "simulated " * SIMULATED + "device", columns, results)


async def images(rounds: int) -> None:
    device = "cuda" if torch.cuda.is_available() and not SIMULATED else "cpu"
    classifier, ways = classify_images.Classifier("microsoft/resnet-50", device), loaders([None])
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    with tempfile.TemporaryDirectory() as folder:
        paths = classify_images.draw_samples(Path(folder), 64) * (1 if device == "cpu" else 10)
        job = Job(paths, classifier.decode, 16, classify_images.collate, classifier.predict, device)
        alone = dataclasses.replace(job, items=paths * 2, model=same)
        await rate(ways["aiotensor"], job)  # warms up
        for name in shuffled_rounds(ways, rounds):
            async with heartbeat() as stalls:
                results[name]["rate"].append(await rate(ways[name], job))
            results[name]["p99"].append(percentile(stalls, 0.99))
            results[name]["max"].append(max(stalls))
            results[name]["alone"].append(await rate(ways[name], alone))
    columns = {
        "rate": ("Images a second", ".1f"),
        "p99": ("Loop stall, p99 (ms)", ".1f"),
        "max": ("Longest (ms)", ".0f"),
        "alone": ("Images a second, no model", ".0f"),
    }
    print_table(f"ResNet-50 on {device}", columns, results)
    compare(results, among="DataLoader")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    run_parts(__doc__, no_op, feeding, images)
    gc.collect()
    for thread in threading.enumerate():  # one that a peer left inside torch would abort the exit
        if thread.daemon:
            thread.join(1)
