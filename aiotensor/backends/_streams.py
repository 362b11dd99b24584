"""What all devices with streams and events share: which streams a wait has to cover."""

import contextlib
import threading
import warnings
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from aiotensor._base import _core, _torch
from aiotensor._completion.completion import READY, Completion, leak_after_fault
from aiotensor._trees.nest import Nest
from aiotensor.backends._base import Backend
from aiotensor.backends._fenced_stream import FencedStream, StreamWaiter, known_streams
from aiotensor.backends._relays import Relays

# A launch queue has 1,020 slots, and blocks when full. Even if each of our events took a slot, they
# would take only half.
MAX_EVENTS = 512

_MAX_KNOWN_STREAMS = 1024
CAPTURE_MODE_RELAXED = 2
STREAM_PER_THREAD = 2  # CUDA's handle for a stream that each thread has its own of
_DEFAULT_STREAM_IDS = (0, 1, STREAM_PER_THREAD)  # with torch's default and CUDA's legacy stream


class StreamBackend(Backend):
    """Serves the process's accelerator: its tensors, streams and events, and pinned tensors."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.device_count = torch.accelerator.device_count()
        # Gives this thread's CUDA context, such as a green one, or 0 if it has the usual one.
        self.foreign_context = _find_foreign_context(device_type)
        self._relays: dict[int, Relays] = {}
        self._side_streams: dict[tuple[int, str], torch.Stream] = {}
        self._spare_streams: defaultdict[int, list[torch.Stream]] = defaultdict(list)
        # Guards the relays, and makes each stream be created once. A finalizer may re-enter it.
        self._lock = threading.RLock()
        if device_type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            # We cannot know which stream allocated a tensor, and naming that one does no harm.
            warnings.filterwarnings("ignore", "Called record_stream on tensor", module=__name__)

    @abstractmethod
    def _new_waiter(self, stream: torch.Stream) -> StreamWaiter: ...

    @abstractmethod
    def _new_stream(self, index: int) -> torch.Stream: ...

    @abstractmethod
    def exchange_capture_mode(self, mode: int) -> int: ...

    def claims(self, leaf: Any) -> bool:
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
            return _torch.is_pinned(leaf)
        if not isinstance(leaf, (torch.Tensor, torch.Stream, torch.Event)):
            return False
        return leaf.device is not None and leaf.device.type == self.device_type

    def place(
        self, leaves: Sequence[Any], stream: torch.Stream | None, also_held: Sequence[object] = ()
    ) -> list[Completion]:
        """One fence for each stream and event. `also_held` lives until they have been passed."""
        context = self.foreign_context()  # first, since it can put a device in use
        streams = [leaf for leaf in leaves if isinstance(leaf, torch.Stream)]
        streams += self._writers([t for t in leaves if isinstance(t, torch.Tensor)], stream)
        held = [*leaves, *also_held]
        completions = []
        for fenced in dict.fromkeys(map(self.fenced, streams)):
            if fenced is None:
                continue
            relayed = self._relay_stream(fenced, context, held) if context else None
            completions.append(relayed or fenced.place(held))
        events = [leaf for leaf in leaves if isinstance(leaf, torch.Event)]
        return completions + [self._relay_event(event) for event in events]

    def require_shareable_streams(self) -> None:
        """For whoever is about to run a user's function on this thread's streams, elsewhere."""
        if self.foreign_context() and any(map(_depends_on_context, self.current_streams())):
            raise RuntimeError(
                "this thread has its own CUDA context, whose default stream no other thread can "
                "use: write `with torch.cuda.stream(green_context.Stream()):` instead of "
                "set_context(), or leave the context first"
            )

    def require_shared_events(self) -> None:
        """For whoever is about to copy on our own streams, which are in the primary context.

        torch would track the memory with events of either context, and abort if one is refused.
        """
        if self.foreign_context() and not _core.takes_primary_events():
            raise RuntimeError(
                "cannot copy in a CUDA context from cuCtxCreate: use the device's primary context "
                "or a green one, or write `await ready(t.to(device, non_blocking=True))`"
            )

    def fenced(self, stream: torch.Stream) -> FencedStream | None:
        """None if the device is not in use: nothing is queued there, and we must not start it."""
        key: tuple[int, ...] = stream.stream_id, stream.device_index, stream.device_type
        if stream.stream_id == STREAM_PER_THREAD:
            key += (threading.get_ident(),)
        fenced = known_streams.get(key)
        if fenced is None and _torch.has_context(self.device_type, stream.device_index):
            with self._lock:
                if len(known_streams) >= _MAX_KNOWN_STREAMS:  # external streams come and go
                    for idle in [k for k, s in known_streams.items() if not s.waiter.depth()]:
                        del known_streams[idle]
                fenced = known_streams.setdefault(key, self._new_fenced(stream))
        return fenced

    def refuse_capture(self, streams: Sequence[torch.Stream]) -> None:
        """Raises if one of `streams` is capturing a graph."""
        for stream in streams:
            if fenced := self.fenced(stream):
                fenced.refuse_capture()

    def devices_in_use(self) -> list[int]:
        return [i for i in range(self.device_count) if _torch.has_context(self.device_type, i)]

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
        previous = self.exchange_capture_mode(CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            self.exchange_capture_mode(previous)

    def _writers(
        self, tensors: Sequence[torch.Tensor], stream: torch.Stream | None
    ) -> list[torch.Stream]:
        """The streams that we take to be writing `tensors`."""
        indices = {tensor.get_device() for tensor in tensors}
        pinned = -1 in indices  # the only CPU tensors that we claim
        indices.discard(-1)
        if stream is None:
            if pinned:  # any device may be copying into it
                indices.update(self.devices_in_use())
        elif pinned or stream.device_index in indices:
            return [stream, *map(_torch.current_stream, indices - {stream.device_index})]
        elif indices:
            raise ValueError(
                f"stream= is on {stream.device}, but the tensors are on "
                f"{self.device_type}:{min(indices)}: pass the stream that writes them"
            )
        return [_torch.current_stream(index) for index in indices]

    def _relay_event(self, event: torch.Event) -> Completion:
        index = event.device.index or 0
        if not _torch.has_context(self.device_type, index):
            return READY
        with self._lock, self.relaxed():
            try:
                if event.query():
                    return READY
                return self._relays_of(index).place_for_event(event)
            except torch.AcceleratorError as error:
                if fault := self._fault(index):
                    return fault
                raise RuntimeError(
                    "cannot wait for this event. If it was recorded in a graph capture, replay the "
                    "graph and wait for its stream instead"
                ) from error

    def _relay_stream(
        self, fenced: FencedStream, context: int, held: list[object]
    ) -> Completion | None:
        """Fences a stream of a foreign context. Returns None if our own events can do that.

        torch makes the event in this thread's context, and a stream may wait for an event of any
        context. We keep nothing of that context's, so it may be destroyed at any time.
        """
        stream, index = fenced.stream, fenced.stream.device_index
        is_default = _depends_on_context(stream)
        if not is_default:
            fenced.refuse_capture()
            if _core.takes_primary_events():
                return None
        with self._lock, self.relaxed():
            try:
                event = torch.Event(stream.device)
                event.record(stream)
            except torch.AcceleratorError:
                if not is_default:  # it is a stream of the primary context after all
                    return None
                if fault := self._fault(index):
                    return fault
                raise
            return self._relays_of(index).place_for_stream(event, (context, stream.stream_id), held)

    def _new_fenced(self, stream: torch.Stream) -> FencedStream:
        return FencedStream(stream, self._new_waiter(stream), self.foreign_context)

    def _relays_of(self, index: int) -> Relays:
        if index not in self._relays:
            self._relays[index] = Relays(lambda: self._new_fenced(self._new_stream(index)))
        return self._relays[index]

    def _fault(self, index: int) -> Completion | None:
        """A failed completion, if the device has faulted."""
        completion = self._relays_of(index).any_relay().place(())
        completion.poll()
        return None if completion.error() is None else completion


def _find_foreign_context(device_type: str) -> Callable[[], int]:
    if device_type == "cuda" and not torch.version.hip:
        with contextlib.suppress(RuntimeError):
            _core.open_driver()
            return _core.foreign_context
    return lambda: 0


def _depends_on_context(stream: torch.Stream) -> bool:
    """Whether its handle names another stream in this thread's context than in the primary one."""
    is_default = stream.stream_id in _DEFAULT_STREAM_IDS
    return is_default and stream.device_index == torch.accelerator.current_device_index()


def default_stream(like: torch.Stream) -> torch.Stream:
    module = torch.get_device_module(like.device)
    return module.default_stream(like.device) if hasattr(module, "default_stream") else like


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


def record_stream_in_nest(x: object, stream: torch.Stream) -> None:
    for tensor in Nest(x, passive=True).tensors:
        if tensor.device == stream.device:
            record_stream(tensor, stream)
