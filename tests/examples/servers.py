"""Runs the example servers, and talks to them over real sockets on 127.0.0.1."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading

import torch
import uvicorn

from tests.children import ROOT
from tests.cudasim import SIMULATED
from tests.helpers import PATIENCE, eventually

DEVICE = "cuda" if torch.cuda.is_available() and not SIMULATED else "cpu"


@contextlib.contextmanager
def command(name):
    """The example as its own process. Gives that and its port."""
    args = [sys.executable, ROOT / "examples" / name, "--port", "0", "--device", DEVICE]
    with subprocess.Popen(args, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as p:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:(\d+)", line) for line in p.stderr)
            yield p, int(next(filter(None, matches))[1])
        finally:
            p.kill()


@contextlib.contextmanager
def serving(app):
    """An app on a thread of this process, where a test can hold its model."""
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="error", ws="none"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


def send(port, path, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3 * PATIENCE)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    return connection


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("GET", path)
    return answer(connection)
