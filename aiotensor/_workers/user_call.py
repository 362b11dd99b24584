"""`UserCall`: the one routine by which workers, pipelines and batchers call a user's model.

1. `prepare` finds the tensors among the arguments, and says when they may be read.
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
from aiotensor._waiting.torch_state import TorchState
from aiotensor._workers.generators import call_stepping_generators
from aiotensor._workers.graphs import call_and_copy_graph_outputs
from aiotensor._workers.jobs import Job, Outcome
from aiotensor.backends._fenced_stream import fence_cuda_tensor
from aiotensor.backends._stream_use import adopt_results, set_stream
from aiotensor.backends._streams import StreamBackend
from aiotensor.backends.distributed import share_waits

T = TypeVar("T")
R = TypeVar("R")

_RESULT = "_aiotensor_result"  # an attribute of a storage


class UserCall(Job[T]):
    """One call of `fn(*args)`.

    It runs on `stream`, if one is given, and otherwise on the caller's. A caller that waits for the
    result in its own way passes `fences_result=False`. One that has just made all the tensors in
    `args`, on the stream that will read them, passes `made_args=True`. They need no fence.
    """

    def __init__(
        self,
        fn: Callable[..., T],
        args: tuple[Any, ...],
        *,
        stream: torch.Stream | None = None,
        fences_result: bool = True,
        made_args: bool = False,
    ) -> None:
        backends.require_shareable_streams()
        share_waits()
        self._fn = fn
        self._args = args
        self._stream = stream
        self._fences_result = fences_result
        self._made_args = made_args
        self._inputs: list[torch.Tensor] = []  # those that the device may read
        self._callers_stream: torch.Stream | None = None  # set while `stream` stands in for it

    def prepare(self) -> Completion:
        backend = backends.accelerator()
        if backend is None:
            return READY
        args = [*self._args, *_bound_arguments(self._fn)]
        if self._made_args:
            del args[: len(self._args)]
        if not args:
            return READY
        tensors = Nest(args, passive=True).tensors
        self._inputs = [tensor for tensor in tensors if tensor.is_cuda or backend.claims(tensor)]
        if not self._inputs:
            return READY
        writers = backend.fence_other_writers(self._inputs, [*self._inputs], self._is_in_order)
        # The current stream's order protects its device tensors, but `fn` may read pinned ones on
        # the host.
        pinned = [tensor for tensor in self._inputs if tensor.is_cpu]
        return join(writers + backend.place(pinned, None) if pinned else writers)

    def execute(self, state: TorchState) -> Outcome[T]:
        if self._stream is not None:
            self._callers_stream = _torch.current_stream(self._stream.device_index)
            set_stream(self._stream)
            _torch.select_device(self._stream.device_index)
        try:
            with backends.launching():
                return super().execute(state)
        finally:
            del self  # the traceback of the call's error keeps this frame

    def run(self) -> T:
        try:
            if self._stream is not None:
                self._follow_the_caller(self._stream)
            with hooks.span("worker_call", self._fn):
                result = call_stepping_generators(self._call, [self._fn, *self._args])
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
        nest = Nest(result, passive=True) if self._fences_result else None
        leaves = [] if nest is None else nest.leaves
        backend = backends.accelerator()
        if backend is None or not (leaves or self._inputs or self._stream):
            return backends.place_leaves(leaves)
        inputs = set(map(id, self._inputs))
        made = [leaf for leaf in leaves if id(leaf) not in inputs]
        done = self._fence(backend, made)
        if len(made) < len(leaves):
            returned = [leaf for leaf in leaves if id(leaf) in inputs]
            writers = backend.fence_other_writers(returned, self._held(), self._is_in_order)
            done = join([done, *writers])
        for leaf in made:
            if type(leaf) is torch.Tensor and leaf.is_cuda and leaf.is_inference():
                _mark_as_a_result(leaf)
        if self._callers_stream is not None and nest is not None:
            adopt_results(nest, self._callers_stream, done.latch, leaving_out=inputs)
        return done

    def _fence(self, backend: StreamBackend, made: list[Any]) -> Completion:
        """Covers what the call has made, and the streams on which it may have read its inputs."""
        is_usual = self._stream is None and self._is_one_tensor_beside_the_inputs(made)
        if is_usual and (done := fence_cuda_tensor(made[0], self._inputs)):
            return done
        streams = backend.current_or_named(self._inputs) if self._inputs else []
        if self._stream is not None:
            streams.append(self._stream)
        return backends.place_leaves([*made, *streams], also_held=self._held())

    def _is_one_tensor_beside_the_inputs(self, made: list[Any]) -> bool:
        """If so, the fence of that tensor's stream covers the inputs too."""
        if len(made) != 1 or type(made[0]) is not torch.Tensor:
            return False
        return {tensor.get_device() for tensor in self._inputs} <= {made[0].get_device()}

    def _held(self) -> list[object]:
        """What must outlive the call's work on the device.

        On a worker's own stream, the caller's could otherwise reuse the function's tensors too.
        """
        return [*self._inputs] if self._stream is None else [*self._inputs, self._fn]

    def _call(self) -> T:
        return call_and_copy_graph_outputs(partial(self._fn, *self._args))

    def _is_in_order(self, writer: torch.Stream) -> bool:
        """Whether the call need not wait for a stream that allocated an argument.

        The default stream has a model's weights, so it is no argument's own.
        """
        return writer.stream_id == 0 or (
            self._stream is not None and _key(writer) == _key(self._stream)
        )

    def _follow_the_caller(self, own: torch.Stream) -> None:
        """Puts a worker's own stream behind the work that the caller's stream has queued."""
        callers, backend = self._callers_stream, backends.accelerator()
        if backend and callers is not None and own.stream_id != callers.stream_id:
            backend.order_after(own, callers)


def _key(stream: torch.Stream) -> tuple[int, int]:
    """`==` would tell a `torch.Stream` from the same one as a `torch.cuda.Stream`."""
    return stream.device_index, stream.stream_id


def _mark_as_a_result(tensor: torch.Tensor) -> None:
    if tensor.layout is torch.strided:
        setattr(tensor.untyped_storage(), _RESULT, True)


def is_a_result(tensor: torch.Tensor) -> bool:
    """Whether a call has returned this inference tensor, or another view of its memory."""
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), _RESULT)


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
        fault = backends.fault()
    except RuntimeError:  # the function was capturing a graph
        return None
    if fault is not None:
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
