"""What downloads and uploads share.

A small copy is started on the spot. A larger one would spend milliseconds on pinning and on host
copies, so a thread moves it, on a side stream.
"""

import contextlib
from collections.abc import Collection, Coroutine, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from aiotensor import _torch
from aiotensor._markers import Marked, join
from aiotensor._nest import Nest
from aiotensor._staging import can_stage, extent
from aiotensor._tracing import hooks
from aiotensor.backends._streams import StreamBackend, on_stream

Moved = dict[int, torch.Tensor]  # by the id of the tensor that each replaces

INLINE_BYTES = 1 << 20  # for one call
LAUNCH_BYTES = 32 << 10  # the least that a tensor counts for, since a launch takes time too


class Unstarted:
    """Owns a coroutine, so that a wait that never starts warns once at most, and not twice."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.coroutine = coroutine

    def __del__(self) -> None:
        self.coroutine.close()


def movable(nest: Nest) -> list[torch.Tensor]:
    for leaf in nest.leaves:
        if isinstance(leaf, (Marked, _torch.Future, *_torch.WORKS)):
            raise TypeError(f"cannot move a {type(leaf).__name__}: wait for it, and pass its value")
        if isinstance(leaf, torch.Tensor) and leaf.is_meta:
            raise ValueError("cannot move a meta tensor, which has no data: leave it out")
    tensors = nest.outer_tensors
    for tensor in tensors:
        require_data(tensor)
    return tensors


def require_data(tensor: torch.Tensor) -> None:
    """We copy by address, so a storage that was shrunk under its tensor would crash the process."""
    tensor = _torch.up_to_date(tensor)
    if not can_stage(tensor) or not tensor.numel() or _torch.is_xla(tensor):
        return
    if extent(tensor)[1] > tensor.untyped_storage().size():
        raise ValueError(
            f"cannot move a tensor of shape {tuple(tensor.shape)} whose storage was freed or "
            "shrunk: gather a sharded parameter first"
        )


@contextlib.contextmanager
def copying(backend: StreamBackend, devices: Collection[int]) -> Iterator[None]:
    """Keeps graph captures intact, and turns torch's report of a fault into `DeviceError`."""
    streams = [_torch.current_stream(index) for index in devices]
    for stream in streams:
        if queue := backend.queue(stream):
            queue.refuse_capture()
    try:
        with backend.relaxed():
            yield
    except torch.AcceleratorError as error:
        if (fault := join(backend.place(streams, None)).error()) is not None:
            raise fault from error
        raise


@contextlib.contextmanager
def side_streams(
    backend: StreamBackend, devices: Collection[int], purpose: str
) -> Iterator[list[torch.Stream]]:
    """Nothing that may be held up is ever queued on these, so waiting for them always ends."""
    streams = [backend.side_stream(index, purpose) for index in devices]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(on_stream(stream))
        yield streams


def reporting(name: str, tensors: list[torch.Tensor]) -> AbstractContextManager[object]:
    size = sum(tensor.nbytes for tensor in tensors if can_stage(tensor)) if hooks.wanted() else 0
    return hooks.span("transfer", name, tensors=len(tensors), bytes=size)


def in_place_of(source: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
    """Gives `copy` the place in autograd that `source.to(...)` would have. Parameters stay so."""
    if isinstance(source, torch.nn.Parameter):
        return torch.nn.Parameter(copy.detach(), source.requires_grad)
    if source.requires_grad and not copy.requires_grad and torch.is_grad_enabled():
        return _Copy.apply(source, [copy])  # type: ignore[no-any-return]
    return copy


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        ctx.device = source.device
        return boxed[0]  # had it been a tensor argument, autograd would make a view of it

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad.to(ctx.device), None
