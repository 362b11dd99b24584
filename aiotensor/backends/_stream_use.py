"""Makes a stream current, and lets it use memory that another stream has allocated."""

import contextlib
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from aiotensor._base import _core, _torch
from aiotensor._base._core import Latch
from aiotensor._base.process import per_process
from aiotensor._completion.completion import leak_after_fault
from aiotensor._trees.nest import PLAIN_TENSORS, Nest
from aiotensor._trees.tensors import can_stage
from aiotensor.backends._allocations import note_waited
from aiotensor.backends._fenced_stream import (
    STREAM_PER_THREAD,
    FencedStream,
    any_launchers,
    known_streams,
)

# A weak reference's callback runs only if the reference is alive. These are by the tensor's id.
_watched = per_process(dict[int, weakref.ref[torch.Tensor]])


def as_cuda_stream(stream: torch.Stream) -> torch.cuda.Stream:
    """A generic stream has no handle, and CUDA's own events do not work with it."""
    return torch.cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def set_stream(stream: torch.Stream) -> None:
    """Makes `stream` current on its device, and leaves the current device as it is."""
    device = torch.accelerator.current_device_index()
    torch.accelerator.set_stream(stream)
    _torch.select_device(device)


class on_stream:
    """Like `with stream:`, but that starts the current device even if nothing uses it."""

    __slots__ = ("_previous", "_stream")

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = _torch.current_stream(self._stream.device_index)
        set_stream(self._stream)

    def __exit__(self, *exc_info: object) -> None:
        set_stream(self._previous)


@contextlib.contextmanager
def on_streams(streams: Iterable[torch.Stream]) -> Iterator[None]:
    """`on_stream`, for a stream on each of several devices."""
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(on_stream(stream))
        yield


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Makes a tensor that another stream allocated safe to use, and to drop, on `stream`."""
    if tensor.is_mps:  # it has one stream
        return
    for part in _torch.memory_of(tensor):
        try:
            part.record_stream(stream)
        except RuntimeError as error:
            # Memory from DLPack is its own library's to free. torch's usual allocator passes over
            # it, but the cudaMallocAsync one fails an assertion.
            if "ptr not found" not in str(error):
                raise
        leak_after_fault(part)


def hand_over(result: torch.Tensor, side: FencedStream | None, stream: torch.Stream) -> None:
    """`record_stream`, for a tensor that the user gets. `side` is any stream of its device.

    torch records an event when it frees such a tensor, and aborts the process if the device has
    faulted. A user often drops a tensor between a fault and our noticing it. So we keep the
    tensor's storage until the tensor itself is dropped, and ask the device before we let it go.
    The price is that `result.data = other` frees nothing until then.
    """
    record_stream(result, stream)
    if side is None or not (result.is_cuda and can_stage(result)):
        return
    watched, key, storage = _watched(), id(result), result.untyped_storage()
    free_later = partial(_free_later, stream)
    release: Callable[[Any], None]
    if side.native_copier is None:
        release = _core.finalizer(partial(_let_go, key, storage, free_later))
    else:
        arguments = watched, key, storage, any_launchers, free_later
        release = partial(_core.free_unless_faulted, side.native_copier, *arguments)
    watched[key] = weakref.ref(result, release)


def _let_go(key: int, storage: object, free_later: Callable[[Any], None], _: object) -> None:
    """For the back end that has no quick way to ask about a fault."""
    _watched().pop(key, None)
    free_later(storage)


def _free_later(stream: torch.Stream, storage: torch.UntypedStorage) -> None:
    """That event would block a loop, if a worker has filled the stream's launch queue."""
    fenced = known_streams.get((stream.stream_id, stream.device_index, stream.device_type))
    if fenced is not None and fenced.may_block_the_loop():
        fenced.keep_until_unblocked(storage)


def record_stream_in_nest(
    nest: Nest, stream: torch.Stream, leaving_out: Container[int] = ()
) -> list[torch.Tensor]:
    """`hand_over`, for the tensors on `stream`'s device, which it returns. `leaving_out` has ids.

    A module's are not watched: it keeps them, and `swap_tensors` refuses a watched tensor.
    """
    known = () if nest.has_a_module else known_streams.copy().items()
    side = next((fenced for key, fenced in known if key[1] == stream.device_index), None)
    tensors = [t for t in nest.tensors if t.device == stream.device and id(t) not in leaving_out]
    for tensor in tensors:
        hand_over(tensor, side if type(tensor) is torch.Tensor else None, stream)
    return tensors


def adopt_results(
    results: Nest, stream: torch.Stream, written: Latch, leaving_out: Container[int] = ()
) -> None:
    """Gives `stream` results that another has made, and that are complete once `written` is done.

    From then on, a wait for them does not cover the other stream.
    """
    for tensor in record_stream_in_nest(results, stream, leaving_out):
        for part in plain_parts(tensor):
            note_waited(part, written)


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """`memory_of`, which is slow for a `Parameter`."""
    is_plain = type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided
    return [tensor] if is_plain else _torch.memory_of(tensor)


def require_shareable(stream: torch.Stream) -> None:
    if stream.stream_id == STREAM_PER_THREAD and stream.device.type == "cuda":
        raise RuntimeError(
            "no other thread can use this thread's per-thread CUDA stream: use the default stream, "
            "or write `with torch.cuda.stream(torch.cuda.Stream()):`"
        )
