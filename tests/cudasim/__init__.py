"""A simulated CUDA runtime and driver. README.md says what it models."""

import ctypes
import functools
import os
from collections.abc import Callable

SIMULATED = "CUDASIM" in os.environ


def stat(name: str) -> int:
    """One of the simulator's counters."""
    value = _reader()(name.encode())
    if value < 0:
        raise KeyError(name)
    return value


def exhaust_events(exhausted: bool) -> None:
    """While it is true, there is no memory for a new event."""
    ctypes.CDLL("libcuda.so.1").cudasim_exhaust_events(exhausted)


def report_segfaults() -> None:
    """From now on, a segfault lists its library and its callers on stderr."""
    ctypes.CDLL("libcuda.so.1").cudasim_report_segfaults()


@functools.cache
def _reader() -> Callable[[bytes], int]:
    read = ctypes.PyDLL("libcuda.so.1").cudasim_stat  # keeps the GIL, so as not to disturb a timing
    read.restype = ctypes.c_int64
    return read
