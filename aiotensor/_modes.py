"""The state that torch keeps for each thread, carried from one thread to another."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import TypeVar

import torch

from aiotensor import _torch, backends
from aiotensor.backends._streams import set_stream

T = TypeVar("T")


class Modes:
    """This thread's autograd and autocast modes, devices, streams and context variables."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind))
            for kind in AUTOCAST_KINDS
            if torch.is_autocast_enabled(kind)
        ]
        self._hooks = _torch.saved_tensor_hooks()
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._default_device = torch.get_default_device() if _torch.has_function_modes() else None
        self._device: int | None = None
        self._streams: list[torch.Stream] = []
        if backend := backends.accelerator():
            self._device = torch.accelerator.current_device_index()
            self._streams = backend.current_streams()

    def select_streams(self) -> None:
        """Is not undone, so it is for our own threads, where every call starts with it."""
        for stream in self._streams:
            if _torch.current_stream(stream.device_index) != stream:
                set_stream(stream)
        if self._device is not None:
            _torch.select_device(self._device)
            if _IS_CUDA and _torch.has_context("cuda", self._device):
                with contextlib.suppress(RuntimeError):  # a fault, which the work will report
                    torch.cuda.set_device(self._device)  # gives the thread a context, for cuBLAS

    def run(self, fn: Callable[[], T]) -> T:
        for kind in AUTOCAST_KINDS:  # an earlier call may have left these on
            torch.set_autocast_enabled(kind, False)
        if _torch.has_function_modes():
            torch.set_default_device(None)
        with contextlib.ExitStack() as stack:
            if self._inference:
                stack.enter_context(torch.inference_mode())
            torch.set_grad_enabled(self._grad)
            for kind, dtype in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._autocast_cache))
            if self._hooks:
                _torch.set_saved_tensor_hooks(self._hooks)
                stack.callback(_torch.set_saved_tensor_hooks, [])
            if self._default_device is not None:
                stack.enter_context(self._default_device)
            return self._context.run(fn)


def _autocast_kinds() -> list[str]:
    device = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if device is None else ["cpu", device.type]
    return [kind for kind in kinds if torch.amp.is_autocast_available(kind)]


AUTOCAST_KINDS = _autocast_kinds()
_IS_CUDA = torch.backends.cuda.is_built()
