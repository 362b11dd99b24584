"""Recognizes and calls an object's own `to`.

A *mover* is an object, other than a tensor, whose class has a `to` method that takes a device.
Examples are a module, a `PackedSequence` and a `TensorDict`. Only the mover knows which of its
tensors belong on the CPU, and which of its other attributes describe the device.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from aiotensor._base.errors import DeviceError


def is_mover(node: object) -> bool:
    cls: type = type(node)
    return _convention(cls) is not None


def call_to(mover: Any, device: torch.device) -> object:
    """Returns `mover.to(device)`, or the mover itself if its `to` returns nothing."""
    cls: type = type(mover)
    convention = _convention(cls)
    assert convention is not None
    # Left to choose, a mover may copy without blocking, and then synchronize the whole device.
    options = {"non_blocking": False} if convention.takes_non_blocking else {}
    try:
        if convention.device_keyword is None:
            moved = mover.to(device, **options)
        else:
            moved = mover.to(**{convention.device_keyword: device}, **options)
    except (MemoryError, torch.OutOfMemoryError, torch.AcceleratorError, DeviceError):
        raise
    except Exception as error:
        raise TypeError(
            f"cannot move a {cls.__name__}, because its own to({str(device)!r}) raised "
            f"{type(error).__name__}: {error}"
        ) from error
    return mover if moved is None else moved


@dataclass(frozen=True)
class _Convention:
    """How a class's `to` is called."""

    device_keyword: str | None  # None if the device is the first argument
    takes_non_blocking: bool


@functools.lru_cache(maxsize=1024)
def _convention(cls: type) -> _Convention | None:
    """Reads the signature of `cls.to`. Returns None unless that method takes a device."""
    method = getattr(cls, "to", None)
    if not callable(method) or issubclass(cls, torch.Tensor):
        return None
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]  # without `self`
    except (TypeError, ValueError):  # it is written in C
        return None
    takes_non_blocking = any(
        parameter.name == "non_blocking" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in parameters
    )
    for position, parameter in enumerate(parameters):
        is_first = position == 0 and parameter.kind is not parameter.KEYWORD_ONLY
        names_device = "dev" in f"{parameter.name} {parameter.annotation}".lower()
        # `to(*args, **kwargs)` passes a device on to its tensors, and `to(*recipients)` does not.
        forwards = parameter.kind is parameter.VAR_POSITIONAL and (
            parameter.name == "args" or takes_non_blocking
        )
        if is_first and (names_device or forwards):
            return _Convention(None, takes_non_blocking)
        if names_device:
            return _Convention(parameter.name, takes_non_blocking)
    return None
