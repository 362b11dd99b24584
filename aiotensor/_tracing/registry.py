"""The counters that exist, and the back ends that are told of them."""

import contextlib
import itertools
import numbers
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from aiotensor import _core
from aiotensor._errors import require_plain_function
from aiotensor._handle import Handle
from aiotensor._process import after_fork
from aiotensor._threads import logger

Read = Callable[[], float | None]


class Backend(Protocol):
    def register_counter(self, key: str, read: Read, /) -> object: ...
    def unregister_counter(self, key: str, /) -> object: ...


class _Counter:
    def __init__(self, key: str, callback: Callable[[], float]) -> None:
        self.key = key
        self.callback: Callable[[], float] | None = callback
        self.reading = threading.RLock()

    def read(self) -> float | None:
        with self.reading:
            if self.callback is None:
                return None
            try:
                value = self.callback()
                if not isinstance(value, numbers.Real):
                    raise TypeError(f"a counter must give a number, not {type(value).__name__}")
            except Exception:
                logger.exception("exception in the counter %r", self.key)
                return None
            return value if isinstance(value, int) else float(value)


_lock = threading.RLock()  # so that back ends hear of changes in order; no read happens under it
_counters: dict[str, _Counter] = {}
_backends: dict[object, Backend] = {}
_groups: dict[str, list[Handle]] = {}


def register(key: str, callback: Callable[[], float]) -> Handle:
    """Adds a counter. Any thread may call `callback`, one at a time.

    A key that is in use raises `ValueError`. Cancelling waits for a read that is in progress, and
    there is none after that.
    """
    if not isinstance(key, str) or not key:
        raise TypeError(f"key must be a name such as 'app.requests', not {key!r}")
    require_plain_function(callback, "callback", "keep the value in a variable, and return that")
    with _lock:
        if key in _counters:
            raise ValueError(f"the counter {key!r} exists: cancel its handle, or use another key")
        counter = _counters[key] = _Counter(key, callback)
        for backend in list(_backends.values()):
            _tell(backend.register_counter, key, counter.read)
    return Handle(partial(_unregister, counter))


def snapshot() -> dict[str, float]:
    """Reads every counter. One that raises is logged, and left out."""
    values = ((key, counter.read()) for key, counter in _counters.copy().items())
    return {key: value for key, value in values if value is not None}


def add_backend(backend: Backend) -> Handle:
    """Tells `backend` of every counter, present and future, until the handle is cancelled.

    It needs `register_counter(key, read)` and `unregister_counter(key)`. `read()` gives a number,
    or None if the counter has failed or gone.
    """
    methods = [getattr(backend, f"{verb}_counter", None) for verb in ("register", "unregister")]
    if isinstance(backend, type) or not all(map(callable, methods)):
        raise TypeError(
            "a back end is an object with register_counter(key, read) and unregister_counter(key)"
        )
    token = object()
    with _lock:
        if any(backend is added for added in _backends.values()):
            raise ValueError("this back end has been added already")
        _backends[token] = backend
        for key, counter in _counters.copy().items():
            _tell(backend.register_counter, key, counter.read)
    return Handle(partial(_remove_backend, token))


def register_group(name: str, callbacks: Mapping[str, Callable[[], float]]) -> Handle:
    """A batcher's or pipeline's own. A second that is open at once is `name_2`, and so on."""
    with _lock:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in _groups)
        handles = _groups[name] = []
        for key, callback in callbacks.items():
            with contextlib.suppress(ValueError):  # the user has taken it
                handles.append(register(f"aiotensor.{name}.{key}", callback))

    def cancel() -> bool:
        cancelled = [handle.cancel() for handle in handles]
        if _groups.get(name) is handles:
            del _groups[name]
        return any(cancelled)

    return Handle(cancel)


def _unregister(counter: _Counter) -> bool:
    with _lock:
        if present := _counters.get(counter.key) is counter:
            del _counters[counter.key]
            for backend in list(_backends.values()):
                _tell(backend.unregister_counter, counter.key)
    with counter.reading:
        counter.callback = None
    return present


def _remove_backend(token: object) -> bool:
    with _lock:
        if (backend := _backends.pop(token, None)) is not None:
            for key in list(_counters):
                _tell(backend.unregister_counter, key)
    return backend is not None


def _tell(method: Callable[..., object], key: str, *args: object) -> None:
    try:
        method(key, *args)
    except Exception:
        logger.exception("exception in a back end, about the counter %r", key)


@after_fork
def _start_afresh() -> None:
    """The user's counters stay, as a pre-forking server needs. The parent's blocks are not here."""
    global _lock
    _lock = threading.RLock()
    for counter in _counters.values():
        counter.reading = threading.RLock()
    _core.leak([counter.callback for counter in _counters.values()])
    for name in _groups:  # without a word to the back ends, whose locks the parent may have held
        for key in [key for key in _counters if key.startswith(f"aiotensor.{name}.")]:
            _counters.pop(key).callback = None
    _groups.clear()


for _name, _read in _core.counters().items():
    register(f"aiotensor.{_name}", _read)
