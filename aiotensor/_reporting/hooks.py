"""Passes what happens in the library, and in torch, to the callbacks that have subscribed to it.

A *hook* is such a callback, and a *kind* names what it wants to hear of. The hooks of our own kinds
get a `Span`, and those of torch's kinds get raw CUDA handles. A *track* is the stream, stage or
thread on which a span happened.

Reporting must cost almost nothing while nobody listens. So code that reports checks `active` or
`wanted()` first, or uses `span`, which checks for it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any, Literal, get_args, overload

from aiotensor._base import _torch
from aiotensor._base._core import Latch
from aiotensor._base.arguments import name_of, require_plain_function
from aiotensor._base.handle import Handle
from aiotensor._base.process import after_fork
from aiotensor._completion.dispatch import dispatcher, new_token
from aiotensor._completion.threads import log_or_raise

# torch's kinds are grouped by the arguments that their hooks get.
OneHandleKind = Literal[
    "event_creation",
    "event_deletion",
    "event_synchronization",
    "memory_allocation",
    "memory_deallocation",
    "stream_creation",
    "stream_synchronization",
]
EventAndStreamKind = Literal["event_record", "event_wait"]
OwnKind = Literal[
    "fence_placed", "fence_finished", "task_resumed", "worker_call", "transfer", "batch", "stage"
]

_TORCH_KINDS = (*get_args(OneHandleKind), *get_args(EventAndStreamKind), "device_synchronization")
OWN_KINDS: tuple[OwnKind, ...] = get_args(OwnKind)


@dataclass
class Span:
    """A stretch of time in which something happened. The hooks of aiotensor's own kinds get one.

    `start` and `end` are readings of `time.perf_counter`. `track` names the stream, stage or
    thread, and `details` holds what is special to the `kind`, such as the size of a batch.

    Example:
        def show(span):
            print(span.kind, span.name, span.track, span.end - span.start, span.details)

        with aiotensor.trace.subscribe("transfer", show):
            await aiotensor.to_host(x)
    """

    __module__ = "aiotensor.trace"

    kind: str
    name: str
    track: str
    start: float
    end: float
    details: dict[str, Any] = field(default_factory=dict)
    _latch: Latch | None = field(default=None, repr=False)  # only for a placed fence


def _ignore(caller: FrameType, call: str) -> None:
    pass


# Told of a call of ours that blocks a running loop. `detect_blocking` replaces it while it is on.
report_blocking: Callable[[FrameType, str], None] = _ignore

active = False  # whether any of our own kinds has a hook

# The spans that have begun and not ended, by id, so that a timeline that ends first can draw them.
unfinished: weakref.WeakValueDictionary[int, Span] = weakref.WeakValueDictionary()

# Subscribing and cancelling hold the lock, so that neither loses the other's change. They replace a
# kind's dict and never change it, so `emit` can iterate over it with no lock. The lock is reentrant
# because a finalizer may cancel a hook on a thread that holds it.
_lock = threading.RLock()
_hooks: dict[str, dict[object, Callable[..., object]]] = {
    kind: {} for kind in _TORCH_KINDS + OWN_KINDS
}
_connected_torch_kinds: set[str] = set()  # those for which torch calls `emit`, which is for good
_NO_SPAN = contextlib.nullcontext()


class _ThisThread(threading.local):
    in_hook = False


_this_thread = _ThisThread()


@overload
def subscribe(kind: OneHandleKind, callback: Callable[[int], object]) -> Handle: ...
@overload
def subscribe(kind: EventAndStreamKind, callback: Callable[[int, int], object]) -> Handle: ...
@overload
def subscribe(
    kind: Literal["device_synchronization"], callback: Callable[[], object]
) -> Handle: ...
@overload
def subscribe(kind: OwnKind, callback: Callable[[Span], object]) -> Handle: ...
def subscribe(kind: str, callback: Callable[..., object]) -> Handle:
    """Calls `callback` whenever `kind` happens, until the returned handle is cancelled.

    The callback runs inline, on any thread, so it must be quick. If it raises, that is logged, but
    `KeyboardInterrupt` and `SystemExit` on the main thread go on. What a hook does itself is not
    reported, and no hook survives a fork. aiotensor's kinds give a `Span` of:

    - `fence_placed`: the moment at which a fence is placed
    - `fence_finished`: a fence, from its placing to its finish, with `failed` in its details
    - `task_resumed`: a task's wait for work that was not finished yet
    - `worker_call`: a call of the function of a worker, a `run` stage or a sync batcher
    - `transfer`: the host's part of a copy, with `tensors` and `bytes`
    - `batch`: the launch of a batch or of a `StreamBatcher`'s step, with `size`
    - `stage`: a stretch in which a pipeline stage is busy

    torch's kinds give the raw handles of:

    - `event_creation`, `event_deletion`, `event_synchronization`: the event
    - `event_record`, `event_wait`: the event and the stream
    - `memory_allocation`, `memory_deallocation`: the address
    - `stream_creation`, `stream_synchronization`: the stream
    - `device_synchronization`: nothing

    Those turn on torch's CUDA tracing, which is for debugging only. Cancelling the last such hook
    turns it off by a private flag, except where that cannot be found, as on Windows. Start torch's
    CUDA sanitizer before any hook, or it sees nothing.

    Args:
        kind: One of the kinds above.
        callback: Takes a `Span` for aiotensor's kinds, and raw CUDA handles for torch's.

    Raises:
        ValueError: There is no such kind.
        TypeError: `callback` is not callable, or is an async function.

    Example:
        spans = []
        with aiotensor.trace.subscribe("worker_call", spans.append):
            await aiotensor.run_in_worker(model, x)
        print(spans[0].end - spans[0].start)
    """
    if not isinstance(kind, str) or kind not in _hooks:
        raise ValueError(f"{kind!r} is not a kind: use one of {', '.join(_hooks)}")
    require_plain_function(callback, "callback", "hand the event to the loop from a plain one")
    token = object()
    with _lock:
        if kind in _TORCH_KINDS and kind not in _connected_torch_kinds:
            _torch.add_trace_callback(kind, partial(emit, kind))
            _connected_torch_kinds.add(kind)
        _set_hooks(kind, {**_hooks[kind], token: callback})
    return Handle(partial(_unsubscribe, kind, token))


def _unsubscribe(kind: str, token: object) -> bool:
    with _lock:
        hooks = _hooks[kind].copy()
        present = hooks.pop(token, None) is not None
        _set_hooks(kind, hooks)
    return present


def _set_hooks(kind: str, hooks: dict[object, Callable[..., object]]) -> None:
    """Replaces the hooks of `kind`, and turns reporting on or off to suit."""
    global active
    _hooks[kind] = hooks
    active = any(_hooks[own] for own in OWN_KINDS)
    if _connected_torch_kinds:
        set_tracing = _torch.start_tracing()
        set_tracing(any(_hooks[torch_kind] for torch_kind in _TORCH_KINDS))


def emit(kind: str, *args: object) -> None:
    """Calls the hooks of `kind`. What a hook itself does is not reported, or it could recurse."""
    hooks = _hooks[kind]
    if not hooks or _this_thread.in_hook:
        return
    try:
        _this_thread.in_hook = True
        for hook in hooks.values():
            try:
                hook(*args)
            except BaseException:
                log_or_raise("exception in a hook for %s", kind)
    finally:
        _this_thread.in_hook = False


def wanted() -> bool:
    """Whether a hook or torch's profiler is listening for spans."""
    return active or _torch.is_profiling()


def begin(
    kind: OwnKind, name: str, track: str | None = None, **details: object
) -> Callable[[], None]:
    """Starts a span, for the hooks and for torch's profiler. Returns the function that ends it."""
    leave_profiler = _torch.enter_profiler(f"aiotensor.{kind}: {name}")
    span = Span(kind, name, track or thread_track(), perf_counter(), 0, details)
    listed = kind != "task_resumed"  # a timeline draws nothing for a task that still sleeps
    if listed:
        unfinished[id(span)] = span

    def end() -> None:
        if listed:
            unfinished.pop(id(span), None)
        span.end = perf_counter()
        leave_profiler()
        emit(kind, span)

    return end


def span(
    kind: OwnKind, name: object, **details: object
) -> contextlib.AbstractContextManager[object]:
    """Reports a `with` block as a span, if anyone listens. `name` is a string or a function."""
    if not wanted():
        return _NO_SPAN
    stack = contextlib.ExitStack()
    stack.callback(begin(kind, name if isinstance(name, str) else name_of(name), None, **details))
    return stack


def thread_track() -> str:
    """The name of this thread's track, such as "worker 4711"."""
    thread = threading.current_thread()
    return f"{thread.name.removeprefix('aiotensor-')} {thread.native_id}"


def report_fence(track: str, latch: Latch) -> None:
    """Reports that a fence was placed now, and arranges to report when its `latch` finishes."""
    now = perf_counter()
    emit("fence_placed", Span("fence_placed", "fence", track, now, now, _latch=latch))
    if _hooks["fence_finished"]:

        def finished() -> None:
            span = Span("fence_finished", "fence", track, now, max(now, finish_time(latch)))
            span.details["failed"] = bool(latch.status)
            emit("fence_finished", span)

        dispatcher().add(latch, new_token(), finished)


def finish_time(latch: Latch) -> float:
    """When `latch` finished, by the clock of `perf_counter`."""
    return perf_counter() - latch.seconds_since_finish


@after_fork
def _start_afresh() -> None:
    """A forked child has no hooks. A thread of the parent may have held the old lock."""
    global _lock
    _lock = threading.RLock()
    for kind in _hooks:
        _set_hooks(kind, {})
