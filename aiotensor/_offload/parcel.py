"""A run of bytes on its way to the host and back. Every wait here is one stream's for another."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from aiotensor._markers import mark_fragile
from aiotensor._torch import current_stream, version, version_owner
from aiotensor.backends._streams import StreamBackend, hand_over, on_stream
from aiotensor.backends.cuda import as_cuda_stream

Layout = tuple[int, torch.Size, tuple[int, ...]]  # offset, shape and strides


class _Held(list[torch.Tensor]):
    """Unlike a plain list, it can be referred to weakly."""


class Copy:
    """A copy on a side stream, to or from a block that is in use on `stream`.

    The block is kept until the copy ends, or until its own stream has been made to wait for that.
    `record_stream` would keep every block for as long as the host is ahead of the device.
    """

    def __init__(
        self,
        backend: StreamBackend,
        to: torch.Tensor,
        source: torch.Tensor,
        stream: torch.Stream,
        after: "Copy | None" = None,
    ) -> None:
        block, self.stream = source if to.is_cpu else to, stream
        side = backend.side_stream(block.get_device(), "offload" if to.is_cpu else "reload")
        # The generic event keeps the GIL while a full launch queue blocks it.
        self._done: Any = torch.cuda.Event() if block.is_cuda else torch.Event(block.device)
        self._native: Any = as_cuda_stream if block.is_cuda else lambda stream: stream
        self._held = weakref.ref(held := _Held([block]))
        self._done.record(self._native(stream))
        self.join(side)
        if after is not None:
            after.join(side)
        try:
            with on_stream(side):
                to.copy_(source, non_blocking=True)
        finally:
            self._done.record(self._native(side))
            backend.place([side], None, [held])  # an abandoned marker keeps what it holds

    def join(self, stream: torch.Stream) -> None:
        """Makes `stream` wait for the copy."""
        self._done.wait(self._native(stream))

    def release(self, owners: Iterable[torch.Stream] = ()) -> None:
        """Gives the block back now, in the order of its stream, and of any that may own it."""
        if held := self._held():
            for stream in {self.stream, *owners}:
                if stream.device == self.stream.device:
                    self.join(stream)
            held.clear()


class Parcel:
    """Bytes `start` to `stop` of a storage, as they were at one version."""

    def __init__(self, backend: StreamBackend, tensor: torch.Tensor, start: int, stop: int) -> None:
        self.start, self.stop, self.version = start, stop, version(tensor)
        self.owner = version_owner(tensor)
        self._backend, self._device = backend, tensor.device
        self.stream = current_stream(tensor.get_device())
        storage = tensor.untyped_storage()
        self._source: torch.Tensor | None = torch.empty(0, dtype=torch.uint8, device=self._device)
        self._source = self._source.set_(storage)[start:stop]
        self._download: Copy | None = None
        self._upload: Copy | None = None
        # Where the bytes are on the device, if they still are, and what that storage starts at.
        self._storage, self._origin = weakref.ref(storage), 0

    def send(self) -> Copy | None:
        """Starts the download, unless its stream has begun a graph capture."""
        queue = self._backend.queue(self.stream)
        if self._source is None or queue is None or queue.lane.capturing():
            return None
        self._host = torch.empty_like(self._source, device="cpu", pin_memory=True)
        mark_fragile(self._host)
        self._download = Copy(self._backend, self._host, self._source, self.stream)
        self._source = None
        return self._download

    def pass_over(self) -> None:
        """For one that was brought ahead of need, and is not needed after all."""
        if self._upload is not None:
            self._upload.release()

    def bring(self) -> tuple[torch.UntypedStorage, bool]:
        """A storage that will have the bytes, and whether that took an upload."""
        storage = self._storage()
        if storage is not None and storage.nbytes() >= self.stop - self._origin:
            return storage, False
        block = torch.empty(len(self._host), dtype=torch.uint8, device=self._device)
        stream = current_stream(self._device.index)
        self._upload = Copy(self._backend, block, self._host, stream, after=self._download)
        self._storage, self._origin = weakref.ref(storage := block.untyped_storage()), self.start
        return storage, True

    def view(
        self, storage: torch.UntypedStorage, like: torch.Tensor, layout: Layout
    ) -> torch.Tensor:
        """A tensor over what `bring` gave, which is safe to use on the current stream."""
        offset, shape, strides = layout
        offset -= self._origin // like.itemsize
        tensor = like.detach()  # so that it shares the version, and a later change is noticed
        tensor.data = like.new_empty(0).set_(storage, offset, shape, strides)
        if self._upload is not None:
            stream = current_stream(self._device.index)
            self._upload.join(stream)
            if stream == self._upload.stream:
                self._upload.release()
            else:
                hand_over(tensor, stream)
        return tensor
