"""`isolated`: torch's per-thread state, made to belong to one task."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from typing import Any, TypeVar

from aiotensor._base.arguments import is_async
from aiotensor._waiting.sleeping import was_collected
from aiotensor._waiting.torch_state import TorchState

F = TypeVar("F", bound=Callable[..., Awaitable[Any] | AsyncIterator[Any]])


def isolated(fn: F, /) -> F:
    """Lets an async function await other libraries, or yield, inside torch's `with` blocks.

    Its grad, inference and autocast modes, saved-tensor hooks, device and streams start as its
    caller's. They are put away whenever it waits or yields, so no other code sees them. aiotensor's
    own awaits do not need it. The coroutines that it awaits share its state, however that was set,
    and a generator's consumer does not.

    Args:
        fn: An `async def` or async method, with or without `yield`. Decorate it directly.

    Raises:
        TypeError: `fn` is not an async function.

    Example:
        @aiotensor.isolated
        async def predict(x):
            with torch.no_grad():
                await asyncio.sleep(0.001)
                return model(x)

        y = await predict(x)
    """

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        steps = Isolation().run(fn(*args, **kwargs))
        del args, kwargs  # it is for `fn` to say how long they live
        return await steps

    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner: Any = fn(*args, **kwargs)
        del args, kwargs
        task, step = Isolation(), _first_step(inner)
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


class Isolation:
    """The torch state of one call or task, which is swapped in for each of its steps."""

    def __init__(self) -> None:
        self._state = TorchState.current()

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
                    if was_collected(steps):
                        raise
                    resume, message = steps.throw, error
        finally:
            message = request = resume = steps = None  # a traceback keeps this frame

    def _step(self, resume: Callable[[Any], Any], message: object) -> Any:
        outside = TorchState.current()
        if outside is not self._state:
            outside.switch_to(self._state)
        try:
            return resume(message)
        finally:
            del resume, message
            self._state = TorchState.current()
            if outside is not self._state:
                self._state.switch_to(outside)
