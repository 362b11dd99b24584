"""Each case runs in a process of its own, away from pytest's warning filters."""

import asyncio
import importlib
import subprocess
import sys
import threading
import warnings

import anyio
import pytest
import torch

import aiotensor
from aiotensor.trace import detect_blocking
from tests.children import ROOT
from tests.helpers import collect, full

BLOCKING = [
    (lambda t: t[0].item(), "aiotensor.item(t)"),
    (lambda t: t.cpu(), "aiotensor.to_host(t)"),
    (lambda t: t.cpu().tolist(), "aiotensor.to_host(t)"),
    (lambda t: t.tolist(), "aiotensor.tolist(t)"),
    (lambda t: torch.ones(4).to("cuda"), "aiotensor.to_device("),
    (lambda t: repr(t.view(torch.int32)[0]), "print(await"),
    (lambda t: torch.cuda.synchronize(), "aiotensor.ready("),
    (lambda t: torch.accelerator.synchronize(), "aiotensor.ready("),
    (lambda t: torch.cuda.current_stream().synchronize(), "aiotensor.ready("),
    (lambda t: torch.cuda.current_stream().record_event().synchronize(), "aiotensor.ready("),
    (lambda t: bool(t[0]), "aiotensor.run_in_worker("),
]


def warn_once_a_line(backend):
    async def main():
        for block, advice in BLOCKING:
            block(t), block(t)
            [warning] = caught
            assert (warning.filename, warning.lineno) == (__file__, block.__code__.co_firstlineno)
            assert advice in str(warning.message), warning.message
            caught.clear()

    t = full(1)
    with warnings.catch_warnings(record=True, action="always") as caught, detect_blocking():
        anyio.run(main, backend=backend)


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_each_blocking_call_is_named_at_the_users_line(backend, child):
    child(warn_once_a_line, backend)


def really_raise():
    def locked():
        with lock:
            return t[0].item()

    async def main():
        with detect_blocking(action="raise"):
            for block, _ in BLOCKING * 2:
                with pytest.raises(
                    RuntimeError, match=r"test_detector.py:\d+: .* blocks the event"
                ):
                    block(t)
            with pytest.raises(RuntimeError, match="blocks the event loop"):
                locked()
            assert not lock.locked()
            try:
                t.cpu()
                raise AssertionError("it went on")
            except RuntimeError:
                pass
            with pytest.raises(ZeroDivisionError):  # which torch's tracing would lose
                t.clone().add(1 / 0)
        assert t[0].item() == 1
        warnings.simplefilter("error")
        with detect_blocking(), pytest.raises(RuntimeWarning):
            t.cpu()

    t, lock = full(1), threading.Lock()
    asyncio.run(main())


@pytest.mark.cuda
def test_raise_really_raises(child):
    child(really_raise)


def stay_quiet():
    async def main():
        for size in (4, 1 << 20):
            await aiotensor.tolist(await aiotensor.to_device(torch.ones(size), "cuda"))
        await aiotensor.ready([t, torch.cuda.current_stream().record_event()])
        await aiotensor.run_in_worker(t.cpu)
        await collect(aiotensor.pipeline([t]).run(torch.Tensor.cpu))
        assert torch.ones(1).item() == 1

    t = full(1)
    with detect_blocking(action="raise"):
        t.cpu()  # no loop is running
        asyncio.run(main())


def test_workers_and_our_own_calls_do_not_trigger_it(route, child):
    child(stay_quiet)


def test_a_wrong_action_fails_at_once():
    with pytest.raises(ValueError, match="'warn' or 'raise'"):
        detect_blocking(action="error")


@pytest.mark.cuda
def test_the_fixture(tmp_path):
    importlib.import_module("pytest_asyncio")  # so that its absence is named
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["aiotensor.pytest_plugin"]')
    (tmp_path / "test_user.py").write_text(
        "import pytest, torch\n"
        "@pytest.mark.asyncio\n"
        "async def test_handler(no_blocking):\n"
        "    torch.zeros(1, device='cuda').item()\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", f"--rootdir={tmp_path}", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=55)
    assert "test_user.py:4: item() blocks the event loop" in result.stdout
    assert "1 failed" in result.stdout
