"""From a device to the host."""

from collections.abc import Coroutine
from typing import Any

import torch

from aiotensor import _torch, backends
from aiotensor._calls import Call, Job, Runner
from aiotensor._copies import (
    INLINE_BYTES,
    LAUNCH_BYTES,
    Moved,
    Unstarted,
    copying,
    in_place_of,
    movable,
    reporting,
    side_streams,
)
from aiotensor._errors import DeviceError
from aiotensor._loops import wait
from aiotensor._markers import Marker, join
from aiotensor._nest import PLAIN_TENSORS, Nest, is_jax_array
from aiotensor._process import per_process
from aiotensor._rebuild import rebuild
from aiotensor._staging import Piece, can_stage, cut, densify, guard, has_room, pump
from aiotensor._threads import LINGER
from aiotensor.backends._streams import StreamBackend

_runner = per_process(lambda: Runner("download", LINGER))


def start_download(nest: Nest) -> Coroutine[Any, Any, Any]:
    tensors = movable(nest)
    if all(type(leaf) is torch.Tensor and leaf.is_cuda for leaf in nest.leaves):  # the usual case
        return _start_on_streams(nest, tensors)
    values: dict[int, Any] = {}
    fetched, covered = backends.fetch([*tensors, *filter(is_jax_array, nest.leaves)], values)
    unreduced = [tensor for tensor in tensors if _would_block(tensor)]
    if not (late := covered + unreduced):
        return _start_on_streams(nest, tensors)
    fetched = join([fetched, backends.place_leaves(Nest(unreduced, passive=True).leaves)])
    stand_ins = {id(leaf): torch.empty(0, device="cpu") for leaf in late}
    nest = Nest(rebuild(nest, stand_ins), passive=True)  # now, so that it is as of the call
    rest, grad = Unstarted(_start_on_streams(nest, nest.outer_tensors)), torch.is_grad_enabled()

    async def finish(rest: Unstarted) -> Any:
        result = await rest.coroutine
        await wait(fetched, None, on_threads=True)
        with torch.set_grad_enabled(grad):
            for leaf in covered:
                if isinstance(leaf, torch.Tensor):
                    values[id(leaf)] = in_place_of(leaf, values[id(leaf)])
            reduced = _start_on_streams(Nest(unreduced, passive=True), unreduced)
        values.update(zip(map(id, unreduced), await reduced, strict=True))
        found = {id(stand_in): values[key] for key, stand_in in stand_ins.items()}
        return rebuild(Nest(result, passive=True), found)

    return finish(rest)


def _would_block(tensor: torch.Tensor) -> bool:
    """Reading the output of a collective waits for it."""
    if type(tensor) in PLAIN_TENSORS or tensor.is_cpu:
        return False
    parts = Nest(tensor, passive=True).tensors
    return any(isinstance(part, _torch.collective_type()) for part in parts)


def _start_on_streams(nest: Nest, tensors: list[torch.Tensor]) -> Coroutine[Any, Any, Any]:
    remote = [tensor for tensor in tensors if not tensor.is_cpu]
    if not remote:
        return wait(backends.place_leaves(nest.tensors), nest.root)
    backend = backends.owner_of(remote)
    try:
        with reporting("to_host", remote), copying(backend, {t.get_device() for t in remote}):
            return _start(backend, nest, remote)
    except DeviceError as error:
        failed = Marker()
        failed.finish(error)
        return wait(failed, None)


def _start(
    backend: StreamBackend, nest: Nest, remote: list[torch.Tensor]
) -> Coroutine[Any, Any, Any]:
    """Reads each tensor on the current stream: into pinned memory if small, or else a clone."""
    own: list[torch.Tensor] = []
    foreign: list[torch.Tensor] = []
    for tensor in nest.tensors:
        (own if backend.claims(tensor) else foreign).append(tensor)
    others = backends.place_leaves(foreign)
    moved: Moved = {}
    pieces: list[Piece] = []
    job = _Download(backend)
    budget = INLINE_BYTES
    for tensor in remote:
        if not can_stage(tensor):
            copy = in_place_of(tensor, _clone(tensor))
            job.stand_ins.append(copy)
        elif (cost := max(tensor.nbytes, LAUNCH_BYTES)) <= budget and has_room([tensor.nbytes]):
            budget -= cost
            source = densify(_torch.up_to_date(tensor))
            host = torch.empty_like(source, device="cpu")
            for piece in cut(host, source):
                piece.download()
                pieces.append(piece)
            copy = in_place_of(tensor, host)
        else:
            source = _clone(_torch.up_to_date(tensor).detach())
            host = torch.empty_like(source, device="cpu")
            job.pairs.append((host, source))
            copy = in_place_of(tensor, host)
        moved[id(tensor)] = copy
    queued = join([others, guard(backend, own, pieces)])
    result = rebuild(nest, moved)  # now, so that the structure is as of the call too
    call = _runner().submit(job, after=queued) if job.pairs or job.stand_ins else None
    return _finish(queued, pieces, call, result)


async def _finish(
    queued: Marker, pieces: list[Piece], call: Call[Moved] | None, result: Any
) -> Any:
    landed = wait(queued, {}) if call is None else call.outcome(after=queued)
    del queued, call  # a traceback keeps this frame
    try:
        late = await landed
        while pieces:
            pieces.pop().land()
        return rebuild(Nest(result), late) if late else result
    finally:
        del pieces, result


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return tensor.clone()
    except torch.OutOfMemoryError as error:
        error.add_note(
            "to_host needs room on the device for a copy of a large tensor. Move it in slices, or "
            "use `await run_in_worker(tensor.cpu)`."
        )
        raise


class _Download(Job[Moved]):
    """Fills host tensors from their clones, and has torch copy the kinds that we cannot."""

    def __init__(self, backend: StreamBackend) -> None:
        self._backend = backend
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.stand_ins: list[torch.Tensor] = []

    def run(self) -> Moved:
        backend = self._backend
        devices = {t.get_device() for t in (*(clone for _, clone in self.pairs), *self.stand_ins)}
        with side_streams(backend, devices, "download"), copying(backend, devices):
            with reporting("to_host, from a clone", [host for host, _ in self.pairs]):
                pump(backend, (piece for pair in self.pairs for piece in cut(*pair)), upload=False)
            with torch.no_grad():  # or backward would queue its work on the side stream
                copies = [(tensor, tensor.cpu()) for tensor in self.stand_ins]
        return {id(tensor): in_place_of(tensor, copy) for tensor, copy in copies}
