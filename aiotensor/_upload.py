"""To a device, from the host or from another device."""

from collections.abc import Coroutine
from typing import Any

import torch

from aiotensor import _torch, backends
from aiotensor._calls import Job, Runner
from aiotensor._copies import (
    INLINE_BYTES,
    LAUNCH_BYTES,
    Moved,
    copying,
    in_place_of,
    movable,
    reporting,
    side_streams,
)
from aiotensor._core import DONE
from aiotensor._loops import wait
from aiotensor._markers import READY, Marker, mark_fragile
from aiotensor._nest import Nest, is_jax_array
from aiotensor._process import per_process
from aiotensor._rebuild import rebuild
from aiotensor._staging import Piece, can_stage, cut, densify, guard, has_room, is_dense, pump
from aiotensor._threads import LINGER
from aiotensor.backends._streams import StreamBackend, hand_over

_runner = per_process(lambda: Runner("upload", LINGER))


def start_upload(nest: Nest, device: torch.device) -> Coroutine[Any, Any, Any]:
    sources = [tensor for tensor in movable(nest) if tensor.device != device]
    if any(map(is_jax_array, nest.leaves)) or any(map(_torch.is_xla, sources)):
        raise TypeError(f"cannot move JAX or XLA data to {device}: move it to the host first")
    if not sources:
        return wait(READY, nest.root)
    job = _Upload(nest, sources, device)
    # Waited for on the host, so that a stream that is held up cannot hold up the side stream.
    readable = backends.place(sources)
    backend = backends.accelerator()
    if backend and (queue := backend.queue(_torch.current_stream(device.index))):
        queue.refuse_capture()
        if readable.latch.status == DONE and job.is_quick():
            return wait(*job.start(backend, may_block=False))
    return _runner().submit(job, after=readable).outcome(after=readable)


class _Upload(Job[Any]):
    def __init__(self, nest: Nest, sources: list[torch.Tensor], device: torch.device) -> None:
        self._nest, self._sources, self._device = nest, sources, device
        self._copied = READY

    def is_quick(self) -> bool:
        staged = []
        for tensor in self._sources:
            if not (tensor.is_cpu and can_stage(tensor)):
                return False
            staged.append(0 if _torch.is_pinned(tensor) and is_dense(tensor) else tensor.nbytes)
        cost = sum(max(size, LAUNCH_BYTES) for size in staged)
        return cost <= INLINE_BYTES and has_room(filter(None, staged))

    def run(self) -> Any:
        device = self._device
        backend = backends.accelerator()
        if backend is None or device.index not in backend.devices_in_use():
            # Starting a device takes seconds, which is why it is left to this thread.
            backend = backends.owner_of([torch.empty(1, device=device)])
        self._copied, result = self.start(backend, may_block=True)
        return result

    def settle(self, result: object) -> Marker:
        return self._copied

    def start(self, backend: StreamBackend, *, may_block: bool) -> tuple[Marker, Any]:
        """Returns the marker after which the results are valid, and their nest."""
        devices = {self._device.index, *(t.get_device() for t in self._sources if not t.is_cpu)}
        pieces: list[Piece] = []
        with (
            reporting("to_device", self._sources),
            side_streams(backend, devices, "upload") as streams,
            copying(backend, devices),
        ):
            copies = [self._copy(backend, tensor, pieces, may_block) for tensor in self._sources]
            copied = guard(backend, streams, pieces, self._sources)
        callers_stream = _torch.current_stream(self._device.index)
        for tensor in Nest(copies).tensors:
            hand_over(tensor, callers_stream)
        moved: Moved = {
            id(source): in_place_of(source, copy)
            for source, copy in zip(self._sources, copies, strict=True)
        }
        return copied, rebuild(self._nest, moved)

    def _copy(
        self, backend: StreamBackend, tensor: torch.Tensor, pieces: list[Piece], may_block: bool
    ) -> torch.Tensor:
        if not (tensor.is_cpu and can_stage(tensor)):
            with torch.no_grad():  # or backward would queue its work on the side stream
                return tensor.to(self._device)
        source = densify(_torch.up_to_date(tensor))
        copy = torch.empty_like(source, device=self._device)
        if _torch.is_pinned(source):
            mark_fragile(source)
            copy.copy_(source.detach(), non_blocking=True)
        elif may_block:
            pump(backend, cut(source, copy), upload=True)
        else:
            for piece in cut(source, copy):
                piece.upload()
                pieces.append(piece)
        return copy
