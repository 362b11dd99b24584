"""Any accelerator, through torch's own events: ROCm, XPU, MPS, and CUDA as a fallback."""

import contextlib
import ctypes
import threading
import time
from collections import deque
from typing import Any

import torch

from aiotensor import _torch
from aiotensor._core import DONE, PENDING, Capturing, Latch
from aiotensor._markers import FAILED
from aiotensor._threads import Serial
from aiotensor.backends._streams import MAX_EVENTS, Lane, StreamBackend, on_stream
from aiotensor.backends.cuda import as_cuda_stream

_HIGHEST_PRIORITY = -100  # torch rounds it to the highest that it has
_STREAM_PER_THREAD = 2


class AcceleratorBackend(StreamBackend):
    def __init__(self, device_type: str) -> None:
        super().__init__(device_type)
        self._exchange = _find_exchange_capture_mode() if device_type == "cuda" else None

    def _open_lane(self, stream: torch.Stream) -> Lane:
        return _EventLane(self, stream)

    def _new_stream(self, index: int) -> torch.Stream:
        # torch only has pools, one for each priority. Users seldom draw from this one.
        if self.device_type == "cuda":
            return torch.cuda.Stream(index, priority=_HIGHEST_PRIORITY)
        return torch.Stream(torch.device(self.device_type, index), priority=-1)

    def _exchange_capture_mode(self, mode: int) -> int:
        slot = ctypes.c_int(mode)
        if self._exchange is not None:
            self._exchange(ctypes.byref(slot))
        return slot.value


def _find_exchange_capture_mode() -> Any:
    """torch has no Python name for it, but has loaded the runtime that does."""
    name = ("hip" if torch.version.hip else "cuda") + "ThreadExchangeStreamCaptureMode"
    for library in (None, _torch.LIBRARY):
        with contextlib.suppress(AttributeError, OSError, TypeError):
            return getattr(ctypes.CDLL(library), name)
    return None


class _EventLane:
    """The Python twin of csrc/lane.cpp, which explains the locks and the late recording."""

    def __init__(self, backend: AcceleratorBackend, stream: torch.Stream) -> None:
        self._backend = backend
        self._is_cuda = backend.device_type == "cuda"
        self._stream = as_cuda_stream(stream) if self._is_cuda else stream
        self._thread = Serial("wait")
        self._recording = threading.RLock()
        self._marks: deque[tuple[Any, Latch]] = deque()  # only the thread takes from it
        self._unrecorded: Latch | None = None
        self._sharers = 0  # of that latch
        self._spare_events: list[Any] = []
        self._fault = ""
        self._serve_is_queued = False
        # On our thread, the handle of the per-thread stream would name another.
        self._never_late = getattr(self._stream, "cuda_stream", None) == _STREAM_PER_THREAD

    def place(self) -> Latch | None:
        if self.capturing():
            raise Capturing
        with self._recording:
            if not self._marks and self._unrecorded is None and self._is_idle():
                return None
            self._sharers = self._sharers + 1 if self._unrecorded else 1
            latch = self._unrecorded = self._unrecorded or Latch()
            if len(self._marks) < MAX_EVENTS or self._never_late:
                self._record(latch)
            return latch

    def capturing(self) -> bool:
        if not self._is_cuda:
            return False
        try:
            if hasattr(self._stream, "is_capturing"):
                return bool(self._stream.is_capturing())
            with on_stream(self._stream):
                device = torch.accelerator.current_device_index()
                _torch.select_device(self._stream.device_index)
                try:
                    return torch.cuda.is_current_stream_capturing()
                finally:
                    _torch.select_device(device)
        except RuntimeError:  # a fault, which recording will report
            return False

    def poll(self) -> None:
        # The lock keeps a finished event from being recorded again under our eyes. Whoever has it
        # may be blocked on a full queue, and then we leave the news to the thread.
        if self._recording.acquire(blocking=False):
            try:
                with self._backend.relaxed(), contextlib.suppress(RuntimeError):
                    for event, latch in self._marks.copy():
                        if not event.query():
                            break
                        latch.finish(DONE)
            finally:
                self._recording.release()

    def depth(self) -> int:
        return len(self._marks) + (self._sharers if self._unrecorded else 0)

    def describe(self, status: int, /) -> str:
        return self._fault

    def _is_idle(self) -> bool | None:
        """None after a fault, and on MPS, which cannot say."""
        try:
            with self._backend.relaxed():
                return self._stream.query()
        except RuntimeError as error:
            return False if "captur" in str(error).partition("\n")[0] else None

    def _new_event(self) -> Any:
        if self._is_cuda:  # the generic event ignores `blocking`, and spins
            return torch.cuda.Event(blocking=True)
        return torch.Event(self._stream.device)

    def _record(self, latch: Latch) -> None:
        try:
            event = self._spare_events.pop() if self._spare_events else self._new_event()
            event.record(self._stream)
        except RuntimeError as error:
            if self._never_late or (idle := self._is_idle()) is None:
                self._fail(latch, error)
            elif idle and not self._marks:
                latch.finish(DONE)
            self._unrecorded = latch if latch.status == PENDING else None
        else:
            self._marks.append((event, latch))
            self._unrecorded = None
        self._serve_soon()

    def _serve_soon(self) -> None:
        """Under the lock. `_serve` clears the flag before it looks, so it misses nothing."""
        if not self._serve_is_queued:
            self._serve_is_queued = True
            try:
                self._thread.submit(self._serve)
            except BaseException:
                self._serve_is_queued = False
                raise

    def _serve(self) -> None:
        self._serve_is_queued = False
        _torch.select_device(self._stream.device_index)
        with self._backend.relaxed():
            while self._marks:
                event, latch = self._marks[0]
                try:
                    event.synchronize()
                    latch.finish(DONE)
                except RuntimeError as error:
                    self._fail(latch, error)
                self._marks.popleft()
                self._spare_events.append(event)
        self._record_late()

    def _record_late(self) -> None:
        with self._recording:
            if self._unrecorded is None or self._marks:
                return
            if self.capturing():
                self._serve_soon()
            else:
                self._record(self._unrecorded)
        if not self._marks:
            time.sleep(0.001)

    def _fail(self, latch: Latch, error: RuntimeError) -> None:
        self._fault = str(error).partition("\n")[0]
        latch.finish(FAILED)
