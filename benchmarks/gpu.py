"""A report for someone who has a GPU. It needs no network, and ends within ten minutes.

Each line is printed and saved as it comes, so a run that is cut off still reports what it found.
A missing package or a hang loses only its own tests. It uses the aiotensor that is installed.
"""

import argparse
import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import torch

from tests.cudasim import SIMULATED

BUDGET = 570  # seconds
PART = 450  # seconds for one part of the tests
SILENCE = 60  # seconds after which a test counts as hung

ROOT = Path(__file__).parents[1]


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
    reporting = ["-v", "--tb=short", "--no-header", "--continue-on-collection-errors"]
    return ["pytest", *reporting, *selection, *arguments]


def folders(*names: str) -> list[str]:
    return [f"tests/{name}" for name in names] + [f"--ignore={path}" for path in UNUSUAL]


UNUSUAL = [f"tests/backends/test_{name}.py" for name in ("nccl", "contexts", "real_kernels")]

# First comes what the simulator assumes, or cannot show.
STEPS = [
    Step(
        "driver",
        "Does the driver do what the simulator does?",
        90,
        tests("tests/cudasim/test_hardware.py", "tests/cudasim"),
    ),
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
    Step("unusual", "Real kernels, NCCL, green contexts and allocators", 180, tests(*UNUSUAL)),
    Step("tests-1", "Waits and copies", PART, tests(*folders("waiting", "transfers", "trees"))),
    Step("tests-2", "Calls and batchers", PART, tests(*folders("workers", "serving", "offload"))),
    Step("tests-3", "The rest", PART, tests(*folders("pipeline", "backends", "base", "observing"))),
]


class Report:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, line: str) -> None:
        print(line, file=self._file, flush=True)
        if " PASSED " not in line:  # there are hundreds
            print(line, flush=True)

    def write_lines(self, output: bytes) -> None:
        for line in output.decode(errors="replace").splitlines():
            self.write(line)


def run(step: Step, seconds: float, folder: Path, report: Report) -> str:
    """Returns the verdict. After a test has hung or crashed, it goes on with the next."""
    deadline, verdict = time.monotonic() + seconds, "ok"
    if seconds <= 0:
        return "NOT RUN"
    later: list[str] = []
    while True:
        status, unfinished = run_process(step.arguments + later, deadline, folder, report)
        if time.monotonic() >= deadline:
            return "OUT OF TIME"
        if status != 0:
            verdict = "FAILED"
        if unfinished is None:
            return verdict
        report.write(f"LOST {unfinished}: it hung or crashed")
        later = [f"--start-after={unfinished}"]


def run_process(
    arguments: list[str], deadline: float, folder: Path, report: Report
) -> tuple[int, str | None]:
    """Returns its exit status, and the test that it ended in, if any."""
    silence = SILENCE if arguments[0] == "pytest" else BUDGET
    output, reported = b"", 0
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *arguments],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,
    ) as process:
        assert process.stdout is not None
        try:
            while (left := min(deadline - time.monotonic(), silence)) > 0:
                is_readable = select.select([process.stdout], [], [], left)[0]
                if not (more := is_readable and process.stdout.read(1 << 16)):
                    break
                output += more
                end = output.rfind(b"\n") + 1
                report.write_lines(output[reported:end])
                reported = end
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        finally:  # Ctrl-C does not reach another session
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    report.write_lines(output[reported:])
    return process.returncode, unfinished_test(output.decode(errors="replace"))


def unfinished_test(output: str) -> str | None:
    """pytest prints a test's name as it starts, and a line of totals at the end."""
    started = re.findall(r"^(tests/\S+::\w+(?:\[.*?\])?) ", output, re.MULTILINE)
    has_ended = re.search(r"^=+ .* in [\d.]+s", output, re.MULTILINE)
    return started[-1] if started and not has_ended else None


def copy_without_the_package(folder: Path) -> None:
    """Beside the source folder, Python would import that, which has no compiled core."""
    for name in ("tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("build/gpu-report.txt"))
    parser.add_argument("--only", choices=[step.name for step in STEPS], action="append")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    # Tests expect their child processes to be silent.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Failed to initialize NumPy")
    deadline = time.monotonic() + BUDGET
    steps = [step for step in STEPS if not options.only or step.name in options.only]

    options.report.parent.mkdir(parents=True, exist_ok=True)
    with options.report.open("w") as file, tempfile.TemporaryDirectory() as name:
        copy_without_the_package(folder := Path(name))
        report, verdicts = Report(file), {}
        device = "a simulated device" if SIMULATED else torch.cuda.get_device_name()
        report.write(f"{device}, torch {torch.__version__}, Python {sys.version.split()[0]}")
        for step in steps:
            report.write(f"\n## {step.title}")
            start = time.monotonic()
            verdicts[step.name] = run(step, min(step.seconds, deadline - start), folder, report)
            report.write(f"=> {verdicts[step.name]}, in {time.monotonic() - start:.0f} s")
        report.write("\n" + ", ".join(f"{name}: {verdict}" for name, verdict in verdicts.items()))
    print(f"The report is in {options.report}")
    return any(verdict != "ok" for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
