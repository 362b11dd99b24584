"""torch.distributed: a `Work`, its future, and the tensor of a functional collective.

A Python callback on gloo's thread can abort the process at exit, and some kinds of `Work` have no
future. So threads of ours wait.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from aiotensor import _torch
from aiotensor._dispatch import block
from aiotensor._markers import READY, Marker, join
from aiotensor._process import per_process
from aiotensor._threads import Serial
from aiotensor.backends._base import Backend
from aiotensor.backends._streams import StreamBackend, on_stream
from aiotensor.backends._waiters import Waiters, outcome_of

# Collectives end roughly in order. A receive or a bare future may wait for anything.
_collectives = per_process(lambda: Waiters("collective", limit=32))
_transfers = per_process(lambda: Waiters("peer", limit=1024))

# A send, a receive and a functional collective can each be waited for only once. A second wait
# hangs, or returns early. So all share the first: by `Work`, and by storage.
_waits = per_process(weakref.WeakKeyDictionary[Any, Marker])


class _Shared(Marker):
    """Keeps its error without a traceback, which would keep its own key in `_waits` alive."""

    def finish(self, error: BaseException | None = None) -> None:
        super().finish(copy.copy(error))

    def error(self) -> BaseException | None:
        return copy.copy(super().error())


class DistributedBackend(Backend):
    def __init__(
        self,
        accelerator: Callable[[], StreamBackend | None],
        place_value: Callable[[object, torch.Stream | None], Marker],
    ) -> None:
        self._accelerator, self._place_value = accelerator, place_value

    def claims(self, leaf: Any) -> bool:
        if type(leaf) is _torch.Future:  # made in C++, and so perhaps by a process group
            return torch.distributed.is_available() and torch.distributed.is_initialized()
        return isinstance(leaf, (_torch.WORKS, _torch.collective_type()))

    def place(self, leaves: Sequence[Any], stream: torch.Stream | None) -> list[Marker]:
        return [self._place(leaf, stream) for leaf in leaves]

    def _place(self, leaf: Any, stream: torch.Stream | None) -> Marker:
        if isinstance(leaf, torch.Tensor):
            return self._place_tensor(leaf)
        if isinstance(leaf, _torch.Future):
            return self._place_future(leaf, stream)
        if (known := _waits().get(leaf)) is not None:
            return known
        try:
            future = leaf.get_future()
        except RuntimeError:
            if leaf.is_completed():  # for these, that means that the user has waited
                return outcome_of(partial(_raise_if_failed, leaf))
            if (first := _waits().setdefault(leaf, marker := _Shared())) is marker:
                _transfers().start(partial(self._wait_through_streams, leaf.wait), marker)
            return first

        def wait() -> None:
            self._wait_through_streams(future.wait)
            leaf.wait()  # only now, because with NCCL it lets the inputs be freed

        return _collectives().start(wait)

    def _place_future(self, future: Any, stream: torch.Stream | None) -> Marker:
        backend = self._accelerator()
        callers = backend.current_streams() if backend else []

        def wait() -> None:
            self._wait_through_streams(future.wait)
            with contextlib.ExitStack() as stack:
                for current in callers:
                    stack.enter_context(on_stream(current))
                _finish(self._place_value(future.value(), stream))

        return _transfers().start(wait)

    def _wait_through_streams(self, wait: Callable[[], object]) -> None:
        """On a device, torch's wait only makes the current streams wait. So we lend it our own."""
        backend = self._accelerator()
        if backend is None:
            wait()
            return
        with backend.borrowed_streams() as streams, contextlib.ExitStack() as stack:
            for stream in streams:
                stack.enter_context(on_stream(stream))
            wait()
            _finish(join(backend.place(streams, None)))

    def _place_tensor(self, tensor: Any) -> Marker:
        """Its wait may let the inputs be freed, so it must be the caller's stream that waits."""
        if tensor.completed:
            return READY  # the tensor inside it is a leaf of its own
        backend = None if tensor.is_cpu else self._accelerator()
        share_waits()
        trigger_wait = _as_this_thread(tensor.trigger_wait)
        streams = [_torch.current_stream(tensor.get_device())] if backend else []

        def wait() -> None:
            with on_stream(streams[0]) if streams else contextlib.nullcontext():
                trigger_wait()
            if backend:
                _finish(join(backend.place(streams, None, [tensor])))

        def wait_on_a_new_thread() -> None:
            Serial("collective", linger=0).submit(partial(outcome_of, wait, done := Marker()))
            _finish(done)

        return _collectives().start(wait_on_a_new_thread)


class _CallInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, fn: Callable[[], object]) -> torch.Tensor:
        ctx.fn = fn
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        ctx.fn()
        return None, None


def _as_this_thread(fn: Callable[[], object]) -> Callable[[], object]:
    """torch 2.9 keeps collectives by thread, and on any other its wait returns at once. But in
    backward, it goes by the thread that ran forward. A thread remembers, so it must be new."""
    with torch.inference_mode(False), torch.enable_grad():
        output = _CallInBackward.apply(torch.zeros((), device="cpu", requires_grad=True), fn)
    return output.backward  # type: ignore[no-any-return]


def _finish(marker: Marker) -> None:
    block([marker.latch])
    if (error := marker.error()) is not None:
        raise error


def _raise_if_failed(work: Any) -> None:
    if not work.is_success():
        raise RuntimeError("this Work has failed, as its own wait() reported")


def share_waits() -> None:
    """Call it before any thread of ours may use an `AsyncCollectiveTensor`."""
    if (cls := _torch.collective_type()) and torch.distributed.is_initialized():
        _share_waits(cls)


@functools.cache
def _share_waits(cls: Any) -> None:
    """Mends `AsyncCollectiveTensor`, for the whole process.

    While one thread waits for a collective, torch lets any other read its unfinished output.
    """

    def shared(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(method)
        def wait(tensor: Any) -> Any:
            if tensor.completed or type(tensor.elem) is not torch.Tensor:  # done, or being traced
                return method(tensor)
            storage, mine = tensor.elem.untyped_storage(), _Shared()
            while (first := _waits().setdefault(storage, mine)) is not mine:
                _finish(first)
            try:
                return method(tensor)
            except Exception as error:
                mine.finish(error)  # and it stays, so that every later use raises too
                raise
            finally:
                if mine.error() is None:
                    del _waits()[storage]
                    mine.finish()

        return wait

    cls.trigger_wait, cls.wait = shared(cls.trigger_wait), shared(cls.wait)
