import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aiotensor import _core
from tests.children import ROOT
from tests.mutants.guards import GUARDS

# An editable install would lead every process back to the checkout.
SITE = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'aiotensor' not in repr(f)]"


def copy_of_the_checkout(folder):
    for name in ("aiotensor", "csrc", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md"):
        shutil.copy(ROOT / name, folder)
    shutil.copy(_core.__file__, folder / "aiotensor")
    (folder / "sitecustomize.py").write_text(SITE)


def compile_the_core(folder):
    install = ["install", "--quiet", "--no-deps", "--target", folder / "built", folder]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shutil.copy(folder / "built/aiotensor" / Path(_core.__file__).name, folder / "aiotensor")


def failure(folder, tests):
    """The first of the tests to fail, or None."""
    name, _, word = tests.partition(" -k ")
    [file] = folder.glob(f"tests/**/test_{name}.py")
    options = ["-xq", file, "-m", "cuda", "-k", f"{word or name} and not (uvloop or trio)"]
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(folder)},
        capture_output=True,
        text=True,
    )
    if ran.returncode > 1:
        sys.exit(f"the tests did not run:\n{ran.stdout}{ran.stderr}")
    named = re.search(r"^FAILED \S+::(\S+)", ran.stdout, re.MULTILINE)
    return None if not ran.returncode else named[1] if named else "a hang or a crash"


@functools.cache
def require_a_pass(tests):
    with tempfile.TemporaryDirectory() as name:
        copy_of_the_checkout(folder := Path(name))
        if failed := failure(folder, tests):
            sys.exit(f"{failed} fails with every guard in place")


def is_caught(path, guard, stand_in, tests):
    require_a_pass(tests)
    with tempfile.TemporaryDirectory() as name:
        copy_of_the_checkout(folder := Path(name))
        (folder / path).write_text((ROOT / path).read_text().replace(guard, stand_in))
        if path.startswith("csrc"):
            compile_the_core(folder)
        failed = failure(folder, tests)
    print(f"{path}: {guard!r} -> {stand_in!r}: {failed or 'NO TEST FAILS'}", flush=True)
    return failed is not None


chosen = [
    (path, *guard)
    for path, guards in GUARDS.items()
    for guard in guards
    if not sys.argv[1:] or any(word in f"{path} {guard[0]}" for word in sys.argv[1:])
]
caught = sum(is_caught(*guard) for guard in chosen)
print(f"{caught} of {len(chosen)} caught")
sys.exit(not chosen or caught < len(chosen))
