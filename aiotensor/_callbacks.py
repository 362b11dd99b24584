"""The callback API, which needs no event loop."""

import atexit
import contextvars
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch

from aiotensor import backends
from aiotensor._core import DONE, PENDING, Latch
from aiotensor._dispatch import block, dispatcher, new_token
from aiotensor._errors import ClosedError, refuse_coroutine, require_plain_function
from aiotensor._handle import Handle
from aiotensor._markers import Marker
from aiotensor._process import per_process
from aiotensor._threads import EXIT_GRACE, Serial, logger

T = TypeVar("T")


def on_ready_callback(
    x: T,
    callback: Callable[[T], object],
    /,
    *,
    stream: torch.Stream | None = None,
    on_error: Callable[[BaseException], object] | None = None,
) -> Handle:
    """Calls `callback(x)` once, when `ready(x)` would have returned.

    It runs on a library thread, never inline, in a copy of the caller's context. The callbacks of
    one stream run in order. If the work fails, `on_error(error)` is called instead, or the error is
    logged. So is an exception from either function.
    """
    check_callback(callback, "callback")
    if on_error is not None:
        check_callback(on_error, "on_error")
    return register(backends.place(x, stream), x, callback, on_error or _log_failure)


def on_ready_event(x: object, /, *, stream: torch.Stream | None = None) -> threading.Event:
    """An event that is set when `ready(x)` would have returned or raised."""
    marker, event = backends.place(x, stream), threading.Event()
    if marker.latch.status == PENDING:
        dispatcher().add(marker.latch, new_token(), partial(_set, event, marker))
    else:
        _set(event, marker)
    return event


def _set(event: threading.Event, marker: Marker) -> None:
    marker.error()  # noticing a fault protects the memory that it would be fatal to free
    event.set()


def check_callback(fn: object, name: str) -> None:
    require_plain_function(fn, name, "write `await aiotensor.ready(x)` in a task instead")


def register(
    marker: Marker,
    value: T,
    callback: Callable[[T], object],
    on_error: Callable[[BaseException], object],
) -> Handle:
    job = partial(contextvars.copy_context().run, _call, marker, value, callback, on_error)
    return _registry().add(marker, job)


def _call(
    marker: Marker,
    value: object,
    callback: Callable[[Any], object],
    on_error: Callable[[BaseException], object],
) -> None:
    error = marker.error()
    try:
        refuse_coroutine(callback(value) if error is None else on_error(error), "the callback")
    except BaseException:
        logger.exception("exception in callback %r", callback if error is None else on_error)


def _log_failure(error: BaseException) -> None:
    logger.error("a callback was not called, because its work failed", exc_info=error)


class _Registry:
    """A callback runs or is cancelled according to who first pops it from `_unstarted`."""

    def __init__(self) -> None:
        self._unstarted: dict[int, Callable[[], None]] = {}
        self._unfinished: dict[int, Latch] = {}  # what the exit waits for
        # Each is kept alive by its own thread. Only the dispatcher's thread comes here.
        self._threads: weakref.WeakValueDictionary[Hashable, Serial] = weakref.WeakValueDictionary()
        self._closed = False

    def add(self, marker: Marker, job: Callable[[], None]) -> Handle:
        if self._closed:
            raise ClosedError("cannot register a callback: the interpreter is exiting")
        token = new_token()
        self._unfinished[token] = Latch()
        self._unstarted[token] = job
        cancel = partial(self._cancel, marker.latch, token)
        try:
            # Even a finished marker goes this way, behind the earlier ones of its stream.
            dispatcher().add(marker.latch, token, partial(self._hand_over, marker.queue, token))
        except BaseException:
            cancel()
            raise
        return Handle(cancel)

    def _hand_over(self, queue: Hashable, token: int) -> None:
        thread = self._threads.get(queue)
        if thread is None:
            thread = self._threads[queue] = Serial("callback")
        thread.submit(partial(self._run, token), borrow=True)  # Python 3.12 starts none at exit

    def _run(self, token: int) -> None:
        if job := self._unstarted.pop(token, None):
            job()
            del job
            self._unfinished.pop(token).finish(DONE)

    def _cancel(self, latch: Latch, token: int) -> bool:
        if self is not _registry() or self._unstarted.pop(token, None) is None:
            return False
        dispatcher().remove(latch, token)
        self._unfinished.pop(token).finish(DONE)
        return True

    def close(self) -> None:
        deadline = time.monotonic() + EXIT_GRACE
        try:
            while (latches := list(self._unfinished.values())) and time.monotonic() < deadline:
                for latch in latches:
                    if not block([latch], deadline - time.monotonic()):
                        break
        finally:
            self._closed = True
            self._unstarted.clear()


_registry = per_process(_Registry)
atexit.register(lambda: _registry().close())
