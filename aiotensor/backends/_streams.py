"""What all devices with streams and events share: which streams a wait has to cover."""

import contextlib
import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from aiotensor import _torch
from aiotensor._core import Capturing, Latch
from aiotensor._markers import READY, DeviceMarker, Marker, mark_fragile
from aiotensor._nest import Nest
from aiotensor._tracing import hooks
from aiotensor.backends._base import Backend

# A launch queue has about 1,024 slots, and blocks when full. Our events take at most half.
MAX_EVENTS = 512

_MAX_QUEUES = 1024
_MAX_RELAYS = 30  # with two for copies, the size of one of torch's stream pools
_MAX_RELAY_DEPTH = MAX_EVENTS // 2  # a relayed event takes two slots
_CAPTURE_MODE_RELAXED = 2


class Lane(Protocol):
    """The fences of one stream. csrc/lane.h describes each method."""

    def place(self) -> Latch | None: ...
    def capturing(self) -> bool: ...
    def poll(self) -> None: ...
    def depth(self) -> int: ...
    def describe(self, status: int, /) -> str: ...


class Queue:
    """A stream with its lane."""

    def __init__(self, stream: torch.Stream, lane: Lane) -> None:
        self.stream = stream
        self.lane = lane
        self._idle = DeviceMarker(READY.latch, self, ())

    def place(self, held: Iterable[object]) -> Marker:
        try:
            latch = self.lane.place()
        except Capturing:
            raise self._in_capture() from None
        if hooks.active:
            track = f"{self.stream.device} stream {self.stream.stream_id}"
            hooks.report_fence(track, latch or READY.latch)
        return self._idle if latch is None else DeviceMarker(latch, self, held)

    def refuse_capture(self) -> None:
        if self.lane.capturing():
            raise self._in_capture()

    def poll(self) -> None:
        self.lane.poll()

    def describe(self, status: int) -> str:
        return f"{self.stream.device} failed: {self.lane.describe(status)}"

    def _in_capture(self) -> RuntimeError:
        return RuntimeError(
            f"cannot wait on {self.stream.device} inside a graph capture, because captured work "
            "does not run: leave the capture, replay the graph, and wait then"
        )


class StreamBackend(Backend):
    """Serves the process's accelerator: its tensors, streams and events, and pinned tensors."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self._device_count = torch.accelerator.device_count()
        self.queues: dict[tuple[int, int, int], Queue] = {}
        self._relays: defaultdict[int, list[Queue]] = defaultdict(list)
        self._side_streams: dict[tuple[int, str], torch.Stream] = {}
        self._spare_streams: defaultdict[int, list[torch.Stream]] = defaultdict(list)
        self._lock = threading.RLock()

    @abstractmethod
    def _open_lane(self, stream: torch.Stream) -> Lane: ...

    @abstractmethod
    def _new_stream(self, index: int) -> torch.Stream: ...

    @abstractmethod
    def _exchange_capture_mode(self, mode: int) -> int: ...

    def claims(self, leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
            return _torch.is_pinned(leaf)
        if not isinstance(leaf, (torch.Tensor, torch.Stream, torch.Event)):
            return False
        return leaf.device is not None and leaf.device.type == self.device_type

    def place(
        self, leaves: Sequence[Any], stream: torch.Stream | None, also_held: Sequence[object] = ()
    ) -> list[Marker]:
        streams = [leaf for leaf in leaves if isinstance(leaf, torch.Stream)]
        streams += self._writers([t for t in leaves if isinstance(t, torch.Tensor)], stream)
        held = [*leaves, *also_held]
        queues = dict.fromkeys(map(self.queue, streams))
        markers = [queue.place(held) for queue in queues if queue is not None]
        return markers + [self._relay(leaf) for leaf in leaves if isinstance(leaf, torch.Event)]

    def queue(self, stream: torch.Stream) -> Queue | None:
        """None if the device is not in use: nothing is queued there, and we must not start it."""
        key = stream.stream_id, stream.device_index, stream.device_type
        queue = self.queues.get(key)
        if queue is None and _torch.has_context(self.device_type, stream.device_index):
            with self._lock:
                if len(self.queues) >= _MAX_QUEUES:  # external streams come and go
                    self.queues = {k: q for k, q in self.queues.items() if q.lane.depth()}
                queue = self.queues.setdefault(key, Queue(stream, self._open_lane(stream)))
        return queue

    def devices_in_use(self) -> list[int]:
        return [i for i in range(self._device_count) if _torch.has_context(self.device_type, i)]

    def current_streams(self) -> list[torch.Stream]:
        return [_torch.current_stream(index) for index in self.devices_in_use()]

    def side_stream(self, index: int, purpose: str) -> torch.Stream:
        """The same stream every time, because torch's allocator keeps blocks with their stream."""
        with self._lock:
            if (index, purpose) not in self._side_streams:
                self._side_streams[index, purpose] = self._new_stream(index)
            return self._side_streams[index, purpose]

    @contextlib.contextmanager
    def borrowed_streams(self) -> Iterator[list[torch.Stream]]:
        """A stream on each device in use, which nobody else has meanwhile. Give them back idle."""
        streams = []
        for index in self.devices_in_use():
            try:
                streams.append(self._spare_streams[index].pop())
            except IndexError:
                streams.append(self._new_stream(index))
        try:
            yield streams
        finally:
            for stream in streams:
                self._spare_streams[stream.device_index].append(stream)

    @contextlib.contextmanager
    def relaxed(self) -> Iterator[None]:
        """Lets this thread query and allocate without ruining a graph capture on any thread."""
        previous = self._exchange_capture_mode(_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            self._exchange_capture_mode(previous)

    def _writers(
        self, tensors: Sequence[torch.Tensor], stream: torch.Stream | None
    ) -> list[torch.Stream]:
        """The streams that we take to be writing `tensors`."""
        indices = {tensor.get_device() for tensor in tensors}
        pinned = -1 in indices
        indices.discard(-1)
        if stream is None:
            indices.update(self.devices_in_use() if pinned else ())
        elif pinned or stream.device_index in indices:
            return [stream, *map(_torch.current_stream, indices - {stream.device_index})]
        elif indices:
            raise ValueError(
                f"stream= is on {stream.device}, but the tensors are on "
                f"{self.device_type}:{min(indices)}: pass the stream that writes them"
            )
        return [_torch.current_stream(index) for index in indices]

    def _relay(self, event: torch.Event) -> Marker:
        """Has a private stream wait for the event, and fences that.

        The user's event may spin when waited for, or be recorded again. A stream's wait is tied to
        the recording of this moment.
        """
        index = event.device.index or 0
        if not _torch.has_context(self.device_type, index):
            return READY
        with self._lock, self.relaxed():
            try:
                if event.query():
                    return READY
                relay = self._free_relay(index)
                event.wait(relay.stream)
            except torch.AcceleratorError as error:
                marker = self._free_relay(index).place(())
                marker.poll()
                if marker.error() is not None:  # the device has faulted
                    return marker
                raise RuntimeError(
                    "cannot wait for this event. If it was recorded in a graph capture, replay the "
                    "graph and wait for its stream instead"
                ) from error
            return relay.place(())

    def _free_relay(self, index: int) -> Queue:
        relays = self._relays[index]
        relay = min(relays, key=lambda queue: queue.lane.depth(), default=None)
        if relay is None or (relay.lane.depth() and len(relays) < _MAX_RELAYS):
            stream = self._new_stream(index)
            relays.append(relay := Queue(stream, self._open_lane(stream)))
        elif relay.lane.depth() >= _MAX_RELAY_DEPTH:
            raise RuntimeError(
                f"{_MAX_RELAYS * _MAX_RELAY_DEPTH} waits for events are pending on this device: "
                "wait for streams or tensors, or share one `fence(event)` between the waiters"
            )
        return relay


def default_stream(like: torch.Stream) -> torch.Stream:
    module = torch.get_device_module(like.device)
    return module.default_stream(like.device) if hasattr(module, "default_stream") else like


def set_stream(stream: torch.Stream) -> None:
    """Makes `stream` current on its device, and leaves the current device as it is."""
    device = torch.accelerator.current_device_index()
    torch.accelerator.set_stream(stream)
    _torch.select_device(device)


@contextlib.contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Like `with stream:`, but that starts the current device even if nothing uses it."""
    previous = _torch.current_stream(stream.device_index)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)


def hand_over(tensor: torch.Tensor, stream: torch.Stream) -> None:
    """Makes a tensor that another stream allocated safe to use, and to drop, on `stream`."""
    if tensor.is_mps:  # it has one stream
        return
    for part in _torch.memory_of(tensor):
        part.record_stream(stream)
        mark_fragile(part)


def hand_over_nest(x: object, stream: torch.Stream) -> None:
    for tensor in Nest(x, passive=True).tensors:
        if tensor.device == stream.device:
            hand_over(tensor, stream)
