"""`detect_blocking`, which finds the calls that block an event loop until the device has caught up.

In its sync debug mode, torch warns of each synchronization. We turn that mode on, and catch those
warnings with a warning filter. The few functions that do not warn are wrapped instead.

torch's trace hooks would see the synchronizations too. But they swallow errors, and can crash the
process while an exception unwinds.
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
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

import torch

from aiotensor._base import _torch
from aiotensor._completion.loops import running_on
from aiotensor._reporting import hooks

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = (
    _OUR_FOLDER,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
_LOOP_PACKAGES = ("asyncio", "uvloop", "trio")

# What to write instead of each blocking call.
_ADVICE = {
    "item": "await aiotensor.item(t)",
    "tolist": "await aiotensor.tolist(t)",
    "cpu": "await aiotensor.to_host(t)",
    "to": "await aiotensor.to_device(t, device)",
    "cuda": "await aiotensor.to_device(t, device)",
    "synchronize": "await aiotensor.ready(x), with the tensor, stream or event",
    "print": "print(await aiotensor.to_host(t))",
}
_DEFAULT_ADVICE = "await aiotensor.to_host(t) first, or await aiotensor.run_in_worker(fn)"


def detect_blocking(action: Literal["warn", "raise"] = "warn") -> AbstractContextManager[None]:
    """Reports each call that waits for a CUDA device on a thread that runs an event loop.

    Detection covers every thread of the process for as long as the `with` block lasts. The report
    names the nearest line outside installed packages, and says what to await instead. A pipeline's
    plain `for` and a batcher's `call` on a loop are reported too.

    Args:
        action: "warn" gives a `RuntimeWarning`, once for each line. "raise" makes the blocking call
            raise `RuntimeError`.

    Raises:
        ValueError: `action` is neither of those.

    Example:
        with aiotensor.trace.detect_blocking(action="raise"):
            y = await aiotensor.to_host(model(x))  # `model(x).cpu()` would raise
    """
    if action not in ("warn", "raise"):
        raise ValueError(f"action must be 'warn' or 'raise', not {action!r}")
    return _detecting(raises=action == "raise")


@dataclass(eq=False)
class _Detector:
    """One open `detect_blocking` block."""

    raises: bool
    reported: set[tuple[str, int]] = field(default_factory=set)  # file names and line numbers


# Blocks may open and close on any thread, in any order. The lock makes the first one patch torch,
# and the last one undo that. A report takes no lock: it copies `_detectors` in one atomic step.
_lock = threading.RLock()
_detectors: list[_Detector] = []
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def _detecting(*, raises: bool) -> Iterator[None]:
    detector = _Detector(raises)
    # `warnings.filterwarnings` takes only a string as the pattern, so we edit the list ourselves.
    warning_filter = ("ignore", _SyncWarningPattern(), UserWarning, None, 0)
    # A free-threaded Python gives each `catch_warnings` block a list apart from the global one.
    local_filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    lists: list[Any] = [warnings.filters, local_filters]
    with _lock:
        if not _detectors:
            _patches.callback(setattr, hooks, "report_blocking", hooks.report_blocking)
            hooks.report_blocking = _report_if_on_loop
            _patch_torch()
        _detectors.append(detector)
        for filters in lists:
            filters.insert(0, warning_filter)
    try:
        yield
    finally:
        with _lock:
            _detectors.remove(detector)
            if not _detectors:
                _patches.close()
            for filters in lists:
                with contextlib.suppress(ValueError):  # someone has reset the filters
                    filters.remove(warning_filter)


class _SyncWarningPattern:
    """Takes the place of a warning filter's regular expression.

    Python calls `match` on the thread that warns, inside the blocking call. So it can see that
    call's stack, and can make the call raise.
    """

    def match(self, text: str) -> bool:
        is_sync_warning = text.startswith("called a synchronizing CUDA operation")
        if is_sync_warning:
            _report_if_on_loop(sys._getframe(1))
        return is_sync_warning


def _patch_torch() -> None:
    """Makes every synchronization reach `_report_if_on_loop`, until `_patches` is closed."""
    if not torch.backends.cuda.is_built():
        return
    previous_mode = _torch.set_sync_debug_mode(1)  # 1 is "warn"
    _patches.callback(_torch.set_sync_debug_mode, previous_mode)
    for owner, name in _torch.silent_synchronizers():
        original = getattr(owner, name)
        _patches.callback(setattr, owner, name, original)
        setattr(owner, name, _with_report(original))


def _with_report(synchronize: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(synchronize)
    def wrapper(*args: object, **kwargs: object) -> object:
        _report_if_on_loop(sys._getframe(1), "synchronize")
        return synchronize(*args, **kwargs)

    return wrapper


def _report_if_on_loop(caller: FrameType, call: str = "") -> None:
    """Warns or raises for a synchronization in `caller`. `call` is its name, if that is known."""
    detectors = _detectors.copy()
    if not detectors or not running_on():
        return
    frames = list(_task_frames(caller))
    blamed = _frame_to_blame(frames)
    if blamed is None:
        return

    call = call or _name_of_call(frames[: frames.index(blamed) + 1])
    subject = f"{call}()" if call else "this line"
    advice = _ADVICE.get(call, _DEFAULT_ADVICE)
    message = f"{subject} blocks the event loop until the device has caught up: use {advice}"
    if call == "pipeline":
        message = "a pipeline's `for` or `with` blocks the event loop: use `async with`"
    if call == "batcher":
        message = (
            "a batcher's `call` or `with` blocks the event loop: use `submit` and `async with`"
        )

    file, line = blamed.f_code.co_filename, blamed.f_lineno
    if any(detector.raises for detector in detectors):
        raise RuntimeError(f"{file}:{line}: {message}")
    reported = detectors[-1].reported
    if (file, line) not in reported:
        reported.add((file, line))
        module = blamed.f_globals.get("__name__")
        warnings.warn_explicit(message, RuntimeWarning, file, line, module)


def _task_frames(innermost: FrameType) -> Iterator[FrameType]:
    """The frames of the running task or callback, from the innermost one out to the loop."""
    for frame, _ in traceback.walk_stack(innermost):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _LOOP_PACKAGES:
            return
        yield frame


def _frame_to_blame(frames: list[FrameType]) -> FrameType | None:
    """The innermost frame of the user's own code, or else the innermost one outside torch.

    It is None if aiotensor made the call, or if every frame is torch's.
    """
    callers = [frame for frame in frames if not frame.f_code.co_filename.startswith(_TORCH_FOLDER)]
    if not callers or callers[0].f_code.co_filename.startswith(_OUR_FOLDER):
        return None
    for frame in callers:
        if not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
            return frame
    return callers[0]


def _name_of_call(frames: list[FrameType]) -> str:
    """Guesses which key of `_ADVICE` blocked, or returns "". torch's warning does not say.

    The clues are the source text at the last frame, which is the blamed one, and the names of the
    functions that it has called.
    """
    *called, blamed = frames
    functions = [frame.f_code.co_name for frame in called]
    if "__repr__" in functions or "__format__" in functions:
        return "print"
    methods = re.findall(r"\.(\w+)\(", _running_source(blamed))
    known = [name for name in methods + functions if name in _ADVICE]
    return known[-1] if known else ""


def _running_source(frame: FrameType) -> str:
    """The expression that `frame` is running, or its current line if the expression has several."""
    info = inspect.getframeinfo(frame)
    line = info.code_context[0] if info.code_context else ""
    position = info.positions
    if position is None or position.lineno != position.end_lineno:
        return line
    expression = line.encode()[position.col_offset : position.end_col_offset]  # offsets count bytes
    return expression.decode(errors="ignore")
