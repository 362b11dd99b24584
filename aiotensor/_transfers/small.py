"""Small copies, which are what a server makes for each request.

They are of plain, contiguous tensors that fit in one pinned buffer together. The caller's thread
starts them, no other thread takes part, and nothing is cloned. Each function here returns None if
its tensors are not like that, or if no buffer is free. The copy then goes the way of a large one,
which also reports errors.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from aiotensor import backends
from aiotensor._base import _core, _torch
from aiotensor._base._core import DONE
from aiotensor._base._torch_memory import is_external
from aiotensor._completion.completion import Completion
from aiotensor._reporting import hooks
from aiotensor._transfers.buffers import SLAB_BYTES, Buffer, pool
from aiotensor._transfers.copiers import Rows, TorchCopier
from aiotensor._transfers.transfer import CPU, Copying, Transfer, fenced_stream, span
from aiotensor._trees.nest import Nest
from aiotensor._trees.rebuild import rebuild
from aiotensor.backends._fenced_stream import FencedStream, known_streams
from aiotensor.backends._stream_use import hand_over, on_stream
from aiotensor.backends._streams import StreamBackend

_MOST_UPLOADED = 128  # tensors, each of which takes some microseconds of the loop's time

# The dtypes that a `memoryview` can read, with its letter for each.
_FORMATS: dict[torch.dtype, Any] = {
    torch.bool: "?",
    torch.uint8: "B",
    torch.int32: "i",
    torch.int64: "q",
    torch.float32: "f",
    torch.float64: "d",
}


# The bytes of these tensors, or 0 unless all are plain, contiguous and on this device.
plain_size = _core.plain_size_of(Tensor, torch.strided, _torch.is_functional)


def start_small_download(nest: Nest, named: torch.Stream | None) -> Transfer[Any] | None:
    """For a simple nest, whose tensors are all on one device, or unpinned on the CPU."""
    sources = [tensor for tensor in nest.leaves if not tensor.is_cpu]
    if len(sources) < len(nest.leaves):
        in_place = [tensor for tensor in nest.leaves if tensor.is_cpu]
        if not plain_size(in_place, CPU) or any(map(Tensor.is_pinned, in_place)):
            return None
    if not sources or (read := _read(sources, named)) is None:
        return None
    done, buffer = read
    results = [torch.empty_like(source, device=CPU) for source in sources]
    moved = rebuild(nest, dict(zip(map(id, sources), results, strict=True)))
    return Transfer(done, partial(_unpack, buffer, results, moved))


def _unpack(buffer: Buffer, results: list[Tensor], moved: object) -> object:
    _core.unpack(buffer.tensor, results)
    return moved


def start_small_list(t: Tensor, shape: Sequence[int], named: Any) -> Transfer[Any] | None:
    """The result is `t.reshape(shape).tolist()`, straight from the buffer."""
    if (letter := _FORMATS.get(t.dtype)) is None or (read := _read((t,), named)) is None:
        return None
    done, buffer = read
    return Transfer(done, partial(buffer.as_list, t.nbytes, letter, shape))


def _read(
    sources: Sequence[Tensor], named: torch.Stream | None
) -> tuple[Completion, Buffer] | None:
    """Queues the copies of these tensors into a buffer, end to end."""
    device = sources[0].device
    size = plain_size(sources, device)
    if not 0 < size <= SLAB_BYTES or (stream := _stream_on(device, named)) is None:
        return None
    if stream.waiter.capturing() or (buffer := pool().borrow(size)) is None:
        return None
    copier = stream.native_copier or TorchCopier(stream)
    buffer.begin_use()
    try:
        if stream.may_have_company() or hooks.wanted():  # or these two blocks would do nothing
            with span("to_host", sources), backends.reading(() if named else sources):
                copier.pack(sources, buffer.tensor)
        else:
            copier.pack(sources, buffer.tensor)
    except RuntimeError:  # a fault
        return None
    done = stream.place((sources, buffer))
    buffer.end_use()
    return done, buffer


def start_small_upload(nest: Nest, device: torch.device, rows: Rows) -> Transfer[Any] | None:
    """For a simple nest, whose tensors are all unpinned on the CPU, or on `device` already."""
    if (packed := _pack(nest, device, rows)) is None:
        return None
    backend, callers, sources, buffer = packed
    side = _upload_stream(backend, device.index)
    with span("to_device", sources), Copying(backend, [callers]):
        results = [torch.empty_like(source, device=device) for source in sources]
        # Queued work may still be using that memory under its last name. If there is any, we take
        # the side stream's memory instead, which torch then has to track across the two streams.
        if callers.may_block_the_loop() or callers.place(()).latch.status != DONE:
            with on_stream(side.stream):
                results = [torch.empty_like(source, device=device) for source in sources]
            for result in results:
                hand_over(result, side, callers.stream)
        buffer.begin_use()
        (side.native_copier or TorchCopier(side)).unpack(buffer.tensor, results)
        try:
            moved = rebuild(nest, dict(zip(map(id, sources), results, strict=True)))
        finally:
            done = side.place((results, buffer))
            buffer.end_use()
    return Transfer(done, lambda: moved)


def _pack(
    nest: Nest, device: torch.device, rows: Rows
) -> tuple[StreamBackend, FencedStream, list[Tensor], Buffer] | None:
    """Copies the tensors that are on the CPU into a buffer. It gives the current stream too."""
    sources = [tensor for tensor in nest.leaves if tensor.is_cpu]
    size = plain_size(sources, CPU)
    if not 0 < size <= SLAB_BYTES or len(sources) > _MOST_UPLOADED:
        return None
    if len(sources) < len(nest.leaves):
        in_place = [tensor for tensor in nest.leaves if not tensor.is_cpu]
        if not plain_size(in_place, device):
            return None
    backend, stream = backends.accelerator(), _stream_on(device, None)
    if backend is None or stream is None or (stream.stream_id and is_external(stream.stream)):
        return None
    if not backend.are_pageable(sources) or (buffer := pool().borrow(size)) is None:
        return None
    parts = [part for t in sources for part in rows.get(id(t), (t,))] if rows else sources
    _core.pack(parts, buffer.tensor)
    return backend, stream, sources, buffer


def _stream_on(device: torch.device, named: torch.Stream | None) -> FencedStream | None:
    """The named stream or the current one. None if it is not in use, or in a foreign context."""
    fenced = None
    if named is None and known_streams and _is_cuda(device):  # which has a quicker way to ask
        fenced = known_streams.get(_torch.current_cuda_stream(device.index))
    if (
        fenced is None
        and (backend := backends.accelerator())
        and device.type == backend.device_type
    ):
        stream = named or _torch.current_stream(device.index)
        fenced = backend.fenced(stream) if stream.device == device else None
    return None if fenced is None or fenced.foreign_context() else fenced


@cache
def _upload_stream(backend: StreamBackend, index: int) -> FencedStream:
    return fenced_stream(backend, backend.side_stream(index, "upload"))


@cache
def _is_cuda(device: torch.device) -> bool:
    """Cached, since torch makes a new string each time."""
    return device.type == "cuda"
