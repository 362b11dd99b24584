"""Workers: threads that run torch code on behalf of tasks."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, Self, TypeVar, TypeVarTuple

import anyio
import torch
from anyio.lowlevel import checkpoint_if_cancelled

from aiotensor import _torch, backends
from aiotensor._calls import Job, Runner
from aiotensor._errors import AsyncOnly, ClosedError, refuse_coroutine, require_plain_function
from aiotensor._loops import exit_may_wait, wait
from aiotensor._markers import READY, Marker, join
from aiotensor._nest import Nest
from aiotensor._process import inherited, per_process, this_process
from aiotensor._tracing import hooks
from aiotensor.backends._streams import hand_over_nest, set_stream
from aiotensor.backends.distributed import share_waits

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Worker(AsyncOnly):
    """One thread that runs calls in order, for the length of an `async with` block.

    Calls use their caller's current stream, or `stream`. In that case their arguments and results
    are safe across the two streams, but other tensors that they touch are not.

    A normal exit finishes the calls that were accepted. Any other fails those that have not started
    with `ClosedError`. Both wait for a running call.
    """

    __module__ = "aiotensor"

    def __init__(self, *, stream: torch.Stream | None = None) -> None:
        self._stream = backends.check_stream(stream)
        self._process = this_process()
        self._runner: Runner | None = None
        self._closed = False
        self._lock = threading.RLock()  # so that no other loop gets a call in behind the exit

    async def __aenter__(self) -> Self:
        if self._closed:
            raise ClosedError("this Worker is closed: make a new one")
        self._check_usable()
        if self._runner is not None:
            raise RuntimeError("this Worker is in use already: enter it once, and share it")
        self._runner = Runner("worker", linger=None)
        return self

    async def __aexit__(self, exc_type: object, exc: object, traceback: object) -> None:
        if self._process is not this_process():
            return
        with self._lock:
            self._closed = True
        if (runner := self._runner) is None:
            return
        drained, may_wait = runner.stop(), exit_may_wait(exc_type, sys._getframe(1))
        try:
            if exc_type is None:
                await wait(drained, None, on_threads=True)
        except BaseException as error:
            exc_type = type(error)
            may_wait = exc_type is not GeneratorExit
            raise
        finally:
            runner.drop_unstarted("the Worker was closed before this call started")
            if may_wait:
                if exc_type is not None:
                    with anyio.CancelScope(shield=True):
                        await wait(drained, None, on_threads=True)
                runner.join()

    async def run(self, fn: Callable[[*Ts], T], /, *args: *Ts) -> T:
        """Runs `fn(*args)` on the worker's thread, and returns its result once that is ready.

        `fn` sees the caller's grad, inference and autocast modes, saved-tensor hooks, context
        variables, devices and stream. The next call starts as soon as `fn` returns. Do not change
        the arguments until this returns, and use `functools.partial` for keywords. Cancelling drops
        a call that has not started; one that has started finishes.
        """
        await checkpoint_if_cancelled()
        self._check_usable()
        if self._runner is None:
            raise RuntimeError("enter the Worker first: `async with Worker() as worker:`")
        require_plain_function(fn, "fn", "await it directly")
        with self._lock:
            self._check_usable()
            outcome = self._runner.submit(UserJob(fn, args, self._stream)).outcome()
        del fn, args  # a traceback keeps this frame
        return await outcome

    def __repr__(self) -> str:
        state = "closed" if self._closed else "not entered" if self._runner is None else "open"
        return f"<Worker, {state}>"

    def _check_usable(self) -> None:
        if self._process is not this_process():
            raise inherited("Worker")
        if self._closed:
            raise ClosedError("this Worker is closed: use it inside its `async with` block")


_shared = per_process(lambda: Runner("worker", linger=None))


async def run_in_worker(fn: Callable[[*Ts], T], /, *args: *Ts) -> T:
    """`Worker.run` on one worker that the whole process shares."""
    await checkpoint_if_cancelled()
    require_plain_function(fn, "fn", "await it directly")
    outcome = _shared().submit(UserJob(fn, args, None)).outcome()
    del fn, args
    return await outcome


class UserJob(Job[T]):
    def __init__(
        self, fn: Callable[..., T], args: tuple[Any, ...], stream: torch.Stream | None
    ) -> None:
        share_waits()
        self._fn, self._args, self._stream = fn, args, stream
        self._inputs: list[torch.Tensor] = []
        self._callers_stream: torch.Stream | None = None
        self._faulted = False

    def prepare(self) -> Marker:
        backend = backends.accelerator()
        if backend is None:
            return READY
        args = [*self._args, *_bound_arguments(self._fn)]
        tensors = Nest(args, passive=True).tensors if args else []
        self._inputs = [tensor for tensor in tensors if backend.claims(tensor)]
        # Stream order protects device tensors, but `fn` may read pinned ones on the host.
        pinned = [t for t in self._inputs if _torch.is_pinned(t)]
        return join(backend.place(pinned, None)) if pinned else READY

    def run(self) -> T:
        if self._stream is not None:
            self._enter(self._stream)
        try:
            with hooks.span("worker_call", self._fn):
                result = self._fn(*self._args)
        except torch.AcceleratorError:
            self._faulted = True
            raise
        refuse_coroutine(result, "fn")
        return result

    def _enter(self, stream: torch.Stream) -> None:
        self._callers_stream = _torch.current_stream(stream.device_index)
        if self._callers_stream.stream_id != stream.stream_id:
            event = torch.Event(stream.device)
            event.record(self._callers_stream)
            event.wait(stream)
        set_stream(stream)
        _torch.select_device(stream.device_index)

    def settle(self, result: T | None) -> Marker:
        leaves = [*Nest(result, passive=True).leaves, *self._inputs]
        if self._stream is not None and self._callers_stream is not None:
            leaves.append(self._stream)
            hand_over_nest(result, self._callers_stream)
        if self._faulted:
            leaves += backends.current_streams()  # a fault that we see cannot abort the process
        return backends.place_leaves(leaves)


def _bound_arguments(fn: object) -> list[object]:
    """What a partial passes on, and the tensor of a method such as `t.cpu`."""
    if isinstance(fn, partial):
        return [*fn.args, *fn.keywords.values(), *_bound_arguments(fn.func)]
    owner = fn.__self__ if isinstance(fn, (MethodType, BuiltinMethodType)) else None
    return [owner] if isinstance(owner, torch.Tensor) else []
