"""torch_xla's tensors.

Its own ways to wait will not do. Its callback takes the GIL on a runtime thread, and deadlocks, and
neither that nor the device-wide wait reports a failure. A read on the host has neither fault. So we
launch a graph that computes what is pending, with a tiny probe of every tensor, and read the probe.

torch_xla is not safe for threads: a `sync()` changes every live tensor, our clones included. So our
thread touches them only while the tracing thread stands still, which is for moments.
"""

import atexit
import contextlib
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from aiotensor import _torch, _torch_xla
from aiotensor._bridges import loop_bridge, running_on
from aiotensor._dispatch import block
from aiotensor._errors import ClosedError, DeviceError
from aiotensor._markers import Marker, join
from aiotensor._process import per_process
from aiotensor._threads import EXIT_GRACE, Serial
from aiotensor.backends._base import Backend

_MAX_IN_FLIGHT = 16  # at 32 executions, a launch blocks with the GIL held
_MAX_KNOWN = 512  # graphs: half of what torch_xla's cache keeps
_LOOK_AGAIN = 0.02  # seconds
_GLANCE = 0.0002
_SLEEPS = (threading.Condition.wait.__code__, threading.Thread.join.__code__, block.__code__)


class XlaBackend(Backend):
    def claims(self, leaf: Any) -> bool:
        return _torch.is_xla(leaf)

    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Marker]:
        return _start(leaves, None)

    def fetch(self, leaves: Sequence[Any], values: dict[int, Any]) -> Marker:
        return join(_start(leaves, values))


def _start(tensors: Sequence[torch.Tensor], values: dict[int, Any] | None) -> list[Marker]:
    runtime, markers = _runtime(), []
    by_device: defaultdict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        earlier = runtime.unlaunched.get(id(plain := _unwrapped(tensor)))
        if values is None and earlier is not None and earlier.covers(plain):
            markers.append(earlier.marker)  # so that its graph runs once
        elif values is not None or tensor.numel():
            by_device[tensor.device].append(tensor)
    return markers + [runtime.start(_Execution(own, values)) for own in by_device.values()]


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What `mark_sharding` returns is a wrapper."""
    return _torch.up_to_date(getattr(tensor, "global_tensor", tensor))


class _Execution:
    """The tensors of one device, as they were when it was made."""

    def __init__(self, tensors: list[torch.Tensor], values: dict[int, Any] | None) -> None:
        self.marker = _Launched(queue=tensors[0].device)
        self._originals, self._values = tensors, values
        self._tensors = {id(tensor): tensor for tensor in map(_unwrapped, tensors)}
        self.pending = [key for key, t in self._tensors.items() if _torch_xla.is_pending(t)]
        with torch.inference_mode(False), torch.no_grad():
            copied = self.pending if values is None else self._tensors
            self._clones = {key: self._tensors[key].clone() for key in copied}
            self.outputs = [*self._clones.values(), _probe(list(self._tensors.values()))]
        self._slots = {key: slot for slot, key in enumerate(self._clones)}

    @property
    def is_pending(self) -> bool:
        """It is not if the user's `sync()` has run it."""
        return _torch_xla.is_pending(self.outputs[-1])

    def covers(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is still the graph that we cloned."""
        clone = self._clones.get(id(tensor))
        return clone is not None and _torch_xla.value_id(clone) == _torch_xla.value_id(tensor)

    def launch(self, key: bytes) -> None:
        """Each tensor that was pending, and has not changed since, takes its new buffer."""
        results = _torch_xla.launch(key, self.outputs)
        for tensor in map(self._tensors.__getitem__, self.pending):
            result = results[self._slots[id(tensor)]]
            if self.covers(tensor) and result.dtype == tensor.dtype:
                # A download needs a buffer of its own, which the user's next step cannot donate.
                _torch_xla.replace(tensor, result if self._values is None else result.clone())
        self.forget()
        self.outputs = results

    def forget(self) -> None:
        """While a pending clone lives, the user's `sync()` would run it."""
        self._clones, self.outputs = {}, []

    def read(self) -> None:
        try:
            hosts = _torch_xla.read(self.outputs[-1:] if self._values is None else self.outputs)
        except RuntimeError as error:
            raise DeviceError(f"{self.marker.queue} failed: {error}") from error
        if self._values is not None:
            for tensor in self._originals:
                host = hosts[self._slots[id(getattr(tensor, "global_tensor", tensor))]]
                self._values[id(tensor)] = host.to(tensor.dtype)


class _Launched(Marker):
    home: "_Home | None" = None

    def poll(self) -> None:
        if self.home is not None:
            self.home.make_way()


def _probe(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A few bytes that depend on every tensor, and on every shard of it."""
    whole = _torch_xla.is_spmd()
    parts = [(t if whole else t.reshape(-1)[:1]).ne(0).any() for t in tensors]
    return torch.stack(parts)


class _Runtime:
    def __init__(self) -> None:
        self.unlaunched: dict[int, _Execution] = {}  # by the id of a tensor that it keeps alive
        self._compiler = Serial("xla-compile")
        self._readers: dict[Hashable, Serial] = {}  # one for each device
        self._known: dict[bytes, None] = {}  # compiled graphs, the latest last
        self._in_flight: dict[Marker, None] = {}
        self._exiting = False
        atexit.register(self._close)  # now, so that it runs before torch_xla's own

    def start(self, execution: _Execution) -> Marker:
        key = _torch_xla.graph_hash(execution.outputs)
        if running_on() is None:  # there is no loop to keep free
            self._compile(key, execution)
            self._wait_for_room()
            self._launch(key, execution)
            return execution.marker
        if key in self._known and len(self._in_flight) < _MAX_IN_FLIGHT:
            with contextlib.suppress(RuntimeError):  # it has left torch_xla's cache
                self._launch(key, execution)
                return execution.marker
        execution.marker.home = home = _Home()
        self.unlaunched |= dict.fromkeys(execution.pending, execution)
        self._compiler.submit(partial(self._launch_later, key, execution, home))
        return execution.marker

    def _compile(self, key: bytes, execution: _Execution) -> None:
        if execution.is_pending:
            _torch_xla.compile_graph(execution.outputs)
            self._known[key] = None
            if len(self._known) > _MAX_KNOWN:
                self._known.pop(next(iter(self._known)), None)

    def _wait_for_room(self) -> None:
        while len(markers := list(self._in_flight)) >= _MAX_IN_FLIGHT:
            block([markers[0].latch])

    def _launch(self, key: bytes, execution: _Execution) -> None:
        if execution.is_pending:
            execution.launch(key)
        self._in_flight[execution.marker] = None
        reader = self._readers.setdefault(execution.marker.queue, Serial("xla-wait"))
        reader.submit(partial(self._read, execution), borrow=True)

    def _launch_later(self, key: bytes, execution: _Execution, home: "_Home") -> None:
        def has_left_the_tensors() -> bool:
            return lookups not in (None, _torch_xla.cache_lookups())

        lookups = None
        try:
            if self._exiting:
                raise ClosedError("the graph was not run: the interpreter is exiting")
            with home.standing_still(until=has_left_the_tensors):
                lookups = _torch_xla.cache_lookups()
                self._compile(key, execution)
            self._wait_for_room()
            with home.standing_still(until=bool):
                self._launch(key, execution)
        except BaseException as error:
            execution.forget()
            traceback.clear_frames(error.__traceback__)  # which hold the clones too
            execution.marker.finish(error)
        finally:
            for tensor_id in execution.pending:
                if self.unlaunched.get(tensor_id) is execution:
                    self.unlaunched.pop(tensor_id, None)

    def _read(self, execution: _Execution) -> None:
        failure = None
        try:
            execution.read()
        except BaseException as error:
            failure = error
        del self._in_flight[execution.marker]
        execution.marker.finish(failure)

    def _threads(self) -> Iterator[Serial]:
        yield self._compiler
        yield from list(self._readers.values())  # only now, as the compiler may have added one

    def _close(self) -> None:
        """A thread that is inside XLA when that is torn down would crash the process."""
        for thread in self._threads():
            if thread.busy and self is _runtime():
                thread.submit((drained := Marker()).finish, borrow=True)
                if not block([drained.latch], EXIT_GRACE):
                    self._exiting = True
                    block([drained.latch])


class _Home:
    """The thread that traced a graph, and its loop."""

    def __init__(self) -> None:
        self._bridge, self._thread = loop_bridge(), threading.get_ident()

    @contextlib.contextmanager
    def standing_still(self, until: Callable[[], bool]) -> Iterator[None]:
        """Holds its loop for the block, or `until`. A thread that is asleep is as good."""
        still, over = Marker(), Marker()

        def stand() -> None:
            still.finish()
            while not (block([over.latch], _GLANCE) or until()):
                pass

        try:
            self._bridge.call_soon(stand)
            while not block([still.latch], _LOOK_AGAIN):
                frame = sys._current_frames().get(self._thread)
                if frame is None or frame.f_code in _SLEEPS or not self._bridge.is_running():
                    break
            yield
        finally:
            over.finish()

    def make_way(self) -> None:
        """For a thread that polls, and so neither sleeps nor lets its loop run."""
        if threading.get_ident() == self._thread and self._bridge.is_running():
            self._bridge.run_posted()


_runtime = per_process(_Runtime)
