"""A second gloo rank on 127.0.0.1, which does what it is told, when it is told."""

import datetime
import os
import subprocess
import sys
import tempfile

import torch
import torch.distributed as dist

from tests.children import ROOT


def join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    timeout = datetime.timedelta(seconds=40)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)


class Peer:
    """Makes this process rank 0 of 2, on first use, and again after the peer was killed."""

    def __init__(self):
        self._process = None

    def start(self):
        if self._process is not None and self._process.poll() is not None:
            self.close()
        if self._process is None:
            self._folder = tempfile.TemporaryDirectory()
            command = [sys.executable, "-m", __name__, store := f"{self._folder.name}/store"]
            self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, text=True)
            join(store, 0)
        return self

    def do(self, function, *args):
        """Has the peer call `function(*args)`, and wait for what it returns."""
        line = f"__import__({function.__module__!r}, fromlist=['_']).{function.__name__}(*{args!r})"
        print(line, file=self._process.stdin, flush=True)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        if self._process is not None:
            self.kill()
            self._process.stdin.close()
            dist.destroy_process_group()
            self._folder.cleanup()
            self._process = None


def own(size=2, device="cpu"):
    """Ones on rank 0, and twos on rank 1."""
    return torch.full((size,), dist.get_rank() + 1.0, device=device)


if __name__ == "__main__":
    join(sys.argv[1], 1)
    for line in sys.stdin:
        result = eval(line)
        for part in result if isinstance(result, (list, tuple)) else [result]:
            getattr(part, "wait", tuple)()
    os._exit(0)
