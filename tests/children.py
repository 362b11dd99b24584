"""Runs a function in a process of its own, through to a normal interpreter exit.

Each is forked from a server that has imported torch and nothing of ours, which saves two seconds.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DEADLINE = 100  # seconds

# Python 3.14's default would import torch anew in every worker, and take no lambda.
multiprocessing.set_start_method("fork", force=True)


class ForkServer:
    def __init__(self, folder):
        self._out, self._err = folder / "out", folder / "err"
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__, self._out, self._err],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._server.communicate()

    def run(self, function, *args, status=0, quiet=True):
        """Checks the exit status, if given, and that a `quiet` child wrote nothing to stderr."""
        request = [function.__module__, function.__name__, args, dict(os.environ)]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        code = int(self._server.stdout.readline())
        out, err = self._out.read_text(), self._err.read_text()
        assert status in (code, None), f"status {code}\n{out}\n{err}"
        assert not (quiet and err), err
        return subprocess.CompletedProcess(request[:3], code, out, err)


def _serve(out, err):
    """Returns a request in each child, and None in the server when it is done."""
    for name in ("torch", "pytest", "anyio", "trio", "uvloop", "hypothesis"):
        with contextlib.suppress(ModuleNotFoundError):  # which must lose only its own tests
            importlib.import_module(name)
    gc.freeze()  # or each child's exit would walk and free all that
    for line in sys.stdin:
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        for descriptor, path in enumerate((os.devnull, out, err)):
            os.dup2(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC), descriptor)
        signal.alarm(DEADLINE)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        return json.loads(line)
    return None


if __name__ == "__main__" and (request := _serve(*sys.argv[1:])):
    module, name, args, environment = request
    os.environ.clear()
    os.environ.update(environment)
    try:
        getattr(importlib.import_module(module), name)(*args)
    finally:
        if sys.modules["torch"].distributed.is_initialized():
            gc.unfreeze()  # gloo's threads crash the exit if their group is never freed
