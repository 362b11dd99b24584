"""Who listens to what. A place that reports looks at `active` or `wanted()` first."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, Literal, get_args, overload

from aiotensor import _torch
from aiotensor._core import Latch
from aiotensor._dispatch import dispatcher, new_token
from aiotensor._errors import name_of, require_plain_function
from aiotensor._handle import Handle
from aiotensor._process import after_fork
from aiotensor._threads import logger

OneHandle = Literal[
    "event_creation",
    "event_deletion",
    "event_synchronization",
    "memory_allocation",
    "memory_deallocation",
    "stream_creation",
    "stream_synchronization",
]
EventAndStream = Literal["event_record", "event_wait"]
Own = Literal[
    "fence_placed", "fence_finished", "task_resumed", "worker_call", "transfer", "batch", "stage"
]

_TORCH_KINDS = (*get_args(OneHandle), *get_args(EventAndStream), "device_synchronization")
OWN_KINDS: tuple[Own, ...] = get_args(Own)


@dataclass
class Span:
    """What a hook of one of our own kinds gets. Times are those of `time.perf_counter`."""

    __module__ = "aiotensor.trace"

    kind: str
    name: str
    track: str  # the stream, stage or thread
    start: float
    end: float
    details: dict[str, Any] = field(default_factory=dict)
    _latch: Latch | None = field(default=None, repr=False)


active = False  # whether any of our own kinds has a hook

unfinished: weakref.WeakValueDictionary[int, Span] = weakref.WeakValueDictionary()

_lock = threading.RLock()
_hooks: dict[str, dict[object, Callable[..., object]]] = {k: {} for k in _TORCH_KINDS + OWN_KINDS}
_fed_by_torch: set[str] = set()
_inside = threading.local()
_NOTHING = contextlib.nullcontext()


@overload
def subscribe(kind: OneHandle, callback: Callable[[int], object]) -> Handle: ...
@overload
def subscribe(kind: EventAndStream, callback: Callable[[int, int], object]) -> Handle: ...
@overload
def subscribe(
    kind: Literal["device_synchronization"], callback: Callable[[], object]
) -> Handle: ...
@overload
def subscribe(kind: Own, callback: Callable[[Span], object]) -> Handle: ...
def subscribe(kind: str, callback: Callable[..., object]) -> Handle:
    """Calls `callback` inline, on any thread, whenever `kind` happens. An exception is logged.

    One of torch's kinds turns on torch's CUDA tracing, which is for debugging only.
    """
    if not isinstance(kind, str) or kind not in _hooks:
        raise ValueError(f"{kind!r} is not a kind: use one of {', '.join(_hooks)}")
    require_plain_function(callback, "callback", "hand the event to the loop from a plain one")
    token = object()
    with _lock:
        if kind in _TORCH_KINDS and kind not in _fed_by_torch:
            _torch.add_trace_callback(kind, partial(emit, kind))
            _fed_by_torch.add(kind)
        _replace(kind, {**_hooks[kind], token: callback})
    return Handle(partial(_unsubscribe, kind, token))


def _unsubscribe(kind: str, token: object) -> bool:
    with _lock:
        hooks = _hooks[kind].copy()
        present = hooks.pop(token, None) is not None
        _replace(kind, hooks)
    return present


def _replace(kind: str, hooks: dict[object, Callable[..., object]]) -> None:
    """A new dict each time, so that `emit` needs no lock."""
    global active
    _hooks[kind] = hooks
    active = any(_hooks[own] for own in OWN_KINDS)
    if _fed_by_torch:
        _torch.start_tracing()(any(_hooks[theirs] for theirs in _TORCH_KINDS))


def emit(kind: str, *args: object) -> None:
    if not (hooks := _hooks[kind]) or getattr(_inside, "hook", False):
        return  # what a hook itself does is not reported, or it could go on for ever
    _inside.hook = True
    try:
        for hook in hooks.values():
            try:
                hook(*args)
            except Exception:
                logger.exception("exception in a hook for %s", kind)
    finally:
        _inside.hook = False


def wanted() -> bool:
    """Whether to report spans."""
    return active or _torch.is_profiling()


def begin(kind: Own, name: str, track: str | None = None, **details: Any) -> Callable[[], None]:
    """Starts a span, here and in torch's profiler. Returns what ends it."""
    leave_profiler = _torch.enter_profiler(f"aiotensor.{kind}: {name}")
    span = Span(kind, name, track or thread_track(), perf_counter(), 0, details)
    if listed := kind != "task_resumed":  # a timeline draws nothing for a task that still sleeps
        unfinished[id(span)] = span

    def end() -> None:
        if listed:
            unfinished.pop(id(span), None)
        span.end = perf_counter()
        leave_profiler()
        emit(kind, span)

    return end


def span(kind: Own, name: object, **details: Any) -> contextlib.AbstractContextManager[object]:
    """`begin` for a block, and next to free if it is not wanted. `name` may be a function."""
    if not wanted():
        return _NOTHING
    stack = contextlib.ExitStack()
    stack.callback(begin(kind, name if isinstance(name, str) else name_of(name), **details))
    return stack


def thread_track() -> str:
    thread = threading.current_thread()
    return f"{thread.name.removeprefix('aiotensor-')} {thread.native_id}"


def report_fence(track: str, latch: Latch) -> None:
    now = perf_counter()
    emit("fence_placed", Span("fence_placed", "fence", track, now, now, _latch=latch))
    if _hooks["fence_finished"]:

        def finished() -> None:
            span = Span("fence_finished", "fence", track, now, max(now, finish_time(latch)))
            span.details["failed"] = bool(latch.status)
            emit("fence_finished", span)

        dispatcher().add(latch, new_token(), finished)


def finish_time(latch: Latch) -> float:
    return perf_counter() - latch.seconds_since_finish


@after_fork
def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    for kind in _hooks:
        _replace(kind, {})
