"""The callback API, which needs no event loop."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import torch

from aiotensor._base._core import PENDING, Latch
from aiotensor._base.arguments import refuse_coroutine, require_plain_function
from aiotensor._base.errors import ClosedError
from aiotensor._base.handle import Handle
from aiotensor._base.process import per_process
from aiotensor._base.shutdown import (
    Duty,
    WaitsFor,
    at_exit,
    count_dropped,
    duties,
    finish_duties,
    in_callback,
)
from aiotensor._completion.completion import Completion, OtherWriter, join
from aiotensor._completion.dispatch import dispatcher, new_token
from aiotensor._completion.threads import SerialExecutor, log_or_raise, logger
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
    logged to the `aiotensor` logger. So is an exception from either function.

    The interpreter's exit waits for the callback, and for the callbacks and downloads that it
    starts, until Ctrl-C or until such a chain has lasted a minute and 100 links. Python shuts its
    executors down as the main thread ends, so a callback that another thread registers after that
    cannot use one: have the main thread `join` that thread.

    Args:
        x: Anything that `ready` takes.
        callback: A plain function. It may block, use the device and register other callbacks.
        stream: The only stream to wait for. The default is as for `ready`.
        on_error: A plain function that gets the error if the work fails.

    Returns:
        A handle that cancels the callback, unless it has started. In a forked child it is inert.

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
        stream: The only stream to wait for. The default is as for `ready`.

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
    in_callback.set(True)
    error = completion.error()
    try:
        refuse_coroutine(callback(value) if error is None else on_error(error), "the callback")
    except BaseException:
        log_or_raise("exception in callback %r", callback if error is None else on_error)


def _log_failure(error: BaseException) -> None:
    logger.error("a callback was not called, because its work failed", exc_info=error)


class _Registry:
    """The callbacks that have not finished.

    There is no lock. Running a callback and cancelling it both begin by popping it from
    `_unstarted`, which is atomic, so exactly one of the two happens.
    """

    def __init__(self) -> None:
        self._unstarted: dict[int, Callable[[], None]] = {}
        # An executor for each source, kept alive by its own thread. Only the dispatcher uses these.
        self._threads: weakref.WeakValueDictionary[Hashable, SerialExecutor] = (
            weakref.WeakValueDictionary()
        )
        self._ahead: dict[Hashable, list[Latch]] = {}  # by source: see `_in_turn`
        self._closed = False

    def add(self, completion: Completion, job: Callable[[], None]) -> Handle:
        if self._closed:
            raise ClosedError("cannot register a callback: the interpreter is exiting")
        token = new_token()
        completion, ahead = self._in_turn(completion)
        latch = completion.latch
        cancel = partial(self._cancel, latch, token)
        try:
            self._unstarted[token] = job
            duties()[token] = Duty("callback", completion.waits_for, in_callback.get())
            # Even a finished completion goes this way, behind the earlier ones of its stream.
            dispatcher().add(latch, token, partial(self._submit, completion.source, token, ahead))
        except BaseException:
            cancel()
            raise
        return Handle(cancel)

    def _in_turn(self, completion: Completion) -> tuple[Completion, list[Latch]]:
        """Returns what finishes when the callback may run, and a list for `_submit` to empty.

        The fences of one stream finish in order. But a callback that also waits for an
        `OtherWriter` could be overtaken, so the next one takes its turn behind that.
        """
        source = completion.source
        is_wider = any(type(part) is OtherWriter for part in (completion, *completion.parts))
        for earlier in list(self._ahead.get(source, ())):
            turn = Completion(source)  # unlike `earlier`, it cannot fail and so end the wait early
            dispatcher().add(earlier, new_token(), turn.finish)
            completion, is_wider = join([turn, completion]), True
            completion.source = source
        ahead = [completion.latch]
        if is_wider and completion.waits_for() != WaitsFor.ANYONE:  # a future may never finish
            self._ahead[source] = ahead
        return completion, ahead

    def _submit(self, source: Hashable, token: int, ahead: list[Latch]) -> None:
        ahead.clear()
        thread = self._threads.get(source)
        if thread is None:
            thread = self._threads[source] = SerialExecutor("callback")
        thread.submit(partial(self._run, token), borrow=True)  # Python may start none at exit

    def _run(self, token: int) -> None:
        if job := self._unstarted.pop(token, None):
            try:
                job()
            finally:
                del job
                duties().pop(token, None)

    def _cancel(self, latch: Latch, token: int) -> bool:
        if self is not _registry() or self._unstarted.pop(token, None) is None:
            return False
        duties().pop(token, None)
        dispatcher().remove(latch, token)
        return True

    def close(self) -> None:
        """At exit: runs the callbacks that can still run, and drops the rest."""
        finish_duties()
        self._closed = True
        for token in list(self._unstarted):
            if self._unstarted.pop(token, None) is not None:
                duties().pop(token, None)
                count_dropped("callback", 1)
        finish_duties()  # one may have started just before we closed


_registry = per_process(_Registry)
at_exit("callbacks", lambda: _registry().close())
