"""Wake-up time, throughput and CPU use of each way to wait, interleaved in one run."""

import argparse
import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch
import uvloop

from benchmarks.measures import Samples, print_table, shuffled_rounds, spin
from benchmarks.ways import BASELINE, BLOCKING, OURS, WAYS, Wait
from tests.cudasim import SIMULATED, stat

LOOPS: dict[str, Callable[[], asyncio.AbstractEventLoop]] = {
    "uvloop": uvloop.new_event_loop,
    "asyncio": asyncio.new_event_loop,
}
TURN = 50e-6  # seconds
BUSY_LIMIT = 0.5  # seconds, after which the busy task gives way: it can only help a starved waiter
SPAN = 0.15  # seconds for each measure of a rate


async def wake_up(wait: Wait, t: torch.Tensor, cycles: int) -> float:
    """Microseconds from the end of a kernel to the resumed task."""
    if SIMULATED:
        torch.cuda._sleep(cycles)
        await wait(t)
        return (time.monotonic_ns() - stat("last_kernel_end_ns")) / 1e3
    # A real device does not share our clock, so this includes the time that a launch takes.
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    launched = time.monotonic_ns()
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    await wait(t)
    return (time.monotonic_ns() - launched) / 1e3 - float(start.elapsed_time(end)) * 1e3


async def idle_loop(wait: Wait, t: torch.Tensor, samples: Samples) -> None:
    lengths = random.Random(0)
    cpu, wall = time.process_time(), time.perf_counter()
    samples["idle"] += [
        await wake_up(wait, t, lengths.randint(10**6, 2 * 10**6)) for _ in range(80)
    ]
    samples["cpu"].append((time.process_time() - cpu) / (time.perf_counter() - wall))


async def busy_loop(wait: Wait, t: torch.Tensor, samples: Samples) -> None:
    async def keep_busy() -> None:
        deadline = time.perf_counter() + BUSY_LIMIT
        while time.perf_counter() < deadline:
            spin(TURN)
            await asyncio.sleep(0)

    for _ in range(5):
        spinner = asyncio.create_task(keep_busy())
        samples["busy"].append(await wake_up(wait, t, 1_500_000))
        spinner.cancel()
        await asyncio.wait([spinner])


async def many_tasks(wait: Wait, t: torch.Tensor, samples: Samples) -> None:
    async def client() -> int:
        count = 0
        while time.perf_counter() < start + SPAN:
            torch.cuda._sleep(0)
            await wait(t)
            count += 1
        return count

    start = time.perf_counter()
    counts = await asyncio.gather(*(client() for _ in range(256)))
    samples["rate"].append(sum(counts) / (time.perf_counter() - start))


async def finished_work(wait: Wait, t: torch.Tensor, samples: Samples) -> None:
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SPAN:
        await wait(t)
        count += 1
    samples["finished"].append(elapsed / count * 1e6)


async def one_round(name: str, samples: Samples) -> None:
    t = torch.zeros(1, device="cuda")
    with WAYS[name]() as wait:
        await idle_loop(wait, t, defaultdict(list))  # warms up
        await idle_loop(wait, t, samples)
        await finished_work(wait, t, samples)
        if name != BLOCKING:  # which lets no other task run
            await busy_loop(wait, t, samples)
            await many_tasks(wait, t, defaultdict(list))
            await many_tasks(wait, t, samples)


async def cpu_at_rest() -> float:
    with WAYS[OURS]() as wait:
        await wake_up(wait, torch.zeros(1, device="cuda"), 10**6)
        cpu = time.process_time()
        await asyncio.sleep(2)
        return (time.process_time() - cpu) / 2


def report(loop: str, results: dict[str, Samples], at_rest: float) -> None:
    columns = {
        "idle": ("Wake-up, idle loop (µs)", ",.0f"),
        "cpu": ("CPU (cores)", ".2f"),
        "busy": ("Wake-up, busy loop (µs)", ",.0f"),
        "rate": ("Waits a second, 256 tasks", ",.0f"),
        "finished": ("Finished work (µs)", ".1f"),
    }
    print_table(f"On {loop}", columns, results)
    ours, base = ({k: median(results[name][k]) for k in columns} for name in (OURS, BASELINE))
    print(f"\nOn {loop}, against {BASELINE}:")
    print(f"  wake-up, idle loop   {ours['idle'] / base['idle']:.2f}x the time")
    print(f"  wake-up, busy loop   {base['busy'] / ours['busy']:,.0f}x sooner")
    print(f"  waits a second       {ours['rate'] / base['rate']:.1f}x")
    print(f"  finished work        {base['finished'] / ours['finished']:.1f}x faster")
    print(f"  CPU                  {ours['cpu']:.2f} core waiting, {at_rest:.4f} at rest")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--loop", choices=LOOPS, action="append")
    options = parser.parse_args()
    print("Device:", "simulated" if SIMULATED else torch.cuda.get_device_name())
    for loop in options.loop or LOOPS:
        results: dict[str, Samples] = {name: defaultdict(list) for name in WAYS}
        for name in shuffled_rounds(WAYS, options.rounds):
            with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
                runner.run(one_round(name, results[name]))
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            report(loop, results, runner.run(cpu_at_rest()))


if __name__ == "__main__":
    main()
