"""Copies part of a storage to pinned memory and back, for `offload`.

The copies run on *side streams*, which are streams of ours beside the user's. The host never waits
here: every wait is one stream's for another. `Offload` holds its lock while it calls this module.
"""

import weakref
from typing import NamedTuple, Self

import torch

from aiotensor._base._torch import WeakStorage, current_stream, version, version_owner
from aiotensor._completion.completion import leak_after_fault
from aiotensor.backends._stream_use import as_cuda_stream, on_stream, record_stream
from aiotensor.backends._streams import StreamBackend


class Layout(NamedTuple):
    """How a tensor views its storage, in elements."""

    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class Extent(NamedTuple):
    """Bytes `start` to `stop` of a storage, as they are at one version of a tensor on it."""

    start: int
    stop: int
    version: int
    version_owner: int  # versions can be compared only between tensors that share a counter

    @classmethod
    def of(cls, tensor: torch.Tensor, start: int, stop: int) -> Self:
        return cls(start, stop, version(tensor), version_owner(tensor))


class CannotPin(Exception):
    """The host has no pinned memory left for a download."""


class _KeepAlive(list[torch.Tensor]):
    """Unlike a plain list, this can be referred to weakly."""


class _Event:
    """A device event that takes generic `torch.Stream`s.

    On CUDA it is a `torch.cuda.Event`, because a generic `torch.Event` keeps the GIL while a full
    launch queue blocks it.
    """

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event() if device.type == "cuda" else torch.Event(device)

    def record(self, stream: torch.Stream) -> None:
        if isinstance(self._event, torch.cuda.Event):
            self._event.record(as_cuda_stream(stream))
        else:
            self._event.record(stream)

    def make_wait(self, stream: torch.Stream) -> None:
        if isinstance(self._event, torch.cuda.Event):
            self._event.wait(as_cuda_stream(stream))
        else:
            self._event.wait(stream)


class SideStreamCopy:
    """A copy between pinned memory and device memory that is in use on `stream`.

    The copy is queued on a side stream, behind the work that `stream` has so far, and behind the
    copy `after`. The device memory must not be reused under it, so the memory is kept until the
    copy ends, or until `release_memory` has made its stream wait for that. Recording the side
    stream would be simpler, but would keep all such memory while the host is ahead of the device.

    Those two ways of letting go need no lock between them. Only the copy's completion refers to
    `_KeepAlive` strongly, and drops it when the copy ends. So `release_memory` either finds the
    list gone and has nothing to do, or gets it and orders the streams before it empties the list.
    """

    def __init__(
        self,
        backend: StreamBackend,
        destination: torch.Tensor,
        source: torch.Tensor,
        stream: torch.Stream,
        after: "SideStreamCopy | None" = None,
    ) -> None:
        self.stream = stream
        if destination.is_cpu:
            on_device, purpose = source, "offload"
        else:
            on_device, purpose = destination, "reload"
        side = backend.side_stream(on_device.get_device(), purpose)
        keep_alive = _KeepAlive([on_device])
        self._keep_alive = weakref.ref(keep_alive)

        # The event first marks where the copy may start, and from then on where it ends.
        self._event = _Event(on_device.device)
        self._event.record(stream)
        self._event.make_wait(side)
        if after is not None:
            after.make_wait(side)
        try:
            with on_stream(side):
                destination.copy_(source, non_blocking=True)
        finally:
            self._event.record(side)
            # A completion that is dropped still keeps what it holds until the device is done.
            backend.place([side], None, also_held=[keep_alive])

    def make_wait(self, stream: torch.Stream) -> None:
        """Makes the later work of `stream` wait for the copy."""
        self._event.make_wait(stream)

    def release_memory(self) -> None:
        """Lets go of the device memory now, although the copy may still be running.

        The memory was allocated on `self.stream`, or else `record_stream` has named that stream.
        Either way torch reuses it only behind the work that the stream has when it is freed. So
        this is safe once the stream waits for the copy.
        """
        keep_alive = self._keep_alive()
        if not keep_alive:  # the copy has ended, or this has been called before
            return
        self.make_wait(self.stream)
        keep_alive.clear()


class OffloadedStorage:
    """One extent of a tensor's storage, on its way to the host and back.

    It keeps the device memory alive only until its download starts. From then on it refers to that
    memory weakly, and so can tell whether somebody else has kept the bytes on the device.
    """

    def __init__(self, backend: StreamBackend, tensor: torch.Tensor, extent: Extent) -> None:
        start, stop = extent.start, extent.stop
        self.stream = current_stream(tensor.get_device())  # on which the tensor was saved
        self.nbytes = stop - start
        self._start = start
        self._stop = stop
        self._backend = backend
        self._device = tensor.device

        storage = tensor.untyped_storage()
        all_bytes = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        self._source: torch.Tensor | None = all_bytes[start:stop]  # until the download starts
        self._host: torch.Tensor  # from then on
        self._download: SideStreamCopy | None = None
        self._upload: SideStreamCopy | None = None
        # The original storage, or else that of the latest upload.
        self._device_storage = WeakStorage(storage)
        self._device_start = 0  # the byte of the original storage at which that one begins

    def start_download(self) -> SideStreamCopy | None:
        """Returns None while the stream is capturing a graph. The caller tries again later.

        After `CannotPin`, this goes on keeping the device memory, so the bytes stay there.
        """
        fenced = self._backend.fenced(self.stream)
        if self._source is None or fenced is None or fenced.waiter.capturing():
            return None
        try:
            self._host = torch.empty_like(self._source, device="cpu", pin_memory=True)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # torch gives that no type of its own here
                raise
            raise CannotPin from error
        leak_after_fault(self._host)
        self._download = SideStreamCopy(self._backend, self._host, self._source, self.stream)
        self._source = None
        return self._download

    def on_device(self) -> torch.UntypedStorage | None:
        """Returns the device storage that has the bytes, or None if it was freed or shrunk."""
        storage = self._device_storage()
        if storage is None or storage.nbytes() < self._stop - self._device_start:
            return None
        return storage

    def start_upload(self) -> torch.UntypedStorage:
        """Returns a new device storage that will have the bytes. The caller keeps it alive."""
        destination = torch.empty(len(self._host), dtype=torch.uint8, device=self._device)
        stream = current_stream(self._device.index)
        self._upload = SideStreamCopy(
            self._backend, destination, self._host, stream, after=self._download
        )
        storage = destination.untyped_storage()
        self._device_storage = WeakStorage(storage)
        self._device_start = self._start
        return storage

    def abandon_upload(self) -> None:
        """Lets go of the memory of a prefetch that backward has not needed after all."""
        if self._upload is not None:
            self._upload.release_memory()

    def view(
        self, storage: torch.UntypedStorage, alias: torch.Tensor, layout: Layout
    ) -> torch.Tensor:
        """Returns a saved tensor again, safe to use and to drop on the current stream.

        `storage` comes from `on_device` or `start_upload`. The result has the dtype of `alias`, and
        shares its version counter, so that a later change in place is noticed.
        """
        offset = layout.offset - self._device_start // alias.itemsize
        tensor = alias.detach()
        tensor.data = alias.new_empty(0).set_(storage, offset, layout.shape, layout.strides)
        if self._upload is not None:
            stream = current_stream(self._device.index)
            self._upload.make_wait(stream)
            if stream == self._upload.stream:
                self._upload.release_memory()
            else:
                record_stream(tensor, stream)
        return tensor
