"""Step 2 of a wait: from a tensor to its stream, and from a fence there to a `Completion`."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch

from aiotensor._base import _torch
from aiotensor._base._core import Capturing, Copier, Latch, leak
from aiotensor._base.process import after_fork
from aiotensor._completion.completion import READY, Completion, DeviceCompletion
from aiotensor._reporting import hooks


def fence_cuda_tensor(x: object) -> Completion | None:
    """The usual case: fences the current stream of one plain CUDA tensor.

    Returns None for anything else, for a stream's first fence, and under a foreign CUDA context.
    """
    if type(x) is not torch.Tensor or not x.is_cuda or _torch.is_functional(x):
        return None
    fenced = known_streams.get(_torch.current_cuda_stream(x.get_device()))
    if fenced is None or fenced.foreign_context():
        return None
    return fenced.place((x,))


class StreamWaiter(Protocol):
    """The pending fences of one stream. On NVIDIA it is csrc/sync/stream_waiter.cpp."""

    def place(self) -> Latch | None:
        """A latch for the work queued so far, or None if that is done. Raises `Capturing`."""

    def capturing(self) -> bool: ...

    def poll(self) -> None:
        """Finishes the latches of the fences that the stream has passed."""

    def depth(self) -> int:
        """How many fences are pending."""

    def describe(self, status: int, /) -> str:
        """The words for a latch's error code."""


class FencedStream:
    """One of torch's streams, with the waiter that keeps its fences."""

    def __init__(
        self, stream: torch.Stream, waiter: StreamWaiter, foreign_context: Callable[[], int]
    ) -> None:
        self.stream = stream
        self.waiter = waiter
        self.foreign_context = foreign_context  # gives 0 if this thread has the usual context
        self.native_copier: Copier | None = None  # for transfers, if the back end has one
        self._idle = DeviceCompletion(READY.latch, self, ())

    def place(self, held: Iterable[object]) -> Completion:
        """Fences the work queued so far. `held` stays alive until the device has done that work."""
        try:
            latch = self.waiter.place()
        except Capturing:
            raise self._in_capture() from None
        if hooks.active:
            track = f"{self.stream.device} stream {self.stream.stream_id}"
            hooks.report_fence(track, latch or READY.latch)
        if latch is None:
            return self._idle
        return DeviceCompletion(latch, self, held)

    def refuse_capture(self) -> None:
        if self.waiter.capturing():
            raise self._in_capture()

    def poll(self) -> None:
        self.waiter.poll()

    def describe(self, status: int) -> str:
        return f"{self.stream.device} failed: {self.waiter.describe(status)}"

    def _in_capture(self) -> RuntimeError:
        return RuntimeError(
            f"cannot wait on {self.stream.device} inside a graph capture, because captured work "
            "does not run: leave the capture, replay the graph, and wait then"
        )


# By torch's id, device index and device type of each stream. `StreamBackend.fenced` fills it.
known_streams: dict[tuple[int, ...], FencedStream] = {}


@after_fork
def _forget_the_parents_streams() -> None:
    leak(known_streams.copy())  # freeing their events would call into a dead CUDA
    known_streams.clear()
