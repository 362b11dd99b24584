"""A training step through a chain of layers: without offload, with torch's, and with ours."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

import aiotensor
from benchmarks.measures import Kernels, Samples, print_table, shuffled_rounds
from tests.cudasim import SIMULATED

LAYERS, FLOATS = 32, 2 << 20
WAYS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "no offload": contextlib.nullcontext,
    "save_on_cpu(pin_memory=True)": lambda: torch.autograd.graph.save_on_cpu(pin_memory=True),
    "aiotensor": aiotensor.offload,
}


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, kernels: Kernels) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.kernels = kernels
        kernels.launch()
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        [x] = ctx.saved_tensors
        ctx.kernels.launch()
        ctx.kernels.launch()
        return torch.empty_like(x), None


def step(name: str, kernels: Kernels) -> float:
    start = time.perf_counter()
    with WAYS[name]():
        x = torch.empty(FLOATS, device="cuda", requires_grad=True)
        for _ in range(LAYERS):
            x = Layer.apply(x, kernels)
    x.backward(torch.empty_like(x))
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    kernels = Kernels(2)
    results: dict[str, Samples] = {name: defaultdict(list) for name in WAYS}
    for name in shuffled_rounds(WAYS, 7):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step(name, kernels)  # fills the allocators' caches
        results[name]["ms"] += [step(name, kernels) for _ in range(3)]
        results[name]["peak"].append(torch.cuda.max_memory_reserved() / 2**20)
        kernels.busy_share()  # forgets its events
    columns = {"peak": ("Peak reserved (MiB)", ".0f"), "ms": ("A step (ms)", ".0f")}
    print_table("On a " + "simulated " * SIMULATED + "device", columns, results)
    plain, torchs, ours = (
        {k: median(v) for k, v in samples.items()} for samples in results.values()
    )
    print(f"\nmemory: {ours['peak'] / plain['peak']:.2f}x that of no offload")
    added = (ours["ms"] - plain["ms"]) / (torchs["ms"] - plain["ms"])
    print(f"added time: {added:.2f}x that of save_on_cpu")


if __name__ == "__main__":
    main()
