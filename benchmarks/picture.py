"""Records one job twice, blocking and awaited, and draws docs/timeline.png from the timelines."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from matplotlib.patches import Patch

import aiotensor
from examples import demo

FREE, STALLED, MODEL = "#cfe8d5", "#c9372c", "#2f6fb3"


async def record(infer: Callable[[torch.Tensor], Awaitable[torch.Tensor]]) -> list[Any]:
    batch = torch.randn(4, 128, 512)
    await infer(batch)  # warms up
    with tempfile.NamedTemporaryFile("r") as file:
        with aiotensor.trace.record(file.name):
            for _ in range(4):
                await asyncio.sleep(0.03)  # the next request arrives
                await infer(batch)
        return [event for event in json.load(file)["traceEvents"] if event["ph"] == "X"]


def main() -> None:
    torch.set_num_threads(1)  # leaves a core for the loop, on a machine that has two
    figure, plots = pyplot.subplots(2, figsize=(8, 2.9), sharex=True, layout="constrained")
    ways = {"model(x)": demo.blocking, "await run_in_worker(model, x)": demo.awaited}
    for plot, (title, infer) in zip(plots, ways.items(), strict=True):
        events = asyncio.run(record(infer))
        bars = {
            kind: [(e["ts"] / 1e3, e["dur"] / 1e3) for e in events if e["cat"] == kind]
            for kind in ("loop", "worker_call")
        }
        plot.broken_barh([(0, max(e["ts"] + e["dur"] for e in events) / 1e3)], (1, 0.8), color=FREE)
        plot.broken_barh(bars["loop"], (1, 0.8), facecolor=STALLED)
        plot.broken_barh(bars["worker_call"], (0, 0.8), facecolor=MODEL)
        longest = max((length for _, length in bars["loop"]), default=0)
        plot.set_title(title, loc="left", family="monospace", size=10)
        stall = f"longest stall: {longest:.0f} ms" if longest else "no stall over 2 ms"
        plot.set_title(stall, loc="right", size=10)
        plot.set(yticks=[0.4, 1.4], yticklabels=["worker", "event loop"], ylim=(-0.1, 1.9))
        plot.spines[["top", "right", "left"]].set_visible(False)
        plot.tick_params(left=False)
    plots[-1].set_xlabel(f"milliseconds: four requests to a transformer on {demo.device}")
    keys = {"free to serve": FREE, "stalled": STALLED, "model": MODEL}
    handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "timeline.png", dpi=110)


if __name__ == "__main__":
    main()
