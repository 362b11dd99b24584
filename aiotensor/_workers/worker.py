"""`Worker` and `run_in_worker`: threads that run torch code on behalf of tasks."""

import threading
from collections.abc import Callable
from typing import Self, TypeVar, TypeVarTuple

import anyio
import torch

from aiotensor import backends
from aiotensor._base.arguments import require_plain_function
from aiotensor._base.process import per_process
from aiotensor._completion.completion import READY
from aiotensor._waiting.ready import checkpoint_if_cancelled, wait
from aiotensor._workers.block import AsyncOnly, Block
from aiotensor._workers.jobs import JobRunner
from aiotensor._workers.user_call import UserCall
from aiotensor.backends._stream_use import require_shareable

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Worker(Block, AsyncOnly):
    """One thread that runs calls in order, for the length of an `async with` block.

    A normal exit finishes the calls that were accepted. Any other fails those that have not started
    with `ClosedError`. Both wait for a running function to return, but not for the device. A call
    is accepted when its `run` coroutine starts, and not when its task is created.

    Args:
        stream: The stream on which calls run, after it has waited for their caller's. Arguments,
            results and what the function holds are safe to use and to drop across the two streams.
            A later wait for an unchanged result does not wait for the worker's other calls.

    Raises:
        TypeError: `stream` is no torch stream.
        RuntimeError: It is entered a second time, or `stream` is CUDA's per-thread one.

    Example:
        async with aiotensor.Worker() as worker:
            y = await worker.run(model, x)
    """

    __module__ = "aiotensor"
    _KIND = "Worker"
    _USAGE = "async with Worker() as worker:"

    def __init__(self, *, stream: torch.Stream | None = None) -> None:
        super().__init__()
        self._stream = backends.check_stream(stream)
        if self._stream is not None:
            require_shareable(self._stream)
        self._drained = READY
        # Held from seeing the block open to queueing a call. The exit takes it after closing the
        # block, so a task on another loop cannot get a call in behind the exit.
        self._lock = threading.RLock()

    async def __aenter__(self) -> Self:
        self._open()
        self._runner = JobRunner("worker", linger=None)
        return self

    async def run(self, fn: Callable[[*Ts], T], /, *args: *Ts) -> T:
        """Runs `fn(*args)` on the worker's thread, and returns its result once that is ready.

        `fn` sees the caller's grad, inference and autocast modes, saved-tensor hooks, context
        variables, devices and stream. The next call starts as soon as `fn` returns. Cancelling
        drops a call that has not started, and one that has started finishes.

        Before it starts, a call takes its turn for the hand-captured CUDA graphs that `fn` has
        replayed, leaving out other GPUs than those of its *signature*: the shapes, devices, lengths
        and whole numbers in its arguments and closure. With a new signature it waits for every such
        graph, until `fn` has had 64 signatures or has held calls up for two seconds in all. A
        method counts as another function on each object, so give each graph an object if calls of
        one function should overlap. So does a wrapper such as `lambda: f(*args)`, for each `f`.

        Args:
            fn: A plain function or a module. Use `functools.partial` for keyword arguments: what it
                binds counts as an argument too.
            args: Its arguments, which are kept alive until the device has read them. Do not change
                them until this returns. With a pinned one, which `fn` may read on the host, the
                call starts once the current streams have caught up.

        Raises:
            ClosedError: The block has ended, or it ended by an error before the call started.
            DeviceError: The device faulted.
            Exception: Whatever `fn` raises, as itself.

        Example:
            async with aiotensor.Worker() as worker:
                first, second = await asyncio.gather(worker.run(model, x), worker.run(model, x))
        """
        await checkpoint_if_cancelled()
        self._require_open()  # before the lock, which the parent may have held at a fork
        require_plain_function(fn, "fn", "await it directly")
        with self._lock:
            self._require_open()
            result = self._runner.submit(UserCall(fn, args, stream=self._stream)).result()
        del fn, args  # a traceback keeps this frame
        return await result

    def __repr__(self) -> str:
        return f"<Worker, {self._state}>"

    def _stop_accepting(self) -> None:
        with self._lock:
            self._drained = self._runner.stop()

    async def _drain(self) -> None:
        await wait(self._drained, None, on_threads=True)

    async def _abort(self, *, failing: bool, may_wait: bool) -> None:
        self._runner.drop_unstarted("the Worker was closed before this call started")
        if not may_wait:
            return
        if failing:
            with anyio.CancelScope(shield=True):
                await self._drain()
        self._runner.join()


_shared_runner = per_process(lambda: JobRunner("worker", linger=None))


async def run_in_worker(fn: Callable[[*Ts], T], /, *args: *Ts) -> T:
    """`Worker.run`, on one worker that the whole process shares.

    Args:
        fn: A plain function or a module. Use `functools.partial` for keyword arguments.
        args: Its arguments. Do not change them until this returns.

    Raises:
        DeviceError: The device faulted.
        Exception: Whatever `fn` raises, as itself.

    Example:
        y = await aiotensor.run_in_worker(model, x)
    """
    await checkpoint_if_cancelled()
    require_plain_function(fn, "fn", "await it directly")
    result = _shared_runner().submit(UserCall(fn, args)).result()
    del fn, args  # a traceback keeps this frame
    return await result
