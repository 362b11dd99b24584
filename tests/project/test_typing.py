"""What a user's type checker sees."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.children import ROOT

PROGRAM = """
from collections.abc import AsyncIterator
from typing import Any, assert_type
import aiotensor
from torch import Tensor, stack

async def load(path: str) -> Tensor: raise NotImplementedError
def embed(texts: list[str]) -> Tensor: raise NotImplementedError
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
    async with aiotensor.Batcher[str, Tensor](embed) as batcher:
        assert_type(await batcher.submit("text"), Tensor)
        assert_type(batcher.stats(), aiotensor.BatcherStats)
        await batcher.submit(1)  # wrong
    assert_type(await aiotensor.Batcher[str](embed).submit("text"), Any)
    assert_type(aiotensor.Batcher(embed), aiotensor.Batcher[str, Any])
    loader = aiotensor.pipeline(source).map(load)
    assert_type(loader, aiotensor.Pipeline[Tensor])
    async with loader as items:
        assert_type(items, aiotensor.Items[Tensor])
        assert_type(items.stats(), aiotensor.PipelineStats)
        assert_type(items.stats().bottleneck, aiotensor.StageStats)
    loader.map(load)  # wrong
    with aiotensor.offload() as saved:
        assert_type(saved, aiotensor.Offload)
        assert_type(saved.stats(), aiotensor.OffloadStats)
    await aiotensor.run_in_worker(len, 1)  # wrong
    return 0
"""


CHECKERS = {"mypy": [], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.cuda  # so that it runs once in CI, where the linter has filled mypy's cache
@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", CHECKERS)
def test_it_follows_values_through_and_finds_each_wrong_line(checker, tmp_path, monkeypatch):
    if not find_spec(checker):
        pytest.skip(f"no {checker}")
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it asks PyPI for a newer version
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", checker, *CHECKERS[checker], program]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = {int(line) for line in re.findall(r"program\.py:(\d+):.* error", checked.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, checked.stdout + checked.stderr
