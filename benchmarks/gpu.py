"""A report for someone who has a GPU. It needs no network, and ends within ten minutes.

Each line is printed and saved as it comes, so a run that is cut off still reports what it found.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from tests.cudasim import SIMULATED

BUDGET = 570  # seconds


@dataclass
class Step:
    name: str
    title: str
    seconds: float  # the most that it may take
    arguments: list[str]  # of `python -m`


def tests(*arguments: str) -> list[str]:
    """The CUDA tests among these, on asyncio and the native core."""
    routes = "not (uvloop or trio or -callback or [callback or portable)"
    selection = ["-m", "(cuda or gpu) and not simulated", "-k", routes]
    return ["pytest", "-v", "--tb=short", "--no-header", *selection, *arguments]


DRIVER = ["tests/cudasim"]
UNUSUAL = ["tests/backends/test_nccl.py", "tests/backends/test_contexts.py"]
SLOW = ["tests/examples", "tests/project/test_public_names.py", "tests/soak"]
THE_REST = [f"--ignore={path}" for path in DRIVER + UNUSUAL + SLOW]

# First comes what the simulator assumes, or cannot show.
STEPS = [
    Step("driver", "Does the driver do what the simulator does?", 90, tests(*DRIVER)),
    Step("waiting", "How well polling does", 80, ["benchmarks.waiting", "--rounds=2"]),
    Step("pending", "Many pending waits", 40, ["benchmarks.pending", "--rounds=1"]),
    Step(
        "serving",
        "The batcher beside its peers",
        40,
        ["benchmarks.serving", "--only=overlap", "--rounds=1"],
    ),
    Step("streams", "Continuous batching", 30, ["benchmarks.streams", "--rounds=2"]),
    Step("transfers", "Transfers beside torch's", 40, ["benchmarks.transfers", "--rounds=3"]),
    Step(
        "loading",
        "Loading",
        70,
        ["benchmarks.loading", "--rounds=1", "--only=memory", "--only=jpeg"],
    ),
    Step("unusual", "NCCL, green contexts and cudaMallocAsync", 90, tests(*UNUSUAL)),
    Step("tests", "The other CUDA tests", BUDGET, tests(*THE_REST)),
]


class Report:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, line: str) -> None:
        print(line, file=self._file, flush=True)
        if " PASSED " not in line:  # there are hundreds
            print(line, flush=True)


def run(step: Step, seconds: float, report: Report) -> str:
    """Returns the verdict."""
    if seconds <= 0:
        return "NOT RUN"
    command = [sys.executable, "-u", "-m", *step.arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        assert process.stdout is not None
        limit = threading.Timer(seconds, os.killpg, [process.pid, signal.SIGKILL])
        limit.start()
        try:
            for line in process.stdout:
                report.write(line.rstrip())
        except BaseException:  # Ctrl-C does not reach another session
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            limit.cancel()
    return {0: "ok", -signal.SIGKILL: "OUT OF TIME"}.get(process.returncode, "FAILED")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.txt"))
    parser.add_argument("--only", choices=[step.name for step in STEPS], action="append")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    deadline = time.monotonic() + BUDGET
    steps = [step for step in STEPS if not options.only or step.name in options.only]

    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("w") as file:
        report, verdicts = Report(file), {}
        device = "a simulated device" if SIMULATED else torch.cuda.get_device_name()
        report.write(f"{device}, torch {torch.__version__}, Python {sys.version.split()[0]}")
        for step in steps:
            report.write(f"\n## {step.title}")
            start = time.monotonic()
            verdicts[step.name] = run(step, min(step.seconds, deadline - start), report)
            report.write(f"=> {verdicts[step.name]}, in {time.monotonic() - start:.0f} s")
        report.write("\n" + ", ".join(f"{name}: {verdict}" for name, verdict in verdicts.items()))
    print(f"The report is in {options.report}")
    return any(verdict != "ok" for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
