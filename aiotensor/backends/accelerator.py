"""Any accelerator, through torch's own events: ROCm, XPU, MPS, and CUDA as a fallback."""

import contextlib
import ctypes
from collections import defaultdict
from typing import Any

import torch

from aiotensor._base import _torch
from aiotensor.backends._fenced_stream import StreamWaiter
from aiotensor.backends._portable_waiter import Pollers, PortableStreamWaiter
from aiotensor.backends._streams import StreamBackend

_HIGHEST_PRIORITY = -100  # torch rounds it to the highest that it has


class AcceleratorBackend(StreamBackend):
    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        self._pollers: defaultdict[int, Pollers] = defaultdict(Pollers)
        self._exchange = _find_exchange_capture_mode() if device_type == "cuda" else None

    def _new_waiter(self, stream: torch.Stream) -> StreamWaiter:
        return PortableStreamWaiter(self, stream, self._pollers[stream.device_index])

    def _new_stream(self, index: int) -> torch.Stream:
        # torch only has pools, one for each priority. Users seldom draw from this one.
        if self.device_type == "cuda":
            return torch.cuda.Stream(index, priority=_HIGHEST_PRIORITY)
        return torch.Stream(torch.device(self.device_type, index), priority=-1)

    def exchange_capture_mode(self, mode: int) -> int:
        slot = ctypes.c_int(mode)
        if self._exchange is not None:
            self._exchange(ctypes.byref(slot))
        return slot.value


def _find_exchange_capture_mode() -> Any:
    """torch has no Python name for it, but has loaded the runtime that does."""
    name = ("hip" if torch.version.hip else "cuda") + "ThreadExchangeStreamCaptureMode"
    for library in (None, _torch.LIBRARY):
        with contextlib.suppress(AttributeError, OSError, TypeError):
            return getattr(ctypes.CDLL(library), name)
    return None
