"""What reporting adds to `ready`: while nobody listens, while recording, and with torch's hooks."""

import ast
import asyncio
import contextlib
import inspect
import os
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from types import CodeType
from typing import Any

import torch
import uvloop

import aiotensor
from aiotensor import trace
from aiotensor._waiting import ready
from aiotensor.backends._fenced_stream import FencedStream
from benchmarks.measures import Samples, print_table, shuffled_rounds

BARE = "with the checks cut out"


class CutChecks(ast.NodeTransformer):
    def visit_If(self, node: ast.If) -> ast.AST:
        return ast.Pass() if "hooks." in ast.unparse(node.test) else self.generic_visit(node)


def code_without_checks(fn: Callable[..., Any]) -> CodeType:
    tree = CutChecks().visit(ast.parse(textwrap.dedent(inspect.getsource(fn))))
    module = compile(ast.fix_missing_locations(tree), "<bare>", "exec")
    [code] = [constant for constant in module.co_consts if isinstance(constant, CodeType)]
    assert "hooks" in fn.__code__.co_names and "hooks" not in code.co_names
    return code


REPORTERS: list[Any] = [ready.wait, FencedStream.place]
CODES = [(fn, fn.__code__, code_without_checks(fn)) for fn in REPORTERS]


@contextlib.contextmanager
def bare() -> Iterator[None]:
    for fn, _, code in CODES:
        fn.__code__ = code
    yield
    for fn, code, _ in CODES:
        fn.__code__ = code


async def microseconds(t: torch.Tensor, tasks: int, launches: bool) -> float:
    async def client() -> None:
        for _ in range(1024 // tasks):
            if launches:
                torch.cuda._sleep(0)
            await aiotensor.ready(t)

    torch.cuda.synchronize()
    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(tasks)))
    return (time.perf_counter() - start) / 1024 * 1e6


async def main() -> None:
    ways: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
        BARE: bare,
        "nobody listens": contextlib.nullcontext,
        "recording": lambda: trace.record(os.devnull),
    }
    t = torch.zeros(1, device="cuda")
    results: dict[str, Samples] = {name: defaultdict(list) for name in ways}
    for name in shuffled_rounds(ways, 200):
        with ways[name]():
            results[name]["finished"].append(await microseconds(t, 1, launches=False))
            results[name]["many"].append(await microseconds(t, 256, launches=True))
    for samples in results.values():  # against the same round, which takes out the machine's drift
        for key in ("finished", "many"):
            pairs = zip(samples[key], results[BARE][key], strict=True)
            samples[f"{key} added"] = [own / least - 1 for own, least in pairs]
    columns = {
        "finished": ("Finished work (µs)", ".1f"),
        "finished added": ("Added", "+.1%"),
        "many": ("A launch and a wait, 256 tasks (µs)", ".1f"),
        "many added": ("Added", "+.1%"),
    }
    print_table("ready", columns, results)

    def allocation() -> float:
        start = time.perf_counter()
        for _ in range(2000):
            torch.empty(1, device="cuda")
        return (time.perf_counter() - start) / 2000 * 1e6

    before = median(allocation() for _ in range(25))
    with trace.subscribe("memory_allocation", abs):
        during = median(allocation() for _ in range(25))
    after = median(allocation() for _ in range(25))
    print(
        f"\ntorch.empty: {before:.1f} µs, {during:.1f} with torch's tracing, {after:.1f} after it"
    )


if __name__ == "__main__":
    uvloop.run(main())
