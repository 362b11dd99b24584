"""`isolated`: torch's per-thread state, made to belong to one task."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from typing import Any, TypeVar

import torch

from aiotensor import backends
from aiotensor._base import _torch
from aiotensor._base.arguments import is_async
from aiotensor._workers.modes import AUTOCAST_KINDS
from aiotensor.backends._streams import default_stream, set_stream

F = TypeVar("F", bound=Callable[..., Awaitable[Any] | AsyncIterator[Any]])


def isolated(fn: F, /) -> F:
    """Lets a coroutine function or async generator function await inside torch's `with` blocks.

    Its grad, inference and autocast modes, saved-tensor hooks, device and streams start as its
    caller's. They are put away whenever it waits or yields, so no other code sees them.

    Args:
        fn: An `async def`, with or without `yield`. Write the decorator right above it.

    Raises:
        TypeError: `fn` is not an async function.

    Example:
        @aiotensor.isolated
        async def predict(x):
            with torch.no_grad():
                return await aiotensor.ready(model(x))

        y = await predict(x)
    """

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        steps = _Task().run(fn(*args, **kwargs))
        del args, kwargs  # it is for `fn` to say how long they live
        return await steps

    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner: Any = fn(*args, **kwargs)
        del args, kwargs
        task, step = _Task(), _first_step(inner)
        try:
            while True:
                try:
                    passing = [await task.run(step)]  # in a list, so that we keep no reference
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield passing.pop()))
                except BaseException as error:
                    step = inner.athrow(error)
        finally:
            del step  # it may hold the error whose traceback keeps this frame

    if isinstance(fn, (staticmethod, classmethod)):
        raise TypeError(f"write @isolated below @{type(fn).__name__}, next to the `async def`")
    if inspect.isasyncgenfunction(fn):
        return functools.wraps(fn)(generator)  # type: ignore[return-value]
    if callable(fn) and is_async(fn):
        return functools.wraps(fn)(coroutine)  # type: ignore[return-value]
    raise TypeError(
        f"write @isolated right above an `async def`, which this {type(fn).__name__} is not. For a "
        "mode such as no_grad, use a `with` block inside, and not its decorator"
    )


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Hides `inner` from the loop, which would close it behind its wrapper's back."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


class _Task:
    """The torch state of one isolated call, which is swapped in for each of its steps."""

    def __init__(self) -> None:
        self._state = _State()

    @types.coroutine
    def run(self, steps: Any) -> Generator[Any, Any, Any]:
        """Awaits `steps`, with the task's own state in place for each of them."""
        resume, message = steps.send, None
        try:
            while True:
                try:
                    request = self._step(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = steps.send, (yield request)
                except BaseException as error:
                    resume, message = steps.throw, error
        finally:
            message = request = resume = steps = None  # a traceback keeps this frame

    def _step(self, resume: Callable[[Any], Any], message: object) -> Any:
        outside = _State()
        with _torch.AutogradModes(self._state.autograd):
            self._state.replace(outside)
            try:
                return resume(message)
            finally:
                del resume, message
                self._state = _State()
                outside.replace(self._state)


class _State:
    """A snapshot of the torch state of this thread."""

    def __init__(self) -> None:
        self.autograd = _torch.autograd_modes()  # with whether autocast is on
        self._hooks = _torch.saved_tensor_hooks()
        self._dtypes = [torch.get_autocast_dtype(kind) for kind in AUTOCAST_KINDS]
        self._caches = torch.is_autocast_cache_enabled()
        self._depth = torch.autocast_increment_nesting() - 1  # torch has no getter for it
        torch.autocast_decrement_nesting()
        backend = backends.accelerator()
        self._device = torch.accelerator.current_device_index() if backend else 0
        self._streams = {s.device_index: s for s in backend.current_streams()} if backend else {}

    def replace(self, current: "_State") -> None:
        """Changes the thread's state from `current` to this one, except for `autograd`."""
        if self._hooks or current._hooks:
            _torch.set_saved_tensor_hooks(self._hooks)
        if self._dtypes != current._dtypes:
            for kind, dtype in zip(AUTOCAST_KINDS, self._dtypes, strict=True):
                torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self._caches)
        if self._depth or current._depth:
            torch.clear_autocast_cache()  # it is keyed by the weight alone, whatever the dtype
            for _ in range(self._depth - current._depth):
                torch.autocast_increment_nesting()
            for _ in range(current._depth - self._depth):
                torch.autocast_decrement_nesting()
        for index, stream in current._streams.items():  # one may have started since
            if (own := self._streams.get(index) or default_stream(stream)) != stream:
                set_stream(own)
        if self._device != current._device:
            _torch.select_device(self._device)
