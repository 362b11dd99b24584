"""`UserCall`: the one routine by which workers, pipelines and batchers call a user's model.

1. `prepare` finds the tensors among the arguments, and says when the pinned ones may be read.
2. `execute` sets the caller's modes and calls the function. It clones the results that a CUDA graph
   would overwrite, and turns the error of a faulted device into `DeviceError`.
3. `settle` fences the results, and keeps the arguments alive until the device has read them.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, TypeVar

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base.arguments import refuse_coroutine
from aiotensor._base.errors import DeviceError
from aiotensor._completion.completion import READY, Completion, join
from aiotensor._reporting import hooks
from aiotensor._trees.nest import Nest
from aiotensor._workers.graphs import call_and_copy_graph_outputs
from aiotensor._workers.jobs import Job
from aiotensor.backends._streams import record_stream_in_nest, set_stream
from aiotensor.backends.distributed import share_waits

T = TypeVar("T")
R = TypeVar("R")


class UserCall(Job[T]):
    """One call of `fn(*args)`.

    It runs on `stream`, if one is given, and otherwise on the caller's. A caller that waits for the
    result in its own way passes `fences_result=False`.
    """

    def __init__(
        self,
        fn: Callable[..., T],
        args: tuple[Any, ...],
        *,
        stream: torch.Stream | None = None,
        fences_result: bool = True,
    ) -> None:
        backends.require_shareable_streams()
        share_waits()
        self._fn = fn
        self._args = args
        self._stream = stream
        self._fences_result = fences_result
        self._inputs: list[torch.Tensor] = []  # those that the device may read
        self._callers_stream: torch.Stream | None = None  # set while `stream` stands in for it

    def prepare(self) -> Completion:
        backend = backends.accelerator()
        if backend is None:
            return READY
        args = [*self._args, *_bound_arguments(self._fn)]
        tensors = Nest(args, passive=True).tensors if args else []
        self._inputs = [tensor for tensor in tensors if backend.claims(tensor)]
        # Stream order protects device tensors, but `fn` may read pinned ones on the host.
        pinned = [tensor for tensor in self._inputs if _torch.is_pinned(tensor)]
        return join(backend.place(pinned, None)) if pinned else READY

    def run(self) -> T:
        if self._stream is not None:
            self._switch_to(self._stream)
        try:
            with hooks.span("worker_call", self._fn):
                result = call_and_copy_graph_outputs(partial(self._fn, *self._args))
        except Exception as error:
            raise_if_faulted(error)
            raise
        refuse_coroutine(result, "fn")
        return result

    async def execute_async(self: "UserCall[Awaitable[R]]") -> R:
        """`execute`, for an async function on the loop. The caller isolates its modes."""
        try:
            return await self._fn(*self._args)
        except Exception as error:
            raise_if_faulted(error)
            raise
        finally:
            self.settle(None)

    def settle(self, result: T | None) -> Completion:
        leaves: list[object] = list(self._inputs)
        if self._fences_result:
            leaves += Nest(result, passive=True).leaves
        if self._stream is not None and self._callers_stream is not None:
            leaves.append(self._stream)
            record_stream_in_nest(result, self._callers_stream)
        return backends.place_leaves(leaves)

    def _switch_to(self, stream: torch.Stream) -> None:
        """Makes `stream` current, behind the work that the caller's stream has queued."""
        self._callers_stream = _torch.current_stream(stream.device_index)
        if self._callers_stream.stream_id != stream.stream_id:
            event = torch.Event(stream.device)
            event.record(self._callers_stream)
            event.wait(stream)
        set_stream(stream)
        _torch.select_device(stream.device_index)


def _bound_arguments(fn: object) -> list[object]:
    """What a partial passes on, and the tensor of a method such as `t.cpu`."""
    if isinstance(fn, partial):
        return [*fn.args, *fn.keywords.values(), *_bound_arguments(fn.func)]
    owner = fn.__self__ if isinstance(fn, (MethodType, BuiltinMethodType)) else None
    return [owner] if isinstance(owner, torch.Tensor) else []


def raise_if_faulted(error: BaseException) -> None:
    """Raises `DeviceError` from `error` if the device has faulted. It does not wait."""
    if (fault := device_fault(error)) is not None:
        try:
            raise fault from error
        finally:
            del fault  # its traceback keeps this frame


def device_fault(error: BaseException) -> BaseException | None:
    """After a fault, torch and its libraries raise errors of many kinds. So this asks the device.

    Noticing the fault also protects the memory that it would be fatal to free.
    """
    if isinstance(error, DeviceError):
        return None
    try:
        completion = backends.place_leaves(backends.current_streams())
    except RuntimeError:  # the function was capturing a graph
        return None
    completion.poll()
    if (fault := completion.error()) is not None:
        fault.__cause__ = error
    return fault


def is_exit_request(error: BaseException) -> bool:
    """Whether an error on a loop's thread asks the program to end.

    A signal's handler raises inside whichever task is running. So such an error says nothing about
    the item or batch at hand, and must not be handled as its failure.
    """
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_exit_request, error.exceptions))
    return isinstance(error, (SystemExit, KeyboardInterrupt))
