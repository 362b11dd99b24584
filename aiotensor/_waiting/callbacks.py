"""The callback API, which needs no event loop."""

import contextvars
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch

from aiotensor._base._core import DONE, PENDING, Latch
from aiotensor._base.arguments import refuse_coroutine, require_plain_function
from aiotensor._base.errors import ClosedError
from aiotensor._base.handle import Handle
from aiotensor._base.process import per_process
from aiotensor._base.shutdown import EXIT_GRACE, at_exit
from aiotensor._completion.completion import Completion
from aiotensor._completion.dispatch import block, dispatcher, new_token
from aiotensor._completion.threads import SerialExecutor, logger
from aiotensor._waiting.ready import place_fence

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

    Args:
        x: Anything that `ready` takes.
        callback: A plain function. It may block, use the device and register other callbacks.
        stream: The stream that writes the tensors. By default, their device's current stream.
        on_error: A plain function that gets the error if the work fails.

    Returns:
        A handle that cancels the callback, unless it has started.

    Raises:
        TypeError: A function is async, or `ready` would refuse `x`.
        ClosedError: The interpreter is exiting.

    Example:
        aiotensor.on_ready_callback(model(x), lambda y: print(y.shape), on_error=print)
    """
    check_callback(callback, "callback")
    if on_error is not None:
        check_callback(on_error, "on_error")
    return register(place_fence(x, stream), x, callback, on_error or _log_failure)


def on_ready_event(x: object, /, *, stream: torch.Stream | None = None) -> threading.Event:
    """Returns a `threading.Event` that is set when `ready(x)` would have returned or raised.

    Args:
        x: Anything that `ready` takes.
        stream: The stream that writes the tensors. By default, their device's current stream.

    Raises:
        TypeError, ValueError, RuntimeError: As for `ready`. A device fault only sets the event.

    Example:
        finished = aiotensor.on_ready_event(model(x))
        finished.wait(timeout=5)
    """
    completion, event = place_fence(x, stream), threading.Event()
    if completion.latch.status == PENDING:
        dispatcher().add(completion.latch, new_token(), partial(_set, event, completion))
    else:
        _set(event, completion)
    return event


def _set(event: threading.Event, completion: Completion) -> None:
    completion.error()  # noticing a fault protects the memory that it would be fatal to free
    event.set()


def check_callback(fn: object, name: str) -> None:
    require_plain_function(fn, name, "write `await aiotensor.ready(x)` in a task instead")


def register(
    completion: Completion,
    value: T,
    callback: Callable[[T], object],
    on_error: Callable[[BaseException], object],
) -> Handle:
    job = partial(contextvars.copy_context().run, _call, completion, value, callback, on_error)
    return _registry().add(completion, job)


def _call(
    completion: Completion,
    value: object,
    callback: Callable[[Any], object],
    on_error: Callable[[BaseException], object],
) -> None:
    error = completion.error()
    try:
        refuse_coroutine(callback(value) if error is None else on_error(error), "the callback")
    except BaseException:
        logger.exception("exception in callback %r", callback if error is None else on_error)


def _log_failure(error: BaseException) -> None:
    logger.error("a callback was not called, because its work failed", exc_info=error)


class _Registry:
    """The callbacks that have not finished.

    There is no lock. Running a callback and cancelling it both begin by popping it from
    `_unstarted`, which is atomic, so exactly one of the two happens.
    """

    def __init__(self) -> None:
        self._unstarted: dict[int, Callable[[], None]] = {}
        self._unfinished: dict[int, Latch] = {}  # what the exit waits for
        # An executor for each source, kept alive by its own thread. Only the dispatcher uses these.
        self._threads: weakref.WeakValueDictionary[Hashable, SerialExecutor] = (
            weakref.WeakValueDictionary()
        )
        self._closed = False

    def add(self, completion: Completion, job: Callable[[], None]) -> Handle:
        if self._closed:
            raise ClosedError("cannot register a callback: the interpreter is exiting")
        token = new_token()
        self._unfinished[token] = Latch()
        self._unstarted[token] = job
        cancel = partial(self._cancel, completion.latch, token)
        try:
            # Even a finished completion goes this way, behind the earlier ones of its stream.
            dispatcher().add(
                completion.latch, token, partial(self._submit, completion.source, token)
            )
        except BaseException:
            cancel()
            raise
        return Handle(cancel)

    def _submit(self, source: Hashable, token: int) -> None:
        thread = self._threads.get(source)
        if thread is None:
            thread = self._threads[source] = SerialExecutor("callback")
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
        """At exit: gives the callbacks, and any that they register, `EXIT_GRACE` in all."""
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
at_exit("callbacks", lambda: _registry().close())
