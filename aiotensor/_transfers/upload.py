"""Uploads: copies to a device, from the host or from another device.

The copies run on the upload side stream. There are three ways:

- `small.py` takes small tensors through a pinned buffer, at once.
- Otherwise the copy thread waits until the sources are readable. It copies a pinned one from where
  it is, and stages the others.
- torch copies the rest on that thread: a tensor on another device, and what `Move` calls `others`.

A source that is read after the call has returned can be *guarded*: if the caller has changed it by
the end of the upload, the upload raises.
"""

import contextlib
from functools import partial
from typing import Any

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base._core import DONE
from aiotensor._base._torch_memory import is_external
from aiotensor._base.errors import DeviceError
from aiotensor._completion.completion import READY, Completion, block_on, join, leak_after_fault
from aiotensor._transfers.changes import Watch, has_own_version
from aiotensor._transfers.copiers import Pair, Rows, copier_for, stage
from aiotensor._transfers.small import start_small_upload
from aiotensor._transfers.transfer import (
    Copying,
    Transfer,
    current_stream,
    failed,
    on_side_streams,
    on_thread,
    require_movable,
    span,
)
from aiotensor._trees.moving import Move, plan_move
from aiotensor._trees.nest import Nest
from aiotensor._trees.tensors import is_dense
from aiotensor._workers.jobs import Job
from aiotensor.backends._fenced_stream import FencedStream
from aiotensor.backends._stream_use import hand_over, record_stream_in_nest
from aiotensor.backends._streams import StreamBackend


def start_upload(
    nest: Nest,
    device: torch.device,
    *,
    rows: Rows | None = None,
    pinned_are_ready: bool = False,
    guarded: bool = False,
) -> Transfer[Any]:
    """Starts or schedules the copies. The transfer's result is the nest's copy on `device`.

    The values of a tensor in `rows` are taken from there. With `pinned_are_ready`, the caller knows
    that no device is writing to the pinned tensors. `guarded` is for a nest that its owner may
    change while the upload is pending.
    """
    try:
        small = start_small_upload(nest, device, rows or {}) if nest.is_simple else None
        return small or _start_large(nest, device, rows or {}, pinned_are_ready, guarded)
    except DeviceError as fault:
        return failed(fault)


def _start_large(
    nest: Nest, device: torch.device, rows: Rows, pinned_are_ready: bool, guarded: bool
) -> Transfer[Any]:
    require_movable(nest.leaves)
    move = plan_move(nest, device)
    if move.fetched:
        raise TypeError(f"cannot move JAX or XLA data to {device}: move it to the host first")
    if not move.sources and not move.has_own_steps:
        return Transfer(backends.place_leaves(nest.array_memory), lambda: nest.root)
    job = _LargeUpload(move, device, rows)
    if guarded:
        job.clone_unwatchable()
        move.keep_structure()
    job.start(nest.array_memory, pinned_are_ready)
    watch = Watch(
        [*move.sources, *move.others] if guarded else (), job.readable.latch.status == DONE
    )
    # An object's own `to` may be slow, so it holds up only others of its kind.
    transfer = on_thread("objects" if move.has_own_steps else "upload", job, after=job.readable)
    return transfer.then(partial(_if_unchanged, watch))


def _if_unchanged(watch: Watch, result: object) -> object:
    watch.require_unchanged("await to_device() first, or pass it a clone")
    return result


class _LargeUpload(Job[Any]):
    """The caller's thread calls `start`, and a copy thread calls `run` once all is `readable`."""

    def __init__(self, move: Move, device: torch.device, rows: Rows) -> None:
        self.readable = READY
        self._move = move
        self._rows = [rows.get(id(source)) for source in move.sources]
        self._device = device
        # Aliases, since the caller may give a tensor other memory meanwhile, as `Module.half` does.
        self._sources = [_torch.up_to_date(source).detach() for source in move.sources]
        self._targets: list[torch.Tensor] | None = None  # set only if the caller's stream has them
        self._copies_done = READY

    def start(self, arrays: list[torch.Tensor], pinned_are_ready: bool) -> None:
        reachable = [source for source in self._sources if not source.is_cpu or source.is_pinned()]
        written = [
            t for t in (*reachable, *self._move.others) if not (pinned_are_ready and t.is_cpu)
        ]
        # The host waits. If the side stream did, one busy stream would hold up every upload.
        self.readable = backends.place(written + arrays)
        if (backend := backends.accelerator()) is None:
            return
        if (callers := backend.fenced(_torch.current_stream(self._device.index))) is None:
            return  # the device has yet to be started
        callers.refuse_capture()
        backend.require_shared_events()
        if is_external(callers.stream):
            # Memory of the side stream would make torch record an event on this one whenever a
            # result is freed. By then its owner may have destroyed it, as a green context does.
            with Copying(backend, [callers]) as copying:
                self._targets = self._allocate()
                self.readable = join([self.readable, copying.fence(())])

    def clone_unwatchable(self) -> None:
        """Reads now, in stream order, each source on a device whose change `Watch` would miss.

        It leaves a source as it is if the device has no room, or if the launch would block.
        """
        for index, source in enumerate(self._sources):
            if source.is_cpu or has_own_version(source):
                continue
            backend = backends.owner_of([source])
            stream = current_stream(backend, source.get_device())
            if stream.is_stuck():
                continue
            with (
                contextlib.suppress(torch.OutOfMemoryError),
                Copying(backend, [stream]),
                backends.reading([source]),
            ):
                self._sources[index] = source.clone()

    def _allocate(self) -> list[torch.Tensor]:
        return [torch.empty_like(source, device=self._device) for source in self._sources]

    def prepare(self) -> Completion:
        return self.readable

    def run(self) -> Any:
        require_movable(self._sources)  # again, since the caller may have shrunk one meanwhile
        backend = backends.accelerator()
        if backend is None or self._device.index not in backend.devices_in_use():
            # The allocation starts the device. That takes seconds, so it is left to this thread.
            backend = backends.owner_of([torch.empty(1, device=self._device)])
        tensors = [*self._sources, *self._move.others]
        with span("to_device", tensors):
            return self._move_all(backend, tensors)

    def _move_all(self, backend: StreamBackend, tensors: list[torch.Tensor]) -> Any:
        move, index = self._move, self._device.index
        callers = _torch.current_stream(index)
        devices = {index, *(tensor.get_device() for tensor in tensors if not tensor.is_cpu)}
        with on_side_streams(backend, devices, "upload") as copying:
            side = current_stream(backend, index)
            targets = self._targets or self._allocate()
            try:
                self._copy(side, targets)
            finally:
                self._copies_done = copying.fence([targets, tensors])
            if self._targets is None:
                watcher = None if move.has_a_module else side  # as in `record_stream_in_nest`
                for target in targets:
                    hand_over(target, watcher, callers)
        # On the caller's streams, which a backward pass will then use.
        move.assemble(dict(zip(map(id, move.sources), targets, strict=True)))
        if not move.has_own_steps:
            return move.finish()
        if self._targets is not None:  # so the steps must allocate on the caller's stream too
            block_on(self._copies_done)
            result = move.finish()
            self._copies_done = backends.place_leaves([callers], None, [result, tensors])
            return result
        with on_side_streams(backend, devices, "upload") as copying:
            result = move.finish()
            self._copies_done = copying.fence([result, tensors])
            record_stream_in_nest(Nest(result, passive=True), callers)
        return result

    def _copy(self, side: FencedStream, targets: list[torch.Tensor]) -> None:
        staged: list[Pair] = []
        for tensor, rows, target in zip(self._sources, self._rows, targets, strict=True):
            if not tensor.is_cpu:
                target.copy_(tensor)
            elif rows is not None:
                staged.append((rows, target))
            elif not is_dense(tensor):
                staged.append(([tensor.clone()], target))
            elif tensor.is_pinned():
                leak_after_fault(tensor)
                copier_for(side).unpack(tensor, [target])
            else:
                staged.append(([tensor], target))
        if staged:
            stage(side, "upload", staged)

    def settle(self, result: object) -> Completion:
        return self._copies_done
