"""Keeps the counters that exist, and tells the counter back ends when one comes or goes.

A *counter* is a key and a `Series`, which gives its value. A *back end*, here, shows counters to a
monitoring system, and has nothing to do with `aiotensor.backends`. A *group* is the counters of one
open batcher or pipeline. Groups that have a key in common share that counter.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

from aiotensor._base import _core
from aiotensor._base.arguments import require_plain_function
from aiotensor._base.handle import Handle
from aiotensor._base.process import after_fork
from aiotensor._completion.threads import log_or_raise
from aiotensor._reporting.series import Metric, Series, Source

Read = Callable[[], float | None]  # returns None if the counter has failed or gone


class Backend(Protocol):
    def register_counter(self, key: str, read: Read, /) -> object: ...
    def unregister_counter(self, key: str, /) -> object: ...


class GroupCounter(NamedTuple):
    key: str
    metric: Metric
    labels: Mapping[str, str]  # never empty, which tells a group's counters from the others
    source: Source


# Changes to the tables below hold this lock, so that back ends hear of them in order. We never read
# a counter or wait for a read while we hold it, so a slow callback holds up no other registration.
# It is reentrant, because a back end or a finalizer may register or cancel under it.
_lock = threading.RLock()
_counters: dict[str, Series] = {}
_backends: dict[object, Backend] = {}


def register(key: str, callback: Callable[[], float]) -> Handle:
    """Adds a counter, until the returned handle is cancelled.

    Cancelling waits for a read that is in progress, and `callback` is never called after that. The
    counter survives a fork.

    Args:
        key: The counter's name, such as "app.requests".
        callback: Returns the current value. It runs on the thread of whoever reads the counter, and
            on one thread at a time.

    Raises:
        ValueError: A counter with this key exists.
        TypeError: `key` is empty or not a string, or `callback` is not a plain function.

    Example:
        sessions = ["ada", "grace"]
        with aiotensor.counters.register("app.sessions", lambda: len(sessions)):
            assert aiotensor.counters.snapshot()["app.sessions"] == 2
    """
    if not isinstance(key, str) or not key:
        raise TypeError(f"key must be a name such as 'app.requests', not {key!r}")
    require_plain_function(callback, "callback", "keep the value in a variable, and return that")
    return _register_alone(Metric(key, "gauge", description=key), callback)


def snapshot() -> dict[str, float]:
    """Reads every counter, and returns the values by key. One that fails is logged and left out.

    The library's own keys begin with `aiotensor.`, and go on as one of these:

    - `pending_waits`, `finished_waits`, `wake_ups`, `pooled_events` and `waiter_threads`
    - `batcher.<name>.<field>`, for an open batcher's statistics, under its name or its function's
    - `pipeline.<number>_<stage>.<field>`, for `items`, `busy`, `starved` and `blocked`

    For batchers of one name, the totals are added up, and keep what a closed batcher had counted.
    `queued` and `running` are added up, `oldest_running` is the largest, and the other fields are
    the newest batcher's.

    Example:
        print(aiotensor.counters.snapshot()["aiotensor.pending_waits"])
    """
    values = {}
    for key, counter in _counters.copy().items():
        if counter.metric.kind != "histogram" and (value := counter()) is not None:
            values[key] = value
    return values


def add_backend(backend: Backend) -> Handle:
    """Tells `backend` of every counter, present and future, until the returned handle is cancelled.

    Cancelling unregisters every counter from it. An exception from its methods is logged.

    Args:
        backend: An object with the methods `register_counter(key, read)` and
            `unregister_counter(key)`. `read()` returns a number, or None if the counter has failed
            or gone.

    Raises:
        TypeError: `backend` is a class, or lacks one of the methods.
        ValueError: `backend` has been added already.

    Example:
        class Printer:
            def register_counter(self, key, read):
                print("added", key)

            def unregister_counter(self, key):
                print("removed", key)

        with aiotensor.counters.add_backend(Printer()):
            await aiotensor.ready(model(x))
    """
    can_register = callable(getattr(backend, "register_counter", None))
    can_unregister = callable(getattr(backend, "unregister_counter", None))
    if isinstance(backend, type) or not (can_register and can_unregister):
        raise TypeError(
            "a back end is an object with register_counter(key, read) and unregister_counter(key)"
        )
    token = object()
    with _lock:
        if any(backend is added for added in _backends.values()):
            raise ValueError("this back end has been added already")
        _backends[token] = backend
        for counter in list(_counters.values()):
            _tell_of_arrival(backend, counter)
    return Handle(partial(_remove_backend, token))


def register_group(counters: Iterable[GroupCounter]) -> Handle:
    """Registers the counters of a batcher or pipeline, but for any whose key the user has taken."""
    token = object()
    joined: list[Series] = []
    with _lock:
        for key, metric, labels, source in counters:
            counter = _counters.get(key) or Series(key, metric, labels)
            if counter.labels:
                _join(counter, token, source)
                joined.append(counter)
    return Handle(partial(_leave, joined, token))


def _register_alone(metric: Metric, callback: Callable[[], float]) -> Handle:
    key, token = metric.name, object()
    counter = Series(key, metric, {})
    with _lock:
        if key in _counters:
            raise ValueError(f"the counter {key!r} exists: cancel its handle, or use another key")
        _join(counter, token, callback)
    return Handle(partial(_leave, [counter], token))


def _join(counter: Series, token: object, source: Source) -> None:
    """The caller holds `_lock`."""
    counter.add_source(token, source)
    if counter.key not in _counters:
        _counters[counter.key] = counter
        for backend in list(_backends.values()):
            _tell_of_arrival(backend, counter)


def _leave(counters: list[Series], token: object) -> bool:
    """A counter goes with its last source. If a group joins between the two steps, it stays."""
    removed = [counter.remove_source(token) for counter in counters]
    with _lock:
        for counter in counters:
            if not counter.sources and _counters.get(counter.key) is counter:
                del _counters[counter.key]
                for backend in list(_backends.values()):
                    _tell_of_departure(backend, counter)
    return any(removed)


def _remove_backend(token: object) -> bool:
    with _lock:
        if (backend := _backends.pop(token, None)) is not None:
            for counter in list(_counters.values()):
                _tell_of_departure(backend, counter)
    return backend is not None


def _tell_of_arrival(backend: Backend, counter: Series) -> None:
    if _understands(backend, counter):
        _call_backend(backend.register_counter, counter.key, counter)


def _tell_of_departure(backend: Backend, counter: Series) -> None:
    if _understands(backend, counter):
        _call_backend(backend.unregister_counter, counter.key)


def _understands(backend: Backend, counter: Series) -> bool:
    """A histogram is not one number, so a user's own back end does not hear of it."""
    return counter.metric.kind != "histogram" or hasattr(type(backend), "_EXPORTS_HISTOGRAMS")


def _call_backend(method: Callable[..., object], key: str, *args: object) -> None:
    try:
        method(key, *args)
    except BaseException:
        log_or_raise("exception in a back end, about the counter %r", key)


@after_fork
def _start_afresh() -> None:
    """A forked child keeps the user's counters, as a pre-forking server needs, and drops groups.

    The parent's batchers and pipelines do not run here. The back ends are not told, because a
    thread of the parent may have held their locks. For the same reason, our locks are replaced.
    """
    global _lock
    _lock = threading.RLock()
    for counter in list(_counters.values()):
        counter.lock = threading.RLock()
        # A callback may keep the parent's tensors alive, and freeing those would call a dead CUDA.
        _core.leak(list(counter.sources.values()))
        counter.highest = counter.zero  # the core's totals start again
        if counter.labels:
            counter.sources.clear()
            del _counters[counter.key]


_CORE_METRICS = (
    Metric("aiotensor.pending_waits", "gauge", "{wait}", "Tasks, callbacks and threads that wait"),
    Metric("aiotensor.finished_waits", "total", "{wait}", "Waits that have been woken"),
    Metric("aiotensor.wake_ups", "total", "{signal}", "Signals sent to wake a loop or thread"),
    Metric("aiotensor.pooled_events", "gauge", "{event}", "Spare CUDA events"),
    Metric("aiotensor.waiter_threads", "gauge", "{thread}", "Native polling threads"),
)

for _metric in _CORE_METRICS:
    _register_alone(_metric, _core.counters()[_metric.name.removeprefix("aiotensor.")])
