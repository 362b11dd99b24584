import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import aiotensor
from docs import reference
from tests.children import ROOT

NAMES = {
    "Batcher",
    "ClosedError",
    "DeviceError",
    "Fence",
    "Handle",
    "OverloadedError",
    "Worker",
    "counters",
    "fence",
    "isolated",
    "item",
    "offload",
    "on_ready_callback",
    "on_ready_event",
    "pipeline",
    "ready",
    "run_in_worker",
    "to_device",
    "to_host",
    "tolist",
    "trace",
}


def test_the_public_names():
    visible = {name for name in vars(aiotensor) if not name.startswith("_")}
    assert set(aiotensor.__all__) == visible - {"backends", "pytest_plugin"} == NAMES
    assert all(inspect.getdoc(getattr(aiotensor, name)) for name in NAMES)


def test_no_module_shares_a_functions_name():
    modules = {module.name for module in pkgutil.iter_modules(aiotensor.__path__)}
    assert not [name for name in modules & NAMES if callable(getattr(aiotensor, name))]


def test_a_device_error_is_a_runtime_error():
    assert issubclass(aiotensor.DeviceError, RuntimeError)


def signatures():
    return sorted(f"{name}{call}" for name, call, _ in reference.entries() if call)


def test_the_signatures_that_programs_rely_on():
    assert signatures() == Path(__file__).with_name("signatures.txt").read_text().splitlines()


@pytest.mark.anyio
async def test_reprs():
    batcher, worker, loader = aiotensor.Batcher(list), aiotensor.Worker(), aiotensor.pipeline([1])
    assert (
        repr([batcher, worker])
        == "[<Batcher of list, not entered, 0 queued>, <Worker, not entered>]"
    )
    async with batcher, worker, loader as items:
        await anext(items)
        assert all(", open" in repr(each) for each in (batcher, worker, items))
    assert all(", closed" in repr(each) for each in (batcher, worker))
    assert repr(items) == "<items of a pipeline, closed, 1 read>"
    assert repr(aiotensor.offload(min_bytes=8)) == "offload(min_bytes=8, prefetch=2)"


PROGRAM = """
from collections.abc import AsyncIterator
from typing import assert_type
import aiotensor
from torch import Tensor, stack

async def load(path: str) -> Tensor: raise NotImplementedError
async def source() -> AsyncIterator[str]: yield ""

@aiotensor.isolated
async def main(t: Tensor, nest: dict[str, list[Tensor]]) -> int:
    assert_type(await aiotensor.ready(t), Tensor)
    assert_type(await aiotensor.ready(nest), dict[str, list[Tensor]])
    assert_type(await aiotensor.fence(t), Tensor)
    assert_type(aiotensor.fence(t).wait(), Tensor)
    assert_type(await aiotensor.to_host(nest), dict[str, list[Tensor]])
    assert_type(await aiotensor.to_device(t, "cuda"), Tensor)
    assert_type(await aiotensor.run_in_worker(len, nest), int)
    assert_type(await main(t, nest), int)
    async with aiotensor.pipeline(source).map(load).batch(2).to("cuda") as batches:
        assert_type(await anext(batches), list[Tensor])
    async with aiotensor.pipeline([t]).batch(2, collate=stack).run(len) as sizes:
        assert_type(await anext(sizes), int)
    await aiotensor.run_in_worker(len, 1)  # type: ignore[arg-type]
    return 0
"""


@pytest.mark.cuda  # so that it runs once in CI, where the linter has filled mypy's cache
@pytest.mark.timeout(300)
def test_a_type_checker_follows_values_through(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.stdout.startswith("Success"), checked.stdout + checked.stderr
