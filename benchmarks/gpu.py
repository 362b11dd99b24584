"""A short report for someone who has a GPU. It needs no network, and ends within eight minutes."""

import os
import signal
import subprocess
import sys
import time

import torch

from tests.cudasim import SIMULATED

BUDGET = 460  # seconds


def tests(*files: str, named: str = "cuda") -> list[str]:
    """On asyncio and the native core."""
    words = f"({named}) and not (uvloop or trio or -callback or [callback or portable)"
    return ["pytest", "-q", "--tb=line", "-m", "cuda and not simulated", "-k", words, *files]


PROCESS = "tests/test_process.py"
SLOW = ["example_servers", "examples", "public_names", "soak"]

# Each has the most seconds that it may take. The first four are what the simulator only assumes.
STEPS = [
    ("a blocking event's wake-up", 60, ["benchmarks.waiting", "--loop=uvloop", "--rounds=2"]),
    ("a fault wakes a sleeping waiter", 40, tests(PROCESS, named="fault_reaches_every")),
    ("a waiter leaves a capture intact", 40, tests("tests/test_capture.py")),
    ("exit with a wait pending", 40, tests(PROCESS, named="bounded_time_at_exit")),
    ("offloading", 30, ["benchmarks.offloading"]),
    ("a batcher's overlap", 30, ["benchmarks.serving", "--only=overlap", "--rounds=1"]),
    ("a pipeline's overlap", 50, ["benchmarks.pipelines", "--only=feeding", "--rounds=1"]),
    (
        "the CUDA tests",
        BUDGET,
        tests(*(f"--ignore=tests/test_{name}.py" for name in SLOW), named="not exit_with_a_wait"),
    ),
]


def run(arguments: list[str], seconds: float) -> tuple[str, str]:
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            output = process.communicate(timeout=max(seconds, 0))[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # with its own children
            return "OUT OF TIME", process.communicate()[0]
    return "FAILED" if process.returncode else "ok", output


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    name = "a simulated device" if SIMULATED else torch.cuda.get_device_name()
    print(f"{name}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    deadline, verdicts = time.monotonic() + BUDGET, []
    for title, seconds, arguments in STEPS:
        verdict, output = run(arguments, min(seconds, deadline - time.monotonic()))
        shown = 1 if verdict == "ok" and arguments[0] == "pytest" else 20
        print(f"\n## {title}: {verdict}", *output.splitlines()[-shown:], sep="\n", flush=True)
        verdicts.append(verdict)
    return any(verdict != "ok" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
