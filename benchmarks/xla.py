"""On torch_xla: the loop's stall through a cold compile, and host work beside device work."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

import torch
import uvloop

import aiotensor
from benchmarks.measures import Samples, heartbeat, print_table, shuffled_rounds, spin

ROUNDS = 5


async def blocking(t: torch.Tensor) -> object:
    return t.cpu()


async def cold_compile() -> None:
    ways: dict[str, Callable[[torch.Tensor], Awaitable[object]]] = {
        "t.cpu()": blocking,
        "await ready(t)": aiotensor.ready,
        "await to_host(t)": aiotensor.to_host,
    }
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for number, name in enumerate(shuffled_rounds(ways, ROUNDS)):
        t = torch.randn(8, 100 + number).to("xla")  # a new shape, and so a new graph
        for step in range(20):
            t = torch.nn.functional.pad(t, (0, 1)).softmax(dim=step % 2).cumsum(dim=1)
        async with heartbeat() as stalls:
            await asyncio.sleep(0.005)
            start = time.perf_counter()
            await ways[name](t)
            results[name]["seconds"].append(time.perf_counter() - start)
        results[name]["stall"].append(max(stalls))
        results[name]["worst"] = [max(results[name]["stall"])]
    columns = {
        "seconds": ("Time (s)", ".2f"),
        "stall": ("Longest stall, median (ms)", ",.1f"),
        "worst": ("In the worst round (ms)", ",.1f"),
    }
    print_table("A cold compile", columns, results)


async def overlap() -> None:
    def launch() -> Awaitable[torch.Tensor]:
        return aiotensor.ready(x.sort().values)  # which takes one core, and leaves one for the host

    async def in_turn() -> None:
        await launch()
        spin(host)

    async def together() -> None:
        pending = launch()
        spin(host)
        await pending

    x = torch.randn(1 << 20).to("xla")
    await launch()  # compiles
    start = time.perf_counter()
    await launch()
    host = time.perf_counter() - start
    ways = {"in turn": in_turn, "together": together}
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, ROUNDS):
        start = time.perf_counter()
        await ways[name]()
        results[name]["ms"].append((time.perf_counter() - start) * 1e3)
    print_table(
        f"{host * 1e3:.0f} ms each of host and device work", {"ms": ("Time (ms)", ".0f")}, results
    )


if __name__ == "__main__":
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    import torch_xla  # noqa: F401

    uvloop.run(cold_compile())
    uvloop.run(overlap())
