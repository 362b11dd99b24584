"""`make mutants`: takes each guard out of a copy of the source, and expects a test to fail.

`make mutants ARGS="offload Relays"` runs those with such a word in their function, file or code.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aiotensor._base import _core
from tests.children import ROOT
from tests.mutants.guards import GUARDS
from tests.mutants.mutant import read_sources

# An editable install would lead every process back to the checkout.
SITE = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'aiotensor' not in repr(f)]"


def copy_the_checkout(folder):
    for name in ("aiotensor", "csrc", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md"):
        shutil.copy(ROOT / name, folder)
    shutil.copy(_core.__file__, folder / "aiotensor/_base")
    (folder / "sitecustomize.py").write_text(SITE)


def compile_the_core(folder):
    install = ["install", "--quiet", "--no-deps", "--target", folder / "built", folder]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shutil.copy(
        folder / "built/aiotensor/_base" / Path(_core.__file__).name, folder / "aiotensor/_base"
    )


def failure(folder, tests):
    """The first of the tests to fail, or None."""
    name, _, word = tests.partition(" -k ")
    [file] = folder.glob(f"tests/**/test_{name}.py")
    options = ["-xq", file, "-k", f"({word or name}) and not (uvloop or trio)"]
    options += ["--all"] if word else ["-m", "cuda"]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    if ran.returncode > 1:
        sys.exit(f"the tests did not run:\n{ran.stdout}{ran.stderr}")
    if ran.returncode == 0:
        return None
    named = re.search(r"^(?:FAILED|ERROR) \S+::(\S+)", ran.stdout, re.MULTILINE)
    return named[1] if named else "a hang or a crash"


@functools.cache
def require_a_pass(original, tests):
    if failed := failure(original, tests):
        sys.exit(f"{tests}: {failed} fails with every guard in place")


def is_caught(original, mutant, tests):
    require_a_pass(original, tests)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(original, folder, dirs_exist_ok=True)
        (folder / mutant.path).write_text(mutant.changed_source(), "utf-8")
        if mutant.path.startswith("csrc"):
            compile_the_core(folder)
        failed = failure(folder, tests)
    print(f"{mutant}: {failed or 'NO TEST FAILS'}", flush=True)
    return failed is not None


def main(words):
    chosen = []
    for guard in GUARDS:
        mutant = guard.mutant(read_sources())
        if not words or any(word in f"{guard.where} {mutant}" for word in words):
            chosen.append((mutant, guard.tests))
    # Copied only once, or an edit or a rebuild during the run could pass for a caught mutant.
    with tempfile.TemporaryDirectory() as name:
        original = Path(name)
        copy_the_checkout(original)
        caught = sum(is_caught(original, mutant, tests) for mutant, tests in chosen)
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(not chosen or caught < len(chosen))


main(sys.argv[1:])
