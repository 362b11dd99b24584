"""Await PyTorch device work from asyncio, uvloop or trio.

`ready` waits for a tensor, `to_host` and `to_device` move it, and `run_in_worker` calls a model.
`pipeline` feeds a device, and `Batcher` gathers a server's requests.
"""

import importlib.util as _importlib_util

if _importlib_util.find_spec("aiotensor._core") is None:
    raise ImportError(
        f"{__path__[0]} is a source folder with no compiled core. Run Python from another "
        "directory, or install the checkout with `pip install -e .`"
    )

from aiotensor import counters, trace
from aiotensor._callbacks import on_ready_callback, on_ready_event
from aiotensor._errors import ClosedError, DeviceError, OverloadedError
from aiotensor._fence import Fence, fence, ready
from aiotensor._handle import Handle
from aiotensor._isolation import isolated
from aiotensor._offload.hooks import offload
from aiotensor._pipeline.description import pipeline
from aiotensor._serving.batcher import Batcher
from aiotensor._transfer import item, to_device, to_host, tolist
from aiotensor._worker import Worker, run_in_worker

__all__ = [
    "Batcher",
    "ClosedError",
    "DeviceError",
    "Fence",
    "Handle",
    "OverloadedError",
    "Worker",
    "counters",
    "fence",
    "isolated",
    "item",
    "offload",
    "on_ready_callback",
    "on_ready_event",
    "pipeline",
    "ready",
    "run_in_worker",
    "to_device",
    "to_host",
    "tolist",
    "trace",
]
