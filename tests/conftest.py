"""An async test can run on three loops, and a CUDA test on three routes from device to loop.

With `--all`, every test runs on every pair. Without it, the tests of waiting run on each loop and
on each route, and the others run on asyncio and the native core.
"""

import gc
import importlib
import os
import sys
from importlib.util import find_spec

os.environ.update(PJRT_DEVICE="CPU", JAX_PLATFORMS="cpu", CUDA_MODULE_LOADING="EAGER")

import anyio
import pytest
import torch

from aiotensor import backends
from tests.children import ForkServer
from tests.cudasim import SIMULATED
from tests.cudasim.gate import Gate
from tests.helpers import Task

ROUTES = {
    "native": {"AIOTENSOR_BACKEND": "cuda", "AIOTENSOR_WAKE": "descriptor"},
    "callback": {"AIOTENSOR_BACKEND": "cuda", "AIOTENSOR_WAKE": "callback"},
    "portable": {"AIOTENSOR_BACKEND": "accelerator", "AIOTENSOR_WAKE": "descriptor"},
}
REQUIRABLE = ("cuda", "xla")

# The same cases and no deadline on every machine, not only where Hypothesis detects a CI system.
if find_spec("hypothesis"):  # a GPU's machine may lack it, which must lose only its own tests
    importlib.import_module("hypothesis").settings.load_profile("ci")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run on every loop and every route")
    parser.addoption("--start-after", help="a test that has hung, and so ended the last run")
    for kind in REQUIRABLE:
        parser.addoption(
            f"--require-{kind}", action="store_true", help=f"a {kind} test may not skip"
        )


def is_in_the_short_run(item):
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    unusual_loop = chosen.get("anyio_backend", "asyncio") != "asyncio"
    unusual_route = chosen.get("route", "native") != "native"
    if item.path.parent.name == "waiting":
        return not (unusual_loop and unusual_route)
    return not (unusual_loop or unusual_route)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if not is_in_the_short_run(i)])
        items[:] = filter(is_in_the_short_run, items)
    if torch.__version__ < "2.10":
        items[:] = [item for item in items if not item.get_closest_marker("torch_2_10")]
    if last := config.getoption("--start-after"):
        del items[: [item.nodeid for item in items].index(last) + 1]
    devices = torch.cuda.device_count()
    for item in items:
        if "child" in item.fixturenames and not is_in_the_short_run(item):
            item.add_marker(pytest.mark.slow_repeat)
        needs = {mark.name for mark in item.iter_markers()}
        if "route" in item.fixturenames or needs & {"cuda", "simulated", "two_devices"}:
            item.add_marker(pytest.mark.cuda)
            item.add_marker(pytest.mark.skipif(not devices, reason="no CUDA device"))
        if "xla" in needs:
            item.add_marker(pytest.mark.skipif(not find_spec("torch_xla"), reason="no torch_xla"))
        if "simulated" in needs:
            item.add_marker(pytest.mark.skipif(not SIMULATED, reason="needs the simulator"))
        if "gpu" in needs:
            item.add_marker(pytest.mark.skipif(SIMULATED or not devices, reason="no real GPU"))
        if "two_devices" in needs:
            item.add_marker(pytest.mark.skipif(devices < 2, reason="needs two devices"))


def pytest_collection_finish():
    gc.freeze()  # so that a test's `gc.collect()` need not walk the libraries


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.path.name == "test_libraries.py" and "could not import" in str(report.longrepr):
        return report  # it tries whichever of those libraries are installed
    for kind in REQUIRABLE:
        if (
            report.skipped
            and item.get_closest_marker(kind)
            and item.config.getoption(f"--require-{kind}")
        ):
            report.outcome, report.longrepr = (
                "failed",
                f"a {kind} test was skipped: {report.longrepr}",
            )
    return report


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def anyio_backend(request):
    return ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else request.param


@pytest.fixture(params=["descriptor", "callback"])
def wake(request, monkeypatch):
    monkeypatch.setenv("AIOTENSOR_WAKE", request.param)


_backends = {}  # one of each for the whole run, as in a real process


@pytest.fixture(params=list(ROUTES))
def route(request, monkeypatch):
    """Starts CUDA and chooses the back end and the wake-up. Child processes follow the choice."""
    for name, value in ROUTES[request.param].items():
        monkeypatch.setenv(name, value)
    torch.zeros(1, device="cuda")
    kind = os.environ["AIOTENSOR_BACKEND"]
    if kind not in _backends:
        _backends[kind] = backends._choose("cuda")
    if backends._chosen() != [_backends[kind]]:
        backends.choose_again()
        backends._chosen().append(_backends[kind])
    yield request.param
    for index in _backends[kind].devices_in_use():
        torch.cuda.synchronize(index)


@pytest.fixture
def hold(route):
    """`hold(stream)` makes a gate, which is opened at the end even if the test fails."""
    gates = []

    def hold(stream=None):
        gates.append(Gate(stream))
        return gates[-1]

    yield hold
    for gate in gates:
        gate.open()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
async def spawn():
    """`spawn(awaitable)` starts a task on any loop."""
    async with anyio.create_task_group() as group:
        yield lambda awaitable: Task(group, awaitable)
        group.cancel_scope.cancel()


@pytest.fixture(scope="session")
def child(tmp_path_factory):
    """`child(function, *args)` runs a module-level function as the whole of a new process."""
    with ForkServer(tmp_path_factory.mktemp("child")) as server:
        yield server.run


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    """A test that expects a log record takes it with `caplog.clear()`."""
    yield
    records = [r for r in caplog.get_records("call") if r.name in ("aiotensor", "asyncio")]
    assert [record.getMessage() for record in records] == []
