"""Waits for torch.distributed: a `Work`, its future, or the tensor of a functional collective.

A `Work` is what a collective, a send or a receive returns when it runs asynchronously. A functional
collective returns an `AsyncCollectiveTensor` instead, which waits when it is first used.

Threads of ours block on these. Callbacks will not do: a Python callback on gloo's thread can abort
the process at exit, and some kinds of `Work` have no future. NCCL's `Work` is polled before a
thread takes it: see `_place_nccl`. At exit, gloo itself waits for a running collective.
"""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from aiotensor._base import _torch
from aiotensor._base.process import per_process
from aiotensor._base.weak import WeakKeys
from aiotensor._completion.completion import READY, Completion, block_on, join
from aiotensor._completion.threads import Poller
from aiotensor.backends._base import Backend, WaitThreads, wait_here
from aiotensor.backends._stream_use import on_stream, on_streams
from aiotensor.backends._streams import StreamBackend

if TYPE_CHECKING:  # some builds of torch have no distributed support
    from torch.distributed import Work

_Future = torch.futures.Future[Any]
_Wait = Callable[[Any], object]  # a method of `AsyncCollectiveTensor`

# Collectives end roughly in order, so a few threads are enough. A send, a receive or a bare future
# may stay pending for any time, so each needs its own.
_collective_threads = per_process(lambda: WaitThreads("collective", limit=32))
_peer_threads = per_process(lambda: WaitThreads("peer", limit=1024))
_poller = per_process(lambda: Poller("collective-poll"))

# A send, a receive and a functional collective can each be waited for only once. A second wait
# hangs, or returns early. So later waiters share the first wait, which they find here by the `Work`
# or by the tensor's storage. There is no lock: of the threads that race, `setdefault` gives all the
# same completion, and only the thread whose completion that is calls torch's wait.
_first_waits = per_process(WeakKeys[object, Completion])

_KEEPS_COLLECTIVES_BY_THREAD = torch.__version__ < "2.13"  # as 2.9 does, and 2.13 does not
# In such a torch, one for each thread that has called `share_waits`.
_stand_ins = per_process(weakref.WeakKeyDictionary[threading.Thread, "_StandIn"])


class _SharedWait(Completion):
    """A completion for `_first_waits`. It stores and returns copies of its error.

    A copy has no traceback. A traceback would keep the weak key alive, and so the entry, for ever.
    """

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(copy.copy(error))

    def error(self) -> BaseException | None:
        return copy.copy(super().error())


class DistributedBackend(Backend):
    """`accelerator()` returns the back end for streams, and `place_value` fences a future's value.

    They are arguments because the package that defines them imports this module.
    """

    def __init__(
        self,
        accelerator: Callable[[], StreamBackend | None],
        place_value: Callable[[object, torch.Stream | None], Completion],
    ) -> None:
        self._accelerator = accelerator
        self._place_value = place_value

    def claims(self, leaf: object) -> bool:
        if type(leaf) is _torch.Future:  # made in C++, and so perhaps by a process group
            return torch.distributed.is_available() and torch.distributed.is_initialized()
        return isinstance(leaf, (_torch.WORKS, _torch.collective_type()))

    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Completion]:
        return [self._place(leaf, stream) for leaf in leaves]

    def _place(self, leaf: Any, stream: torch.Stream | None) -> Completion:
        if isinstance(leaf, torch.Tensor):
            return self._place_tensor(leaf)
        if isinstance(leaf, _torch.Future):
            return self._place_future(leaf, stream)
        return self._place_work(leaf)

    def _place_work(self, work: "Work") -> Completion:
        if (first := _first_waits().get(work)) is not None:
            return first
        if (watchdog_result := _watchdog_result_of(work)) is not None:
            return self._place_nccl(work, watchdog_result)
        try:
            future = work.get_future()
        except RuntimeError:
            return self._place_without_future(work)

        def wait() -> None:
            self._wait_through_streams(future.wait)
            # The `Work` may cover more than its future. It comes second, because waiting for it may
            # let the inputs be freed.
            self._wait_through_streams(work.wait)

        return _collective_threads().start(wait)

    def _place_without_future(self, work: "Work") -> Completion:
        """For work such as gloo's sends and receives, which can be waited for only once."""
        if work.is_completed():  # it says so only after the user's own wait
            return wait_here(partial(_raise_if_failed, work))
        ours = _SharedWait()
        first = _first_waits().setdefault(work, ours)
        if first is ours:
            _peer_threads().start(partial(self._wait_through_streams, work.wait), ours)
        return first

    def _place_nccl(self, work: "Work", watchdog_result: _Future) -> Completion:
        """Polls `work` until its kernels have ended or it has failed, and only then waits for it.

        Its future will not do: that of coalesced work is finished and empty from the start. Nor
        will an early `wait` on a private stream, which lets the inputs be freed while the kernels
        read them. Neither hears of a time-out, which torch reports only to `watchdog_result`.
        """
        backend = self._accelerator()
        completion = Completion()
        if backend is not None:
            backend.refuse_capture(backend.current_streams())

        def wait() -> None:
            _raise_if_watchdog_failed(watchdog_result)
            self._wait_through_streams(work.wait)
            _raise_if_watchdog_failed(watchdog_result)  # an abort ends the kernels too

        def poll() -> bool:
            """Returns whether to poll again, which is until a thread has taken over."""
            relaxed = backend.relaxed() if backend else contextlib.nullcontext()
            # An exception here is a device fault, which `wait` meets again and reports.
            with contextlib.suppress(Exception), relaxed:
                if not watchdog_result.done() and not work.is_completed():
                    return True
            _collective_threads().start(wait, completion)
            return False

        _poller().add(poll)
        return completion

    def _place_future(self, future: Any, stream: torch.Stream | None) -> Completion:
        """Waits for `future`, and then fences its value on the streams that the caller has now."""
        backend = self._accelerator()
        callers_streams = backend.current_streams() if backend else []

        def wait() -> None:
            self._wait_through_streams(future.wait)
            if backend and _hides_device_work(future, backend):
                raise RuntimeError(
                    "this future holds no tensors, so it does not tell when its kernels end, as "
                    "with coalesced NCCL work: wait for the Work itself"
                )
            with on_streams(callers_streams):
                block_on(self._place_value(future.value(), stream))

        return _peer_threads().start(wait)

    def _wait_through_streams(self, wait: Callable[[], object]) -> None:
        """Calls one of torch's waits, and blocks until the device work that it covers is done.

        On a device, torch's wait returns at once, and only makes the current streams wait. So we
        make private streams current for it, and then block on those.
        """
        backend = self._accelerator()
        if backend is None:
            wait()
            return
        with backend.borrowed_streams() as streams, on_streams(streams):
            wait()
            block_on(join(backend.place(streams, None)))

    def _place_tensor(self, tensor: Any) -> Completion:
        """Waits for an `AsyncCollectiveTensor`.

        torch's wait may let the collective's inputs be freed, for the caller's stream to reuse. So
        that stream must be the one that waits, and not a private one.
        """
        if tensor.completed:
            return READY  # the tensor inside it is a leaf of its own
        backend = None if tensor.is_cpu else self._accelerator()
        share_waits()
        callers_stream = _torch.current_stream(tensor.get_device()) if backend else None

        def wait(_caller: threading.Thread) -> None:  # which keeps the caller's `_StandIn` alive
            _call_on(callers_stream, tensor.trigger_wait)
            if backend is not None:
                block_on(join(backend.place([callers_stream], None, [tensor])))

        return _collective_threads().start(partial(wait, threading.current_thread()))


def _call_on(stream: torch.Stream | None, fn: Callable[[], object]) -> None:
    with contextlib.nullcontext() if stream is None else on_stream(stream):
        fn()


class _CallInBackward(torch.autograd.Function):
    """Its backward calls the `fn` that the running thread has put in `job`."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, job: threading.local) -> torch.Tensor:
        ctx.job = job
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        vars(ctx.job).pop("fn")()
        return None, None


class _StandIn:
    """Threads that torch takes for the thread that made this object.

    Older torch keeps its pending collectives by thread, and on any other thread their wait returns
    at once. But during backward, torch goes by the thread that ran forward. So we run a tiny
    forward here, and wait inside its backward. A thread keeps that identity, so it serves no other.
    """

    def __init__(self) -> None:
        self._threads = WaitThreads("collective", limit=32)
        self._job = threading.local()
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.zeros((), device="cpu", requires_grad=True)
            self._output = _CallInBackward.apply(x, self._job)

    def call(self, fn: Callable[[], object]) -> None:
        def call_in_backward() -> None:
            self._job.fn = fn
            self._output.backward(retain_graph=True)

        block_on(self._threads.start(call_in_backward))


def _watchdog_result_of(work: Any) -> _Future | None:
    """The future in which NCCL's watchdog reports success or failure. Other back ends have none."""
    try:
        result: _Future = work.get_future_result()
    except RuntimeError:
        return None
    return result


def _raise_if_watchdog_failed(watchdog_result: _Future) -> None:
    if not watchdog_result.done():
        return
    name = _torch.work_result_name(watchdog_result.value())
    if name != "SUCCESS":
        raise torch.distributed.DistBackendError(
            f"the collective failed with {name}, so its outputs are not valid: torch's log has more"
        )


def _hides_device_work(future: _Future, backend: StreamBackend) -> bool:
    """Whether a finished future was made for device work, and has no tensor to stand for it."""
    value = future.value()
    if not isinstance(value, list) or value:
        return False
    # torch does not say whether a future has devices. If it has, its callbacks get other streams.
    in_callback: list[torch.Stream] = []
    future.add_done_callback(lambda _: in_callback.extend(backend.current_streams()))
    return in_callback != backend.current_streams()


def _raise_if_failed(work: "Work") -> None:
    if not work.is_success():
        raise RuntimeError("this Work has failed, as its own wait() reported")


def share_waits() -> None:
    """Patches `AsyncCollectiveTensor`, once and for the whole process, so that threads share waits.

    While one thread waits for a collective, torch lets any other read its unfinished output. In
    older torch, no other thread can wait for it at all. So a thread calls this before a thread of
    ours may use its tensors.
    """
    tensor_type = _torch.collective_type()
    if tensor_type and torch.distributed.is_initialized():
        _patch_waits(tensor_type)
        if _KEEPS_COLLECTIVES_BY_THREAD and threading.current_thread() not in _stand_ins():
            _stand_ins()[threading.current_thread()] = _StandIn()


@functools.cache
def _patch_waits(tensor_type: Any) -> None:
    torchs_wait = tensor_type.wait
    tensor_type.trigger_wait = _one_thread_at_a_time(tensor_type.trigger_wait, torchs_wait)
    tensor_type.wait = _one_thread_at_a_time(torchs_wait, torchs_wait)


def _wait_as_other_threads(tensor: torch.Tensor, torchs_wait: _Wait) -> None:
    """Any of them may have started the collective. For the others, the wait returns at once."""
    for reference in _stand_ins().keyrefs():  # a copy, since another thread may add itself
        if (thread := reference()) is not None and thread is not threading.current_thread():
            stream = None if tensor.is_cpu else _torch.current_stream(tensor.get_device())
            _stand_ins()[thread].call(partial(_call_on, stream, partial(torchs_wait, tensor)))


def _one_thread_at_a_time(method: _Wait, torchs_wait: _Wait) -> _Wait:
    """Wraps a wait method, so that it first blocks on any other thread's wait for the same storage.

    A tensor and its views share a storage, and its entry in `_first_waits` acts as their lock. A
    wait that succeeds removes its entry. One that fails leaves it, so every later use raises too.
    """

    @functools.wraps(method)
    def wait(tensor: Any) -> object:
        if tensor.completed or type(tensor.elem) is not torch.Tensor:  # done, or being traced
            return method(tensor)
        storage = tensor.elem.untyped_storage()
        ours = _SharedWait()
        while (first := _first_waits().setdefault(storage, ours)) is not ours:
            block_on(first)
        try:
            _wait_as_other_threads(tensor, torchs_wait)
            return method(tensor)
        except Exception as error:
            ours.finish(error)
            raise
        finally:
            if ours.error() is None:
                del _first_waits()[storage]
                ours.finish()

    return wait
