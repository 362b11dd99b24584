"""Delay, throughput and CPU use of each way to wait, interleaved in one run."""

import argparse
import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

import torch
import uvloop

from benchmarks.measures import (
    Samples,
    cycles_per_second,
    launch,
    print_table,
    shuffled_rounds,
    spin,
)
from benchmarks.ways import BASELINE, BLOCKING, CALLBACK, OURS, PORTABLE, WAYS, Wait
from tests.cudasim import SIMULATED

LOOPS: dict[str, Callable[[], asyncio.AbstractEventLoop]] = {
    "uvloop": uvloop.new_event_loop,
    "asyncio": asyncio.new_event_loop,
}
TURN = 50e-6  # seconds
BUSY_LIMIT = 0.2  # seconds, after which the busy task gives way: it can only help a starved waiter
SPAN = 0.15  # seconds for each measure of a rate

STEADY = [1e-3] * 100
UNEVEN = [random.Random(seed).uniform(0.5e-3, 1.5e-3) for seed in range(100)]


async def step(wait: Wait, t: torch.Tensor, seconds: float) -> float:
    """Microseconds that a launch and a wait take beyond the kernel."""
    start = time.perf_counter()
    launch(seconds)
    await wait(t)
    return (time.perf_counter() - start - seconds) * 1e6


async def steps(wait: Wait, t: torch.Tensor, lengths: Sequence[float]) -> tuple[float, float]:
    """The median step, and the cores that the process used meanwhile."""
    cpu, wall = time.process_time(), time.perf_counter()
    beyond = [await step(wait, t, length) for length in lengths]
    return median(beyond), (time.process_time() - cpu) / (time.perf_counter() - wall)


async def step_on_a_busy_loop(wait: Wait, t: torch.Tensor, seconds: float) -> float:
    async def keep_busy() -> None:
        deadline = time.perf_counter() + BUSY_LIMIT
        while time.perf_counter() < deadline:
            spin(TURN)
            await asyncio.sleep(0)

    spinner = asyncio.create_task(keep_busy())
    beyond = await step(wait, t, seconds)
    spinner.cancel()
    await asyncio.wait([spinner])
    return beyond


async def waits_a_second(wait: Wait, t: torch.Tensor) -> float:
    async def client() -> int:
        count = 0
        while time.perf_counter() < start + SPAN:
            torch.cuda._sleep(0)
            await wait(t)
            count += 1
        return count

    start = time.perf_counter()
    counts = await asyncio.gather(*(client() for _ in range(256)))
    return sum(counts) / (time.perf_counter() - start)


async def finished_work(wait: Wait, t: torch.Tensor) -> float:
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SPAN:
        await wait(t)
        count += 1
    return elapsed / count * 1e6


async def one_round(name: str, samples: Samples) -> None:
    t = torch.zeros(1, device="cuda")
    with WAYS[name]() as wait:
        await steps(wait, t, STEADY[:20])  # warms up
        for key, lengths in {"steady": STEADY, "uneven": UNEVEN}.items():
            beyond, cores = await steps(wait, t, lengths)
            samples[key].append(beyond)
            samples[f"{key} cpu"].append(cores)
        samples["finished"].append(await finished_work(wait, t))
        if name != BLOCKING:  # which lets no other task run
            samples["busy"] += [await step_on_a_busy_loop(wait, t, s) for s in UNEVEN[:5]]
            await waits_a_second(wait, t)  # warms up
            samples["rate"].append(await waits_a_second(wait, t))


async def wrong_guesses(name: str, samples: Samples) -> None:
    """Where a schedule of naps could do badly."""
    t = torch.zeros(1, device="cuda")
    with WAYS[name]() as wait:
        for _ in range(3):
            await steps(wait, t, [0.1] * 5)
            samples["after long"].append(1 + await step(wait, t, 1e-3) / 1e3)
        _, cores = await steps(wait, t, [2.0])
        samples["long cpu"].append(cores)
        cpu = time.process_time()
        await asyncio.sleep(1)
        samples["rest cpu"].append(time.process_time() - cpu)


def compare(loop: str, rounds: int) -> None:
    results: dict[str, Samples] = {name: defaultdict(list) for name in WAYS}
    for name in shuffled_rounds(WAYS, rounds):
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            runner.run(one_round(name, results[name]))
    columns = {
        "steady": ("1 ms kernels (µs beyond)", ",.0f"),
        "steady cpu": ("CPU (cores)", ".2f"),
        "uneven": ("0.5 to 1.5 ms (µs beyond)", ",.0f"),
        "uneven cpu": ("CPU (cores)", ".2f"),
        "busy": ("On a busy loop (µs beyond)", ",.0f"),
        "rate": ("Waits a second, 256 tasks", ",.0f"),
        "finished": ("Finished work (µs)", ".1f"),
    }
    print_table(f"On {loop}", columns, results)

    def later(name: str, key: str) -> float:
        return median(results[name][key]) - median(results[BLOCKING][key])

    faster = median(results[OURS]["rate"]) / median(results[BASELINE]["rate"])
    print(f"\nOn {loop}, later than stream.synchronize() by:")
    print(f"  1 ms kernels                   {later(OURS, 'steady'):.0f} µs")
    print(f"  0.5 to 1.5 ms                  {later(OURS, 'uneven'):.0f} µs")
    print(f"  1 ms kernels, callback wake-up {later(CALLBACK, 'steady'):.0f} µs")
    print(f"Waits a second, against {BASELINE}: {faster:.1f}x", flush=True)


def show_wrong_guesses(loop: str) -> None:
    results: dict[str, Samples] = {name: defaultdict(list) for name in (OURS, CALLBACK, PORTABLE)}
    for name, samples in results.items():
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            runner.run(wrong_guesses(name, samples))
    columns = {
        "after long": ("A 1 ms kernel after five of 100 ms (ms)", ".2f"),
        "long cpu": ("CPU in a wait of 2 s", ".1%"),
        "rest cpu": ("CPU with nothing pending", ".2%"),
    }
    print_table(f"On {loop}", columns, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--loop", choices=LOOPS, action="append")
    options = parser.parse_args()
    print("Device:", "simulated" if SIMULATED else torch.cuda.get_device_name())
    cycles_per_second()
    for loop in options.loop or LOOPS:
        compare(loop, options.rounds)
        show_wrong_guesses(loop)


if __name__ == "__main__":
    main()
