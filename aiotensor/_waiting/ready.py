"""`await ready(t)`, from the call to the resumed task. A usual wait passes through eight files:

1. `_waiting/ready.py`, this one: `ready` places a fence, and `wait` waits until it has been passed.
2. `backends/_fenced_stream.py` finds the tensor's stream.
3. `csrc/sync/stream_waiter.cpp` records an event in that stream, and has the code that queries it.
4. `csrc/cuda/device.cpp` makes those calls to the driver.
5. `_completion/completion.py` wraps the fence in a `Completion`, which keeps the tensor alive.
6. `_completion/loops.py` puts the task to sleep, and resumes it when its token is in the mailbox.
7. `csrc/sync/pollers.cpp` decides who queries the event, and when.
8. `csrc/sync/latch.cpp` takes the outcome from the query that succeeds, and posts the token.

A `Completion` is a one-shot outcome. Its `latch` has the status, which is PENDING, DONE or an error
code, and its `poll()` queries the device once.

A program with one stream, default modes and no tracing only tests for the three branches off that
path. They are in backends/_allocations.py, _waiting/sleeping.py and _reporting/hooks.py.
"""

import asyncio
import contextlib
import importlib
import threading
from collections.abc import Awaitable, Coroutine
from time import perf_counter
from typing import Any, TypeVar, overload

import anyio.lowlevel
import torch

from aiotensor import backends
from aiotensor._base._core import DONE, PENDING
from aiotensor._completion.completion import Completion, DeviceCompletion
from aiotensor._completion.dispatch import block
from aiotensor._completion.loops import LoopWaker, loop_waker, running_on
from aiotensor._reporting import hooks
from aiotensor._waiting.sleeping import Ambient
from aiotensor.backends._fenced_stream import LateFence, fence_cuda_tensor

# anyio would load this on first use, and stall the loop for some 20 ms.
with contextlib.suppress(ImportError):
    importlib.import_module("anyio._backends._asyncio")

T = TypeVar("T")

_SHORT_WORK = 30e-6  # seconds for which a task polls on each turn, before it goes to sleep


def ready(x: T, /, *, stream: torch.Stream | None = None) -> Coroutine[Any, Any, T]:
    """Waits for the device work queued so far for `x`, and gives back `x` itself.

    The wait covers what is queued as of this call, and not of the `await`. It always yields to the
    loop at least once. Cancelling stops the wait, but not the device or another waiter. A future or
    a collective that has failed raises its own error.

    Args:
        x: A tensor, stream, event, `Fence`, torch future or collective, or any nest of them.
        stream: The only stream to wait for. By default the wait covers their device's
            current stream, and the stream for which torch allocated them.

    Raises:
        DeviceError: The device faulted.
        TypeError: `x` is a lone value with nothing to wait for, such as None. Or it holds an
            iterator, a coroutine, a task, a device's storage or another library's device array.
        ValueError: A tensor is on an unsupported device, or `stream` is on another device.
        RuntimeError: The stream is capturing a graph. The capture goes on unharmed.

    Example:
        y = await aiotensor.ready(model(x))
    """
    usual = fence_cuda_tensor(x) if stream is None else None  # `place_fence`, less one call
    return wait(usual or backends.place(x, stream), x)


def place_fence(x: object, stream: torch.Stream | None) -> Completion:
    """Returns what finishes when the work queued so far for `x` is done. It never blocks."""
    if stream is None and (completion := fence_cuda_tensor(x)) is not None:
        return completion
    return backends.place(x, stream)  # a nest, another kind of work, or a stream that is new to us


class _ThisThread(threading.local):
    # Set on a thread of ours that has no loop. Its waits block, and are cancelled when this ends.
    blocks_until: Completion | None = None


this_thread = _ThisThread()


@overload
async def wait(completion: Completion, *, on_threads: bool = False) -> None: ...
@overload
async def wait(completion: Completion, value: T, on_threads: bool = False) -> T: ...
async def wait(completion: Completion, value: Any = None, on_threads: bool = False) -> Any:
    """Yields to the loop at least once, and then returns `value` or raises the completion's error.

    `on_threads` says that a thread of ours does the work, so a busy loop must leave it the GIL.
    """
    end_span = is_usual = None
    try:
        latch = completion.latch
        status = latch.status
        until = this_thread.blocks_until
        if until is None or running_on():  # a user's function may run a loop on our thread
            waker = loop_waker()
            ambient = waker.torch_modes or ambient_of(waker)
            usual = ambient.usual  # torch's modes must not cross this await: see sleeping.py
            is_usual = ambient.is_usual if ambient.is_usual() else None
            if status == PENDING and hooks.wanted():
                end_span = hooks.begin("task_resumed", "await")

            if status != PENDING:
                pause = waker.checkpoint()
                await (pause if is_usual else ambient.hiding_blocks(pause))
            elif is_usual and waker.poller is not None and type(completion) is DeviceCompletion:
                # Short device work is done a few turns later, and a turn costs much less than a
                # sleep, unless it has to hide blocks.
                deadline = perf_counter() + _SHORT_WORK
                while True:
                    await waker.checkpoint()
                    if (status := latch.status) == PENDING:
                        completion.poll()
                        status = latch.status
                    if status != PENDING or perf_counter() > deadline:
                        break

            if status == PENDING:
                pause = waker.sleep(latch, on_threads or type(completion) is LateFence)
                await (pause if is_usual else ambient.hiding_blocks(pause))
        elif status == PENDING:
            block([latch, until.latch])
            if latch.status == PENDING:
                raise asyncio.CancelledError

        if status != DONE and latch.status != DONE and (error := completion.error()) is not None:
            raise error
        return value
    finally:
        # An error's traceback keeps this frame, which must not keep the tensors.
        completion = value = error = None  # type: ignore[assignment]
        if end_span is not None:
            end_span()
        if is_usual is not None and not is_usual():
            await ambient.return_to(usual)


wait.__qualname__ = "aiotensor.ready"  # what the warning about a forgotten `await` says


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs one of our coroutines on a thread whose waits block, so that it ends in one step.

    That lets one body serve tasks and threads.
    """
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a coroutine was suspended on a thread")


def ambient_of(waker: LoopWaker) -> Ambient:
    """What a loop knows of torch's modes. Only that loop's thread may ask."""
    if waker.torch_modes is None:
        waker.torch_modes = Ambient(on_trio=running_on() == "trio")
    return waker.torch_modes  # type: ignore[no-any-return]


def checkpoint_if_cancelled() -> Awaitable[None]:
    """anyio's, which sleeps only on its way to raising."""
    ambient, checkpoint = ambient_of(loop_waker()), anyio.lowlevel.checkpoint_if_cancelled()
    return checkpoint if ambient.is_usual() else ambient.hiding_blocks(checkpoint)
