"""Finds the calls that block an event loop until the device has caught up.

It has torch warn of each synchronization, and takes those warnings for itself. torch's trace hooks
would see them too, but swallow errors, and can crash the process while an exception unwinds.
"""

import contextlib
import functools
import inspect
import os
import re
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Literal

import torch

from aiotensor import _torch
from aiotensor._bridges import running_on

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
_LOOPS = ("asyncio", "uvloop", "trio")

_INSTEAD = {
    "item": "await aiotensor.item(t)",
    "tolist": "await aiotensor.tolist(t)",
    "cpu": "await aiotensor.to_host(t)",
    **dict.fromkeys(["to", "cuda"], "await aiotensor.to_device(t, device)"),
    "synchronize": "await aiotensor.ready(x), with the tensor, stream or event",
    "print": "print(await aiotensor.to_host(t))",
}
_OTHERWISE = "await aiotensor.to_host(t) first, or await aiotensor.run_in_worker(fn)"


def detect_blocking(action: Literal["warn", "raise"] = "warn") -> AbstractContextManager[None]:
    """Reports each call that waits for a CUDA device on a thread that runs an event loop.

    "warn" gives a `RuntimeWarning`, once for each line. With "raise", the call raises
    `RuntimeError`.
    """
    if action not in ("warn", "raise"):
        raise ValueError(f"action must be 'warn' or 'raise', not {action!r}")
    return _detecting(action == "raise")


_lock = threading.RLock()
_blocks: list[tuple[bool, set[tuple[str, int]]]] = []  # whether each raises, and what it has seen
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def _detecting(raises: bool) -> Iterator[None]:
    block: tuple[bool, set[tuple[str, int]]] = raises, set()
    entry: Any = "ignore", _TorchsWarning(), UserWarning, None, 0
    filters: Any = warnings.filters
    with _lock:
        if not _blocks:
            _install()
        _blocks.append(block)
        filters.insert(0, entry)
    try:
        yield
    finally:
        with _lock:
            _blocks[:] = [other for other in _blocks if other is not block]
            if not _blocks:
                _installed.close()
            with contextlib.suppress(ValueError):  # someone has reset them
                filters.remove(entry)


class _TorchsWarning:
    """Stands for the pattern of a warning filter, which is asked on the thread that warns."""

    def match(self, text: str) -> bool:
        if is_torchs := text.startswith("called a synchronizing CUDA operation"):
            _check(sys._getframe(1))
        return is_torchs


def _install() -> None:
    if not torch.backends.cuda.is_built():
        return
    _installed.callback(_torch.set_sync_debug_mode, _torch.set_sync_debug_mode(1))
    for owner, name in _torch.silent_synchronizers():
        _installed.callback(setattr, owner, name, original := getattr(owner, name))
        setattr(owner, name, _checked(original))


def _checked(synchronize: Any) -> Any:
    @functools.wraps(synchronize)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check(sys._getframe(1), "synchronize")
        return synchronize(*args, **kwargs)

    return checked


def _check(caller: FrameType, call: str = "") -> None:
    if not (blocks := _blocks.copy()) or not running_on():
        return
    raises, seen = any(raises for raises, _ in blocks), blocks[-1][1]
    frames = list(_task_frames(caller))
    outside = [frame for frame in frames if not frame.f_code.co_filename.startswith(_TORCH)]
    if not outside or outside[0].f_code.co_filename.startswith(_OURS):
        return
    own = (f for f in outside if not f.f_code.co_filename.startswith((*_INSTALLED, _OURS)))
    site = next(own, outside[0])
    place = site.f_code.co_filename, site.f_lineno
    call = call or _name_of_call(frames[: frames.index(site) + 1])
    message = (
        f"{f'{call}()' if call else 'this line'} blocks the event loop until the device has "
        f"caught up: use {_INSTEAD.get(call, _OTHERWISE)}"
    )
    if raises:
        raise RuntimeError(f"{place[0]}:{place[1]}: {message}")
    if place not in seen:
        seen.add(place)
        warnings.warn_explicit(message, RuntimeWarning, *place, site.f_globals.get("__name__"))


def _task_frames(innermost: FrameType) -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _LOOPS:
            return
        yield frame


def _name_of_call(frames: list[FrameType]) -> str:
    """Going by the source text of the user's call, since torch does not say."""
    names = [frame.f_code.co_name for frame in frames[:-1]]
    if "__repr__" in names or "__format__" in names:
        return "print"
    info = inspect.getframeinfo(frames[-1])
    text = (info.code_context or [""])[0]
    if (at := info.positions) and at.lineno == at.end_lineno:
        text = text.encode()[at.col_offset : at.end_col_offset].decode(errors="ignore")
    calls = [name for name in re.findall(r"\.(\w+)\(", text) + names if name in _INSTEAD]
    return calls[-1] if calls else ""
